"""How boxes and their patches cover a collapsed problem: the host's side of `kernels.halo.patches`."""

from __future__ import annotations

import functools
import itertools
import math
from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import torch

from faltung.algorithms.base import Unsupported
from faltung.algorithms.halo.config import Config
from faltung.algorithms.sliding.walk import Reach, axis_arguments, channel_arguments, is_mappable, reaches_of
from faltung.integers import ceil_div, round_up
from faltung.launch.arguments import Const, Shared, TensorMap, compiled_in, divisor
from faltung.problem import ALIGNMENT, Ints, Problem, TensorSpec

UNIT = 256
SLICE_BYTES = 32  # the depth of one product
BARRIER_BYTES = 1024
_LONGEST_SIDE = 256  # of a box of TMA's


def has_mappable_rows(spec: TensorSpec) -> bool:
    """Whether TMA can read it along the last axis."""
    outer = spec.live_strides[:-1]
    is_broadcast = any(size > 1 and not stride for size, stride in zip(spec.shape, outer, strict=False))
    has_rows = spec.aligned and 1 in (spec.strides[-1], spec.shape[-1])
    return has_rows and not is_broadcast and math.gcd(*outer) % spec.vector_length == 0


def tensor_map(spec: TensorSpec, box: Ints, channels: int, steps: Ints, swizzled: bool) -> TensorMap:
    """For boxes that land as rows of positions, or of channels, as the tensor has them."""
    rank, channels_first = len(box), not is_mappable(spec)

    def ordered(positions: Ints, channel: int) -> Ints:
        return (*positions[:-1], channel, positions[-1]) if channels_first else (*positions, channel)

    return TensorMap(
        spec.dtype,
        shape=ordered((spec.shape[0], *spec.shape[2:]), spec.shape[1]),
        strides=ordered((spec.strides[0], *spec.strides[2:]), spec.strides[1]),
        box=unit_box(rank + 1, spec.dtype),
        steps=ordered(steps, 1),
        sides=ordered(box, channels),
        tf32=spec.dtype == torch.float32,
        swizzled=swizzled,
    )


def unit_box(rank: int, dtype: torch.dtype) -> Ints:
    return (1,) * (rank - 2) + (UNIT // SLICE_BYTES, SLICE_BYTES // dtype.itemsize)


def sliding_axis(reaches: list[Reach]) -> int:
    """The innermost axis but the last, and if it can be, one whose taps overlap."""
    others = range(len(reaches) - 2, 0, -1)
    return next(
        (axis for axis in others if reaches[axis].taps > 1 == reaches[axis].step), max(others.start, 1)
    )


def _phased(kernel: int, stride: int, padding: int) -> Reach:
    """How an input gradient's runs of `stride` positions read y."""
    origin = ceil_div(padding - kernel + 1, stride)
    return Reach((stride - 1 + padding) // stride - origin + 1, origin, 1, 1)


class Patch(NamedTuple):
    """As in `kernels.halo.patches`."""

    depth: int
    run: int
    lead: int
    step: int
    taps: int
    dilation: int
    position_stride: int
    channel_stride: int
    run_stride: int
    channels_first: bool
    nbytes: int
    units: int

    @property
    def argument(self) -> Shared:
        from faltung.kernels.halo import patches

        return compiled_in(patches.Patch(*self))

    @property
    def sides(self) -> tuple[int, int]:
        """In elements: its positions along the last axis, and its channels."""
        size = min(self.position_stride, self.channel_stride)
        row = max(self.position_stride, self.channel_stride)
        return (row // size, self.depth) if self.channels_first else (self.run_stride // row, row // size)


@functools.lru_cache(maxsize=1024)
def _patch(
    reach: Reach, depth: int, run: int, runs: int, size: int, first: bool, sums_positions: bool
) -> Patch:
    vector = ALIGNMENT // size
    lead = reach.origin % vector if first else 0
    span = lead + (run - 1) * reach.step + (reach.taps - 1) * reach.dilation + 1
    # These lengths of a row spread a warp's loads over all banks.
    vectors = ceil_div(span if first else depth, vector)
    vectors += (2 - vectors) % 4 if size == 4 and first != sums_positions else 1 - vectors % 2
    row = vectors * ALIGNMENT
    strides = (size, row, depth * row) if first else (row, size, span * row)
    nbytes = runs * strides[2]
    return Patch(
        depth,
        run,
        lead,
        reach.step,
        reach.taps,
        reach.dilation,
        *strides,
        first,
        nbytes,
        ceil_div(nbytes, UNIT),
    )


@functools.lru_cache(maxsize=1024)
def _spread(sizes: Ints, runs: int) -> tuple[int, Ints]:
    """The box of `runs` positions that overhangs least, after what it covers. It is flat on a size of 0."""
    sides = ([1 << bits for bits in range(runs.bit_length() if size else 1)] for size in sizes)
    boxes = (box for box in itertools.product(*sides) if math.prod(box) == runs)
    return min((math.prod(filter(None, map(round_up, sizes, box))), box) for box in boxes)


class Walk(ABC):
    """Axis 0 is the samples. Boxes of `positions` cover the target, which for the weight gradient is y."""

    def __init__(self, problem: Problem, config: Config, positions: int) -> None:
        self.source, self.reaches = problem.first, reaches_of(problem)
        self.target = problem.y if problem.kind == "wgrad" else problem.result
        self.sizes = (problem.batch, *self.target.shape[2:])
        self.phases = (1, *problem.stride) if problem.kind == "dgrad" else (1,) * len(self.sizes)
        for axis, phases in enumerate(self.phases):
            if phases > 1:
                self.reaches[axis] = _phased(problem.kernel[axis - 1], phases, problem.padding[axis - 1])
        self.extents = tuple(map(ceil_div, self.sizes, self.phases))
        self.slide = slide = sliding_axis(self.reaches)
        taps, origin, step, dilation = self.reaches[slide]
        self.window = taps if slide < problem.rank and step == 1 else 1

        self.box, self.patch = self._best_box(problem, config, positions)
        self.stages = self.stages_with(self.patch, problem, config)
        self.reaches[-1] = Reach(1, self.reaches[-1].origin - self.patch.lead, self.patch.step, 1)
        self.boxes = list(map(ceil_div, self.extents, self.box))
        self.target_pitch, self.boxes[slide] = self.box[slide], 1
        if self.window > 1:  # with a dilation, each remainder is a box of its own
            self.target_pitch, self.reaches[slide] = dilation, Reach(1, origin, 1, 1)
            self.boxes[slide] = min(dilation, self.extents[slide])
        self.source_pitch = step * self.target_pitch
        self.planes = ceil_div(self.extents[slide], self.target_pitch)

        self.pack, self.packs = config.pack, problem.groups // config.pack
        self.source_channels = self.source.shape[1] // self.packs
        self.target_channels = self.target.shape[1] // self.packs
        self.chunks = ceil_div(self.source_channels, config.depth)
        self.loads = math.prod([reach.taps for reach in self.reaches]) * self.chunks
        self.column_tiles = ceil_div(self.target_channels * self.phases[-1], config.columns)

    @abstractmethod
    def stages_with(self, patch: Patch, problem: Problem, config: Config) -> int:
        """How many fit in shared memory."""

    def _best_box(self, problem: Problem, config: Config, positions: int) -> tuple[Ints, Patch]:
        """It overhangs little, and has little halo. The sizes never decide whether there is one."""
        size, first, last = problem.dtype.itemsize, not is_mappable(self.source), self.reaches[-1]
        others = tuple([self.extents[axis] * (axis != self.slide) for axis in range(problem.rank)])
        options = []
        for run in (64, 32, 16, 8):
            if SLICE_BYTES // size <= run <= positions:
                patch = _patch(
                    last, config.depth, run, positions // run, size, first, problem.kind == "wgrad"
                )
                if max(patch.sides) <= _LONGEST_SIDE and self.stages_with(patch, problem, config) > 1:
                    covered, sides = _spread(others, positions // run)
                    halo = patch.nbytes / (positions * config.depth * size * patch.step)
                    cost = covered * round_up(self.extents[-1], run) * (4 + halo)
                    options.append((cost, -run, (*sides, run), patch))
        if not options:
            raise Unsupported("its patches don't fit in shared memory")
        return min(options)[2:]

    def source_map(self) -> TensorMap:
        span, channels = self.patch.sides
        steps = [reach.step if side > 1 else 1 for reach, side in zip(self.reaches, self.box, strict=True)]
        return tensor_map(self.source, (*self.box[:-1], span), channels, (*steps[:-1], 1), swizzled=False)

    def axes(self, tap_strides: Ints, dtype: torch.dtype, position_run: int = 1) -> tuple[Any, ...]:
        known = [axis in (self.slide, len(self.box) - 1) for axis in range(len(self.box))]
        return axis_arguments(self, self.loads // self.chunks, known, position_run, tap_strides, dtype)

    def sides(self, weights: TensorSpec, source_axis: int) -> tuple[Any, ...]:
        """`source_axis` is that of the source's channels in the weights."""
        counts = {source_axis: self.source_channels, 1 - source_axis: self.target_channels}
        return tuple([channel_arguments(count, self.pack, weights, axis) for axis, count in counts.items()])

    def legs(self, length: int, first_plane: int, end_plane: int) -> Any:
        from faltung.kernels.halo.patches import Legs

        segments = ceil_div(end_plane - first_plane, length)
        # On the last axis the pitch tells the compiler that vectors stay whole.
        pitch = Const(self.target_pitch) if self.slide == len(self.box) - 1 else self.target_pitch
        count = math.prod(self.boxes) * segments
        return Legs(
            count,
            divisor(segments),
            length,
            first_plane,
            end_plane,
            self.source_pitch,
            pitch,
            self.loads,
            divisor(self.chunks),
        )
