"""Whether a layer's results are channels-last: by Faltung's own rule, or as stock PyTorch has them."""

from typing import Any

import torch

from faltung import compat
from faltung.calls.geometry import Geometry
from faltung.devices import describe
from faltung.problem import Device, Ints, TensorSpec


def looks_channels_last(shape: Ints, strides: Ints) -> bool:
    """Whether the strides grow in channels-last order. Slices count, and so do the strides of unit axes."""
    if len(shape) < 3 or strides[1] == 0:
        return False
    extent = strides[1] * shape[1]
    for axis in range(len(shape) - 1, 1, -1):
        if strides[axis] < extent:
            return False
        extent = strides[axis] * shape[axis]
    if extent == strides[1] or strides[0] < extent:  # noqa: SIM103 (symbolic sizes must come out as a bool)
        return False
    return True


class _StandIn(torch.Tensor):
    """A tensor's description with no memory behind it."""

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return NotImplemented


def _stand_in(spec: TensorSpec, device: Device) -> torch.Tensor:
    return compat.make_wrapper_subclass(
        _StandIn, spec.shape, strides=spec.strides, dtype=spec.dtype, device=device.to_torch()
    )


def _ask_pytorch(geometry: Geometry, x: torch.Tensor, w: torch.Tensor) -> bool:
    """Which backend it would take, and how that backend lays out the output and the gradients."""
    stride, padding, dilation = geometry.stride, geometry.padding, geometry.dilation
    output_padding = (0,) * len(stride)
    if geometry.transposed:
        sizes = (shape[2:] for shape in (geometry.x_shape, geometry.y_shape, geometry.w_shape))
        axes = zip(*sizes, stride, padding, dilation, strict=True)
        output_padding = tuple(
            out - ((size - 1) * s + (k - 1) * d + 1 - 2 * p) for size, out, k, s, p, d in axes
        )
    if len(stride) == 1:
        stride, dilation = (1, *stride), (1, *dilation)
        padding, output_padding = (0, *padding), (0, *output_padding)
    backend = compat.select_conv_backend(
        x, w, None, stride, padding, dilation, geometry.transposed, output_padding, geometry.groups
    )
    return compat.backend_memory_format(x, w, backend) != torch.contiguous_format


def stock_is_channels_last(geometry: Geometry, x: TensorSpec, w: TensorSpec, device: Device) -> bool:
    if len(geometry.stride) == 1:
        # PyTorch runs 1D as 2D, on a contiguous copy of the input.
        x, w = (x if x.is_channels_first else TensorSpec.dense(x.shape, x.dtype)).lifted(2), w.lifted(2)
    return _ask_pytorch(geometry, _stand_in(x, device), _stand_in(w, device))


def stock_layout_of(geometry: Geometry, x: torch.Tensor, w: torch.Tensor) -> bool:
    """`stock_is_channels_last` for tensors at hand, which is quicker."""
    if x.stride(1) > x.stride(-1) > 0 and w.stride(1) > w.stride(-1) > 0:
        return False  # no backend makes channels-last of operands that aren't
    if len(geometry.stride) > 1:
        return _ask_pytorch(geometry, x, w)
    return stock_is_channels_last(geometry, TensorSpec.of(x), TensorSpec.of(w), describe(x.device))
