"""The public convolution functions."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from faltung.api.arguments import Arguments, autocast, check_tensor, describe_layer, prepare
from faltung.api.autograd import convolve, gradients
from faltung.api.eager import conv_eagerly
from faltung.api.post_ops import Activation, Sum
from faltung.api.zero_points import check_zero_points
from faltung.calls.geometry import Padding, PerAxis, whole
from faltung.dtypes import FLOATS
from faltung.policy import Policy


def conv(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    *,
    transposed: bool = False,
    output_padding: PerAxis = 0,
    flip: bool = False,
    scale: float | Sequence[float] | Tensor | None = None,
    post_ops: Sequence[Sum | Activation] = (),
    out_dtype: torch.dtype | None = None,
    input_zero_point: int = 0,
    weight_zero_point: int | Sequence[int] | Tensor = 0,
    output_zero_point: int = 0,
    policy: Policy | None = None,
) -> Tensor:
    """`post_ops(scale * (convolution + bias))` in 1D, 2D or 3D, by w's rank. Differentiable.

    Args:
        x: (batch, channels, *size), in any strides. If x or w is channels-last, so is the result.
        w: (filters, channels / groups, *kernel), or (channels, filters / groups, *kernel) when transposed.
        padding: An int, one for each axis, a (before, after) pair for each axis, "valid" or "same".
            Negative padding crops.
        flip: Reverse the kernel: true convolution rather than cross-correlation.
        scale: A number, or one for each output channel.
        post_ops: `Sum` and `Activation` steps, applied in order in float32.
        out_dtype: By default x's. For int8 and uint8 it is int32, or float32 with a scale, post-ops or a
            float bias. An integer output is rounded half to even, moved by its zero point and saturated.
        input_zero_point: Subtracted from an integer x. Padding stands for it.
        weight_zero_point: Subtracted from an integer w: an int, or one for each output channel.
        policy: Replaces the enabled policy for this call and its backward.
    """
    if type(weight_zero_point) is not int:
        check_zero_points(weight_zero_point, w)
    geometry = (stride, padding, dilation, groups, transposed, output_padding, flip)
    epilogue = (scale, post_ops, out_dtype, input_zero_point, weight_zero_point, output_zero_point)
    values = (x, w, bias, *geometry, *epilogue, policy)
    if not torch.compiler.is_compiling():
        return conv_eagerly(values)
    layer, tail, tensors = prepare(Arguments(*values))
    return convolve(layer, tail, *tensors)


def conv_input_grad(
    dy: Tensor,
    w: Tensor,
    input_shape: Sequence[int],
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    *,
    transposed: bool = False,
    output_padding: PerAxis = 0,
    flip: bool = False,
    policy: Policy | None = None,
) -> Tensor:
    """The gradient of `conv`'s input, whose shape is `input_shape`, from that of its output."""
    geometry = (stride, padding, dilation, groups, transposed, output_padding, flip)
    return _one_gradient(dy, "w", w, _shape("input_shape", input_shape), geometry, policy)


def conv_weight_grad(
    dy: Tensor,
    x: Tensor,
    weight_shape: Sequence[int],
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    *,
    transposed: bool = False,
    output_padding: PerAxis = 0,
    flip: bool = False,
    policy: Policy | None = None,
) -> Tensor:
    """The gradient of `conv`'s weight, whose shape is `weight_shape`, from that of its output."""
    geometry = (stride, padding, dilation, groups, transposed, output_padding, flip)
    return _one_gradient(dy, "x", x, _shape("weight_shape", weight_shape), geometry, policy)


def _shape(name: str, shape: Sequence[int]) -> Sequence[int]:
    if isinstance(shape, torch.Size):
        return shape
    if not isinstance(shape, list | tuple):
        raise TypeError(f"{name} must be a list or tuple of sizes, not {shape!r}")
    return tuple([whole(f"each size in {name}", size, 0) for size in shape])


def _one_gradient(
    dy: Tensor, name: str, other: Tensor, shape: Sequence[int], geometry: Sequence[Any], policy: Policy | None
) -> Any:
    """The gradient of the operand that has `shape`, given the other one, which is named "x" or "w"."""
    check_tensor("dy", dy)
    check_tensor(name, other, dy)
    dy, other = autocast(dy, other)
    if dy.dtype not in FLOATS or other.dtype != dy.dtype:
        raise TypeError(
            f"dy and {name} must have one floating-point dtype, not {dy.dtype} and {other.dtype}: "
            "integer convolutions are forward only"
        )
    shapes = (shape, other.shape) if name == "w" else (other.shape, shape)
    layer = describe_layer(dy, other, policy, *shapes, *geometry)
    if dy.shape != layer.geometry.y_shape:
        raise ValueError(
            f"dy must have the shape of the layer's output, {layer.geometry.y_shape}, not {tuple(dy.shape)}"
        )
    if name == "w":
        return gradients(layer, False, dy, None, other)[0]
    return gradients(layer, False, dy, other, None)[1]
