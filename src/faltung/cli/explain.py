"""`faltung explain`."""

import typer

from faltung.cli.options import Json, PolicyFlags, Setup, Workloads
from faltung.cli.output import print_json, say
from faltung.cli.passes import Row, attempt_each, layer_passes, title, trouble, went_wrong


def explain(workloads: Workloads, setup: Setup, flags: PolicyFlags, as_json: Json = False) -> None:
    """Show every candidate of each pass, and why it lost.

    Exits with 1 if nothing can serve some pass.
    """
    policy = flags.tuning_policy()
    layers = workloads.layers(setup.target().placement())
    passes = layer_passes(layers, setup, policy)

    from faltung.calls.state import resolve
    from faltung.problem import Problem
    from faltung.selection import explain_problem

    policy = resolve(policy)

    def work(problem: Problem) -> Row:
        found = explain_problem(problem, policy)
        row = found.to_json() | {"text": str(found)}
        return row if found.chosen else row | {"failure": "nothing can serve"}

    rows = []
    for row in attempt_each(passes, policy, work):
        text = row.pop("text", None) or trouble(row)
        rows.append(row)
        if not as_json:
            say(title(row), "bold")
            say(f"{text}\n")
    if as_json:
        print_json(rows)
    if went_wrong(rows):
        raise typer.Exit(1)
