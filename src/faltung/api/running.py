"""Run the public functions' passes on plain tensors, below autograd."""

from typing import Any

import torch
from torch import Tensor

from faltung.algorithms.base import Extras
from faltung.api.post_ops import Tail
from faltung.calls import state
from faltung.calls.convolution import Backward, Layer, MaybeTensor, calls, plan_forward, remember
from faltung.compat import hidden_from_dynamo
from faltung.problem import ALIGNMENT, dense_strides
from faltung.selection import Plan

Gradients = tuple[MaybeTensor, MaybeTensor, MaybeTensor]

# Without it a result could count as a view, which autograd then forbids changing in place.
_below_autograd = torch._C._AutoDispatchBelowADInplaceOrView


def signature(tensor: MaybeTensor) -> Any:
    if tensor is None:
        return None
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.get_device(), tensor.data_ptr() % ALIGNMENT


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


def run_plan(
    plan: Plan,
    layer: Layer,
    tail: Tail,
    x: Tensor,
    w: Tensor,
    bias: MaybeTensor,
    scales: MaybeTensor,
    zero_points: MaybeTensor,
    *sums: Tensor,
) -> Tensor:
    extras = Extras(
        None if bias is None else bias.contiguous(),
        None,
        tail.scale if scales is None else scales.contiguous(),
        sums,
        tuple([number for name, number in tail.steps if name == "sum"]) if sums else (),
        tail.input_zero_point,
        tail.weight_zero_point if zero_points is None else zero_points.contiguous(),
        tail.output_zero_point,
    )
    with _below_autograd():
        return plan(x, w, extras)


@hidden_from_dynamo
def run_forward(layer: Layer, tail: Tail, *tensors: Any, training: bool = False) -> Tensor:
    """The tensors are `run_plan`'s. Of the tail's scale and zero points, only their presence needs a plan."""
    x = tensors[0]
    if layer.geometry.x_shape[0] == 0:
        return empty_output(layer, tail, x)
    flags = state.followed_flags(x.dtype)
    form = (tail.out_dtype, tail.steps, tail.scale == 1, *map(bool, tail[3:]))
    key = (layer, state.active, flags, form, *map(signature, tensors))
    plan = calls.get(key)
    if plan is None or plan.provisional:
        plan = remember(key, plan_forward(resolved(layer, flags), tail, tensors, training))
    return run_plan(plan, layer, tail, *tensors)


@hidden_from_dynamo
def run_backward(layer: Layer, bias_grad: bool, dy: Tensor, x: MaybeTensor, w: MaybeTensor) -> Gradients:
    """The input's gradient if given w, the weight's if given x, and the bias's if asked."""
    if layer.geometry.x_shape[0] == 0:
        dx, dw, db = (t if t is None else t.zero_() for t in empty_gradients(layer, bias_grad, dy, x, w))
        return dx, dw, db
    flags = state.followed_flags(dy.dtype)
    key = (layer, state.active, flags, signature(dy), signature(x), signature(w), bias_grad)
    with _below_autograd():
        backward = calls.get(key)
        if backward is None or backward.provisional:
            backward = remember(key, Backward(resolved(layer, flags), dy, x, w, bias_grad))
        return backward(dy, x, w)
