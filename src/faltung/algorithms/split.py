"""The algorithm `split`: another candidate on a fraction of the batch, or on slabs of each sample.

`batch8` cuts the batch into eight. `space8` takes one sample at a time, and cuts it into eight with halos.
"""

from __future__ import annotations

import contextlib
import itertools
import re
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from faltung import algorithms
from faltung.algorithms.base import NO_EXTRAS, Candidate, Extras, Runner, Unsupported
from faltung.algorithms.shared.finish import Finished, finish_workspace
from faltung.algorithms.shared.parts import Box, InParts, Part, inner_ids, inner_names, make_part, wrapped
from faltung.integers import ceil_div
from faltung.problem import Problem, Role, TensorSpec

_ID = re.compile(r"split:(?P<along>batch|space)(?P<count>[1-9]\d{0,3}):(?P<inner>.+)")
_COUNTS = (2, 4, 8, 16, 32, 64, 128, 256, 512, 1024)
_MOST_ELEMENTS = 2**31 - 1
_ATTEMPTS = 4  # finer cuts to try after the one that should fit


def _runs(size: int, count: int) -> list[slice]:
    step = ceil_div(size, count)
    return [slice(start, min(start + step, size)) for start in range(0, size, step)]


def _slab_axis(problem: Problem, count: int) -> int:
    """The outermost axis on which slabs are thicker than their halos, or else the longest."""
    sizes = (problem.x if problem.kind == "dgrad" else problem.y).shape[2:]
    for axis, size in enumerate(sizes):
        if size >= count * ((problem.kernel[axis] - 1) * problem.dilation[axis] + 1):
            return axis
    return sizes.index(max(sizes))


def _slabs(problem: Problem, axis: int, count: int) -> Iterator[tuple[slice, slice]]:
    """Runs of x and of y. Those of the result (of y for `wgrad`) don't overlap; the others have halos."""
    x_size, y_size = problem.x.shape[2 + axis], problem.y.shape[2 + axis]
    stride, padding = problem.stride[axis], problem.padding[axis]
    reach = (problem.kernel[axis] - 1) * problem.dilation[axis]
    for run in _runs(x_size if problem.kind == "dgrad" else y_size, count):
        if problem.kind == "dgrad":
            start, last = -((reach - run.start - padding) // stride), (run.stop - 1 + padding) // stride
            x, y = run, slice(max(start, 0), min(last + 1, y_size))
        else:
            start, last = run.start * stride - padding, (run.stop - 1) * stride - padding + reach
            x, y = slice(max(start, 0), min(last + 1, x_size)), run
        if x.start >= x.stop or y.start >= y.stop:
            raise Unsupported("a slab would lie wholly in the padding")
        yield x, y


def _summed(problem: Problem) -> Problem:
    """`wgrad` as its parts add it up: dense, in float32 at least, and without the bias gradient."""
    w = problem.w
    total = TensorSpec.dense(w.shape, torch.promote_types(w.dtype, torch.float32), w.live_strides[1] == 1)
    return replace(problem, w=total, bias_grad=False)


def _parts(problem: Problem, along: str, count: int) -> list[Part]:
    if problem.kind == "wgrad":
        problem = _summed(problem)
    axis = _slab_axis(problem, count)
    slabs = list(_slabs(problem, axis, count)) if along == "space" else [None]
    samples = _runs(problem.batch, count if along == "batch" else problem.batch)
    if not 1 < len(samples) * len(slabs) <= _COUNTS[-1]:
        raise Unsupported(f"{along}{count} makes {len(samples) * len(slabs)} parts, not 2 to {_COUNTS[-1]}")
    parts = []
    for batch, slab in itertools.product(samples, slabs):
        boxes: dict[Role, Box] = {"x": (batch,), "w": (), "y": (batch,)}
        padding = list(problem.padding)
        if slab:
            x, y = slab
            boxes["x"] += (*(slice(0, size) for size in problem.x.shape[1 : 2 + axis]), x)
            boxes["y"] += (*(slice(0, size) for size in problem.y.shape[1 : 2 + axis]), y)
            padding[axis] += x.start - y.start * problem.stride[axis]
        parts.append(make_part(problem, boxes, tuple(padding), problem.groups))
    return parts


class _AddedUp(InParts):
    def write(self, first: Tensor, second: Tensor, result: Tensor, extras: Extras) -> None:
        partial = self._allocate()
        for index, (part, runner) in enumerate(self._parts):
            runner.write(first[part.boxes[0]], second[part.boxes[1]], partial if index else result, NO_EXTRAS)
            if index:
                result.add_(partial)


def _describe(problem: Problem, cut: str, inner_id: str, parts: list[Part]) -> Candidate:
    candidate = wrapped(f"split:{cut}:{inner_id}", inner_id, parts)
    # The cut that fits a limit depends on the batch.
    candidate = replace(candidate, attributes=candidate.attributes - {"batch_invariant"})
    if problem.kind != "wgrad" or candidate.workspace is None:
        return candidate
    if "rounds_twice" in candidate.attributes:
        raise Unsupported(f"{inner_id} would round each part of the sum to {problem.dtype}")
    summed = _summed(problem)
    # An unaligned result is summed in a copy, so the need is stated for one.
    unaligned = replace(problem, w=replace(problem.w, aligned=False))
    need = candidate.workspace + summed.w.nbytes + finish_workspace(unaligned, inner=summed)
    return replace(candidate, workspace=need)


def _cuts(problem: Problem, fewest: int) -> Iterator[tuple[str, int]]:
    """Ever finer cuts, from the first that has about `fewest` parts."""
    for count in _COUNTS:
        if count < 2 * problem.batch and min(count, problem.batch) >= fewest:
            yield "batch", count
    yield from (("space", count) for count in _COUNTS if count * problem.batch >= fewest)


def _fewest_parts(problem: Problem, name: str, limit: int | None) -> int:
    """An estimate, from the size of the tensors and what the algorithm's best guess needs for the whole."""
    fewest = ceil_div(max(problem.x.numel, problem.y.numel), _MOST_ELEMENTS)
    if limit:
        with contextlib.suppress(Unsupported, StopIteration):
            need = next(iter(algorithms.get(name).candidates(problem, None))).workspace
            fewest = max(fewest, ceil_div(need or 0, limit))
    return fewest


class Split:
    name = "split"

    def candidates(self, problem: Problem, limit: int | None) -> Iterator[Candidate]:
        found = False
        for name in inner_names(problem):
            for candidate in self._coarsest_that_fit(problem, name, limit):
                found = True
                yield candidate
        if not found:
            raise Unsupported("no cut along the batch or space gives parts that another algorithm can fit")

    def _coarsest_that_fit(self, problem: Problem, name: str, limit: int | None) -> list[Candidate]:
        for along, count in itertools.islice(_cuts(problem, _fewest_parts(problem, name, limit)), _ATTEMPTS):
            try:
                parts = _parts(problem, along, count)
            except Unsupported:
                continue
            if any(max(part.problem.x.numel, part.problem.y.numel) > _MOST_ELEMENTS for part in parts):
                continue
            served = []
            for inner_id in inner_ids(name, parts, None):
                with contextlib.suppress(Unsupported):
                    served.append(_describe(problem, f"{along}{count}", inner_id, parts))
            fitting = [candidate for candidate in served if _fits(candidate, limit)]
            if not served or _fits(served[0], limit):
                return fitting
        return []

    def candidate(self, problem: Problem, candidate_id: str) -> Candidate:
        along, count, inner_id = _parse(candidate_id)
        return _describe(problem, f"{along}{count}", inner_id, _parts(problem, along, count))

    def build(self, problem: Problem, candidate: Candidate) -> Runner:
        assert candidate.inner
        parts = _parts(problem, *_parse(candidate.id)[:2])
        if problem.kind == "wgrad":
            return Finished(problem, _AddedUp(_summed(problem), parts, candidate.inner))
        return InParts(problem, parts, candidate.inner)


def _fits(candidate: Candidate, limit: int | None) -> bool:
    return limit is None or (candidate.workspace is not None and candidate.workspace <= limit)


def _parse(candidate_id: str) -> tuple[str, int, str]:
    match = _ID.fullmatch(candidate_id)
    if not match:
        raise Unsupported(
            f"{candidate_id!r} is not like split:batch4:gemm:direct or split:space8:gemm:direct"
        )
    return match["along"], int(match["count"]), match["inner"]


ALGORITHM = Split()
