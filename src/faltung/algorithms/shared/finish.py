"""Apply the epilogue, and sum the bias gradient, after an algorithm that can't fuse them."""

from __future__ import annotations

import torch
from torch import Tensor

from faltung.algorithms.base import Extras, Runner
from faltung.algorithms.shared.bias_gradient import BiasGradient, bias_gradient_workspace
from faltung.algorithms.shared.finish_pass import make_pass, pass_workspace
from faltung.devices import allocator
from faltung.dtypes import HALVES
from faltung.problem import NO_EPILOGUE, ROLES, Epilogue, Problem, TensorSpec, changed


def raw_problem(problem: Problem) -> Problem:
    """The sums alone: of the epilogue, only the operands' zero points remain."""
    result, epilogue = problem.result, problem.epilogue
    dtype = torch.int32 if problem.is_integer else problem.dtype
    if dtype != result.dtype:
        result = TensorSpec.dense(result.shape, dtype, channels_last=result.live_strides[1] == 1)
    zero_points = Epilogue(
        input_zero_point=epilogue.input_zero_point, weight_zero_point=epilogue.weight_zero_point
    )
    return changed(problem, epilogue=zero_points, bias_grad=False).with_specs(
        {ROLES[problem.kind][2]: result}
    )


def _remaining(problem: Problem, inner: Problem) -> Epilogue:
    """What is left of the epilogue after `inner`, which applies either all of it or only zero points."""
    if inner.epilogue is problem.epilogue or inner.epilogue == problem.epilogue:
        return NO_EPILOGUE
    return changed(problem.epilogue, input_zero_point=False, weight_zero_point=None)


def finish_workspace(problem: Problem, partial_sums: bool = True, inner: Problem | None = None) -> int:
    """What `Finished` needs beside its inner runner, whose problem is the raw one unless given."""
    inner = inner or raw_problem(problem)
    need = 0 if inner.result == problem.result else inner.result.nbytes
    epilogue = _remaining(problem, inner)
    if not epilogue.is_empty or need:
        need += pass_workspace(inner.result, problem.result, epilogue, problem.device)
    if problem.bias_grad and not inner.bias_grad:
        need += bias_gradient_workspace(problem.output_gradient, problem.device, partial_sums)
    return need


def finish_attributes(problem: Problem) -> frozenset[str]:
    narrow = problem.dtype in HALVES
    computes = not problem.epilogue.is_empty or problem.result.dtype != problem.dtype
    return frozenset({"rounds_twice"} if narrow and computes else ())


class Finished(Runner):
    """Runs `raw_runner`, then what its problem lacks. The pass is in place where the results' specs agree."""

    def __init__(self, problem: Problem, raw_runner: Runner, partial_sums: bool = True) -> None:
        super().__init__(problem)
        inner, device = raw_runner.problem, problem.device
        raw, epilogue = inner.result, _remaining(problem, inner)
        self._write_raw = raw_runner.write
        self._allocate_raw = (
            None if raw == problem.result else allocator(raw.shape, raw.strides, raw.dtype, device)
        )
        self._pass = self._bias_gradient = None
        if self._allocate_raw or not epilogue.is_empty:
            self._pass = make_pass(raw, problem.result, epilogue, device)
        if problem.bias_grad and not inner.bias_grad:
            self._bias_gradient = BiasGradient(problem.output_gradient, device, partial_sums)
        self._hides_extras = not epilogue.is_empty or self._bias_gradient is not None

    def write(self, first: Tensor, second: Tensor, result: Tensor, extras: Extras) -> None:
        raw = self._allocate_raw() if self._allocate_raw else result
        inner_extras = extras
        if self._hides_extras:
            inner_extras = Extras(
                input_zero_point=extras.input_zero_point,
                weight_zero_point=extras.weight_zero_point,
                shared_copies=extras.shared_copies,
            )
        self._write_raw(first, second, raw, inner_extras)
        if self._pass:
            self._pass(raw, result, extras)
        if self._bias_gradient:
            assert extras.bias_grad is not None
            self._bias_gradient(first if self.problem.transposed else second, extras.bias_grad)
