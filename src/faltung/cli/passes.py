"""The passes that `tune` and `explain` go through, one by one, whatever goes wrong with some."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from faltung.cli.options import Setup
from faltung.errors import FaltungError, PlanFileError
from faltung.policy import Policy
from faltung.workloads import Layer

if TYPE_CHECKING:
    from faltung.problem import Pass, Problem

Row = dict[str, Any]
_LOOK_AHEAD = 6  # problems whose kernels compile while an earlier one is timed
_HEADROOM = 1.25
_MOST_ELEMENTS = 2**56


class LayerPass(NamedTuple):
    layer: Layer
    name: "Pass"
    problem: "Problem | None"  # None if PyTorch can't even describe tensors so large


def layer_passes(layers: Sequence[Layer], setup: Setup, policy: Policy) -> list[LayerPass]:
    """Each distinct problem once, with the first layer that has it."""
    target = setup.target()

    from faltung.bench.layers import passes_of, problems_of
    from faltung.devices import describe

    found: dict[object, LayerPass] = {}
    for layer in setup.over_records(layers, policy):
        problems = {}
        if max(map(math.prod, (layer.input_shape, layer.weight_shape, layer.output_shape))) < _MOST_ELEMENTS:
            problems = problems_of(layer, target.dtype, target.layout, describe(target.device), policy)
        for name in target.passes:
            if setup.passes or name in passes_of(layer):
                problem = problems.get(name)
                found.setdefault(problem or (layer, name), LayerPass(layer, name, problem))
    return list(found.values())


def problems_in(passes: Sequence[LayerPass]) -> "list[Problem]":
    return [each.problem for each in passes if each.problem]


def _too_big(problem: "Problem | None") -> str | None:
    from faltung.selection.measure.trial import free_memory
    from faltung.selection.text import format_bytes

    if problem is None:
        return "too big for the device, and for any other"
    need, free = problem.x.nbytes + problem.w.nbytes + problem.y.nbytes, free_memory(problem.device)
    if need * _HEADROOM <= free:
        return None
    return f"too big for the device: its tensors take {format_bytes(need)} of {format_bytes(int(free))} free"


def attempt_each(
    passes: Sequence[LayerPass], policy: Policy, work: Callable[["Problem"], Row]
) -> Iterator[Row]:
    """A row for each pass: what `work` returns, or else `skipped` or `failure` with the reason."""
    from faltung.selection import prefetch
    from faltung.selection.failures import DeviceFault, is_out_of_memory

    prefetched = 0
    for index, (layer, name, problem) in enumerate(passes):
        for coming in problems_in(passes[prefetched : index + _LOOK_AHEAD]):
            if not _too_big(coming):
                prefetch(coming, policy)
        prefetched = index + _LOOK_AHEAD
        row: Row = {"model": layer.model, "name": layer.name, "shape": layer.describe(), "pass": name}
        try:
            reason = _too_big(problem)
            row |= work(problem) if problem and not reason else {"skipped": reason}
        except (DeviceFault, PlanFileError):
            raise
        except (RuntimeError, MemoryError) as error:
            if isinstance(error, FaltungError):
                row["failure"] = str(error)
            elif is_out_of_memory(error):
                row["skipped"] = "too big for the device: it ran out of memory"
            else:
                raise
        yield row


def title(row: Row) -> str:
    return f"{row['model']} {row['name']} {row['pass']} ({row['shape']})"


def trouble(row: Row) -> str | None:
    return row.get("failure") or row.get("skipped")


def went_wrong(rows: Sequence[Row]) -> bool:
    return any("failure" in row for row in rows) or all("skipped" in row for row in rows)
