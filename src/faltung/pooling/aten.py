"""ATen's pooling and reflection gradients, computed by Faltung's kernels with stock's results on a GPU."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from faltung.calls.layouts import looks_channels_last
from faltung.dtypes import FLOATS
from faltung.pooling import passes
from faltung.pooling.windows import Axis, Kind, Windows, adaptive, fractional, reflected, regular
from faltung.problem import Ints


class InvalidCall(Exception):
    """Arguments that PyTorch rejects. Its own kernel says why."""


def _require(condition: bool) -> None:
    if not condition:
        raise InvalidCall


def _each(values: Sequence[int], rank: int) -> Ints:
    _require(len(values) in (1, rank))
    return tuple(values) * (rank // len(values))


def _regular_axes(size: Ints, lists: Sequence[Sequence[int]], *flags: bool) -> tuple[Axis, ...]:
    kernel, stride, padding, dilation = lists
    each = [_each(values, len(size)) for values in (kernel, stride or kernel, padding, dilation)]
    axes = []
    for length, k, s, p, d in zip(size, *each, strict=True):
        _require(min(k, s, d) > 0 and 0 <= p <= k // 2)
        axes.append(regular(length, k, s, (p, p), d, *flags))
    return tuple(axes)


def _max(size: Ints, out: Ints, *arguments: Any) -> Windows:
    *lists, ceil_mode = arguments
    return Windows("max", _regular_axes(size, lists, ceil_mode))


def _avg(size: Ints, out: Ints, *arguments: Any) -> Windows:
    *lists, ceil_mode, count_include_pad, divisor = arguments
    _require(divisor != 0)
    return Windows("avg", _regular_axes(size, [*lists, [1]], ceil_mode, count_include_pad), divisor)


def _adaptive(kind: Kind) -> Callable[[Ints, Ints], Windows]:
    return lambda size, out: Windows(kind, tuple(map(adaptive, size, out)))


def _fractional(size: Ints, out: Ints, kernel: Sequence[int], output_size: Sequence[int]) -> Windows:
    _require(tuple(output_size) == out and len(kernel) == len(size))
    _require(all(0 < k <= length - n + 1 for length, n, k in zip(size, out, kernel, strict=True)))
    return Windows("max", tuple(map(fractional, size, out, kernel)))


def _reflection(size: Ints, out: Ints, padding: Sequence[int]) -> Windows:
    _require(len(padding) == 2 * len(size))
    before, after = padding[-2::-2], padding[::-2]  # ATen lists the last axis first
    _require(all(max(pair) < length for length, *pair in zip(size, before, after, strict=True)))
    return Windows("reflect", tuple(map(reflected, size, before, after)))


class Operator(NamedTuple):
    rank: int
    windows: Callable[..., Windows]  # of both spatial sizes, then the arguments that aren't tensors
    keeps_layout: bool = False  # a channels-last input gets a channels-last gradient


OPERATORS = {
    "max_pool2d_with_indices_backward": Operator(2, _max, keeps_layout=True),
    "max_pool3d_with_indices_backward": Operator(3, _max, keeps_layout=True),
    "avg_pool2d_backward": Operator(2, _avg, keeps_layout=True),
    "avg_pool3d_backward": Operator(3, _avg),
    "adaptive_max_pool2d_backward": Operator(2, _adaptive("max"), keeps_layout=True),
    "adaptive_max_pool3d_backward": Operator(3, _adaptive("max")),
    "_adaptive_avg_pool2d_backward": Operator(2, _adaptive("avg"), keeps_layout=True),
    "_adaptive_avg_pool3d_backward": Operator(3, _adaptive("avg")),
    "fractional_max_pool2d_backward": Operator(2, _fractional),
    "fractional_max_pool3d_backward": Operator(3, _fractional),
    "reflection_pad1d_backward": Operator(1, _reflection),
    "reflection_pad2d_backward": Operator(2, _reflection),
    "reflection_pad3d_backward": Operator(3, _reflection),
}


def gradient(name: str, dy: Tensor, x: Tensor, *arguments: Any) -> Tensor:
    """What `torch.ops.aten.<name>` returns for the same arguments, or `InvalidCall`."""
    rank, windows_of, keeps_layout = OPERATORS[name]
    indices = None
    if arguments and isinstance(arguments[-1], Tensor):
        indices, arguments = arguments[-1], arguments[:-1]
        _require((indices.shape, indices.dtype, indices.device) == (dy.shape, torch.int64, dy.device))
    size, out = tuple(x.shape[-rank:]), tuple(dy.shape[-rank:])
    _require(x.dim() - rank in (1, 2) and dy.shape[:-rank] == x.shape[:-rank] and min(size + out) > 0)
    _require((dy.dtype, dy.device) == (x.dtype, x.device))
    windows = windows_of(size, out, *arguments)
    _require(windows.output_size == out)
    _require(x.dtype in FLOATS or (x.is_complex() and windows.kind == "reflect"))

    if x.dim() == rank + 1:
        # Without a batch, only 3D max pooling keeps the channels last.
        keeps_layout = (
            keeps_layout and rank == 3 and x[None].is_contiguous(memory_format=torch.channels_last_3d)
        )
        dx = torch.empty_like(x) if keeps_layout and not x.is_contiguous() else x.new_empty(x.shape)
        _write(windows, dy[None], None if indices is None else indices[None], dx[None])
    else:
        dx = passes.new_result(dy, size, keeps_layout and looks_channels_last(x.shape, x.stride()))
        _write(windows, dy, indices, dx)
    return dx


def _write(windows: Windows, dy: Tensor, indices: Tensor | None, dx: Tensor) -> None:
    if dx.is_complex():
        passes.write_gradient(windows, dy.real, None, dx.real)
        passes.write_gradient(windows, dy.imag, None, dx.imag)
    else:
        passes.write_gradient(windows, dy, indices, dx)
