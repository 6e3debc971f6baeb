"""Compare a result with float64 at sampled elements, which include the borders and the far end.

    operands = random_operands(problem)
    reference = Reference(problem, operands)
    verdict = reference.check(runner(*operands), candidate)

The bounds catch lost, doubled and misplaced terms. They leave room for every legitimate order and
precision of sums, since a false alarm costs a fast candidate for good.

TF32's own error would hide the bias of truncated operands. So Faltung's kernels, which promise to round them
to nearest, are also compared with the sums of the rounded operands, about as closely as float32 is. Other
libraries make no such promise.
"""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

import torch
from torch import Tensor

from faltung.activations import ACTIVATIONS
from faltung.algorithms.base import Candidate
from faltung.problem import ActivationStep, Problem
from faltung.selection.measure.operands import Operands, random_operands, terms_of
from faltung.selection.measure.sampling import Sums, gather, sampled_bias_sums, sampled_sums

__all__ = ["Operands", "Reference", "Verdict", "random_operands"]

# Errors allowed, as a share of a sum's scale: for plain sums, and where a transform may have been used.
# Half types leave room for partial sums that are kept in that type.
_TOLERANCES = {
    torch.float64: (2.0**-36, 2.0**-30),
    torch.float32: (2.0**-13, 2.0**-7),
    torch.float16: (2.0**-6, 2.0**-3),
    torch.bfloat16: (2.0**-4, 2.0**-2),
}
_TF32_TOLERANCES = (2.0**-7, 2.0**-4)
_ROUNDED_TOLERANCE = 2.0**-12  # truncating one operand shrinks a sum by 1.4 times this
_ROUNDING_ALGORITHMS = ("implicit_gemm", "sliding", "halo")
_MOST_DRIFT = 2.0**-4
_APPROXIMATE_FUNCTION = 2.0**-9  # hardware tanh, and GELU by way of it


class Verdict(NamedTuple):
    right: bool
    error: float | None  # the largest sampled error over the values' root mean square; None if not finite
    detail: str = ""  # where it is wrong


class _Expected(NamedTuple):
    value: Tensor
    gain: Tensor | float  # on the sums' errors
    slack: Tensor  # for the epilogue's own


class Reference:
    """The right values for one set of operands: computed once, and compared with any number of results."""

    def __init__(self, problem: Problem, operands: Operands) -> None:
        self._problem, self._operands, self._extras = problem, operands, operands.extras
        self._sums = sampled_sums(problem, operands)
        self._bias_sums = None
        if problem.bias_grad:
            self._bias_sums = sampled_bias_sums(operands.first if problem.transposed else operands.second)
        self._exact = self._finished(self._sums)

    @functools.cached_property
    def _rounded(self) -> _Expected:
        return self._finished(sampled_sums(self._problem, self._operands, to_tf32=True))

    def check(self, result: Tensor, candidate: Candidate | None = None) -> Verdict:
        """Also checks the bias gradient in the operands' extras. No candidate means any method at all."""
        transforms = candidate is None or bool(
            {"fft", "winograd"} & (candidate.attributes | candidate.unknown)
        )
        if result.is_floating_point() and result.amax().isnan():
            return Verdict(False, None, "the result holds NaN, or was not all written")
        terms = terms_of(self._problem)
        verdict = self._compare(result, self._exact, self._sum_slack(self._sums, terms, transforms))
        if verdict.right and self._problem.tf32 and _rounds_to_nearest(candidate):
            # With so tight a tolerance, the drift must cover a running sum that strays far from its end.
            share = _ROUNDED_TOLERANCE + 4 * _drift(self._problem, terms)
            closely = self._compare(result, self._rounded, share * _sizes(self._sums, 0.0))
            if not closely.right:
                return Verdict(False, verdict.error, f"{closely.detail}, as operands rounded to TF32 give")
        if verdict.right and self._bias_sums:
            sums, gradient = self._bias_sums, self._problem.output_gradient
            assert self._extras.bias_grad is not None
            slack = self._sum_slack(sums, gradient.numel // gradient.shape[1], transforms)
            of_bias = _compare("bias gradient", self._extras.bias_grad, sums, sums.value, slack, 0)
            return verdict if of_bias.right else of_bias
        return verdict

    def _sum_slack(self, sums: Sums, terms: int, transforms: bool) -> Tensor:
        problem = self._problem
        if problem.is_integer:
            return torch.zeros_like(sums.value)
        tolerance = (_TF32_TOLERANCES if problem.tf32 else _TOLERANCES[problem.dtype])[transforms]
        # A transform spreads its errors over a tile, even to elements that only padding reaches.
        return (tolerance + _drift(problem, terms)) * _sizes(sums, 2.0**-6 * transforms)

    def _compare(self, result: Tensor, expected: _Expected, sum_slack: Tensor) -> Verdict:
        slack = expected.gain * sum_slack + expected.slack
        return _compare("element", result, self._sums, expected.value, slack, self._extras.output_zero_point)

    def _finished(self, sums: Sums) -> _Expected:
        """Apply the epilogue, and follow how much it can magnify and add to the sums' errors."""
        problem, extras, where = self._problem, self._extras, sums.where
        value, channels = sums.value, where[:, 1:2]
        exact = problem.epilogue.bias in (None, torch.int32) and not (
            problem.epilogue.scale or problem.epilogue.steps
        )
        rounding = 0.0 if exact else 16 * _working_precision(problem)
        slack = rounding * value.abs()
        if extras.bias is not None:
            value = value + gather(extras.bias, channels)
        scale = gather(extras.scale, channels) if isinstance(extras.scale, Tensor) else extras.scale
        gain = scale.abs() if isinstance(scale, Tensor) else abs(scale)
        value = value * scale
        slack = slack * gain + rounding * value.abs()
        summed = zip(extras.sums, extras.sum_scales, strict=True)
        for step in problem.epilogue.steps:
            if isinstance(step, ActivationStep):
                steepest = max(1.2, abs(step.alpha) if step.name in ("leaky_relu", "elu") else 0)
                gain, slack = gain * steepest, slack * steepest
                if "relu" not in step.name:
                    slack = slack + _APPROXIMATE_FUNCTION * (value.abs().clamp(max=4) + steepest)
                value = ACTIVATIONS[step.name].value(value, step.alpha)
            else:
                tensor, factor = next(summed)
                value = value + factor * gather(tensor, where)
            slack = slack + rounding * value.abs()
        return _Expected(value, gain, slack)


def _rounds_to_nearest(candidate: Candidate | None) -> bool:
    while candidate and candidate.inner:
        candidate = candidate.inner
    return candidate is not None and candidate.algorithm in _ROUNDING_ALGORITHMS


def _drift(problem: Problem, terms: int) -> float:
    """Tensor cores truncate as they add, so a long sum drifts in proportion to its length."""
    return min(terms * _working_precision(problem) / 8, _MOST_DRIFT)


def _sizes(sums: Sums, least: float) -> Tensor:
    """What each sum's errors are in proportion to."""
    return torch.maximum(sums.scale, sums.value.abs()).clamp(min=max(_root_mean_square(sums.scale), least))


def _compare(
    what: str, result: Tensor, sums: Sums, expected: Tensor, slack: Tensor, zero_point: int
) -> Verdict:
    actual = gather(result, sums.where)
    if result.is_floating_point():
        info = torch.finfo(result.dtype)
        slack = slack + info.eps * (expected.abs() + info.tiny)
        bounds = [expected - slack, expected, expected + slack]
        least, most = info.min, info.max
    else:
        bounds = [value.round() + zero_point for value in (expected - slack, expected, expected + slack)]
        least, most = torch.iinfo(result.dtype).min, torch.iinfo(result.dtype).max
    # Clamping saturates integers, and lets a float overflow where the right value does.
    low, expected, high, actual = (value.clamp(least, most) for value in (*bounds, actual))
    error = float((actual - expected).abs().max()) / (_root_mean_square(expected) or 1.0)
    wrong = (~((low <= actual) & (actual <= high))).nonzero()
    detail = ""
    if len(wrong):
        at = int(wrong[0])
        detail = f"{what} {sums.where[at].tolist()} is {float(actual[at]):.6g}, not {float(expected[at]):.6g}"
    return Verdict(not detail, error if math.isfinite(error) else None, detail)


def _working_precision(problem: Problem) -> float:
    return torch.finfo(torch.float64 if problem.dtype == torch.float64 else torch.float32).eps


def _root_mean_square(values: Tensor) -> float:
    return float(values.square().mean().sqrt())
