"""Pooling over regular windows in PyTorch's elementwise operations, for devices without the kernels.

Each step handles one tap of every window, so no two of its elements meet and the order of sums is fixed.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from faltung.pooling.launches import lowest
from faltung.pooling.windows import Axis, Windows

Index = tuple[Any, ...]


def _taps_along(axis: Axis, low: int, high: int) -> Iterator[tuple[slice, slice]]:
    """For each tap, the windows in which it falls from `low` up to `high`, and where it falls."""
    for shift in range(-axis.padding, axis.extent - axis.padding, axis.dilation):
        first = max(0, -((shift - low) // axis.step))
        last = min(axis.windows - 1, (high - 1 - shift) // axis.step)
        if first <= last:
            yield (
                slice(first, last + 1),
                slice(first * axis.step + shift, last * axis.step + shift + 1, axis.step),
            )


def _taps(windows: Windows) -> Iterator[tuple[Index, Index]]:
    for tap in itertools.product(*(_taps_along(axis, 0, axis.size) for axis in windows.axes)):
        outputs, inputs = zip(*tap, strict=True)
        yield (..., *outputs), (..., *inputs)


def _counts(windows: Windows, device: torch.device) -> Tensor:
    counts = torch.ones((), dtype=torch.int64, device=device)
    for axis in windows.axes:
        along = counts.new_zeros(axis.windows)
        for outputs, _ in _taps_along(axis, -axis.counted[0], axis.size + axis.counted[1]):
            along[outputs] += 1
        counts = counts[..., None] * along.clamp(min=1)
    return counts


def _positions(windows: Windows, like: Tensor) -> Tensor:
    size = windows.input_size
    return torch.arange(math.prod(size), dtype=like.dtype, device=like.device).view(size)


def _zero_sums(like: Tensor) -> Tensor:
    return torch.zeros_like(like, dtype=torch.promote_types(like.dtype, torch.float32))


def forward(windows: Windows, x: Tensor, y: Tensor, indices: Tensor | None) -> None:
    if windows.kind == "avg":
        sums = _zero_sums(y)
        for outputs, inputs in _taps(windows):
            sums[outputs].add_(x[inputs])
        y.copy_(sums.div_(_counts(windows, x.device)))
        return
    y.fill_(lowest(y.dtype))
    if indices is None:
        for outputs, inputs in _taps(windows):
            torch.maximum(y[outputs], x[inputs], out=y[outputs])
        return
    positions = _positions(windows, indices.fill_(-1))
    for outputs, inputs in _taps(windows):
        values, best, winners = x[inputs], y[outputs], indices[outputs]
        wins = (values > best) | values.isnan() | (winners < 0)
        torch.where(wins, values, best, out=best)
        torch.where(wins, positions[inputs], winners, out=winners)


def gradient(windows: Windows, dy: Tensor, indices: Tensor | None, dx: Tensor) -> None:
    sums = _zero_sums(dx)
    if indices is None:
        shares = dy.to(sums.dtype) / _counts(windows, dy.device)
        for outputs, inputs in _taps(windows):
            sums[inputs].add_(shares[outputs])
    else:
        positions = _positions(windows, indices)
        for outputs, inputs in _taps(windows):
            sums[inputs].add_(dy[outputs].where(indices[outputs] == positions[inputs], 0))
    dx.copy_(sums)
