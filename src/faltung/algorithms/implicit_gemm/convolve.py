"""The host's side of `kernels.implicit_gemm.convolve`: the forward pass and the input gradient."""

from __future__ import annotations

import functools
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from faltung.algorithms.base import Extras, Runner, Unsupported
from faltung.algorithms.implicit_gemm.config import Config
from faltung.algorithms.implicit_gemm.fields import pack_fields
from faltung.algorithms.implicit_gemm.layout import (
    collapsed,
    merged_stride,
    positions_adjacent,
    reads_inside,
    unit_or_any,
    weight_walk,
)
from faltung.algorithms.shared.epilogue import epilogue_argument, epilogue_values
from faltung.integers import ceil_div, round_up
from faltung.launch.arguments import (
    ONE,
    Const,
    Hinted,
    Multiple,
    Pointer,
    Scalar,
    Shared,
    compiled_in,
    divisor,
    hinted,
    hinted_together,
    is_short_sequence,
    needs_wide_offsets,
    vector_strides,
)
from faltung.launch.kernel import Launch
from faltung.problem import ROLES, Problem, TensorSpec, joint_stride

MOST_RESIDENT_STEPS = 9


class Walk(NamedTuple):
    """One axis as a dense convolution from the source to one phase of the target."""

    rows: int
    taps: int  # of the fullest phase
    origin: int
    step: int
    dilation: int
    phases: int
    pointwise: bool


def walks_of(problem: Problem) -> list[Walk]:
    walks = []
    for i, (k, s, p, d) in enumerate(
        zip(problem.kernel, problem.stride, problem.padding, problem.dilation, strict=True)
    ):
        size = problem.result.shape[2 + i]
        if problem.kind == "forward":
            walks.append(Walk(size, k, -p, s, d, 1, reads_inside(problem, i)))
        elif s == 1:
            pointwise = k == 1 and p == 0 and size <= problem.y.shape[2 + i]
            walks.append(Walk(size, k, p - (k - 1) * d, 1, d, 1, pointwise))
        else:
            common = math.gcd(s, d)
            walks.append(Walk(ceil_div(size, s), ceil_div(k, s // common), p // s, 1, d // common, s, False))
    return walks


def can_band(walk: Walk) -> bool:
    """Neighbouring rows must share source positions."""
    return walk.phases == 1 and walk.taps > walk.step and 1 in (walk.step, walk.dilation)


def banded(walk: Walk, band: int) -> Walk:
    if band == 1:
        return walk
    rows = ceil_div(walk.rows, band * walk.dilation) * walk.dilation
    return walk._replace(rows=rows, taps=walk.taps + (band - 1) * walk.step)


def group_widths(problem: Problem) -> tuple[int, int]:
    """A group's channels in the source and in the target."""
    return problem.first.shape[1] // problem.groups, problem.result.shape[1] // problem.groups


def channel_pitch(source: TensorSpec, channels: int, taps: int, depth: int) -> int:
    """The depth of one tap. Whole tiles keep its arithmetic scalar; a tight pitch wastes none."""
    whole = round_up(channels, depth)
    tolerated = 2 if positions_adjacent(source) else 1.1
    return whole if taps == 1 or whole <= tolerated * channels else channels


class Tiling:
    """How one configuration covers a collapsed problem."""

    def __init__(self, problem: Problem, config: Config) -> None:
        self.walks = walks_of(problem)
        self.walks[-1] = banded(self.walks[-1], config.band)
        source_width, target_width = group_widths(problem)
        self.source_channels, self.target_channels = source_width * config.pack, target_width * config.pack
        self.rows, self.taps, self.phases = problem.batch, 1, 1
        for walk in self.walks:
            self.rows *= walk.rows
            self.taps *= walk.taps
            self.phases *= walk.phases
        self.pitch = channel_pitch(problem.first, self.source_channels, self.taps, config.depth)
        self.steps = ceil_div(self.taps * self.pitch, config.depth)
        self.row_tiles = ceil_div(self.rows, config.rows)
        self.column_tiles = ceil_div(self.target_channels, config.columns // config.band)
        self.packs = problem.groups // config.pack
        weight_tiles = self.column_tiles * self.packs * self.phases
        self.row_programs = self.row_tiles
        if config.resident:
            self.row_programs = min(self.row_tiles, max(1, config.resident // weight_tiles))
        self.programs = self.row_programs * weight_tiles


def check(problem: Problem, config: Config) -> None:
    if config.band > 1 or config.resident:
        problem = collapsed(problem)
    if config.split or config.cluster or config.columns % config.band:
        raise Unsupported("only the weight gradient has splits, or bands that don't divide the tile")
    if config.band > 1 and not can_band(walks_of(problem)[-1]):
        raise Unsupported("neighbouring outputs share no inputs, so there is no band")
    if config.resident and Tiling(problem, config).steps > MOST_RESIDENT_STEPS:
        raise Unsupported("the weights are too many to be resident")
    if problem.is_integer and config.depth < 32:
        raise Unsupported("integer tiles need a depth of at least 32")
    if problem.epilogue.weight_zero_point and config.band * config.pack > 1:
        raise Unsupported("bands and packs fill the weights with zeros, not with their zero point")


def _axis_arguments(
    problem: Problem,
    walks: list[Walk],
    fields: tuple[Any, ...],
    source_strides: tuple[Hinted, ...],
    source_run: int,
) -> dict[str, Any]:
    from faltung.kernels.implicit_gemm.convolve import Axis, Phases

    source, target, kernel, dtype = problem.first, problem.result, problem.kernel, problem.w.dtype
    weight_origin, tap_strides = weight_walk(problem, problem.w.live_strides[2:])
    axes, phases = [], []
    for i, (walk, tap_stride) in enumerate(zip(walks, tap_strides, strict=True)):
        phase = None
        if walk.phases > 1:
            common = problem.dilation[i] // walk.dilation
            period = walk.phases // common
            inverse, skew = pow(walk.dilation, -1, period), problem.padding[i] % walk.phases
            phase = Phases(Const(walk.phases), Const(common), Const(inverse), skew, hinted(tap_stride, dtype))
            tap_stride *= -period
        elif problem.kind == "dgrad":
            weight_origin += (kernel[i] - 1) * tap_stride
            tap_stride = -tap_stride
        phases.append(phase or _one_phase())
        axes.append(
            Axis(
                rows=divisor(walk.rows // source_run if i == len(walks) - 1 else walk.rows),
                taps=divisor(walk.taps),
                fewer_taps=divisor(max(walk.taps - 1, 1)) if phase else None,
                kernel=kernel[i],
                origin=walk.origin,
                step=unit_or_any(walk.step) if source_run > 1 else walk.step,
                dilation=unit_or_any(walk.dilation),
                spacing=divisor(walk.dilation) if walk.dilation > 1 else None,
                field=fields[i],
                source_size=source.shape[2 + i],
                source_stride=source_strides[2 + i],
                target_size=target.shape[2 + i],
                tap_stride=hinted(tap_stride, dtype),
                pointwise=walk.pointwise,
            )
        )
    return {
        "axes": tuple(axes),
        "phases": tuple(phases),
        "weight_origin": hinted(weight_origin, dtype),
    }


def _line_stride(spec: TensorSpec) -> int | None:
    """From one line along the last axis to the next, over all samples."""
    shape, strides = spec.shape, spec.strides
    return joint_stride(zip((shape[0], *shape[2:-1]), (strides[0], *strides[2:-1]), strict=True))


class Store:
    """How the kernel addresses the target. Where rows follow its order, one division finds each position.

    It then counts through blocks: samples, or the lines that a band may overhang if channels are adjacent.
    """

    def __init__(self, problem: Problem, tiling: Tiling, band: int, in_vectors: bool) -> None:
        target, last = problem.result, tiling.walks[-1]
        self.positions_adjacent = positions_adjacent(target)
        self._by_lines = band > 1 and not self.positions_adjacent
        self.block = last.rows * band if self._by_lines else math.prod(target.shape[2:])
        self.pixels = tiling.rows * band
        fits_band = self._by_lines or (in_vectors and target.shape[-1] % band == 0)
        is_flat = tiling.phases == 1 and (band == 1 or (last.dilation == 1 and fits_band))
        joined = _line_stride if self._by_lines else merged_stride
        written = [target, *[step.tensor for step in problem.epilogue.sums]]
        self.run = int(is_flat and None not in map(joined, written))  # 0 unless it is flat
        if self.run and self.positions_adjacent and in_vectors:
            self.run = math.gcd(self.block, target.vector_length)

    def strides(self, spec: TensorSpec) -> tuple[Hinted, ...]:
        if not self.run:
            return vector_strides(spec)
        live = spec.live_strides
        if self._by_lines:
            strides = (_line_stride(spec) or 0, live[1], live[-1])
        else:
            strides = (live[0], live[1], merged_stride(spec) or 0)
        return hinted_together(strides, spec.vector_length if live[1] == 1 else self.run)


@functools.cache
def _one_phase() -> Shared:
    from faltung.kernels.implicit_gemm.convolve import Phases

    return Shared(Phases(ONE, ONE, ONE, ONE, ONE))


def _launch(problem: Problem, config: Config, rounded: str, stores_vectors: bool) -> Launch:
    from faltung.kernels.implicit_gemm.convolve import Channels, Form, Layout, convolve

    source, w, target, epilogue = problem.first, problem.w, problem.result, problem.epilogue
    tiling = Tiling(problem, config)
    walks, last = tiling.walks, tiling.walks[-1]
    along_source = positions_adjacent(source)
    in_runs = along_source and last.pointwise and last.step == source.strides[-1] == 1
    source_run = math.gcd(last.rows, source.vector_length) if in_runs else 1
    store = Store(problem, tiling, config.band, stores_vectors)
    source_strides, target_strides = vector_strides(source, source_run), store.strides(target)
    channel_run = (
        math.gcd(tiling.pitch, source.vector_length) if tiling.pitch % config.depth else config.depth
    )
    live = w.live_strides
    weight_strides = live[1::-1] if problem.kind == "forward" else live[:2]

    def side(spec: TensorSpec, stride: Hinted, weight_stride: int, span: int) -> Any:
        width = spec.shape[1] // problem.groups
        return Channels(
            size=hinted(width * config.pack, spec.dtype),
            stride=stride,
            weight_stride=hinted(weight_stride, w.dtype),
            per_group=Const(width) if config.pack > 1 else None,
            group_run=Const(math.gcd(width, span)) if config.pack > 1 else None,
        )

    form = Form(
        rank=problem.rank,
        rows=config.rows,
        columns=config.columns,
        depth=config.depth,
        band=config.band,
        resident_steps=tiling.steps if config.resident else 0,
        channel_run=channel_run,
        source_run=source_run,
        target_run=store.run,
        source_row_axis=int(along_source),
        target_row_axis=int(store.positions_adjacent),
        weight_depth_axis=int((weight_strides[0] or math.inf) <= (weight_strides[1] or math.inf)),
        columns_are_filters=problem.kind == "forward" or config.pack == 1,
        tf32=problem.tf32,
        rounds_source=problem.tf32 and ROLES[problem.kind][0] not in rounded,
        rounds_weights=problem.tf32 and "w" not in rounded,
        wide=tiling.rows * config.band >= 2**30
        or needs_wide_offsets(source, w, target, *[step.tensor for step in epilogue.sums]),
    )
    fields, guards = pack_fields(tuple([None if walk.pointwise else walk.taps for walk in walks]))
    pack_stride = config.pack * problem.group_filters * live[0] if tiling.packs > 1 else 0
    zero_point = Scalar(torch.int32)
    arguments = {
        "source": Pointer.to(source),
        "weight": Pointer.to(w),
        "target": Pointer.to(target),
        "source_zero": zero_point if epilogue.input_zero_point else None,
        "weight_zero": zero_point if epilogue.weight_zero_point == "tensor" else None,
        "weight_zeros": Pointer(torch.int32, False) if epilogue.weight_zero_point == "channel" else None,
        "epilogue": epilogue_argument(epilogue, store.strides),
        "source_channels": side(source, source_strides[1], weight_strides[0], channel_run),
        "target_channels": side(target, target_strides[1], weight_strides[1], config.columns // config.band),
        "target_strides": target_strides,
        "pack_stride": hinted(pack_stride, w.dtype),
        "column_tiles": divisor(tiling.column_tiles),
        "packs": divisor(tiling.packs),
        "row_tiles": tiling.row_tiles,
        "row_programs": tiling.row_programs,
        "layout": Layout(
            rows=Multiple(tiling.rows, source_run),
            sample_stride=source_strides[0],
            guards=guards,
            channel_runs=divisor(tiling.pitch // channel_run),
            plane_runs=divisor(store.block // store.run) if store.run else None,
            target_pixels=Multiple(store.pixels, store.run) if store.run else None,
        ),
        "form": compiled_in(form),
        **_axis_arguments(problem, walks, fields, source_strides, source_run),
    }
    grid = (tiling.programs,)
    return Launch(convolve, grid, problem.device, arguments, num_warps=config.warps, num_stages=config.stages)


class Convolve(Runner):
    def __init__(self, problem: Problem, config: Config, rounded: str) -> None:
        """`rounded` names the operands that hold TF32 values already."""
        super().__init__(problem)
        self._launch = _launch(collapsed(problem), config, rounded, not is_short_sequence(problem.result))
        self._epilogue_values = epilogue_values(problem.epilogue)
        names = ("input_zero_point", "weight_zero_point")
        self._zero_points = [name for name in names if getattr(problem.epilogue, name)]

    def write(self, first: Tensor, second: Tensor, result: Tensor, extras: Extras) -> None:
        zero_points = [getattr(extras, name) for name in self._zero_points] if self._zero_points else ()
        self._launch(first, second, result, *zero_points, *self._epilogue_values(extras))
