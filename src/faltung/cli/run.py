"""`faltung run`."""

import functools
import os
from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Option

from faltung.cli.options import PolicyFlags, check_writable
from faltung.cli.output import fail
from faltung.cli.script import run_as_main
from faltung.cli.session import Session

# Whatever follows the script's name is the script's, even if we have an option of the same name.
SETTINGS = {"allow_interspersed_args": False}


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
    policy = flags.policy()
    if policy.plans and not os.path.isfile(policy.plans):
        fail(f"{policy.plans}: no such plan file")
    # As variables, the flags reach every child, and hold when the script calls `enable` itself.
    os.environ.update(flags.variables())
    Session(target if is_module else Path(target).stem, str(record.absolute()) if record else None).start()
    context.obj.append(functools.partial(run_as_main, target, arguments, is_module))
