"""The Typer application and its commands."""

from collections.abc import Callable
from typing import Annotated, Any

import typer

from faltung import __version__, autoload
from faltung.cli import plans, run
from faltung.cli.bench import bench
from faltung.cli.doctor import doctor
from faltung.cli.explain import explain
from faltung.cli.layers import layers
from faltung.cli.options import with_options
from faltung.cli.tune import tune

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


def _add(group: typer.Typer, *commands: Callable[..., None], **settings: Any) -> None:
    for command in commands:
        group.command(command.__name__.rstrip("_"), **settings)(with_options(command))


_plans = typer.Typer(no_args_is_help=True, help="List, export, import or clear the stored choices.")
_add(_plans, plans.list_, plans.export, plans.import_, plans.clear)
_add(app, run.run, context_settings=run.SETTINGS)
_add(app, bench, tune, explain, layers, doctor)
app.add_typer(_plans, name="plans")


def main() -> None:
    autoload.cancel()  # `run` enables Faltung with its flags, and the other commands need PyTorch as it is
    # A user's script starts only once Typer has returned: Typer would catch its errors and restyle them.
    afterwards: list[Callable[[], None]] = []
    try:
        typer.main.get_command(app).main(prog_name="faltung", obj=afterwards)
    except SystemExit:
        if not afterwards:
            raise
    afterwards[0]()
