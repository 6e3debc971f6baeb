"""`faltung run`."""

import functools
import os
from dataclasses import replace
from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Option

from faltung import autoload
from faltung.bench.noise import FEWEST_SAMPLES
from faltung.cli.options import PolicyFlags, check_writable
from faltung.cli.output import fail
from faltung.cli.script import run_as_main
from faltung.cli.session import Session

# Whatever follows the script's name is the script's, even if we have an option of the same name.
SETTINGS = {"allow_interspersed_args": False}
_comparing = functools.partial(Option, rich_help_panel="Comparing", show_default=False)


def run(
    context: Context,
    command: Annotated[
        list[str],
        Argument(
            metavar="SCRIPT", help="A script, or with -m a module, and its own arguments.", show_default=False
        ),
    ],
    flags: PolicyFlags,
    is_module: Annotated[bool, Option("-m", help="Run a module, as python -m does.")] = False,
    record: Annotated[
        Path | None, Option(metavar="FILE", help="Save the layers that ran, as CSV.", show_default=False)
    ] = None,
    repeatable: Annotated[
        bool, Option("--repeatable", help="Make the whole run give the same bits every time.")
    ] = False,
    seed: Annotated[
        int | None,
        Option(
            metavar="N", min=0, max=2**32 - 1, help="Seed a repeatable run's generators.", show_default=False
        ),
    ] = None,
    compare: Annotated[
        bool, _comparing("--compare", help="Have stock PyTorch and Faltung take turns at the script's steps.")
    ] = False,
    compare_steps: Annotated[
        int | None,
        _comparing(
            metavar="N",
            min=FEWEST_SAMPLES,
            help="Steps to time for each side. Default: 6 to 24, by the noise.",
        ),
    ] = None,
    report: Annotated[
        list[Path] | None, _comparing(metavar="FILE", help="Write the comparison to an .html or .json file.")
    ] = None,
    as_json: Annotated[
        bool,
        _comparing("--json", help="Print the comparison as one line of JSON, after the script's output."),
    ] = False,
) -> None:
    """Run an unchanged script with Faltung enabled, also in the processes that it starts.

    Faltung's options go before the script's name.
    """
    target, *arguments = command
    if not is_module and not os.access(target, os.R_OK):
        fail(f"{target}: no such script, or it can't be read")
    if record:
        if record.resolve() == Path(target).resolve() or record.suffix == ".py":
            fail(f"--record would overwrite {record}; name a CSV file first, then the script")
        check_writable(record, "--record")
    if not compare and (compare_steps or report or as_json):
        fail("--compare-steps, --report and --json need --compare")
    if seed is not None and not repeatable:
        fail("--seed needs --repeatable")
    if repeatable and (compare or flags.deterministic is False):
        fail(f"--repeatable can't hold with {'--compare' if compare else '--no-deterministic'}")
    if repeatable:
        flags = replace(flags, deterministic=True)
        os.environ.update({"FALTUNG_REPEATABLE": "1"} | ({} if seed is None else {"FALTUNG_SEED": str(seed)}))
    for path in report or ():
        if path.suffix.lower() not in (".html", ".htm", ".json"):
            fail(f"--report takes an .html or a .json file, not {path}")
        check_writable(path, "--report")
    # A record has no epilogues, so its plan file can serve only the layers as PyTorch calls them.
    if record and not compare and flags.policy(fuse=False).fuse != flags.policy().fuse:
        flags = replace(flags, fuse=False)
    policy = flags.policy()
    others = {os.path.realpath(name) for name in (record, policy.plans, *arguments) if name}
    if clashes := [path for path in report or () if os.path.realpath(path) in others]:
        fail(f"--report would overwrite {clashes[0]}, which this run uses")
    if policy.plans and not os.path.isfile(policy.plans):
        fail(f"{policy.plans}: no such plan file")
    # As variables, the flags reach every child, and hold when the script calls `enable` itself.
    os.environ.update(flags.variables())
    Session(
        target if is_module else Path(target).stem,
        str(record.absolute()) if record else None,
        compares=compare,
        compare_steps=compare_steps,
        reports=tuple(str(path.absolute()) for path in report or ()),
        as_json=as_json,
    ).start()
    autoload.repeat_if_asked()
    context.obj.append(functools.partial(run_as_main, target, arguments, is_module))
