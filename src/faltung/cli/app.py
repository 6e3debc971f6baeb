"""The Typer application and its commands."""

from collections.abc import Callable
from typing import Annotated

import typer

from faltung import __version__
from faltung.cli.layers import layers
from faltung.cli.options import with_options

app = typer.Typer(
    name="faltung",
    no_args_is_help=True,
    add_completion=False,
    context_settings={"help_option_names": ["--help", "-h"]},
)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"faltung {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", help="Print the version.", callback=_print_version, is_eager=True)
    ] = False,
) -> None:
    """Faster, memory-bounded and repeatable convolutions for PyTorch."""


for command in (layers,):
    app.command()(with_options(command))


def main() -> None:
    # A user's script starts only once Typer has returned: Typer would catch its errors and restyle them.
    afterwards: list[Callable[[], None]] = []
    try:
        typer.main.get_command(app).main(prog_name="faltung", obj=afterwards)
    except SystemExit:
        if not afterwards:
            raise
    afterwards[0]()
