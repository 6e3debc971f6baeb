"""im2col: a tile's receptive fields, copied side by side."""

from __future__ import annotations

import math

from torch import Tensor

from faltung.algorithms.shared.products import has_half_products
from faltung.algorithms.shared.tiled.correlations import Tile
from faltung.algorithms.shared.tiled.method import Method
from faltung.problem import Problem

_WIDE = 16  # channels; from here on they make better rows to copy than the image's do


class Im2col(Method):
    splits_taps = True

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        self._channels_last = self.filters_last = self.correlations.largest.channels >= _WIDE
        if has_half_products(problem.dtype, problem.device):
            self.matrix_dtype = problem.dtype

    def need(self, tile: Tile) -> int:
        reach = math.prod(self.correlations.reach(tile.outputs, tile.taps))
        source = (
            tile.groups * tile.channels * (tile.batch * reach + self.positions(tile) * math.prod(tile.taps))
        )
        operand, total = tile.weight_count, tile.output_count
        if self.problem.kind == "wgrad":
            operand, total = total, operand
        return (source + operand) * self.matrix_dtype.itemsize + total * self.real_dtype.itemsize

    def window(self, tile: Tile) -> Tensor:
        reach = self.correlations.reach(tile.outputs, tile.taps)
        if self._channels_last:
            return self.empty((tile.batch, tile.groups, *reach, tile.channels), self.matrix_dtype).movedim(
                -1, 2
            )
        return self.empty((tile.batch, tile.groups, tile.channels, *reach), self.matrix_dtype)

    def source_matrix(self, window: Tensor, tile: Tile) -> Tensor:
        batch_stride, group_stride, channel_stride, *strides = window.stride()
        stride, dilation = self.correlations.stride, self.correlations.dilation
        channels = [(tile.channels, channel_stride)]
        taps = [(n, step * d) for n, step, d in zip(tile.taps, strides, dilation, strict=True)]
        positions = [(tile.batch, batch_stride)]
        positions += [(n, step * s) for n, step, s in zip(tile.outputs, strides, stride, strict=True)]
        axes = positions + taps + channels if self._channels_last else channels + taps + positions
        shape, steps = zip((tile.groups, group_stride), *axes, strict=True)
        columns = self.dense(window.as_strided(shape, steps), self.matrix_dtype)
        if self._channels_last:
            return columns.view(tile.groups, self.positions(tile), -1).mT
        return columns.view(tile.groups, -1, self.positions(tile))

    def weight_matrix(self, weights: Tensor, tile: Tile) -> Tensor:
        ordered = weights.movedim(2, -1) if self._channels_last else weights
        return self.dense(ordered, self.matrix_dtype).view(tile.groups, tile.filters, -1)

    def outputs_of(self, matrix: Tensor, tile: Tile) -> Tensor:
        return matrix.unflatten(2, (tile.batch, *tile.outputs)).movedim(2, 0)

    def gradient_matrix(self, gradient: Tensor, tile: Tile) -> Tensor:
        if self._channels_last:
            ordered = gradient.movedim(2, -1).transpose(0, 1)
            return self.dense(ordered, self.matrix_dtype).view(tile.groups, -1, tile.filters).mT
        return self.dense(gradient.movedim(0, 2), self.matrix_dtype).view(tile.groups, tile.filters, -1)

    def weights_of(self, matrix: Tensor, tile: Tile) -> Tensor:
        if self._channels_last:
            return matrix.unflatten(2, (*tile.taps, tile.channels)).movedim(-1, 2)
        return matrix.unflatten(2, (tile.channels, *tile.taps))
