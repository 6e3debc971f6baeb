"""`faltung bench`."""

import contextlib
import functools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TypeVar

import typer
from rich.progress import track
from typer import Argument, Option

from faltung.bench.results import Journal, Report, phase_seconds
from faltung.cli.bench_tables import print_report
from faltung.cli.options import Json, OptionGroup, PolicyFlags, Setup, Workloads
from faltung.cli.output import console, fail, note, print_json
from faltung.workloads import Layer
from faltung.workloads.recorded_layer import RecordedLayer

if TYPE_CHECKING:
    from faltung.bench.ceilings import Ceilings
    from faltung.bench.contest import Contest
    from faltung.problem import Pass

Item = TypeVar("Item")
_WORKLOAD_HELP = (
    "A built-in model such as resnet50, 'models', 'hard', or anything else that `faltung layers` reads."
)
_file = functools.partial(Option, metavar="FILE", dir_okay=False, show_default=False)


@dataclass(frozen=True)
class OptionalWorkloads(Workloads, OptionGroup):
    workloads: Annotated[
        list[str] | None, Argument(metavar="WORKLOAD", help=_WORKLOAD_HELP, show_default=False)
    ] = None  # type: ignore[assignment]


def _with_progress(items: Iterable[Item], total: int | None = None) -> Iterable[Item]:
    errors = console(stderr=True)
    # Redrawing on a thread of its own would disturb the timing.
    return track(
        items,
        "Racing",
        total,
        auto_refresh=False,
        console=errors,
        transient=True,
        disable=not errors.is_terminal,
    )


@contextlib.contextmanager
def _users_files() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        fail(f"{error.filename}: {error.strerror}")
    except ValueError as error:
        fail(error)


def _ceilings(contest: "Contest", layer: Layer) -> "Ceilings":
    from faltung.bench import ceilings
    from faltung.bench.layers import dtype_of

    tf32 = layer.tf32 if isinstance(layer, RecordedLayer) else None
    policy = contest.policy if tf32 is None else replace(contest.policy, tf32=tf32)
    own = replace(contest, dtype=dtype_of(layer, contest.dtype), policy=policy)
    return ceilings.measure(own.device, own.dtype, own.tf32)


def _race(
    contest: "Contest",
    layers: list[Layer],
    passes: "tuple[Pass, ...] | None",
    journal: Journal,
    notices: list[str],
) -> Report:
    from faltung.bench import race, schedule
    from faltung.bench.contest import jobs_of, report_of, unfinished
    from faltung.selection.failures import DeviceFault

    jobs = jobs_of(contest, layers, passes)
    left = unfinished(jobs, journal)
    if kept := len({job.key for job in jobs}) - len(left):
        note(f"Resuming: {kept} passes are measured already.")
    limits = {layer: _ceilings(contest, layer) for layer in layers}
    try:
        for _ in _with_progress(schedule.run(left, journal, race.prepare, race.measure), len(left)):
            pass
    except DeviceFault as fault:
        note(f"Stopped early: {fault}", "red")
    if seconds := phase_seconds(journal.records.get(job.key, {}) for job in left):
        note(f"Wall time: {seconds}.", "dim")
    costliest = max(layers, key=lambda layer: layer.count * layer.flops)
    return report_of(jobs, journal, limits[costliest], notices, limits.__getitem__)


def bench(
    workloads: OptionalWorkloads,
    setup: Setup,
    flags: PolicyFlags,
    post_ops: Annotated[
        bool, Option("--post-ops", help="Race the forward pass with a fused bias, sum and ReLU.")
    ] = False,
    pooling: Annotated[
        bool, Option("--pooling", help="Race pooling gradients, in place of a workload.")
    ] = False,
    results: Annotated[
        Path | None, _file(help="Append measurements to this JSON-lines file, and resume from it.")
    ] = None,
    report: Annotated[Path | None, _file(help="Write one self-contained HTML page.")] = None,
    as_json: Json = False,
) -> None:
    """Time Faltung beside PyTorch, and check every result.

    With --dtype int8 the rival is Faltung's own floating-point forward pass.
    Exits with 1 if a result is wrong, or if nothing could be measured.
    """
    if pooling and (workloads.workloads or workloads.batch or post_ops or setup.passes):
        fail("--pooling has its own cases, so it takes no workload, --batch, --passes or --post-ops")
    if not pooling and not workloads.workloads:
        fail("name a workload, such as resnet50, or give --pooling")
    policy, target = flags.tuning_policy(), setup.target()
    layers = [] if pooling else workloads.layers(target.placement(forward_only=post_ops))
    layers = setup.over_records(layers, policy)
    with _users_files():
        inputs = [Path(name).resolve() for name in (*(workloads.workloads or ()), results) if name]
        if report and report.resolve() in inputs:
            fail(f"--report would overwrite {report}, which this run reads")
        journal = Journal(results)
        for path in filter(None, (results, report)):
            path.open("a").close()  # fail now rather than after the run
    if (post_ops or pooling) and not target.dtype.is_floating_point:
        fail("--post-ops and --pooling need a floating-point --dtype, not int8")
    if post_ops and setup.passes and target.passes != ("forward",):
        fail(f"--post-ops races only the forward pass, but --passes is {setup.passes!r}")

    from faltung.bench.contest import Contest
    from faltung.bench.pooling_report import pooling_report
    from faltung.bench.report import render
    from faltung.bench.shrinking import shrunk
    from faltung.calls.state import resolve
    from faltung.devices import describe

    contest = Contest(describe(target.device), target.dtype, target.layout, resolve(policy), post_ops)
    notices: list[str] = []
    if pooling:
        found = pooling_report(contest, journal, _with_progress)
    else:
        if not contest.device.is_gpu and workloads.batch is None:
            layers, notice = shrunk(layers)
            notices.append(notice)
            note(notice)
        found = _race(contest, layers, target.passes if setup.passes else None, journal, notices)
    (print_json if as_json else print_report)(found)
    if report:
        with _users_files():
            report.write_text(render(found), encoding="utf-8")
        note(f"Wrote {report}")
    if not found["summaries"] or any("wrong" in row for row in found["rows"]):
        raise typer.Exit(1)
