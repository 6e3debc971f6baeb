"""`max_pool` and `avg_pool`: check the arguments and call the operators. Dynamo traces this."""

from typing import Any

import torch
from torch import Tensor

from faltung.calls.geometry import Padding, PerAxis, padding_pairs, per_axis
from faltung.calls.layouts import looks_channels_last
from faltung.dtypes import BYTES, FLOATS
from faltung.pooling import autograd, operators


def _check_input(x: Tensor, dtypes: tuple[torch.dtype, ...]) -> None:
    if not isinstance(x, Tensor):
        raise TypeError(f"x must be a tensor, not {type(x).__name__}")
    if x.dtype not in dtypes:
        raise TypeError(f"x must have one of the dtypes {dtypes}, not {x.dtype}")
    if not 3 <= x.dim() <= 5:
        raise ValueError(
            f"x must have a batch, channels and 1 to 3 more axes, but its shape is {tuple(x.shape)}"
        )
    if any([size < 1 for size in x.shape[2:]]):
        raise ValueError(f"only the batch and the channels may be empty, but x has shape {tuple(x.shape)}")


def _geometry(
    x: Tensor, kernel: PerAxis, stride: PerAxis | None, padding: Padding, dilation: PerAxis, ceil_mode: bool
) -> tuple[Any, ...]:
    """The operators' kernel, stride, padding, dilation and ceil_mode."""
    size = tuple(x.shape[2:])
    kernel = per_axis("kernel", kernel, len(size), 1)
    stride = kernel if stride is None else per_axis("stride", stride, len(size), 1)
    dilation = per_axis("dilation", dilation, len(size), 1)
    flat: list[int] = []
    for i, pair in enumerate(padding_pairs(padding, len(size))):
        if pair is None:
            last_start = (size[i] - 1) // stride[i] * stride[i]
            total = max(last_start + (kernel[i] - 1) * dilation[i] + 1 - size[i], 0)
            pair = total // 2, total - total // 2
        flat.extend(pair)
    if any([amount < 0 for amount in flat]):
        raise ValueError(f"padding must not be negative, but is {padding!r}; slice x to crop it")
    geometry = kernel, stride, flat, dilation, bool(ceil_mode)
    output_size = operators.windows_of("max", size, *geometry).output_size
    if any([length < 1 for length in output_size]):
        raise ValueError(
            f"the output would have size {output_size}: x of shape {tuple(x.shape)} is too small for "
            f"kernel={kernel} with padding={padding!r} and dilation={dilation}"
        )
    return geometry


def max_pool(
    x: Tensor,
    kernel: PerAxis,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """The maximum of each window of x, which is (batch, channels, *size) with 1 to 3 spatial axes.

    `stride` defaults to `kernel`. `padding` is an int, an int or a (before, after) pair for each axis,
    "valid" or "same". With `return_indices`, it also returns each maximum's position among the flattened
    spatial axes, or -1 for a window that holds only padding. The gradient is the same on every run.
    """
    _check_input(x, FLOATS + BYTES)
    geometry = _geometry(x, kernel, stride, padding, dilation, ceil_mode)
    index_dtype = None
    if return_indices:
        index_dtype = torch.int64
    elif x.requires_grad and torch.is_grad_enabled():
        index_dtype = operators.index_dtype_for(x.shape[2:])
    y, indices = autograd.max_pool(x, looks_channels_last(x.shape, x.stride()), index_dtype, *geometry)
    return (y, indices) if return_indices else y


def avg_pool(
    x: Tensor,
    kernel: PerAxis,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Tensor:
    """The mean of each window of x, with `max_pool`'s geometry. The gradient is the same on every run.

    Padding counts as zeros unless `count_include_pad` is false. What `ceil_mode` adds never counts.
    """
    _check_input(x, FLOATS)
    geometry = _geometry(x, kernel, stride, padding, dilation, ceil_mode)
    channels_last = looks_channels_last(x.shape, x.stride())
    return autograd.avg_pool(x, channels_last, *geometry, bool(count_include_pad))
