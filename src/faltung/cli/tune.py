"""`faltung tune`."""

from pathlib import Path
from typing import Annotated, Any

import typer
from rich.progress import track

from faltung.cli.options import Json, PolicyFlags, Setup, Workloads, check_writable
from faltung.cli.output import console, fail, note, print_json, table
from faltung.cli.passes import Row, attempt_each, layer_passes, problems_in, title, trouble, went_wrong
from faltung.cli.ranks import Ranks
from faltung.workloads.ranges import parse_range, spread


def _range(text: str) -> Any:
    return typer.Option(metavar="LEAST..MOST", help=text, rich_help_panel="Workloads", show_default=False)


def _print_choices(rows: list[Row], with_inputs: bool) -> None:
    from faltung.selection.text import format_bytes

    cells = [
        (
            row["model"],
            row["name"] + f" at {row['shape'].partition(' ')[0]}" * with_inputs,
            *(row["pass"], row["chosen"], format_bytes(row["workspace"]), row["source"]),
        )
        for row in rows
        if not trouble(row)
    ]
    if cells:
        console().print(
            table(("model", "layer", "pass", "choice", "workspace", "source"), cells, ["workspace"])
        )


def tune(
    workloads: Workloads,
    setup: Setup,
    flags: PolicyFlags,
    export: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", help="Write these layers' choices to a file for --plans.", show_default=False
        ),
    ] = None,
    batches: Annotated[str | None, _range("Also cover these batch sizes, such as 1..32.")] = None,
    sizes: Annotated[
        str | None, _range("Also cover these sizes of the first layer's input: 100..800, 224x224..512x640.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Choose ahead of time, and store the choices.

    Under torchrun the ranks divide the layers. Exits with 1 if nothing can serve some pass.
    """
    ranks, policy = Ranks.from_environment(), flags.tuning_policy()
    if export and ranks.rank == 0:
        check_writable(export, "--export")
    ranks.choose_gpu()
    try:
        batch_range = None if batches is None else parse_range(batches, "--batches")
        size_range = None if sizes is None else parse_range(sizes, "--sizes")
        layers = workloads.layers(setup.target().placement(either_input=True))
        if batch_range or size_range:
            layers = spread(layers, batch_range, size_range)
    except ValueError as error:
        fail(error)
    passes = layer_passes(layers, setup, policy)

    from faltung.calls.state import resolve
    from faltung.problem import Problem
    from faltung.selection import plan_for
    from faltung.selection.store.plan_files import export_plans

    policy, share, errors = resolve(policy), ranks.share(passes), console(stderr=True)

    def work(problem: Problem) -> Row:
        plan = plan_for(problem, policy, reuse=False)
        return {"chosen": plan.candidate.id, "workspace": plan.candidate.workspace, "source": plan.source}

    hidden = ranks.rank > 0 or not errors.is_terminal
    # A bar that redrew itself on a thread would disturb the timing.
    attempts = track(
        attempt_each(share, policy, work),
        "Tuning",
        len(share),
        auto_refresh=False,
        console=errors,
        transient=True,
        disable=hidden,
    )
    rows = ranks.gather([row | {"rank": ranks.rank} for row in attempts], share, policy)
    if ranks.rank > 0:
        return
    if as_json:
        print_json(rows)
    else:
        _print_choices(rows, with_inputs=bool(batch_range or size_range))
    for row in filter(trouble, rows):
        note(f"{title(row)}: {trouble(row)}", "yellow")
    if export and not all(map(trouble, rows)):
        count = export_plans(export, policy, problems_in(passes))
        note(f"Wrote plans for {count} of {len(passes)} passes to {export}")
    if went_wrong(rows):
        raise typer.Exit(1)
