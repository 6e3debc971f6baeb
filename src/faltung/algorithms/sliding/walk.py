"""How boxes cover a collapsed problem: the host's side of `kernels.sliding.walk`."""

from __future__ import annotations

import functools
import itertools
import math
from typing import Any, NamedTuple, Protocol

import torch

from faltung.algorithms.base import Unsupported
from faltung.algorithms.implicit_gemm.layout import positions_adjacent, unit_or_any
from faltung.algorithms.sliding.config import Config
from faltung.algorithms.sliding.folding import Folding, folds
from faltung.integers import ceil_div
from faltung.launch.arguments import Const, TensorMap, divisor, hinted, multiple
from faltung.problem import Ints, Problem, TensorSpec

BOX = 64
_SHORTEST_RUNS = (
    64,
    256,
)  # bytes of the target that a box should cover in one piece: channels first, and last


def sliding_axis(problem: Problem) -> int:
    """The outermost spatial axis on which neighbouring outputs share inputs."""
    for axis, size in enumerate(problem.kernel):
        stride = problem.stride[axis]
        shares_inputs = size > stride and 1 in (stride, problem.dilation[axis])
        if shares_inputs and not (axis == problem.rank - 1 and folds(problem)):
            return axis
    raise Unsupported("needs an axis with more taps than its stride to slide along")


def is_mappable(spec: TensorSpec) -> bool:
    """Whether the copy engine can read it."""
    shape, vector = spec.shape, spec.vector_length
    outer = [stride for axis, stride in enumerate(spec.strides) if axis != 1 and shape[axis] != 1]
    has_rows = spec.aligned and shape[1] > 1 and spec.strides[1] == 1
    return has_rows and 0 not in outer and math.gcd(*outer) % vector == 0


@functools.lru_cache(maxsize=256)
def _boxes(axes: int, slide: int, run: int) -> list[tuple[Ints, float]]:
    """Every box, with a penalty for being shorter than `run`."""
    sides = ([1] if i == slide else [1 << bits for bits in range(7)] for i in range(axes))
    return [
        (box, 1 + 0.5 * max(0, math.log2(run / box[-1])) + 0.01 / box[-1])
        for box in itertools.product(*sides)
        if math.prod(box) == BOX
    ]


@functools.lru_cache(maxsize=1024)
def _best_box(sizes: Ints, reaches: Ints, slide: int, run: int) -> Ints:
    """It overhangs little, shares few inputs with its neighbours, and is `run` long if it can be."""
    best, least = sizes, math.inf
    for box, penalty in _boxes(len(sizes), slide, run):
        covered, halo = 1, 1.0
        for i, side in enumerate(box):
            covered *= -(-sizes[i] // side) * side
            if reaches[i] and side < sizes[i]:
                halo *= 1 + min(reaches[i] / side, 2)
        if (cost := covered * (3 + halo) * penalty) < least:
            best, least = box, cost
    return best


class Reach(NamedTuple):
    """How one axis reads the source, as in `kernels.sliding.walk.Axis`."""

    taps: int
    origin: int
    step: int
    dilation: int


_ONE_TAP = Reach(1, 0, 1, 1)


def reaches_of(problem: Problem) -> list[Reach]:
    axes = zip(problem.kernel, problem.padding, problem.stride, problem.dilation, strict=True)
    is_dgrad = problem.kind == "dgrad"
    return [_ONE_TAP, *[Reach(k, p - (k - 1) * d if is_dgrad else -p, s, d) for k, p, s, d in axes]]


class Boxes(Protocol):
    """The first four are by axis, with the samples first."""

    sizes: Ints
    box: Ints
    boxes: list[int]
    reaches: list[Reach]
    source: TensorSpec
    slide: int
    window: int
    planes: int
    source_pitch: int


def live_planes(walk: Boxes, problem: Problem) -> tuple[int, int]:
    """The range of the source's planes that aren't all padding. A weight gradient also passes all of y's."""
    origin, pitch = walk.reaches[walk.slide].origin, walk.source_pitch
    first = max(0, -origin // pitch)
    end = min(ceil_div(walk.source.shape[1 + walk.slide] - origin, pitch), walk.planes + walk.window - 1)
    if problem.kind == "wgrad":
        return min(first, walk.window - 1, walk.planes - 1), max(end, walk.planes)
    return first, end


def axis_arguments(
    walk: Boxes, period: int, known: list[bool], position_run: int, tap_strides: Ints, dtype: torch.dtype
) -> tuple[Any, ...]:
    """The taps repeat after `period` loads. `known` says on which axes the box is compiled in."""
    from faltung.kernels.sliding.walk import Axis

    axes = []
    for i, (reach, box) in enumerate(zip(walk.reaches, walk.box, strict=True)):
        period //= reach.taps
        axes.append(
            Axis(
                boxes=divisor(walk.boxes[i]),
                box=Const(box) if known[i] else box,
                box_bits=None if known[i] else box.bit_length() - 1,
                taps=Const(reach.taps),
                period=Const(period),
                origin=reach.origin,
                step=unit_or_any(reach.step),
                dilation=reach.dilation,
                size=multiple(walk.sizes[i], position_run if i == len(walk.box) - 1 else 1),
                tap_stride=hinted(tap_strides[i - 1] if i else 0, dtype),
            )
        )
    return tuple(axes)


def channel_arguments(count: int, pack: int, weights: TensorSpec, axis: int) -> Any:
    """For the `count` channels of a pack, which lie along this axis of the weights."""
    from faltung.kernels.sliding.walk import Channels

    stride, per_group = hinted(weights.live_strides[axis], weights.dtype), Const(count // pack)
    return Channels(hinted(count, weights.dtype), stride, per_group if pack > 1 else None, None, None, None)


class Walk:
    """Axis 0 is the samples. The boxes cover the target, which for the weight gradient is y."""

    def __init__(self, problem: Problem, config: Config) -> None:
        self.source, self.reaches = problem.first, reaches_of(problem)
        self.folding = Folding(problem) if folds(problem) else None
        if self.folding:
            self.source, self.reaches[-1] = self.folding.view, _ONE_TAP
        target = problem.y if problem.kind == "wgrad" else problem.result
        self.sizes = (problem.batch, *target.shape[2:])

        self.slide = slide = 1 + sliding_axis(problem)
        self.kernel, origin, stride, self.target_pitch = self.reaches[slide]
        self.reaches[slide] = Reach(stride, origin, 1, 1)
        self.window, self.source_pitch = ceil_div(self.kernel, stride), stride * self.target_pitch
        self.planes = ceil_div(self.sizes[slide], self.target_pitch)
        self.first_live, self.end_live = live_planes(self, problem)
        if problem.kind == "wgrad":
            self.planes = self.end_live - self.first_live

        spans = tuple([(taps - 1) * dilation // step for taps, _, step, dilation in self.reaches])
        run = ceil_div(
            _SHORTEST_RUNS[target.live_strides[1] == 1], target.strides[-1] * target.dtype.itemsize or 1
        )
        self.box = _best_box(self.sizes, spans, slide, run)
        # Only a store along the positions gains from knowing the box: it then moves runs of them.
        self.stores_positions = problem.kind != "wgrad" and positions_adjacent(target)
        self.position_run = (
            math.gcd(self.sizes[-1], self.box[-1], target.vector_length) if self.stores_positions else 1
        )
        self.boxes = list(map(ceil_div, self.sizes, self.box))
        self.boxes[slide] = min(self.target_pitch, self.sizes[slide])
        self.steps = math.prod(self.boxes) * self.planes

        self.pack, self.packs = config.pack, problem.groups // config.pack
        self.source_channels = self.source.shape[1] // self.packs
        self.target_channels = target.shape[1] // self.packs
        self.chunks = ceil_div(self.source_channels, config.channels)
        self.loads = math.prod([reach.taps for reach in self.reaches]) * self.chunks
        self.column_tiles = ceil_div(self.target_channels, config.columns)

    def tensor_map(self, spec: TensorSpec, channels: int, stepped: bool = True) -> TensorMap:
        shape, strides = spec.shape, spec.strides
        return TensorMap(
            spec.dtype,
            shape=(shape[0], *shape[2:], shape[1]),
            strides=(strides[0], *strides[2:], strides[1]),
            box=(1,) * (len(shape) - 2) + (BOX, channels),
            steps=(*[reach.step for reach in self.reaches], 1) if stepped else (1,) * len(shape),
            sides=(*self.box, channels),
            tf32=spec.dtype == torch.float32,
        )

    def arguments(
        self, share: int, weights: TensorSpec, tap_strides: Ints, source_axis: int
    ) -> dict[str, Any]:
        """What both kernels take. `source_axis` is that of the source's channels in the weights."""
        from faltung.kernels.sliding import walk

        known = [self.stores_positions or axis == self.slide for axis in range(len(self.box))]
        source = channel_arguments(self.source_channels, self.pack, weights, source_axis)
        if self.folding:
            source = source._replace(
                fold_pitch=Const(self.folding.pitch),
                fold_channels=weights.shape[1],
                fold_stride=tap_strides[-1],
            )
        live, pitches = (self.first_live, self.end_live), (self.source_pitch, self.target_pitch)
        return {
            "axes": axis_arguments(self, self.loads, known, self.position_run, tap_strides, weights.dtype),
            "walk": walk.Walk(divisor(self.planes), self.steps, share, *live, *pitches),
            "sides": (source, channel_arguments(self.target_channels, self.pack, weights, 1 - source_axis)),
            "column_tiles": divisor(self.column_tiles),
            "packs": divisor(self.packs),
        }
