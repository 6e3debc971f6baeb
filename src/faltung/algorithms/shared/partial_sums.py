"""A weight gradient's sum, split among programs: where the parts lie, and the launch that adds them up."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from faltung.algorithms.base import Extras
from faltung.devices import allocator
from faltung.integers import ceil_div, round_up
from faltung.launch.arguments import Multiple, Pointer, divisor, needs_wide_offsets
from faltung.launch.kernel import Launch, shared
from faltung.problem import Device, Problem, TensorSpec

LONGEST_SUM = 2**16  # products that tensor cores add up before an ordinary addition takes over
_BLOCK = 32  # each split starts on a multiple of this many floats


def partial_weights(problem: Problem) -> TensorSpec:
    """How a split holds its weights. The bias gradient follows them."""
    return TensorSpec.dense(problem.w.shape, torch.float32, channels_last=True)


def split_floats(problem: Problem) -> int:
    return round_up(problem.w.numel + problem.bias_grad * problem.y.shape[1], _BLOCK)


class SplitSums:
    def __init__(self, problem: Problem, splits: int, most_splits: int) -> None:
        """The tile that adds them up suits `most_splits`, which the sizes don't change."""
        floats, self._has_bias = split_floats(problem), problem.bias_grad
        self._launch = _sum_splits(problem.w, problem.bias_grad, floats, splits, most_splits, problem.device)
        self.allocate = allocator((splits * floats,), (1,), torch.float32, problem.device)

    def add_up(self, partials: Tensor, result: Tensor, extras: Extras) -> None:
        results: tuple[Any, ...] = (result, extras.bias_grad) if self._has_bias else (result,)
        self._launch(partials, *results)


@shared
def _sum_splits(
    w: TensorSpec, bias_grad: bool, floats: int, splits: int, most_splits: int, device: Device
) -> Launch:
    from faltung.kernels.implicit_gemm.wgrad import sum_splits

    inner_first = (1, *range(len(w.shape) - 1, 1, -1))
    splits_at_once = 2 if most_splits <= 8 else 8 if most_splits <= 32 else 32
    block = 1024 // splits_at_once
    arguments = {
        "partials": Pointer(torch.float32),
        "result": Pointer(w.dtype, aligned=False),
        "bias_result": Pointer(w.dtype, aligned=False) if bias_grad else None,
        "splits": splits,
        "split_stride": Multiple(floats, 16),
        "weights": w.numel,
        "filters": w.shape[0],
        "sizes": tuple([divisor(w.shape[axis]) for axis in inner_first]),
        "strides": tuple([w.strides[axis] for axis in (*inner_first, 0)]),
        "SPLITS": splits_at_once,
        "BLOCK": block,
        "WIDE": needs_wide_offsets(w) or splits * floats >= 2**30,
    }
    return Launch(sum_splits, (ceil_div(floats, block),), device, arguments, num_warps=8)
