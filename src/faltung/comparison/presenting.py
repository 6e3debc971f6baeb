"""A comparison in words and tables, the same in the terminal and on the page."""

import textwrap
from collections.abc import Callable

from faltung.bench import units
from faltung.bench.report import template
from faltung.comparison.result import Comparison, Share, Steps
from faltung.selection.text import format_table
from faltung.workloads.text import printable

_WIDTH = 100
Cells = tuple[str, str, str]  # a name, stock's value and Faltung's


def _duration(ms: float | None) -> str:
    return "-" if ms is None else units.duration(1e3 * ms)


def headline(found: Comparison) -> str:
    if found.verdict == "not comparable":
        return "The sides can't be compared fairly."
    if found.ratio is None or found.interval is None:
        return "Too few steps ran to tell a difference from the noise."
    figures = f"{units.times(found.ratio)} the speed of stock PyTorch ({units.span(found.interval)})"
    if found.verdict == "within the noise":
        return f"The difference is within the noise: {figures}."
    return f"Faltung is {found.verdict}: {figures}."


def _step_rows(found: Comparison) -> list[Cells]:
    def middle(side: Steps) -> str | None:
        return side.quartiles_ms and " to ".join(map(_duration, side.quartiles_ms))

    def limit(side: Steps) -> str | None:
        return None if side.host_is_limit is None else "the host" if side.host_is_limit else "the GPU"

    busy = "the GPU works for" if found.setup["type"] == "cuda" else "in operators, when profiled"
    readers: dict[str, Callable[[Steps], str | None]] = {
        "a step, median": lambda side: None if side.median_ms is None else _duration(side.median_ms),
        "the middle half of the steps": middle,
        "steps timed": lambda side: str(len(side.samples_ms)),
        "peak memory": lambda side: None if side.peak_bytes is None else units.size(side.peak_bytes),
        busy: lambda side: None if side.device_ms is None else _duration(side.device_ms),
        "the limit is": limit,
    }
    rows = [(name, read(found.stock), read(found.faltung)) for name, read in readers.items()]
    return [(name, stock or "-", ours or "-") for name, stock, ours in rows if stock or ours]


def _tuning(found: Comparison) -> str:
    spent = f"Tuning and checking took {found.tuning_seconds:.1f} s."
    if found.steps_to_win_back is None:
        return spent
    return f"{spent} Steps needed to win that back: {found.steps_to_win_back:,}."


def _share_tables(found: Comparison) -> dict[str, list[Share]]:
    what = "device time" if found.setup["type"] == "cuda" else "time"
    tables = {f"{what} by kind of operator": found.kinds, "the costliest layers, all passes": found.layers}
    return {title: shares for title, shares in tables.items() if shares}


def _items(title: str, items: list[str]) -> str:
    wrapped = (
        textwrap.fill(
            printable(item), _WIDTH, initial_indent="- ", subsequent_indent="  ", break_on_hyphens=False
        )
        for item in items
    )
    return "\n".join([title, *wrapped]) if items else ""


def as_text(found: Comparison) -> str:
    header = ("stock", "Faltung")
    parts = [
        f"{headline(found)}\n" + printable(f"A step is {found.setup['step']}, on {found.setup['device']}."),
        _items("Why not:", found.unfair),
        format_table(("", *header), _step_rows(found)),
        _tuning(found),
        *(
            format_table(
                (title, *header), [(s.name, _duration(s.stock_ms), _duration(s.faltung_ms)) for s in shares]
            )
            for title, shares in _share_tables(found).items()
        ),
        _items("Note:", found.notices),
        _items("To try next:", found.suggestions),
    ]
    return "\n\n".join(filter(None, parts))


def as_html(found: Comparison) -> str:
    return template("comparison/report.html").render(
        found=found,
        setup=found.setup,
        headline=headline(found),
        rows=_step_rows(found),
        tuning=_tuning(found),
        tables=_share_tables(found),
        duration=_duration,
    )
