"""Set up the pooling kernels for tensors of given shapes and strides. None needs a workspace."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from faltung.integers import ceil_div
from faltung.launch.arguments import (
    INT32_MAX,
    Const,
    Pointer,
    divisor,
    hinted,
    hinted_strides,
    needs_wide_offsets,
)
from faltung.launch.kernel import Launch
from faltung.pooling.windows import Axis, Windows
from faltung.problem import Device, Ints, TensorSpec

THREADS = 128
MOST_UNROLLED = 9  # windows in an unrolled loop, and inputs in a cell
MOST_UNROLLED_NEIGHBOURS = 27
KEPT_LAUNCHES = 1024


def lowest(dtype: torch.dtype) -> float:
    """The maximum of a window that holds only padding."""
    return -math.inf if dtype.is_floating_point else torch.iinfo(dtype).min


def _constant(value: int) -> tuple[Const]:
    return (Const(value),)


def _often_one(value: int) -> tuple[Any, ...]:
    return _constant(1) if value == 1 else divisor(value)


def _axes(windows: Windows, compiled_in: bool = False) -> tuple[Any, ...]:
    from faltung.kernels.pooling.tiles import AxisArguments

    return tuple(
        AxisArguments(
            size=axis.size,
            windows=axis.windows,
            step=_constant(axis.step) if compiled_in else divisor(axis.step),
            extent=Const(axis.extent) if compiled_in else axis.extent,
            padding=Const(axis.padding) if compiled_in else axis.padding,
            scale=_often_one(axis.scale),
            dilation=_often_one(axis.dilation),
            low=-axis.counted[0],
            high=axis.size + axis.counted[1],
        )
        for axis in windows.axes
    )


def _is_wide(windows: Windows, *specs: TensorSpec | None) -> bool:
    """Whether an offset, a window's count or the arithmetic along an axis can pass int32."""
    largest = max(
        math.prod(axis.extent // axis.scale + 1 for axis in windows.axes),
        *(
            2 * ((a.size + abs(a.padding)) * a.scale + a.windows * a.step + a.extent + a.counted[1])
            for a in windows.axes
        ),
    )
    return largest > INT32_MAX or needs_wide_offsets(*(spec for spec in specs if spec))


def _is_last(spec: TensorSpec) -> bool:
    return spec.live_strides[1] == 1


def _launch(
    kernel: Any, device: Device, leader: TensorSpec, grid: Ints, per_thread: int, arguments: dict[str, Any]
) -> Launch:
    """Tile the channels and the points of `grid`, with threads along the adjacent elements of `leader`."""
    from faltung.kernels.pooling.tiles import Tiling

    batch, channels = leader.shape[:2]
    # Either way a thread takes several channels of one place, which share their arithmetic.
    widest = (32 if channels % 64 == 32 else 64) if _is_last(leader) else per_thread
    block_channels = min(widest, 1 << (channels - 1).bit_length())
    block_places = THREADS * per_thread // block_channels
    channel_blocks, places = ceil_div(channels, block_channels), batch * math.prod(grid)
    tiling = Tiling(
        hinted(channels, leader.dtype), divisor(channel_blocks), places, tuple(map(divisor, grid))
    )
    tile = {"tiling": tiling, "CHANNELS": block_channels, "PLACES": block_places}
    programs = channel_blocks * ceil_div(places, block_places)
    return Launch(kernel, (programs,), device, arguments | tile, num_warps=THREADS // 32)


@functools.lru_cache(KEPT_LAUNCHES)
def forward(
    windows: Windows, x: TensorSpec, y: TensorSpec, indices: TensorSpec | None, device: Device
) -> Callable[..., None]:
    """Called with x, y and any indices, which have y's strides. The windows are regular ones."""
    from faltung.kernels.pooling.forward import pool_forward

    is_max = windows.kind == "max"
    arguments = {
        "x": Pointer.to(x),
        "y": Pointer.to(y),
        "indices": indices and Pointer.to(indices),
        "x_strides": hinted_strides(x),
        "y_strides": hinted_strides(y),
        "axes": _axes(windows),
        "kernel": tuple(divisor(axis.taps) for axis in windows.axes),
        "taps": math.prod(axis.taps for axis in windows.axes),
        "divisor": None if is_max else windows.common_divisor,
        "MAX": is_max,
        "LOWEST": lowest(x.dtype),
        "WIDE": _is_wide(windows, x, y),
    }
    return _launch(pool_forward, device, x, windows.output_size, 8, arguments)


def _mirrored_copies(axis: Axis) -> int:
    """The most places in which reflection puts one position."""
    before, after = max(axis.padding, 0), max(axis.windows - axis.size - axis.padding, 0)
    if before == after == 0:
        return 1
    return 3 if before and after and before + after >= axis.size - 1 else 2


def _cell_reach(axis: Axis) -> int:
    """The windows that hold some input of a cell, which is one step long."""
    return (axis.padding + axis.step - 1) // axis.step - (axis.padding - axis.extent) // axis.step


def _has_small_cells(windows: Windows) -> bool:
    return (
        windows.kind != "reflect"
        and all(axis.scale == axis.dilation == 1 for axis in windows.axes)
        and math.prod(axis.step for axis in windows.axes) <= MOST_UNROLLED
        and math.prod(map(_cell_reach, windows.axes)) <= MOST_UNROLLED
    )


def _window_loop(reach: list[int], most_unrolled: int) -> dict[str, Any]:
    """Unrolling a short loop puts all its loads in flight at once."""
    count = math.prod(reach)
    unrolled = count <= most_unrolled
    return {
        "reach": tuple(map(_constant if unrolled else divisor, reach)),
        "window_count": count,
        "UNROLLED": count if unrolled else 0,
    }


def _dense_gradient(windows: Windows, dx: TensorSpec, device: Device, operands: dict[str, Any]) -> Launch:
    from faltung.kernels.pooling.gradient import pool_gradient

    axes, cells = windows.axes, _has_small_cells(windows)
    cell = [axis.step if cells else 1 for axis in axes]
    if windows.kind == "reflect":
        reach = [_mirrored_copies(axis) for axis in axes]
    else:
        reach = [_cell_reach(axis) if cells else axis.overlap for axis in axes]
    members, window_count = math.prod(cell), math.prod(reach)
    arguments = {
        "axes": _axes(windows, compiled_in=cells),
        "cell": tuple(map(_constant, cell)),
        **_window_loop(reach, MOST_UNROLLED),
        "divisor": windows.common_divisor if windows.kind == "avg" else None,
        "KIND": windows.kind,
        "CELLS": cells,
        "MEMBERS": members,
        "PAIRS": cell[-1] == 2 and dx.strides[-1] == 1 and dx.shape[-1] % 2 == 0,
    }
    # Sums and 8-byte indices in flight must leave registers for several programs on a multiprocessor.
    is_heavy = windows.kind == "max" and (members > 4 or (window_count > 1 and not _is_last(dx)))
    per_thread = 4 if is_heavy or dx.dtype == torch.float64 else 8
    if members == window_count == 1:
        per_thread *= 2
    grid = tuple(ceil_div(axis.size, length) for axis, length in zip(axes, cell, strict=True))
    return _launch(pool_gradient, device, dx, grid, per_thread, operands | arguments)


@functools.lru_cache(KEPT_LAUNCHES)
def gradient(
    windows: Windows, dy: TensorSpec, indices: TensorSpec | None, dx: TensorSpec, device: Device
) -> Callable[..., None]:
    """Called with dy, any indices, and dx."""
    from faltung.kernels.pooling.gradient import sparse_max_gradient

    operands = {
        "dy": Pointer.to(dy),
        "indices": indices and Pointer.to(indices),
        "dx": Pointer.to(dx),
        "dy_strides": hinted_strides(dy),
        "index_strides": indices and hinted_strides(indices),
        "dx_strides": hinted_strides(dx),
        "WIDE": _is_wide(windows, dy, indices, dx),
    }
    reach = [2 * axis.overlap - 1 for axis in windows.axes]
    if not indices or _has_small_cells(windows) or 2 * dy.numel * math.prod(reach) > dx.numel:
        return _dense_gradient(windows, dx, device, operands)
    arguments = {
        "sizes": tuple(map(divisor, windows.input_size)),
        "volume": math.prod(windows.input_size),
        **_window_loop(reach, MOST_UNROLLED_NEIGHBOURS),
    }
    launch = _launch(sparse_max_gradient, device, dy, windows.output_size, 1, operands | arguments)

    def write_winners(dy: Tensor, indices: Tensor, dx: Tensor) -> None:
        launch(dy, indices, dx.zero_())

    return write_winners
