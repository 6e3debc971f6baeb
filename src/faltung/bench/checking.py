"""Whether a result is right, and how much memory making it took."""

import functools
import math
from collections.abc import Callable

import torch
from torch import Tensor

from faltung.problem import Problem
from faltung.selection import Plan
from faltung.selection.measure.operands import Operands, empty, flat
from faltung.selection.measure.verification import Reference

# Far above any rounding, and far below what a lost or misplaced tile does.
GROSS_ERROR = 1 / 8


class Checker:
    """Samples are compared closely with float64, and every element loosely with PyTorch's result."""

    def __init__(self, problem: Problem, operands: Operands, stock: tuple[Tensor, ...] | None) -> None:
        self._problem, self._operands, self._stock = problem, operands, stock
        self._reference = Reference(problem, operands)

    def fault(self, plan: Plan) -> str | None:
        """Run the plan once, and say what is wrong with its result."""
        self._poison()
        result = plan(*self._operands)
        verdict = self._reference.check(result, plan.candidate)
        if not verdict.right:
            return verdict.detail
        if self._stock is None or not (count := _gross_differences(result, self._stock[0])):
            return None
        return f"{count} of {result.numel()} elements differ from PyTorch's" if self._stock_is_right else None

    @functools.cached_property
    def _stock_is_right(self) -> bool:
        assert self._stock is not None
        if (bias_grad := self._operands.extras.bias_grad) is not None:
            bias_grad.copy_(self._stock[1])
        return self._reference.check(self._stock[0]).right

    def _poison(self) -> None:
        """The allocator hands this memory out next, and a right result left in it would hide gaps."""
        spec = self._problem.result
        flat(empty(spec, self._operands.first.device)).fill_(math.nan if spec.dtype.is_floating_point else 99)
        if (bias_grad := self._operands.extras.bias_grad) is not None:
            bias_grad.fill_(math.nan)


def _gross_differences(ours: Tensor, theirs: Tensor) -> int:
    wide = torch.promote_types(theirs.dtype, torch.float32)
    typical = float(torch.linalg.vector_norm(theirs, dtype=wide)) / math.sqrt(theirs.numel())
    differs = (ours - theirs).abs_() > theirs.abs().clamp_(min=typical).mul_(GROSS_ERROR)
    return int(differs.count_nonzero()) if differs.any() else 0


def peak_workspace(call: Callable[[], Tensor | tuple[Tensor, ...]], problem: Problem) -> int | None:
    """The most that a warm call requests beyond its results. Only PyTorch's own GPU allocator counts."""
    if not problem.device.is_gpu or torch.cuda.get_allocator_backend() != "native":
        return None
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    torch.cuda.reset_peak_memory_stats()
    results = call()
    kept = sum(tensor.nbytes for tensor in (results if isinstance(results, tuple) else [results]))
    return torch.cuda.memory_stats()["requested_bytes.all.peak"] - before - kept
