"""The launches of a norm's passes. They write into the caller's tensors, and can be recorded for replay."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from faltung.devices import allocator
from faltung.integers import ceil_div
from faltung.launch.arguments import Const, Pointer, Scalar, divisor, multiple
from faltung.launch.kernel import Launch
from faltung.norms.forms import BackwardForm, Form, ForwardForm, Sizes
from faltung.norms.tiling import MERGE_TILE, MERGING_WARPS, WARPS, Tile, Tiling
from faltung.problem import Device

_SCRATCH, _NUMBER = Pointer(torch.float32), Scalar(torch.float32)
# Several threads hold each sum, and any may store it. With a product fused into the first addition, their
# last bits would differ. So the kernels name their own fused multiply-adds.
_UNFUSED = {"enable_fp_fusion": False}


@functools.cache
def _vector(dtype: torch.dtype | None) -> Pointer | None:
    """Parameters are often slices of one flat buffer, at any alignment."""
    return None if dtype is None else Pointer(dtype, aligned=False)


def _scratch(count: int, device: Device) -> Callable[[], Tensor]:
    return allocator((count,), (1,), torch.float32, device)


def _run(launch: Launch, *values: Any) -> None:
    launch(*[value for value in values if value is not None])


def _activation(form: Form) -> dict[str, Any]:
    return {"ACTIVATION": form.activation, "ALPHA": float(form.alpha)}


def _walking(kernel: Any, tile: Tile, sizes: Sizes, device: Device, arguments: dict[str, Any]) -> Launch:
    from faltung.kernels.norms.tiles import Walk

    rows = sizes.rows
    positions = sizes.positions if tile.folded else rows
    walk = Walk(
        channels=multiple(sizes.channels, tile.channel_run),
        positions=multiple(positions, tile.position_run),
        rows=multiple(rows, tile.position_run),
        groups=sizes.groups,
        group_size=divisor(sizes.group_size),
        channel_tiles=divisor(ceil_div(sizes.channels, tile.channels)),
        parts=divisor(tile.parts(sizes)),
        runs=divisor(positions // tile.position_run),
        steps=tile.steps,
        CHANNELS=Const(tile.channels),
        ROWS=Const(tile.rows),
        UNROLL=Const(tile.unroll),
        RUN=Const(tile.position_run),
        FOLDED=tile.folded,
        ACROSS_BATCH=sizes.across_batch,
    )
    options = {"num_warps": WARPS, "maxnreg": tile.registers, **_UNFUSED}
    return Launch(kernel, (tile.programs(sizes),), device, arguments | {"walk": walk}, **options)


class _Moments:
    """The mean and the variance of each group, in float32."""

    def __init__(self, form: ForwardForm, sizes: Sizes, tiling: Tiling, device: Device) -> None:
        from faltung.kernels.norms.forward import merge_moments, partial_moments

        tile, per_program = tiling.reducing, MERGE_TILE // tiling.group_lanes
        arguments: dict[str, Any] = {
            "x": Pointer(form.x.dtype),
            "partials": _SCRATCH,
            "X_LAST": form.x.channels_last,
        }
        self._partial = _walking(partial_moments, tile, sizes, device, arguments)
        arguments = {
            **dict.fromkeys(("partials", "mean", "variance"), _SCRATCH),
            "statistics": sizes.statistics,
            "group_size": sizes.group_size,
            "parts": divisor(tile.parts(sizes)),
            "part_rows": tile.part_rows,
            "rows": sizes.rows,
            "STATISTICS": per_program,
            "LANES": tiling.group_lanes,
        }
        grid = (ceil_div(sizes.statistics, per_program),)
        self._merge = Launch(merge_moments, grid, device, arguments, num_warps=MERGING_WARPS, **_UNFUSED)
        self._new_partials = _scratch(2 * sizes.samples * sizes.channels * tile.parts(sizes), device)
        self._new_statistics = _scratch(sizes.statistics, device)

    def __call__(self, x: Tensor) -> tuple[Tensor, Tensor]:
        partials, mean, variance = self._new_partials(), self._new_statistics(), self._new_statistics()
        self._partial(x, partials)
        self._merge(partials, mean, variance)
        return mean, variance


class Forward:
    def __init__(self, form: ForwardForm, sizes: Sizes, tiling: Tiling, device: Device) -> None:
        from faltung.kernels.norms.forward import normalize

        self._moments = _Moments(form, sizes, tiling, device) if form.training else None
        self._updates = form.training and form.running is not None
        arguments = {
            "x": Pointer(form.x.dtype),
            "y": Pointer(form.y.dtype),
            **dict.fromkeys(("mean", "variance"), _vector(torch.float32 if form.training else form.running)),
            "weight": _vector(form.weight),
            "bias": _vector(form.bias),
            **dict.fromkeys(("saved_mean", "saved_rstd"), _vector(form.saved)),
            **dict.fromkeys(
                ("running_mean", "running_var"), _vector(form.running if self._updates else None)
            ),
            "momentum": _NUMBER if self._updates else None,
            "eps": _NUMBER,
            "X_LAST": form.x.channels_last,
            "Y_LAST": form.y.channels_last,
            **_activation(form),
        }
        self._normalize = _walking(normalize, tiling.mapping, sizes, device, arguments)

    def __call__(
        self,
        *,
        x: Tensor,
        y: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        saved_mean: Tensor | None = None,
        saved_rstd: Tensor | None = None,
        running_mean: Tensor | None = None,
        running_var: Tensor | None = None,
        momentum: float | None = None,
        eps: float,
    ) -> None:
        statistics = self._moments(x) if self._moments else (running_mean, running_var)
        update = (running_mean, running_var, momentum) if self._updates else ()
        _run(self._normalize, x, y, *statistics, weight, bias, saved_mean, saved_rstd, *update, eps)


def _merging_sums(form: BackwardForm, sizes: Sizes, tiling: Tiling, device: Device, averages: bool) -> Launch:
    from faltung.kernels.norms.backward import merge_sums

    groups, channels = MERGE_TILE // tiling.group_lanes, MERGE_TILE // tiling.channel_lanes
    sharing = sizes.sharing  # channels with one weight count as further parts of one
    group_programs = ceil_div(sizes.statistics, groups) if averages else 0
    channel_programs = ceil_div(sizes.parameters, channels) if form.dweight or form.dbias else 0
    arguments = {
        "partials": _SCRATCH,
        "weight": _vector(form.weight),
        "averages": _SCRATCH if averages else None,
        "dweight": _vector(form.dweight),
        "dbias": _vector(form.dbias),
        "samples": sizes.samples,
        "groups": divisor(sizes.groups),
        "group_size": sizes.group_size // sharing,
        "parts": divisor(tiling.reducing.parts(sizes) * sharing),
        "rows": sizes.rows * sharing,
        "group_programs": group_programs,
        "GROUP_TILE": (Const(groups), Const(tiling.group_lanes)),
        "CHANNEL_TILE": (Const(channels), Const(tiling.channel_lanes)),
    }
    return Launch(
        merge_sums,
        (group_programs + channel_programs,),
        device,
        arguments,
        num_warps=MERGING_WARPS,
        **_UNFUSED,
    )


class Backward:
    def __init__(self, form: BackwardForm, sizes: Sizes, tiling: Tiling, device: Device) -> None:
        from faltung.kernels.norms.backward import input_gradient, partial_sums

        self._form, self._averages = form, form.training and form.dx is not None
        self._reduces = bool(self._averages or form.dweight or form.dbias)
        operands = {
            "dy": Pointer(form.dy.dtype),
            "x": Pointer(form.x.dtype),
            **dict.fromkeys(("mean", "spread"), _vector(form.statistics)),
            "weight": _vector(form.weight),
            "bias": _vector(form.bias),
            "eps": _NUMBER if form.from_variance else None,
            **_activation(form),
            "DY_LAST": form.dy.channels_last,
            "X_LAST": form.x.channels_last,
        }
        if self._reduces:
            tile = tiling.reducing
            self._partial = _walking(partial_sums, tile, sizes, device, operands | {"partials": _SCRATCH})
            self._merge = _merging_sums(form, sizes, tiling, device, self._averages)
            self._new_partials = _scratch(2 * sizes.samples * sizes.channels * tile.parts(sizes), device)
            self._new_averages = _scratch(2 * sizes.statistics, device)
        if form.dx:
            arguments = {
                "dx": Pointer(form.dx.dtype),
                "averages": _SCRATCH if self._averages else None,
                "DX_LAST": form.dx.channels_last,
            }
            self._input_gradient = _walking(
                input_gradient, tiling.mapping, sizes, device, operands | arguments
            )

    def __call__(
        self,
        *,
        dy: Tensor,
        x: Tensor,
        mean: Tensor,
        spread: Tensor,
        weight: Tensor | None,
        bias: Tensor | None = None,
        dx: Tensor | None = None,
        dweight: Tensor | None = None,
        dbias: Tensor | None = None,
        eps: float | None = None,
    ) -> None:
        """`spread` is rstd or, as the form says, the variance."""
        eps = eps if self._form.from_variance else None
        averages = self._new_averages() if self._averages else None
        if self._reduces:
            partials = self._new_partials()
            _run(self._partial, dy, x, mean, spread, weight, bias, partials, eps)
            _run(self._merge, partials, weight, averages, dweight, dbias)
        if dx is not None:
            _run(self._input_gradient, dy, x, dx, mean, spread, weight, bias, averages, eps)


def pass_of(form: Form, sizes: Sizes, tiling: Tiling, device: Device) -> Callable[..., None]:
    """Making one starts its compilation."""
    if isinstance(form, ForwardForm):
        return Forward(form, sizes, tiling, device)
    return Backward(form, sizes, tiling, device)
