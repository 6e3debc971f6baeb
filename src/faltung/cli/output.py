"""Printing in which users' text stays text. Results go to stdout, and everything else to stderr."""

import json
from collections.abc import Iterable, Sequence
from typing import Any, NoReturn

import typer
from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from faltung.workloads.text import printable

BAD_INPUT = 2
_UNWRAPPED = 10_000


def console(*, stderr: bool = False) -> Console:
    """A console that reads no markup or emoji codes, and wraps nothing that goes to a file or a pipe."""
    made = Console(stderr=stderr, markup=False, emoji=False, highlight=False)
    if not made.is_terminal:
        made.width = _UNWRAPPED
    return made


def plain(value: object, style: str = "") -> Text:
    """One line in which markup and control characters do nothing."""
    return Text(printable(str(value)), style=style)


def _print(message: object, style: str, stderr: bool) -> None:
    lines = (plain(line, style) for line in str(message).split("\n"))
    console(stderr=stderr).print(Text("\n").join(lines), soft_wrap=True)


def say(message: object, style: str = "") -> None:
    _print(message, style, stderr=False)


def note(message: object, style: str = "") -> None:
    _print(message, style, stderr=True)


def fail(message: object, code: int = BAD_INPUT) -> NoReturn:
    note(f"error: {message}", "red")
    raise typer.Exit(code)


def print_json(value: Any) -> None:
    print(json.dumps(value, indent=2))


def table(headings: Sequence[str], rows: Iterable[Sequence[object]], numeric: Sequence[str] = ()) -> Table:
    """The columns named in `numeric` are set to the right. Long cells fold, and are never cut."""
    columns = [
        Column(name, justify="right" if name in numeric else "left", overflow="fold") for name in headings
    ]
    made = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for row in rows:
        made.add_row(*(cell if isinstance(cell, Text) else plain(cell) for cell in row))
    return made
