"""The algorithm `winograd`: F(2,3) and F(4,3) along every axis that has three taps."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from faltung.algorithms.base import Candidate, Runner, Unsupported
from faltung.algorithms.shared.tiled.budgets import budget_within
from faltung.algorithms.shared.tiled.correlations import Tile
from faltung.algorithms.shared.tiled.method import BlockMethod
from faltung.algorithms.shared.tiled.runner import Tiling
from faltung.problem import Problem

Matrix = Sequence[Sequence[float]]
_ID = re.compile(r"winograd:f(?P<outputs>[24])-(?P<budget>\w+)")


class _Transforms(NamedTuple):
    source: Matrix
    weights: Matrix
    outputs: Matrix


# From interpolation at 0, ±1 and infinity, and for F(4,3) also at ±2.
_TRANSFORMS = {
    2: _Transforms(
        source=((1, 0, -1, 0), (0, 1, 1, 0), (0, -1, 1, 0), (0, 1, 0, -1)),
        weights=((1, 0, 0), (0.5, 0.5, 0.5), (0.5, -0.5, 0.5), (0, 0, 1)),
        outputs=((1, 1, 1, 0), (0, 1, -1, -1)),
    ),
    4: _Transforms(
        source=(
            (4, 0, -5, 0, 1, 0),
            (0, -4, -4, 1, 1, 0),
            (0, 4, -4, -1, 1, 0),
            (0, -2, -1, 2, 1, 0),
            (0, 2, -1, -2, 1, 0),
            (0, 4, 0, -5, 0, 1),
        ),
        weights=(
            (1 / 4, 0, 0),
            (-1 / 6, -1 / 6, -1 / 6),
            (-1 / 6, 1 / 6, -1 / 6),
            (1 / 24, 1 / 12, 1 / 6),
            (1 / 24, -1 / 12, 1 / 6),
            (0, 0, 1),
        ),
        outputs=((1, 1, 1, 1, 1, 0), (0, 1, -1, 2, -2, 0), (0, 1, 1, 4, 4, 0), (0, 1, -1, 8, -8, 1)),
    ),
}


class MinimalFiltering(BlockMethod):
    def __init__(self, problem: Problem, outputs: int) -> None:
        if problem.kind == "wgrad":
            raise Unsupported("it has no weight gradient")
        if problem.is_integer:
            raise Unsupported("transforms can't give exact integer sums")
        if set(problem.kernel) - {1} != {3} or {*problem.stride, *problem.dilation} != {1}:
            raise Unsupported("it needs 3 taps on some axes and 1 on the others, with stride and dilation 1")
        super().__init__(problem, tuple(outputs + 2 if taps == 3 else 1 for taps in problem.kernel))
        self._transforms = _TRANSFORMS[outputs]

    def need(self, tile: Tile) -> int:
        counts = self.block_counts(tile)
        # Beside the three matrices: a block's copy, and the input and output of one axis's transform.
        elements = (sum(counts) + 3 * max(counts)) * math.prod(self.size) + math.prod(self.window_shape(tile))
        return elements * self.real_dtype.itemsize

    def _transform(self, blocks: Tensor, matrix: Matrix) -> Tensor:
        """Along each leading axis, as sums of slices: a product would need its constants on the device."""
        for axis, size in enumerate(self.size):
            if size == 1:
                continue
            terms, shape = blocks.unbind(axis), blocks.shape
            blocks = self.empty((*shape[:axis], len(matrix), *shape[axis + 1 :]), self.real_dtype)
            for row, total in zip(matrix, blocks.unbind(axis), strict=True):
                (factor, term), *others = (pair for pair in zip(row, terms, strict=True) if pair[0])
                torch.mul(term, factor, out=total)
                for factor, term in others:
                    total.add_(term, alpha=factor)
        return blocks

    def _matrices(self, blocks: Tensor, matrix: Matrix, tile: Tile) -> Tensor:
        """(g, rows, *columns, *block) to (points × g, rows, columns)."""
        rank = self.problem.rank
        leading = blocks.movedim(tuple(range(-rank, 0)), tuple(range(rank)))
        points = self._transform(self.dense(leading, self.real_dtype), matrix)
        return points.view(math.prod(self.size) * tile.groups, blocks.shape[1], -1)

    def source_matrix(self, window: Tensor, tile: Tile) -> Tensor:
        return self._matrices(self.cut(window), self._transforms.source, tile)

    def weight_matrix(self, weights: Tensor, tile: Tile) -> Tensor:
        return self._matrices(weights, self._transforms.weights, tile)

    def outputs_of(self, matrix: Tensor, tile: Tile) -> Tensor:
        rank = self.problem.rank
        points = matrix.view(*self.size, tile.groups, tile.filters, tile.batch, *self.blocks(tile))
        values = self._transform(points, self._transforms.outputs)
        outputs, blocks = self.joined(tile)
        blocks.copy_(values.movedim(tuple(range(rank)), tuple(range(-rank, 0))))
        return self.cropped(outputs, tile)


def _tiling(problem: Problem, candidate_id: str) -> Tiling:
    match = _ID.fullmatch(candidate_id)
    if not match:
        raise Unsupported(f"{candidate_id!r} is not like winograd:f2-64MiB or winograd:f4-64MiB")
    return Tiling(MinimalFiltering(problem, int(match["outputs"])), match["budget"])


class Winograd:
    name = "winograd"

    def candidates(self, problem: Problem, limit: int | None) -> Iterator[Candidate]:
        budget = budget_within(limit, "1GiB" if problem.device.is_gpu else "64MiB")
        for outputs in (4, 2):
            yield self.candidate(problem, f"winograd:f{outputs}-{budget}")

    def candidate(self, problem: Problem, candidate_id: str) -> Candidate:
        return _tiling(problem, candidate_id).candidate(candidate_id, {"winograd", "spreads_nan"})

    def build(self, problem: Problem, candidate: Candidate) -> Runner:
        return _tiling(problem, candidate.id).build()


ALGORITHM = Winograd()
