"""Refuse an integer convolution whose sums don't fit in int32, where every algorithm would let them wrap."""

import math

import torch
from torch import Tensor

from faltung import compat, recording
from faltung.algorithms.base import Extras
from faltung.algorithms.gemm.im2col import Im2col
from faltung.algorithms.shared.finish import raw_problem
from faltung.algorithms.shared.tiled.budgets import budget_within
from faltung.algorithms.shared.tiled.epilogue import TileEpilogue
from faltung.algorithms.shared.tiled.runner import Tiling
from faltung.errors import FaltungError
from faltung.integers import ceil_div
from faltung.problem import Problem
from faltung.selection.failures import is_capturing
from faltung.selection.text import describe_pass

_INT32 = torch.iinfo(torch.int32)


def _terms(problem: Problem) -> int:
    """The most products that one element of the result sums."""
    if problem.kind == "forward":
        return problem.group_channels * problem.taps
    axes = zip(problem.kernel, problem.stride, problem.dilation, strict=True)
    return problem.group_filters * math.prod(ceil_div(k * math.gcd(s, d), s) for k, s, d in axes)


def _largest_sum(problem: Problem) -> int:
    epilogue = problem.epilogue
    operands = (problem.first, epilogue.input_zero_point), (problem.w, epilogue.weight_zero_point)
    reaches = [128 if spec.dtype.is_signed and not zero_point else 255 for spec, zero_point in operands]
    return _terms(problem) * math.prod(reaches)


def needs_check(problem: Problem) -> bool:
    """An int32 bias can push any sum over, but on a GPU reading it would make every call wait."""
    if not problem.is_integer:
        return False
    has_bias_at_hand = problem.epilogue.bias == torch.int32 and not problem.device.is_gpu
    return has_bias_at_hand or _largest_sum(problem) > _INT32.max


def _reach(values: Tensor | int, zero_point: Tensor | int = 0) -> int:
    """A bound on the size of any value less any zero point."""
    (low, high), (least, most) = (
        (int(each.amin()), int(each.amax())) if isinstance(each, Tensor) else (each, each)
        for each in (values, zero_point)
    )
    return max(high - least, most - low)


class _RangeOfSums(TileEpilogue):
    """It stores nothing, and only notes whether each tile's exact sums fit."""

    def __init__(self, problem: Problem, bias: Tensor | None) -> None:
        super().__init__(problem, torch.float64)
        self._bias = bias
        self.fits = torch.ones((), dtype=torch.bool, device=problem.device.to_torch())

    def store(self, sums: Tensor, target: Tensor, box: tuple[slice, ...], extras: Extras) -> None:
        if self._bias is not None:
            sums += self._bias[box[1]].view(*sums.shape[1:3], *[1] * (sums.dim() - 3))
        self.fits &= (sums.amin() >= _INT32.min) & (sums.amax() <= _INT32.max)


class SumCheck:
    """It tries a bound from the operands' extremes, and only then computes the sums in float64."""

    def __init__(self, problem: Problem, limit: int | None) -> None:
        self._problem, self._limit = problem, limit

    def __call__(self, x: Tensor, w: Tensor, extras: Extras) -> None:
        if recording.thread.tape:
            raise recording.NotReplayable("each call checks that its sums fit in int32")
        problem = self._problem
        bias = extras.bias if problem.epilogue.bias == torch.int32 else None
        if is_capturing(problem.device):
            compat.assert_async(self._fits(x, w, bias, extras), "a convolution's sums overflow int32")
            return
        room = _INT32.max - (0 if bias is None else _reach(bias))
        if _largest_sum(problem) <= room:
            return
        if _terms(problem) * _reach(x, extras.input_zero_point) * _reach(w, extras.weight_zero_point) <= room:
            return
        if not self._fits(x, w, bias, extras):
            raise OverflowError(
                f"the sums of {describe_pass(problem)} don't fit in int32: split its channels between "
                "calls, or convolve in float64"
            )

    def _fits(self, x: Tensor, w: Tensor, bias: Tensor | None, extras: Extras) -> Tensor:
        problem, limit = raw_problem(self._problem), self._limit
        tiling = Tiling(Im2col(problem), budget_within(limit, "64MiB"))
        if limit is not None and tiling.workspace > limit + self._problem.result.nbytes:
            raise FaltungError(
                f"the sums of {describe_pass(problem)} may not fit in int32, and finding out takes "
                f"{tiling.workspace} bytes, more than workspace_limit={limit}"
            )
        tiling.epilogue = sums = _RangeOfSums(problem, bias)
        unwritten = x.new_empty(()).expand(problem.result.shape)
        with compat.no_autocast():
            tiling.build().write(x, w, unwritten, extras._replace(sums=()))
        return sums.fits
