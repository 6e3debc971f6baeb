"""Random tensors in a problem's exact layouts, drawn on its device from a private generator."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from faltung.algorithms.base import Extras
from faltung.problem import Problem, TensorSpec


class Operands(NamedTuple):
    first: Tensor
    second: Tensor
    extras: Extras


def terms_of(problem: Problem) -> int:
    """About how many products one element of the result sums."""
    if problem.kind == "wgrad":
        return problem.y.numel // problem.y.shape[1]
    if problem.kind == "forward":
        return problem.group_channels * problem.taps
    return problem.group_filters * max(1, problem.taps // math.prod(problem.stride))


def operand_specs(problem: Problem) -> list[TensorSpec]:
    return [problem.first, problem.second, *(step.tensor for step in problem.epilogue.sums)]


def span_bytes(spec: TensorSpec) -> int:
    return spec.span * spec.dtype.itemsize


def flat(tensor: Tensor) -> Tensor:
    """All the memory from a tensor's first element to its last."""
    return tensor.as_strided((TensorSpec.of(tensor).span,), (1,))


def empty(spec: TensorSpec, device: torch.device) -> Tensor:
    offset = int(not spec.aligned)
    memory = torch.empty(spec.span + offset, dtype=spec.dtype, device=device)
    return memory.as_strided(spec.shape, spec.strides, offset)


def random_operands(problem: Problem, seed: int = 0) -> Operands:
    """Values sized so that the sums, the bias and the summed tensors all show in the result."""
    device, epilogue, terms = problem.device.to_torch(), problem.epilogue, terms_of(problem)
    generator = torch.Generator(device).manual_seed(seed)

    def draw(spec: TensorSpec, size: float) -> Tensor:
        # Filling the memory rather than the tensor also serves broadcast and overlapping views.
        tensor = empty(spec, device)
        if spec.dtype.is_floating_point:
            flat(tensor).normal_(0, size, generator=generator)
            if (
                problem.tf32 and spec.dtype == torch.float32
            ):  # no ties, so every way of rounding to nearest agrees
                flat(tensor).view(torch.int32).bitwise_or_(1)
        else:
            reach = math.ceil(size)
            low = -reach if spec.dtype.is_signed else 0
            flat(tensor).random_(low, low + 2 * reach, generator=generator)
        return tensor

    def per_channel(dtype: torch.dtype, size: float) -> Tensor:
        return draw(TensorSpec.dense(problem.result.shape[1:2], dtype), size)

    size = _integer_reach(problem, terms) if problem.is_integer else terms**-0.25
    first, second = draw(problem.first, size), draw(problem.second, size)
    if problem.kind == "wgrad":
        _stress_ends(second, terms)
    fields: dict[str, Any] = {
        "sums": tuple(draw(step.tensor, 8 if problem.is_integer else 1) for step in epilogue.sums),
        "sum_scales": tuple(-0.5 if step.scaled else 1.0 for step in epilogue.sums),
        "output_zero_point": 5 * epilogue.output_zero_point,
    }
    sum_size = 1.0
    if problem.is_integer:
        means = [0.0 if spec.dtype.is_signed else size for spec in (problem.first, problem.second)]
        if epilogue.input_zero_point:
            fields["input_zero_point"] = int(means[0]) + 2
            means[0] = 2
        if epilogue.weight_zero_point:
            zero_points = per_channel(torch.int32, 3) if epilogue.weight_zero_point == "channel" else -2
            fields["weight_zero_point"] = zero_points + int(means[1])
            means[1] = 2
        sum_size = math.sqrt(terms) * size * size / 2 + terms * means[0] * means[1]
    if epilogue.bias:
        fields["bias"] = per_channel(epilogue.bias, min(sum_size, 2**20))
    if epilogue.scale:
        scale = (0.75 if problem.result.dtype.is_floating_point else 24.0) / sum_size
        fields["scale"] = scale
        if epilogue.scale == "channel":
            wide = torch.float64 if problem.dtype == torch.float64 else torch.float32
            fields["scale"] = per_channel(wide, scale / 4).add_(scale)
    if problem.bias_grad:
        fields["bias_grad"] = empty(
            TensorSpec.dense(problem.output_gradient.shape[1:2], problem.w.dtype), device
        )
    return Operands(first, second, Extras(**fields))


def _integer_reach(problem: Problem, terms: int) -> int:
    """The whole range of 8 bits, unless that would overflow the sums or saturate an unscaled result."""
    if not problem.epilogue.scale and problem.result.dtype.itemsize < 4:
        return 3
    return max(3, min(128, math.isqrt(2**28 // terms)))


def _stress_ends(gradient: Tensor, terms: int) -> None:
    """Among millions of positions a lost first or last one would not show, so these two weigh more."""
    spec = TensorSpec.of(gradient)
    overlaps = spec.span < spec.numel or (spec.shape[1] > 1 and spec.strides[1] == 0)
    if terms > 16 and not overlaps:
        for end in (0, -1):
            gradient[(end, slice(None), *[end] * (gradient.dim() - 2))].mul_(math.sqrt(terms) / 2)
