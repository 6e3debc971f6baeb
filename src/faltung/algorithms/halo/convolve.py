"""The host's side of `kernels.halo.convolve`: the forward pass and the input gradient."""

from __future__ import annotations

import math

from torch import Tensor

from faltung.algorithms.base import Extras, Runner, Unsupported
from faltung.algorithms.halo.config import Config
from faltung.algorithms.halo.walk import BARRIER_BYTES, SLICE_BYTES, UNIT, Patch, Walk, unit_box
from faltung.algorithms.implicit_gemm.layout import collapsed, positions_adjacent, weight_walk
from faltung.algorithms.shared.epilogue import epilogue_argument, epilogue_values
from faltung.algorithms.sliding.walk import BOX
from faltung.devices import allocator
from faltung.integers import ceil_div
from faltung.launch.arguments import (
    Const,
    Pointer,
    TensorMap,
    compiled_in,
    divisor,
    hinted,
    needs_wide_offsets,
    vector_strides,
)
from faltung.launch.kernel import Launch
from faltung.problem import Problem

TEAMS = 2
_MOST_SUMS = 256  # columns of all of a team's planes
_MOST_PRODUCTS = 160  # a stage unrolls them
_MOST_STAGES, _MOST_AHEAD, _MOST_PENDING = 6, 6, 6
_STORED_COLUMNS = 32
_PACKED_ROW = 512  # bytes


class Tiling(Walk):
    def __init__(self, problem: Problem, config: Config) -> None:
        self.slices = config.depth * problem.dtype.itemsize // SLICE_BYTES
        self.tile_bytes = config.columns * SLICE_BYTES
        if config.teams != TEAMS or not self.slices or config.patches * config.columns > _MOST_SUMS:
            raise Unsupported("the kernel has no such tile")
        super().__init__(problem, config, BOX)
        self.gathers = self.slices * (config.patches + self.window - 1) * self.patch.taps
        self.products = self.slices * config.patches * self.window * self.patch.taps
        if self.products > _MOST_PRODUCTS:
            raise Unsupported("a stage has too many products to unroll")
        self.patches = TEAMS * config.patches + self.window - 1
        self.weight_bytes, self.stage_bytes = self._stage_bytes(self.patch, config)
        self.weight_tiles = self.column_tiles * self.packs * math.prod(self.phases[:-1])
        self.workspace = self.weight_tiles * self.loads * self.weight_bytes
        self.jobs = math.prod(self.boxes) * ceil_div(self.planes, TEAMS * config.patches) * self.weight_tiles
        if self.jobs >= 2**30 or self.workspace >= 2**31:
            raise Unsupported("its tiles are too many to count in 32 bits")

    def _stage_bytes(self, patch: Patch, config: Config) -> tuple[int, int]:
        """Of the weights, and in all."""
        weights = self.slices * self.window * patch.taps * self.tile_bytes
        return weights, weights + (TEAMS * config.patches + self.window - 1) * patch.units * UNIT

    def stages_with(self, patch: Patch, problem: Problem, config: Config) -> int:
        turning = TEAMS * 4 * BOX * min(config.columns, _STORED_COLUMNS) * positions_adjacent(self.target)
        tiles = (problem.device.shared_memory - BARRIER_BYTES - turning) // self.tile_bytes
        return min(tiles * self.tile_bytes // self._stage_bytes(patch, config)[1], _MOST_STAGES)


def _column_run(problem: Problem, config: Config) -> int:
    target = problem.result
    return 2 if positions_adjacent(target) else min(config.columns // 4, target.vector_length)


def _pack(problem: Problem, config: Config, tiling: Tiling) -> Launch:
    from faltung.kernels.halo.weights import COLUMNS, Packing, Taps, pack_weights

    w, is_forward = problem.w, problem.kind == "forward"
    weight_origin, tap_strides = weight_walk(problem, w.live_strides[2:])
    axes = zip(
        tiling.reaches,
        (1, *problem.kernel),
        (0, *problem.padding),
        tiling.phases,
        (0, *tap_strides),
        strict=True,
    )
    taps = []
    for reach, size, padding, phases, stride in axes:
        first, step = (0, 1) if is_forward else (size - 1 - (size - 1 - padding) % phases, -phases)
        taps.append(Taps(divisor(reach.taps), size, first, step, stride))
    form = Packing(
        axes=1 + problem.rank,
        slide=tiling.slide,
        window=tiling.window,
        taps=tiling.patch.taps,
        columns=config.columns,
        slice=SLICE_BYTES // w.dtype.itemsize,
        run=_column_run(problem, config),
        columns_are_filters=is_forward,
    )
    arguments = {
        "weight": Pointer(w.dtype, aligned=False),
        "packed": Pointer(w.dtype),
        "taps": tuple(taps),
        "phases": tuple(map(Const, tiling.phases)),
        "sides": tiling.sides(w, int(is_forward)),
        "weight_origin": weight_origin,
        "pack_stride": config.pack * problem.group_filters * w.live_strides[0] if tiling.packs > 1 else 0,
        "slices": divisor(tiling.chunks * tiling.slices),
        "column_tiles": divisor(tiling.column_tiles),
        "form": compiled_in(form),
    }
    programs = tiling.weight_tiles * tiling.loads * tiling.slices * config.columns // COLUMNS.value
    return Launch(pack_weights, (programs,), problem.device, arguments, num_warps=4)


def _convolve(problem: Problem, config: Config, tiling: Tiling) -> Launch:
    from faltung.kernels.halo.convolve import Form, Weights, convolve

    target, size, adjacent = problem.result, problem.dtype.itemsize, positions_adjacent(problem.result)
    form = Form(
        axes=1 + problem.rank,
        slide=tiling.slide,
        window=tiling.window,
        columns=config.columns,
        slice=SLICE_BYTES // size,
        slices=tiling.slices,
        planes=config.patches,
        stages=tiling.stages,
        ahead=min(_MOST_AHEAD, tiling.gathers),
        pending=min(_MOST_PENDING, ceil_div(tiling.gathers, 2)),
        paired=size == 2 and tiling.patch.channels_first,
        run=_column_run(problem, config),
        positions_adjacent=adjacent,
        part=_STORED_COLUMNS,
        spread=tiling.phases[-1],
        wide=needs_wide_offsets(target, *(step.tensor for step in problem.epilogue.sums)),
    )
    position_run = math.gcd(tiling.sizes[-1], target.vector_length) if adjacent else 1
    row = _PACKED_ROW // size
    arguments = {
        "source": tiling.source_map(),
        "packed": TensorMap(
            problem.dtype,
            shape=(tiling.workspace // _PACKED_ROW, row),
            strides=(row, 1),
            box=unit_box(2, problem.dtype),
            steps=(1, 1),
            sides=(tiling.weight_bytes // _PACKED_ROW, row),
            swizzled=False,
        ),
        "target": Pointer.to(target),
        "epilogue": epilogue_argument(problem.epilogue, lambda spec: vector_strides(spec, position_run)),
        "strides": vector_strides(target, position_run),
        "weights": Weights(
            tiles=divisor(tiling.weight_tiles),
            column_tiles=divisor(tiling.column_tiles),
            phases=tuple(map(Const, tiling.phases)),
            source_channels=tiling.source_channels,
            target_channels=tiling.target_channels
            if adjacent
            else hinted(tiling.target_channels, target.dtype),
        ),
        "legs": tiling.legs(TEAMS * config.patches, 0, tiling.planes),
        "axes": tiling.axes((0,) * problem.rank, problem.dtype, position_run),
        "patch": tiling.patch.argument,
        "form": compiled_in(form),
        "TILES": ceil_div(tiling.stages * tiling.stage_bytes, tiling.tile_bytes),
    }
    programs = min(tiling.jobs, problem.device.multiprocessors)
    return Launch(convolve, (programs,), problem.device, arguments, num_warps=4)


class Convolve(Runner):
    def __init__(self, problem: Problem, config: Config) -> None:
        super().__init__(problem)
        problem = collapsed(problem)
        tiling, dtype = Tiling(problem, config), problem.w.dtype
        self._pack, self._convolve = _pack(problem, config, tiling), _convolve(problem, config, tiling)
        self._allocate_packed = allocator((tiling.workspace // dtype.itemsize,), (1,), dtype, problem.device)
        self._epilogue_values = epilogue_values(problem.epilogue)

    def write(self, first: Tensor, second: Tensor, result: Tensor, extras: Extras) -> None:
        packed = self._allocate_packed()
        self._pack(second, packed)
        self._convolve(first, packed, result, *self._epilogue_values(extras))
