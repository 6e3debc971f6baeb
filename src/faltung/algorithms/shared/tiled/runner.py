"""The loops over tiles. Sums stay in float32 or float64 until a tile is complete."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from faltung.algorithms.base import Candidate, Extras, Runner, Unsupported
from faltung.algorithms.shared.bias_gradient import BiasGradient, bias_gradient_workspace
from faltung.algorithms.shared.products import full_precision, multiply
from faltung.algorithms.shared.tiled.budgets import BUDGETS, fit
from faltung.algorithms.shared.tiled.correlations import Phase, Tile
from faltung.algorithms.shared.tiled.epilogue import TileEpilogue
from faltung.algorithms.shared.tiled.method import Method
from faltung.algorithms.shared.windows import copy_window
from faltung.problem import Ints

Slices = tuple[slice, ...]
_SCALARS = 1024  # bytes; PyTorch wraps the numbers that operations take in tensors


class Tiling:
    """A method with the tile that fits a budget. With `by_sample`, nothing here depends on the batch."""

    def __init__(self, method: Method, budget: str, by_sample: bool = False) -> None:
        if budget not in BUDGETS:
            raise Unsupported(f"{budget!r} is not a tile budget; they are {', '.join(BUDGETS)}")
        self.method, self.by_sample = method, by_sample
        problem, largest = method.problem, method.correlations.largest
        self.epilogue = TileEpilogue(problem, method.real_dtype)
        self.tile = fit(largest._replace(batch=1) if by_sample else largest, method, self._need, budget)
        self.workspace = self._need(self.tile)
        self.partial_sums = False
        if problem.bias_grad:
            gradient, device = problem.output_gradient, problem.device
            self.partial_sums = bias_gradient_workspace(gradient, device, True) <= BUDGETS[budget]
            self.workspace = max(self.workspace, bias_gradient_workspace(gradient, device, self.partial_sums))

    def _need(self, tile: Tile) -> int:
        method, problem = self.method, self.method.problem
        # A reversed copy of the weights, and for integers a widened one with its zero points.
        copies = method.correlations.backwards + 2 * (problem.epilogue.weight_zero_point is not None)
        weights = copies * tile.weight_count * method.real_dtype.itemsize
        return method.need(tile) + weights + self.epilogue.need(tile.output_count) + _SCALARS

    def candidate(self, candidate_id: str, attributes: set[str]) -> Candidate:
        attributes = attributes | {"deterministic"} | ({"batch_invariant"} if self.by_sample else set())
        return Candidate(candidate_id, self.workspace, frozenset(attributes), any_alignment=True)

    def build(self) -> Runner:
        return (_WeightGradient if self.method.problem.kind == "wgrad" else _Correlate)(self)


def _cuts(sizes: Sequence[int], steps: Sequence[int]) -> Iterator[Slices]:
    return itertools.product(
        *(
            [slice(start, min(start + step, size)) for start in range(0, size, step)]
            for size, step in zip(sizes, steps, strict=True)
        )
    )


def _lengths(slices: Slices) -> Ints:
    return tuple(part.stop - part.start for part in slices)


def _on_last_axes(ranges: Iterator[range]) -> tuple[Any, ...]:
    return (..., *(slice(part.start, part.stop, part.step) for part in ranges))


class _Tiled(Runner):
    """Positions are cut as (n, *outputs), reductions as (c, *taps), and filters as (g, k)."""

    def __init__(self, tiling: Tiling) -> None:
        super().__init__(tiling.method.problem)
        self._method, self._tile, self._epilogue = tiling.method, tiling.tile, tiling.epilogue
        self._correlations = tiling.method.correlations
        self._precision = full_precision(self._method.matrix_dtype, self.problem.device)
        self._sum_dtype = torch.promote_types(self._method.matrix_dtype, torch.float32)

    def _grouped(self, tensor: Tensor, axis: int = 1) -> Tensor:
        return tensor.unflatten(axis, (self.problem.groups, -1))

    def _filters(self) -> Iterator[Slices]:
        return _cuts(self._correlations.largest[:2], self._tile[:2])

    def _positions(self, phases: Sequence[Phase]) -> Iterator[Slices]:
        sizes = (self.problem.batch, *(len(phase.outputs) for phase in phases))
        return _cuts(sizes, (self._tile.batch, *self._tile.outputs))

    def _reductions(self, phases: Sequence[Phase]) -> Iterator[Slices]:
        sizes = (self._correlations.largest.channels, *(len(phase.taps) for phase in phases))
        return _cuts(sizes, (self._tile.channels, *self._tile.taps))

    def _part(self, filters: Slices, positions: Slices, reduction: Slices) -> Tile:
        (groups, count), (batch, *outputs), (channels, *taps) = map(_lengths, (filters, positions, reduction))
        return Tile(groups, count, channels, batch, tuple(outputs), tuple(taps))

    def _source_matrix(
        self,
        source: Tensor,
        phases: Sequence[Phase],
        filters: Slices,
        positions: Slices,
        reduction: Slices,
        zero_point: int = 0,
    ) -> Tensor:
        stride, dilation = self._correlations.stride, self._correlations.dilation
        axes = zip(phases, positions[1:], reduction[1:], stride, dilation, strict=True)
        origin = tuple(phase.origin + o.start * s + t.start * d for phase, o, t, s, d in axes)
        part = self._part(filters, positions, reduction)
        window = self._method.window(part)
        copy_window(source[positions[0], filters[0], reduction[0]], window, origin, zero_point)
        if zero_point:
            window.sub_(zero_point)
        return self._method.source_matrix(window, part)

    def _weight_part(self, weight: Tensor, filters: Slices, reduction: Slices) -> Tensor:
        """The view that holds these taps; where they are read backwards it has them in reverse order."""
        taps = reduction[1:]
        if self._correlations.backwards:
            taps = tuple(slice(n - t.stop, n - t.start) for n, t in zip(weight.shape[3:], taps, strict=True))
        return weight[(*filters, reduction[0], *taps)]

    def _in_order(self, weights: Tensor) -> Tensor:
        if self._correlations.backwards and math.prod(weights.shape[3:]) > 1:
            return weights.flip(tuple(range(3, weights.ndim)))
        return weights

    def _add_product(self, total: Tensor | None, left: Tensor, right: Tensor, transposed: bool) -> Tensor:
        accumulate = total is not None
        if total is None:
            batches, rows, columns = *left.shape[:2], right.shape[2]
            if transposed:
                total = self._method.empty((batches, columns, rows), self._sum_dtype).mT
            else:
                total = self._method.empty((batches, rows, columns), self._sum_dtype)
        with self._precision:
            multiply(left, right, total, accumulate)
        return total


class _Correlate(_Tiled):
    def write(self, first: Tensor, second: Tensor, result: Tensor, extras: Extras) -> None:
        source, weight = self._grouped(first), self._grouped(second, 0)
        if self.problem.kind == "dgrad":
            weight = weight.transpose(1, 2)
        for phases in itertools.product(*self._correlations.phases):
            outputs = _on_last_axes(phase.outputs for phase in phases)
            taps = weight[_on_last_axes(phase.taps for phase in phases)]
            target, *sums = (tensor[outputs] for tensor in (result, *extras.sums))
            for filters in self._filters():
                self._write_filters(source, taps, target, phases, filters, extras._replace(sums=tuple(sums)))

    def _write_filters(
        self,
        source: Tensor,
        weight: Tensor,
        target: Tensor,
        phases: Sequence[Phase],
        filters: Slices,
        extras: Extras,
    ) -> None:
        method, reductions = self._method, list(self._reductions(phases))
        kept = None  # the weights' matrix, where one serves every position
        groups, width = filters[0], self._correlations.largest.filters
        # A tile has one group or all of its groups' filters, so its channels are adjacent.
        channels = slice(groups.start * width + filters[1].start, (groups.stop - 1) * width + filters[1].stop)
        for positions in self._positions(phases):
            total = None
            for reduction in reductions:
                part = self._part(filters, positions, reduction)
                if kept is None or len(reductions) > 1:
                    kept = None
                    kept = self._weight_matrix(weight, filters, reduction, part, extras)
                matrix = self._source_matrix(
                    source, phases, filters, positions, reduction, extras.input_zero_point
                )
                total = self._add_product(total, kept, matrix, method.filters_last)
                del matrix
            if total is None:  # no tap reaches this phase
                outputs = method.empty(
                    _lengths((positions[0], *filters, *positions[1:])), method.real_dtype
                ).zero_()
            else:
                outputs = method.outputs_of(total, part)
            self._epilogue.store(outputs, target, (positions[0], channels, *positions[1:]), extras)
            del outputs

    def _weight_matrix(
        self, weight: Tensor, filters: Slices, reduction: Slices, part: Tile, extras: Extras
    ) -> Tensor:
        weights = self._in_order(self._weight_part(weight, filters, reduction))
        if self.problem.epilogue.weight_zero_point:
            zero_point = extras.weight_zero_point
            if isinstance(zero_point, Tensor):
                zero_point = self._grouped(zero_point, 0)[(*filters, *[None] * (weights.ndim - 2))]
            weights = self._method.dense(weights, self._method.real_dtype).sub_(zero_point)
        return self._method.weight_matrix(weights, part)


class _WeightGradient(_Tiled):
    def __init__(self, tiling: Tiling) -> None:
        super().__init__(tiling)
        problem = self.problem
        if problem.bias_grad:
            self._bias_gradient = BiasGradient(problem.output_gradient, problem.device, tiling.partial_sums)

    def write(self, first: Tensor, second: Tensor, result: Tensor, extras: Extras) -> None:
        source, gradient, weight = self._grouped(first), self._grouped(second), self._grouped(result, 0)
        phases = [axis[0] for axis in self._correlations.phases]
        for filters, reduction in itertools.product(self._filters(), self._reductions(phases)):
            self._weight_part(weight, filters, reduction).copy_(
                self._in_order(self._sum(source, gradient, phases, filters, reduction))
            )
        if extras.bias_grad is not None:
            self._bias_gradient(first if self.problem.transposed else second, extras.bias_grad)

    def _sum(
        self, source: Tensor, gradient: Tensor, phases: Sequence[Phase], filters: Slices, reduction: Slices
    ) -> Tensor:
        total = None
        for positions in self._positions(phases):
            part = self._part(filters, positions, reduction)
            total = self._add_product(
                total,
                self._method.gradient_matrix(gradient[(positions[0], *filters, *positions[1:])], part),
                self._source_matrix(source, phases, filters, positions, reduction).mT,
                transposed=False,
            )
        assert total is not None
        return self._method.weights_of(total, part)
