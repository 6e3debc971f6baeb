"""The host's side of `kernels.halo.wgrad`."""

from __future__ import annotations

import functools
import math

from torch import Tensor

from faltung.algorithms.base import Extras, Runner, Unsupported
from faltung.algorithms.halo.config import Config
from faltung.algorithms.halo.walk import BARRIER_BYTES, UNIT, Patch, Walk, tensor_map
from faltung.algorithms.implicit_gemm.layout import collapsed, weight_walk
from faltung.algorithms.shared.partial_sums import (
    LONGEST_SUM,
    SplitSums,
    partial_weights,
    split_floats,
)
from faltung.algorithms.sliding.walk import is_mappable, live_planes
from faltung.integers import ceil_div, round_up
from faltung.launch.arguments import Multiple, Pointer, compiled_in, divisor, hinted
from faltung.launch.kernel import Launch
from faltung.problem import Problem

ROWS = 64
BOX_BYTES = 128
_MOST_SUMS = {2: 160, 3: 96}  # registers of a thread, by the number of teams
_MOST_STAGES, _MOST_TILES = 8, 12
_ROUNDS_TRIED = 8


@functools.lru_cache(maxsize=1024)
def _best_length(boxes: int, planes: int, splits: int, window: int) -> int:
    """The length of a leg that leaves the busiest split the fewest steps."""
    if window == 1:
        return 1
    fewest = ceil_div(boxes, splits)
    counts = (min(rounds * splits // boxes, planes) for rounds in range(fewest, fewest + _ROUNDS_TRIED))

    def steps(length: int) -> float:
        return ceil_div(boxes * ceil_div(planes, length), splits) * (length + (window - 1) / 2)

    return min((ceil_div(planes, count) for count in counts), key=steps)


class Tiling(Walk):
    def __init__(self, problem: Problem, config: Config) -> None:
        self.positions = BOX_BYTES // problem.dtype.itemsize
        self.tile_bytes = config.columns * BOX_BYTES
        super().__init__(problem, config, self.positions)
        self.tiles = ceil_div(config.patches * self.patch.taps * config.depth, ROWS)
        self.team_tiles = ceil_div(self.tiles, config.teams)
        if config.depth < 16 or not config.teams <= self.tiles <= _MOST_TILES:
            raise Unsupported("the kernel has no such tile")
        if self.team_tiles * self.window * config.columns // 2 > _MOST_SUMS[config.teams]:
            raise Unsupported("its running sums don't fit in registers")
        patch = self.patch
        is_shifted = patch.lead % 2 or (patch.taps > 1 and patch.dilation % 2)
        has_whole_words = problem.tf32 or (patch.channels_first and patch.step == 1 and not is_shifted)
        self.gap = 0 if has_whole_words else patch.step * patch.position_stride
        self.stage_bytes = self._stage_bytes(patch, config)

        self.first_plane, self.end_plane = live_planes(self, problem)
        boxes, planes = math.prod(self.boxes), self.end_plane - self.first_plane
        if boxes * planes >= 2**30:
            raise Unsupported("its steps are too many to count in 32 bits")

        self.row_tiles = ceil_div(self.loads, config.patches)
        weight_tiles = self.row_tiles * self.column_tiles * self.packs
        at_once = max(1, problem.device.multiprocessors // weight_tiles)
        self.most_splits = round_up(ceil_div(boxes * planes * self.positions, LONGEST_SUM), at_once)
        self.length = _best_length(boxes, planes, self.most_splits, self.window)
        legs = boxes * ceil_div(planes, self.length)
        self.rounds = ceil_div(legs, self.most_splits)
        self.splits = ceil_div(legs, self.rounds)
        self.programs = weight_tiles * self.splits
        self.workspace = 4 * self.splits * split_floats(problem)

    def _stage_bytes(self, patch: Patch, config: Config) -> int:
        return self.tile_bytes + config.patches * patch.units * UNIT

    def stages_with(self, patch: Patch, problem: Problem, config: Config) -> int:
        tiles = (problem.device.shared_memory - BARRIER_BYTES) // self.tile_bytes - (self.window - 1)
        return min(tiles * self.tile_bytes // self._stage_bytes(patch, config), _MOST_STAGES)


def _multiply(problem: Problem, config: Config, tiling: Tiling) -> Launch:
    from faltung.kernels.halo.wgrad import Form, weight_gradient

    partial, y_first = partial_weights(problem), not is_mappable(problem.y)
    origin, tap_strides = weight_walk(problem, partial.live_strides[2:])
    y_channels = config.columns if y_first else min(config.columns, tiling.positions)
    form = Form(
        axes=1 + problem.rank,
        slide=tiling.slide,
        kernel=tiling.window,
        window=tiling.window,
        columns=config.columns,
        positions=tiling.positions,
        patches=config.patches,
        tiles=tiling.tiles,
        teams=config.teams,
        stages=tiling.stages,
        paired=problem.dtype.itemsize == 2 and not tiling.patch.channels_first,
        gap=tiling.gap,
        y_channels_first=y_first,
        y_row=tiling.patch.run if y_first else y_channels,
        bias=int(problem.bias_grad),
        wide=tiling.workspace >= 2**32,
    )
    arguments = {
        "x": tiling.source_map(),
        "y": tensor_map(problem.y, tiling.box, y_channels, (1,) * len(tiling.box), swizzled=True),
        "partials": Pointer.to(partial),
        "axes": tiling.axes(tap_strides, partial.dtype),
        "legs": tiling.legs(tiling.length, tiling.first_plane, tiling.end_plane),
        "sides": tiling.sides(partial, 1),
        "partial_origin": hinted(origin, partial.dtype),
        "bias_origin": partial.numel,
        "pack_stride": hinted(partial.numel // tiling.packs, partial.dtype),
        "split_stride": Multiple(split_floats(problem), 16),
        "splits": tiling.splits,
        "row_tiles": divisor(tiling.row_tiles),
        "column_tiles": divisor(tiling.column_tiles),
        "packs": divisor(tiling.packs),
        "patch": tiling.patch.argument,
        "form": compiled_in(form),
        "TILES": ceil_div(tiling.stages * tiling.stage_bytes, tiling.tile_bytes) + tiling.window - 1,
    }
    return Launch(weight_gradient, (tiling.programs,), problem.device, arguments, num_warps=4)


class WeightGradient(Runner):
    """Its bias gradient is the sum of y, so a transposed layer's is not its job."""

    def __init__(self, problem: Problem, config: Config) -> None:
        super().__init__(problem)
        problem = collapsed(problem)
        tiling = Tiling(problem, config)
        self._multiply = _multiply(problem, config, tiling)
        self._sums = SplitSums(problem, tiling.splits, tiling.most_splits)

    def write(self, first: Tensor, second: Tensor, result: Tensor, extras: Extras) -> None:
        partials = self._sums.allocate()
        self._multiply(first, second, partials)
        self._sums.add_up(partials, result, extras)
