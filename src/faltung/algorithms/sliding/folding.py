"""An image's few channels fill no tile, so the taps of the last axis are folded into them.

In a row of padded pixels those taps lie side by side. The folded image is a view whose positions overlap.
"""

from __future__ import annotations

import math

from torch import Tensor

from faltung.devices import allocator
from faltung.integers import ceil_div, power_of_two_from, round_up
from faltung.launch.arguments import Multiple, Pointer, divisor, needs_wide_offsets
from faltung.launch.kernel import Launch
from faltung.problem import Problem, TensorSpec

_TILE, _WIDEST_BLOCK = 4096, 256


def folds(problem: Problem) -> bool:
    if problem.kind == "dgrad" or problem.groups > 1 or problem.x.shape[1] > problem.x.vector_length:
        return False
    has_another_axis = math.prod(problem.kernel[:-1]) > 1
    return has_another_axis and problem.kernel[-1] > 1 and problem.dilation[-1] == 1


class Folding:
    def __init__(self, problem: Problem) -> None:
        x, vector = problem.x, problem.x.vector_length
        taps, step, positions = problem.kernel[-1], problem.stride[-1], problem.y.shape[-1]
        # The copy engine moves from one position to the next in whole vectors.
        self.pitch = round_up(x.shape[1], vector // math.gcd(vector, step))
        row_length = round_up(((positions - 1) * step + taps) * self.pitch, vector)
        self.rows = TensorSpec.dense((problem.batch, *x.shape[2:-1], row_length), x.dtype)
        sample, *outer, _ = self.rows.strides
        self.view = TensorSpec(
            (problem.batch, taps * self.pitch, *x.shape[2:-1], positions),
            (sample, 1, *outer, step * self.pitch),
            x.dtype,
        )


class FoldedCopy:
    def __init__(self, problem: Problem) -> None:
        from faltung.kernels.sliding.folding import pad_rows

        x, folding = problem.x, Folding(problem)
        *sizes, length = folding.rows.shape
        sample, channel, *outer, pixel = x.live_strides
        block = min(_WIDEST_BLOCK, power_of_two_from(length))
        rows, blocks = math.prod(sizes), ceil_div(length, block)
        arguments = {
            "source": Pointer(x.dtype, aligned=False),
            "target": Pointer(x.dtype),
            "sizes": tuple(map(divisor, reversed(sizes))),
            "strides": (*reversed(outer), sample),
            "rows": rows,
            "row_length": Multiple(length, x.vector_length),
            "blocks": divisor(blocks),
            "origin": -problem.padding[-1],
            "width": x.shape[-1],
            "pixel_stride": pixel,
            "channel_stride": channel,
            "CHANNELS": x.shape[1],
            "PITCH": folding.pitch,
            "ROWS": _TILE // block,
            "BLOCK": block,
            "WIDE": needs_wide_offsets(x, folding.rows),
        }
        grid = (ceil_div(rows, _TILE // block) * blocks,)
        self._launch = Launch(pad_rows, grid, problem.device, arguments, num_warps=8)
        self._allocate = allocator(folding.rows.shape, folding.rows.strides, x.dtype, problem.device)

    def __call__(self, x: Tensor) -> Tensor:
        rows = self._allocate()
        self._launch(x, rows)
        return rows
