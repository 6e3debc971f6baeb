"""Run the public functions' passes on plain tensors, below autograd."""

from typing import Any

import torch
from torch import Tensor

from faltung.algorithms.base import Extras
from faltung.frontend import state
from faltung.frontend.planning import (
    Backward,
    Layer,
    MaybeTensor,
    calls,
    hidden_from_dynamo,
    plan_forward,
    remember,
)
from faltung.frontend.post_ops import Tail
from faltung.problem import ALIGNMENT, dense_strides

Gradients = tuple[MaybeTensor, MaybeTensor, MaybeTensor]

# Without it a result could count as a view, which autograd then forbids changing in place.
_below_autograd = torch._C._AutoDispatchBelowADInplaceOrView


def _placement(tensor: MaybeTensor) -> Any:
    return None if tensor is None else (tensor.stride(), tensor.dtype, tensor.data_ptr() % ALIGNMENT)


def resolved(layer: Layer, flags: state.Flags | None = None) -> Layer:
    return layer._replace(policy=state.resolve(layer.policy, flags))


def empty_output(layer: Layer, tail: Tail, x: Tensor, *_: Any) -> Tensor:
    shape = layer.geometry.y_shape
    return x.new_empty_strided(shape, dense_strides(shape, layer.channels_last), dtype=tail.out_dtype)


def empty_gradients(layer: Layer, bias_grad: bool, dy: Tensor, x: MaybeTensor, w: MaybeTensor) -> Gradients:
    def empty(shape: tuple[int, ...]) -> Tensor:
        return dy.new_empty_strided(shape, dense_strides(shape, layer.channels_last))

    return (
        None if w is None else empty(layer.geometry.x_shape),
        None if x is None else empty(layer.geometry.w_shape),
        dy.new_empty(dy.shape[1]) if bias_grad else None,
    )


@hidden_from_dynamo
def run_forward(
    layer: Layer,
    tail: Tail,
    x: Tensor,
    w: Tensor,
    bias: MaybeTensor,
    scales: MaybeTensor,
    zero_points: MaybeTensor,
    *sums: Tensor,
    training: bool = False,
) -> Tensor:
    if layer.geometry.x_shape[0] == 0:
        return empty_output(layer, tail, x)
    out_dtype, steps, scale, input_zero, weight_zero, output_zero = tail
    flags = state.followed_flags(x.dtype)
    # fmt: off
    key = (
        layer, state.active, flags, x.get_device(), _placement(x), _placement(w),
        None if bias is None else bias.dtype, scales is None, zero_points is None,
        out_dtype, steps, scale == 1, input_zero == 0, weight_zero == 0, output_zero == 0,
        *map(_placement, sums),
    )
    extras = Extras(
        None if bias is None else bias.contiguous(), None,
        scale if scales is None else scales.contiguous(),
        sums, tuple([number for name, number in steps if name == "sum"]) if sums else (),
        input_zero, weight_zero if zero_points is None else zero_points.contiguous(), output_zero,
    )
    # fmt: on
    with _below_autograd():
        plan = calls.get(key)
        if plan is None or plan.provisional:
            tensors = (x, w, bias, scales, zero_points, *sums)
            plan = remember(key, plan_forward(resolved(layer, flags), tail, tensors, training))
        return plan(x, w, extras)


@hidden_from_dynamo
def run_backward(layer: Layer, bias_grad: bool, dy: Tensor, x: MaybeTensor, w: MaybeTensor) -> Gradients:
    """The input's gradient if given w, the weight's if given x, and the bias's if asked."""
    if layer.geometry.x_shape[0] == 0:
        dx, dw, db = (t if t is None else t.zero_() for t in empty_gradients(layer, bias_grad, dy, x, w))
        return dx, dw, db
    flags = state.followed_flags(dy.dtype)
    key = (
        layer,
        state.active,
        flags,
        dy.get_device(),
        _placement(dy),
        _placement(x),
        _placement(w),
        bias_grad,
    )
    with _below_autograd():
        backward = calls.get(key)
        if backward is None or backward.provisional:
            backward = remember(key, Backward(resolved(layer, flags), dy, x, w, bias_grad))
        return backward(dy, x, w)
