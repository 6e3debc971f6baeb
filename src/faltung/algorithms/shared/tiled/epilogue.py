"""The epilogue on one complete tile of sums, which is then rounded for the first and only time."""

from __future__ import annotations

from dataclasses import replace

import torch
from torch import Tensor

from faltung.algorithms.base import Extras
from faltung.algorithms.shared.finish_pass import TorchPass
from faltung.problem import Epilogue, Ints, Problem, TensorSpec


class TileEpilogue:
    def __init__(self, problem: Problem, sum_dtype: torch.dtype) -> None:
        self._problem = problem
        self._sum_dtype = torch.int32 if problem.is_integer else sum_dtype
        self._epilogue = replace(problem.epilogue, input_zero_point=False, weight_zero_point=None)
        self._only_rounds = (
            self._epilogue == Epilogue() and problem.result.dtype.is_floating_point and not problem.is_integer
        )

    def _pass(self, shape: Ints) -> TorchPass:
        sums, result = (
            TensorSpec.dense(shape, dtype) for dtype in (self._sum_dtype, self._problem.result.dtype)
        )
        return TorchPass(sums, result, self._epilogue, self._problem.device)

    def need(self, count: int) -> int:
        """The bytes that it takes for a tile of `count` outputs."""
        if self._only_rounds:
            return 0
        copies = 8 + 4 if self._problem.is_integer else self._sum_dtype.itemsize * (self._problem.groups > 1)
        return count * copies + self._pass((1, 1, count)).workspace

    def store(self, sums: Tensor, target: Tensor, box: tuple[slice, ...], extras: Extras) -> None:
        """Finish `sums`, which is (n, g, k, *outputs), into `target[box]`."""
        if self._only_rounds:
            target[box].unflatten(1, sums.shape[1:3]).copy_(sums)
            return
        if self._problem.is_integer:  # through int64, so that they wrap as int32 sums do
            sums = sums.to(torch.int64, memory_format=torch.contiguous_format).int()
        sums, channels = sums.flatten(1, 2), box[1]
        extras = extras._replace(
            bias=None if extras.bias is None else extras.bias[channels],
            scale=extras.scale[channels] if isinstance(extras.scale, Tensor) else extras.scale,
            sums=tuple(tensor[box] for tensor in extras.sums),
        )
        self._pass(tuple(sums.shape))(sums, target[box], extras)
