"""`faltung plans`."""

from pathlib import Path
from typing import Annotated

from typer import Argument

from faltung.cli.options import CacheDir, Json, PolicyFlags, check_writable
from faltung.cli.output import console, fail, print_json, say, table

File = Annotated[Path, Argument(metavar="FILE", help="A plan file.", show_default=False)]
_HEADINGS = ("problem", "pass", "choice", "time", "workspace", "device")


def _report(what: str, count: int, as_json: bool) -> None:
    if as_json:
        print_json({what: count})
    else:
        say(f"Plans {what}: {count}")


def list_(flags: PolicyFlags, as_json: Json = False) -> None:
    """List the stored choices that the policy admits; with --plans, a file's."""
    policy = flags.policy()

    from faltung.bench.units import duration
    from faltung.selection.store.folder import cache_folder
    from faltung.selection.store.plan_files import list_plans, read_plans
    from faltung.selection.text import format_bytes

    rows = [plan.to_json() for plan in (read_plans(flags.plans) if flags.plans else list_plans(policy))]
    if as_json:
        print_json(rows)
        return
    cells = [
        (
            row["problem"],
            row["pass"],
            row["choice"] or "none admitted",
            "-" if row["time_us"] is None else duration(row["time_us"]),
            format_bytes(row["workspace"]) if row["choice"] else "-",
            row["device"] + ("" if row["current"] else " (another device or version)"),
        )
        for row in rows
    ]
    if cells:
        console().print(table(_HEADINGS, cells, numeric=("time", "workspace")))
    say(f"Plans in {flags.plans or cache_folder(policy)}: {len(rows)}")


def export(file: File, flags: PolicyFlags, as_json: Json = False) -> None:
    """Write this machine's stored choices to a file for --plans."""
    policy = flags.policy()
    check_writable(file, "the plan file")

    from faltung.selection.store.plan_files import export_plans, list_plans

    if not any(plan.choice and plan.is_current for plan in list_plans(policy)):
        fail("the store has no choice for this machine and policy; run `faltung tune` first", code=1)
    _report("exported", export_plans(file, policy), as_json)


def import_(file: File, cache_dir: CacheDir = None, as_json: Json = False) -> None:
    """Merge a plan file into the store."""
    policy = PolicyFlags(cache_dir=cache_dir).policy()

    from faltung.selection.store.plan_files import import_plans

    _report("imported", import_plans(file, policy), as_json)


def clear(cache_dir: CacheDir = None, as_json: Json = False) -> None:
    """Remove every stored choice."""
    policy = PolicyFlags(cache_dir=cache_dir).policy()

    from faltung.selection.store.plan_files import clear_plans

    _report("removed", clear_plans(policy), as_json)
