"""The algorithm `fft`: overlap-save, with one complex matrix product for each frequency."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from faltung.algorithms.base import Candidate, Runner, Unsupported
from faltung.algorithms.shared.tiled.budgets import budget_within
from faltung.algorithms.shared.tiled.correlations import Correlations, Tile
from faltung.algorithms.shared.tiled.method import BlockMethod
from faltung.algorithms.shared.tiled.runner import Tiling
from faltung.algorithms.shared.windows import copy_window
from faltung.problem import Ints, Problem

_ID = re.compile(r"fft:x(?P<ratio>2|4|8|16)-(?P<budget>\w+)")
_RATIOS = (2, 4, 8, 16)  # the length of a transform over the kernel's
# cuFFT's work area, in real signals: one complex array for lengths with small factors. We allow for two.
_WORK_AREA = 4
_FIXED_SCRATCH = 1 << 16  # a CPU's buffer for transposing, or cuFFT's rounding of a small work area


def _fast_length(least: int) -> int:
    """The first 2^a or 3 × 2^a that is even and at least `least`."""
    power = max(2, 1 << (least - 1).bit_length())
    return power // 4 * 3 if power >= 8 and power // 4 * 3 >= least else power


def _transform_size(problem: Problem, ratio: int) -> Ints:
    """An axis with one tap has no transform, and a short one has a single block."""
    correlations = Correlations(problem)
    largest = correlations.largest
    extents = correlations.reach((1,) * problem.rank, largest.taps)
    spans = correlations.reach(largest.outputs, largest.taps)
    return tuple(
        1 if extent == 1 else _fast_length(min(ratio * (extent - 1), span))
        for extent, span in zip(extents, spans, strict=True)
    )


class Fourier(BlockMethod):
    def __init__(self, problem: Problem, ratio: int) -> None:
        if problem.is_integer:
            raise Unsupported("transforms can't give exact integer sums")
        super().__init__(problem, _transform_size(problem, ratio))
        self._lengths = tuple(length for length in self.size if length > 1)
        if not self._lengths:
            raise Unsupported("each output has one tap, so there is nothing to transform")
        self.matrix_dtype = self.real_dtype.to_complex()
        self._axes = tuple(range(1, 1 + len(self._lengths)))
        self._frequencies = (*self._lengths[:-1], self._lengths[-1] // 2 + 1)
        self._scale = 1 / math.prod(self._lengths)
        stride = self.correlations.stride
        self._at_outputs: tuple[Any, ...] = (
            ...,
            *(slice(0, n * s, s) for n, s in zip(self.step, stride, strict=True)),
        )

    def need(self, tile: Tile) -> int:
        counts = self.block_counts(tile)
        signal, spectrum = math.prod(self._lengths), 2 * math.prod(self._frequencies)
        scratch = _WORK_AREA if self.problem.device.is_gpu else 0
        # Beside the three matrices: a transform's input and output, and one copy of each.
        passing = max(counts) * (2 * spectrum + (2 + scratch) * signal)
        elements = sum(counts) * spectrum + passing + math.prod(self.window_shape(tile))
        return elements * self.real_dtype.itemsize + _FIXED_SCRATCH

    def cost(self) -> float:
        """In proportion to the time: memory traffic for each block's transform, and the products."""
        tile = self.correlations.largest
        products = tile.groups * tile.filters * tile.channels * self.positions(tile)
        return math.prod(self._frequencies) * (sum(self.block_counts(tile)) + products / 100)

    def _matrices(self, blocks: Tensor, tile: Tile, conjugate: bool) -> Tensor:
        """Dense (g, rows, *columns, *size) to (frequencies × g, rows, columns)."""
        spectra = torch.fft.rfftn(blocks.view(-1, *self._lengths), dim=self._axes).movedim(0, -1)
        matrices = self.dense(spectra.conj() if conjugate else spectra, self.matrix_dtype)
        return matrices.view(math.prod(self._frequencies) * tile.groups, blocks.shape[1], -1)

    def _signals(self, matrices: Tensor, shape: Ints) -> Tensor:
        """The inverse, unscaled, as (*shape, *size)."""
        spectra = matrices.view(*self._frequencies, -1).movedim(-1, 0)
        return torch.fft.irfftn(spectra, self._lengths, self._axes, norm="forward").view(*shape, *self.size)

    def _at_taps(self, tile: Tile) -> tuple[Any, ...]:
        return (
            ...,
            *(slice(0, n * d, d) for n, d in zip(tile.taps, self.correlations.dilation, strict=True)),
        )

    def source_matrix(self, window: Tensor, tile: Tile) -> Tensor:
        return self._matrices(self.cut(window).contiguous(), tile, conjugate=False)

    def weight_matrix(self, weights: Tensor, tile: Tile) -> Tensor:
        blocks = self.empty((*weights.shape[:3], *self.size), self.real_dtype).zero_()
        blocks[self._at_taps(tile)].copy_(weights)
        return self._matrices(blocks, tile, conjugate=True)

    def outputs_of(self, matrix: Tensor, tile: Tile) -> Tensor:
        signals = self._signals(matrix, (tile.groups, tile.filters, tile.batch, *self.blocks(tile)))
        outputs, blocks = self.joined(tile)
        torch.mul(signals[self._at_outputs], self._scale, out=blocks)
        return self.cropped(outputs, tile)

    def gradient_matrix(self, gradient: Tensor, tile: Tile) -> Tensor:
        whole, pieces = self.joined(tile)
        copy_window(gradient, whole, (0,) * self.problem.rank)
        blocks = self.empty((*pieces.shape[: 3 + self.problem.rank], *self.size), self.real_dtype).zero_()
        blocks[self._at_outputs].copy_(pieces)
        return self._matrices(blocks, tile, conjugate=True)

    def weights_of(self, matrix: Tensor, tile: Tile) -> Tensor:
        return self._signals(matrix, tile[:3])[self._at_taps(tile)].mul_(self._scale)


def _tiling(problem: Problem, candidate_id: str) -> Tiling:
    match = _ID.fullmatch(candidate_id)
    if not match:
        raise Unsupported(f"{candidate_id!r} is not like fft:x2-64MiB, with a ratio of 2, 4, 8 or 16")
    return Tiling(Fourier(problem, int(match["ratio"])), match["budget"])


class Fft:
    name = "fft"

    def candidates(self, problem: Problem, limit: int | None) -> Iterator[Candidate]:
        budget = budget_within(limit, "1GiB" if problem.device.is_gpu else "256MiB")
        ratios = {_transform_size(problem, ratio): ratio for ratio in reversed(_RATIOS)}.values()
        refusals = []
        for ratio in sorted(ratios, key=lambda ratio: Fourier(problem, ratio).cost()):
            try:
                yield self.candidate(problem, f"fft:x{ratio}-{budget}")
            except Unsupported as refusal:
                refusals.append(refusal)
        if len(refusals) == len(ratios):
            raise refusals[0]

    def candidate(self, problem: Problem, candidate_id: str) -> Candidate:
        return _tiling(problem, candidate_id).candidate(candidate_id, {"fft", "spreads_nan"})

    def build(self, problem: Problem, candidate: Candidate) -> Runner:
        return _tiling(problem, candidate.id).build()


ALGORITHM = Fft()
