"""How an algorithm turns a tile into matrices and back."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod

import torch
from torch import Tensor

from faltung.algorithms.base import Unsupported
from faltung.algorithms.shared.tiled.correlations import Correlations, Tile
from faltung.devices import allocate
from faltung.integers import ceil_div
from faltung.problem import Ints, Problem, dense_strides


class Method(ABC):
    """Per batch of matrices, outputs (K, P) = weights (K, R) @ source (R, P).

    Tiles come and go as (n, g, c, *size) and (g, k, c, *taps), in any strides. Every matrix is a fresh dense
    tensor, so the arithmetic never depends on the caller's layout or alignment.
    """

    splits_taps = False
    filters_last = False  # whether the outputs' matrix is stored as (P, K)

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self.correlations = Correlations(problem)
        self.step: Ints = (1,) * problem.rank  # a tile's outputs are a multiple of this, but for the last
        # Integers are exact in float64, far beyond the range of their int32 sums.
        wide = problem.is_integer or problem.dtype == torch.float64
        self.real_dtype = torch.float64 if wide else torch.float32
        self.matrix_dtype = self.real_dtype

    def empty(self, shape: Ints, dtype: torch.dtype) -> Tensor:
        return allocate(shape, dense_strides(shape), dtype, self.problem.device)

    def dense(self, tensor: Tensor, dtype: torch.dtype) -> Tensor:
        return self.empty(tuple(tensor.shape), dtype).copy_(tensor)

    def blocks(self, tile: Tile) -> Ints:
        return tuple(ceil_div(size, step) for size, step in zip(tile.outputs, self.step, strict=True))

    def positions(self, tile: Tile) -> int:
        return tile.batch * math.prod(self.blocks(tile))

    @abstractmethod
    def need(self, tile: Tile) -> int:
        """The most bytes held at once for this tile or a smaller one, the three matrices included."""

    @abstractmethod
    def window(self, tile: Tile) -> Tensor:
        """Room for the part of the source that the tile reads."""

    @abstractmethod
    def source_matrix(self, window: Tensor, tile: Tile) -> Tensor: ...

    @abstractmethod
    def weight_matrix(self, weights: Tensor, tile: Tile) -> Tensor: ...

    @abstractmethod
    def outputs_of(self, matrix: Tensor, tile: Tile) -> Tensor: ...

    def gradient_matrix(self, gradient: Tensor, tile: Tile) -> Tensor:
        """For `wgrad`: weights (K, R) = gradient (K, P) @ source (R, P) transposed."""
        raise Unsupported("it has no weight gradient")

    def weights_of(self, matrix: Tensor, tile: Tile) -> Tensor:
        raise Unsupported("it has no weight gradient")


class BlockMethod(Method):
    """Overlap-save: the source is cut into blocks of `size`, each of which gives `step` outputs."""

    def __init__(self, problem: Problem, size: Ints) -> None:
        super().__init__(problem)
        self.size = size
        correlations = self.correlations
        self.extent = correlations.reach((1,) * problem.rank, correlations.largest.taps)
        axes = zip(size, self.extent, correlations.stride, strict=True)
        self.step = tuple((length - extent) // stride + 1 for length, extent, stride in axes)
        self._hop = tuple(step * stride for step, stride in zip(self.step, correlations.stride, strict=True))

    def window_shape(self, tile: Tile) -> Ints:
        axes = zip(self.blocks(tile), self._hop, self.size, strict=True)
        return (
            tile.groups,
            tile.channels,
            tile.batch,
            *((count - 1) * hop + size for count, hop, size in axes),
        )

    def window(self, tile: Tile) -> Tensor:
        return self.empty(self.window_shape(tile), self.real_dtype).movedim(2, 0)

    def block_counts(self, tile: Tile) -> Ints:
        """How many blocks the source, the weights and the outputs have."""
        channels, filters, positions = tile.groups * tile.channels, tile.filters, self.positions(tile)
        return channels * positions, channels * filters, tile.groups * filters * positions

    def cut(self, window: Tensor) -> Tensor:
        """A view (g, c, n, *blocks, *size)."""
        blocks = window.movedim(0, 2)
        for axis, (size, hop) in enumerate(zip(self.size, self._hop, strict=True), 3):
            blocks = blocks.unfold(axis, size, hop)
        return blocks

    def joined(self, tile: Tile) -> tuple[Tensor, Tensor]:
        """Room for whole blocks of outputs, as (n, g, k, *outputs) and as (g, k, n, *blocks, *step)."""
        rounded = (count * step for count, step in zip(self.blocks(tile), self.step, strict=True))
        blocks = whole = self.empty((tile.groups, tile.filters, tile.batch, *rounded), self.real_dtype)
        for axis, step in enumerate(self.step, 3):
            blocks = blocks.unfold(axis, step, step)
        return whole.movedim(2, 0), blocks

    def cropped(self, outputs: Tensor, tile: Tile) -> Tensor:
        return outputs[tuple(map(slice, (*outputs.shape[:3], *tile.outputs)))]
