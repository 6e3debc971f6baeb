"""Pooling as `torch.library` operators. `pooling_autograd` differentiates them.

`padding` is flat: before and after the first axis, then the second, and so on.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from faltung.pooling import passes
from faltung.pooling.windows import Kind, Windows, regular
from faltung.problem import Ints, dense_strides


def windows_of(
    kind: Kind,
    size: Sequence[int],
    kernel: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    ceil_mode: bool,
    count_include_pad: bool = False,
) -> Windows:
    axes = [
        regular(
            size[i],
            kernel[i],
            stride[i],
            (padding[2 * i], padding[2 * i + 1]),
            dilation[i],
            ceil_mode,
            count_include_pad,
        )
        for i in range(len(size))
    ]
    return Windows(kind, tuple(axes))


def index_dtype_for(size: Sequence[int]) -> torch.dtype:
    """The narrowest type for indices that only the gradient reads."""
    volume = 1
    for length in size:
        volume *= length
    return torch.int32 if volume < 2**31 else torch.int64


def _fake_result(like: Tensor, size: Ints, channels_last: bool, dtype: torch.dtype | None = None) -> Tensor:
    shape = (*like.shape[:2], *size)
    return like.new_empty_strided(shape, dense_strides(shape, channels_last), dtype=dtype)


def _gradient(windows: Windows, dy: Tensor, indices: Tensor | None, channels_last: bool) -> Tensor:
    if dy.shape[2:] != windows.output_size:
        raise ValueError(f"dy must have the output's size {windows.output_size}, not {tuple(dy.shape[2:])}")
    if indices is not None and (indices.shape, indices.device) != (dy.shape, dy.device):
        raise ValueError(
            f"indices must have dy's shape {tuple(dy.shape)} on {dy.device}, "
            f"not {tuple(indices.shape)} on {indices.device}"
        )
    dx = passes.new_result(dy, windows.input_size, channels_last)
    passes.write_gradient(windows, dy, indices, dx)
    return dx


@torch.library.custom_op("faltung::max_pool", mutates_args=())
def max_pool(
    x: Tensor,
    channels_last: bool,
    index_dtype: torch.dtype | None,
    kernel: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    ceil_mode: bool,
) -> tuple[Tensor, Tensor]:
    """Without an `index_dtype`, the second result is empty."""
    windows = windows_of("max", x.shape[2:], kernel, stride, padding, dilation, ceil_mode)
    y = passes.new_result(x, windows.output_size, channels_last)
    indices = passes.new_result(x, windows.output_size, channels_last, index_dtype) if index_dtype else None
    passes.write_forward(windows, x, y, indices)
    return y, x.new_empty(0, dtype=torch.int64) if indices is None else indices


@torch.library.custom_op("faltung::max_pool_backward", mutates_args=())
def max_pool_backward(
    dy: Tensor,
    indices: Tensor,
    size: Sequence[int],
    channels_last: bool,
    kernel: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    ceil_mode: bool,
) -> Tensor:
    windows = windows_of("max", size, kernel, stride, padding, dilation, ceil_mode)
    return _gradient(windows, dy, indices, channels_last)


@torch.library.custom_op("faltung::avg_pool", mutates_args=())
def avg_pool(
    x: Tensor,
    channels_last: bool,
    kernel: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    ceil_mode: bool,
    count_include_pad: bool,
) -> Tensor:
    windows = windows_of("avg", x.shape[2:], kernel, stride, padding, dilation, ceil_mode, count_include_pad)
    y = passes.new_result(x, windows.output_size, channels_last)
    passes.write_forward(windows, x, y, None)
    return y


@torch.library.custom_op("faltung::avg_pool_backward", mutates_args=())
def avg_pool_backward(
    dy: Tensor,
    size: Sequence[int],
    channels_last: bool,
    kernel: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    ceil_mode: bool,
    count_include_pad: bool,
) -> Tensor:
    windows = windows_of("avg", size, kernel, stride, padding, dilation, ceil_mode, count_include_pad)
    return _gradient(windows, dy, None, channels_last)


@max_pool.register_fake
def _(
    x: Tensor, channels_last: bool, index_dtype: torch.dtype | None, *geometry: Any
) -> tuple[Tensor, Tensor]:
    size = windows_of("max", x.shape[2:], *geometry).output_size
    y = _fake_result(x, size, channels_last)
    if index_dtype is None:
        return y, x.new_empty(0, dtype=torch.int64)
    return y, _fake_result(x, size, channels_last, index_dtype)


@max_pool_backward.register_fake
def _(dy: Tensor, indices: Tensor, size: Ints, channels_last: bool, *geometry: Any) -> Tensor:
    return _fake_result(dy, size, channels_last)


@avg_pool.register_fake
def _(x: Tensor, channels_last: bool, *geometry: Any) -> Tensor:
    return _fake_result(x, windows_of("avg", x.shape[2:], *geometry).output_size, channels_last)


@avg_pool_backward.register_fake
def _(dy: Tensor, size: Ints, channels_last: bool, *geometry: Any) -> Tensor:
    return _fake_result(dy, size, channels_last)


def _vmap_as_batch(operator: Any) -> Callable[..., Any]:
    """A vmap rule that folds the mapped axis into the batch."""

    def rule(info: Any, axes: tuple[Any, ...], *arguments: Any) -> tuple[Any, Any]:
        folded = list(arguments)
        for i, (value, axis) in enumerate(zip(arguments, axes, strict=True)):
            if isinstance(value, Tensor):
                mapped = (
                    value.expand(info.batch_size, *value.shape) if axis is None else value.movedim(axis, 0)
                )
                folded[i], batch = mapped.flatten(0, 1), mapped.shape[:2]
        results = operator(*folded)
        if isinstance(results, Tensor):
            return results.unflatten(0, batch), 0
        y, indices = results
        if indices.dim() == 1:  # none were asked for
            return (y.unflatten(0, batch), indices), (0, None)
        return (y.unflatten(0, batch), indices.unflatten(0, batch)), (0, 0)

    return rule


for _operator in (max_pool, max_pool_backward, avg_pool, avg_pool_backward):
    _operator.register_vmap(_vmap_as_batch(_operator))
