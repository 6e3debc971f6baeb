"""The host's side of `kernels.shared.epilogue`."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from faltung.algorithms.base import Extras
from faltung.launch.arguments import Const, Pointer, Scalar, Shared
from faltung.problem import Epilogue, SumStep, TensorSpec

StridesOf = Callable[[TensorSpec], tuple[Any, ...]]


def epilogue_argument(epilogue: Epilogue, strides_of: StridesOf) -> Any:
    """`strides_of` gives a summed tensor a stride for each coordinate that the kernel passes to `finish`."""
    return _bias_alone(epilogue.bias) if epilogue.at_most_bias else _described(epilogue, strides_of)


@functools.cache
def _bias_alone(dtype: torch.dtype | None) -> Shared:
    return Shared(_described(Epilogue(dtype), lambda spec: ()))


def _described(epilogue: Epilogue, strides_of: StridesOf) -> tuple[Any, ...]:
    from faltung.kernels.shared.epilogue import EpilogueArgument

    number = Scalar(torch.float32)
    steps = tuple(
        ("sum", Pointer.to(step.tensor), strides_of(step.tensor), number if step.scaled else None)
        if isinstance(step, SumStep)
        else (step.name, Const(float(step.alpha)))
        for step in epilogue.steps
    )
    return EpilogueArgument(
        bias=Pointer(epilogue.bias, aligned=False) if epilogue.bias else None,
        scale=number if epilogue.scale == "tensor" else None,
        channel_scales=Pointer(torch.float32, aligned=False) if epilogue.scale == "channel" else None,
        steps=steps,
        step_count=Const(len(steps)),
        output_zero_point=Scalar(torch.int32) if epilogue.output_zero_point else None,
    )


def epilogue_values(epilogue: Epilogue) -> Callable[[Extras], tuple[Any, ...]]:
    """A function that picks a call's values, in the order of `epilogue_argument`'s placeholders."""
    if epilogue.at_most_bias:
        return (lambda extras: (extras.bias,)) if epilogue.bias else (lambda extras: ())
    scaled = [step.scaled for step in epilogue.sums]

    def values(extras: Extras) -> tuple[Any, ...]:
        picked: list[Any] = [extras.bias] if epilogue.bias else []
        if epilogue.scale:
            picked.append(extras.scale)
        for tensor, scale, is_scaled in zip(extras.sums, extras.sum_scales, scaled, strict=True):
            picked += (tensor, scale) if is_scaled else (tensor,)
        if epilogue.output_zero_point:
            picked.append(extras.output_zero_point)
        return tuple(picked)

    return values
