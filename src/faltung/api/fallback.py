"""The public functions from PyTorch's public operations, for a release that lacks what Faltung needs."""

import torch
import torch.nn.functional as F
from torch import Tensor

from faltung import compat
from faltung.api import post_ops
from faltung.calls import state
from faltung.calls.convolution import Convolution, ForwardTensors, Gradients, MaybeTensor, Tail
from faltung.calls.geometry import Geometry
from faltung.calls.stepping_aside import leave_all_to_stock
from faltung.errors import NoCandidateError
from faltung.policy import policy_from_environment
from faltung.problem import dense_strides


def _sums(layer: Convolution, x: Tensor, w: Tensor) -> Tensor:
    """An unpadded convolution, on a padded x or, if it is transposed, with its result cropped."""
    leave_all_to_stock(layer.policy or state.enabled_policy() or policy_from_environment(), x.is_cuda)
    g: Geometry = layer.geometry
    rank = len(g.stride)
    narrow, wide = (g.x_shape, g.y_shape) if g.transposed else (g.y_shape, g.x_shape)
    pads = []
    for i in reversed(range(rank)):
        reach = (narrow[2 + i] - 1) * g.stride[i] + (g.w_shape[2 + i] - 1) * g.dilation[i] + 1
        pads += [g.padding[i], reach - wide[2 + i] - g.padding[i]]
    w, zeros = w.flip(list(range(2, 2 + rank))) if g.flip else w, [0] * rank
    x = x if g.transposed else _shifted(x, pads)
    y = torch.convolution(x, w, None, g.stride, zeros, g.dilation, g.transposed, zeros, g.groups)
    return _shifted(y, [-pad for pad in pads]) if g.transposed else y


def _shifted(tensor: Tensor, pads: list[int]) -> Tensor:
    """It pads before it crops, since a crop may reach into the other side's padding."""
    return F.pad(F.pad(tensor, [max(pad, 0) for pad in pads]), [min(pad, 0) for pad in pads])


def _laid_out(layer: Convolution, value: Tensor, dtype: torch.dtype) -> Tensor:
    strides = dense_strides(value.shape, layer.channels_last)
    return value.new_empty_strided(value.shape, strides, dtype=dtype).copy_(value)


def convolve(layer: Convolution, tail: Tail, *flat: MaybeTensor) -> Tensor:
    x, w, bias, scales, _, sums = ForwardTensors.of(flat)
    if not (x.is_floating_point() and tail.out_dtype.is_floating_point):
        raise NoCandidateError(
            f"{compat.lacking('torch')}, and PyTorch has no integer convolution of its own"
        )
    y, per_channel = _sums(layer, x, w), (-1, *[1] * (x.dim() - 2))
    y = y.to(torch.promote_types(x.dtype, torch.float32))
    y = y if bias is None else y + bias.reshape(per_channel)
    y = y * (tail.scale if scales is None else scales.reshape(per_channel))
    return _laid_out(layer, post_ops.replay(y, tail.steps, sums)[-1], tail.out_dtype)


def gradients(layer: Convolution, bias_grad: bool, dy: Tensor, x: MaybeTensor, w: MaybeTensor) -> Gradients:
    def gradient(of_x: bool, other: Tensor) -> Tensor:
        is_differentiated = torch.is_grad_enabled()
        with torch.enable_grad():
            zeros = dy.new_zeros(
                layer.geometry.x_shape if of_x else layer.geometry.w_shape, requires_grad=True
            )
            y = _sums(layer, zeros, other) if of_x else _sums(layer, other, zeros)
        return _laid_out(
            layer, torch.autograd.grad(y, zeros, dy, create_graph=is_differentiated)[0], dy.dtype
        )

    return (
        None if w is None else gradient(True, w),
        None if x is None else gradient(False, x),
        dy.sum([0, *range(2, dy.dim())]) if bias_grad else None,
    )
