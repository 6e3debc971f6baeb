"""Where PyTorch's kernel won on a CPU, it takes a layer's nearby sizes as they come.

It needs nothing prepared, and planning each size would take as long as a small convolution.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from faltung.algorithms.stock import stock_kernel
from faltung.problem import TensorSpec
from faltung.selection import Plan

_CUDNN_FLAGS = (False,) * 4


def handed_to_stock(plans: Sequence[Plan]) -> Callable[[Any], Any] | None:
    """For `Planned.nearby`."""
    if not (plans and all(plan.anchor and plan.candidate.id == "torch" for plan in plans)):
        return None
    is_forward = plans[0].problem.layer_pass == "forward"
    return functools.partial(_forward, *plans) if is_forward else functools.partial(_backward, plans)


def _forward(plan: Plan, a: Any) -> Any:
    if not plan.reaches(a.x.shape):
        return None
    geometry = a.stride, a.padding, a.dilation, a.transposed, a.output_padding, a.groups
    y = stock_kernel("_convolution", False)(a.x, a.w, a.bias, *geometry, *_CUDNN_FLAGS)
    plan.count_nearby(TensorSpec.of(a.x), TensorSpec.of(y))
    return y


def _backward(plans: Sequence[Plan], a: Any) -> Any:
    if not all(plan.reaches(a.x.shape) for plan in plans):
        return None
    gradients, dy = stock_kernel("convolution_backward", False)(*a), TensorSpec.of(a.dy)
    for plan in plans:
        plan.count_nearby(TensorSpec.of(a.x if plan.problem.kind == "wgrad" else gradients[0]), dy)
    return gradients
