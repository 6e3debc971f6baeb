"""How boxes cover a collapsed problem: the host's side of `kernels.sliding.walk`."""

from __future__ import annotations

import functools
import itertools
import math
from typing import Any, NamedTuple

from faltung.algorithms.base import Unsupported
from faltung.algorithms.implicit_gemm.layout import unit_or_any
from faltung.algorithms.sliding.config import Config
from faltung.algorithms.sliding.folding import Folding, folds
from faltung.integers import ceil_div, round_up
from faltung.launch.arguments import Const, Multiple, TensorMap, divisor, hinted
from faltung.problem import ALIGNMENT, Ints, Problem, TensorSpec

BOX = 64
_SHORTEST_RUNS = (
    64,
    256,
)  # bytes of the target that a box should cover in one piece: channels first, and last


def sliding_axis(problem: Problem) -> int:
    """The outermost spatial axis on which neighbouring outputs share inputs."""
    for axis, (size, stride, dilation) in enumerate(
        zip(problem.kernel, problem.stride, problem.dilation, strict=True)
    ):
        is_folded = axis == problem.rank - 1 and folds(problem)
        if size > stride and 1 in (stride, dilation) and not is_folded:
            return axis
    raise Unsupported("needs an axis with more taps than its stride to slide along")


def is_mappable(spec: TensorSpec) -> bool:
    """Whether the copy engine can read it."""
    sample, channel, *spatial = (stride * spec.dtype.itemsize for stride in spec.live_strides)
    outer = zip((sample, *spatial), (spec.shape[0], *spec.shape[2:]), strict=True)
    return (
        spec.aligned
        and channel == spec.dtype.itemsize
        and all(size == 1 or (stride > 0 and stride % ALIGNMENT == 0) for stride, size in outer)
    )


@functools.lru_cache(maxsize=1024)
def _best_box(sizes: Ints, reaches: Ints, slide: int, run: int) -> Ints:
    """It overhangs little, shares few inputs with its neighbours, and is `run` long if it can be."""

    def cost(box: Ints) -> float:
        covered = math.prod(map(round_up, sizes, box))
        axes = zip(box, sizes, reaches, strict=True)
        halo = math.prod(1 + min(reach / side, 2) for side, size, reach in axes if side < size)
        return covered * (3 + halo) * (1 + 0.5 * max(0, math.log2(run / box[-1])) + 0.01 / box[-1])

    sides = ([1] if i == slide else [1 << bits for bits in range(7)] for i in range(len(sizes)))
    return min((box for box in itertools.product(*sides) if math.prod(box) == BOX), key=cost)


class Reach(NamedTuple):
    """How one axis reads the source, as in `kernels.sliding.walk.Axis`."""

    taps: int
    origin: int
    step: int
    dilation: int


def _reaches(problem: Problem) -> list[Reach]:
    axes = zip(problem.kernel, problem.padding, problem.stride, problem.dilation, strict=True)
    is_dgrad = problem.kind == "dgrad"
    return [Reach(1, 0, 1, 1), *(Reach(k, p - (k - 1) * d if is_dgrad else -p, s, d) for k, p, s, d in axes)]


class Walk:
    """Axis 0 is the samples. The boxes cover the target, which for the weight gradient is y."""

    def __init__(self, problem: Problem, config: Config) -> None:
        self.source, self.reaches = problem.first, _reaches(problem)
        self.folding = Folding(problem) if folds(problem) else None
        if self.folding:
            self.source, self.reaches[-1] = self.folding.view, Reach(1, 0, 1, 1)
        target = problem.y if problem.kind == "wgrad" else problem.result
        self.sizes = (problem.batch, *target.shape[2:])

        self.slide = slide = 1 + sliding_axis(problem)
        self.kernel, origin, stride, self.target_pitch = self.reaches[slide]
        self.reaches[slide] = Reach(stride, origin, 1, 1)
        self.window, self.source_pitch = ceil_div(self.kernel, stride), stride * self.target_pitch
        self.planes = ceil_div(self.sizes[slide], self.target_pitch)
        self.first_live = max(0, -origin // self.source_pitch)
        end_of_source = ceil_div(self.source.shape[1 + slide] - origin, self.source_pitch)
        self.end_live = min(end_of_source, self.planes + self.window - 1)
        if problem.kind == "wgrad":  # it walks through x's planes, and past all of y's
            self.first_live = min(self.first_live, self.window - 1, self.planes - 1)
            self.end_live = max(self.end_live, self.planes)
            self.planes = self.end_live - self.first_live

        spans = tuple((reach.taps - 1) * reach.dilation // reach.step for reach in self.reaches)
        run = ceil_div(
            _SHORTEST_RUNS[target.live_strides[1] == 1], target.strides[-1] * target.dtype.itemsize or 1
        )
        self.box = _best_box(self.sizes, spans, slide, run)
        self.boxes = list(map(ceil_div, self.sizes, self.box))
        self.boxes[slide] = min(self.target_pitch, self.sizes[slide])
        self.steps = math.prod(self.boxes) * self.planes

        self.pack, self.packs = config.pack, problem.groups // config.pack
        self.source_channels, self.target_channels = (s.shape[1] // self.packs for s in (self.source, target))
        self.chunks = ceil_div(self.source_channels, config.channels)
        self.loads = math.prod(reach.taps for reach in self.reaches) * self.chunks
        self.column_tiles = ceil_div(self.target_channels, config.columns)

    def tensor_map(self, spec: TensorSpec, channels: int, stepped: bool = True) -> TensorMap:
        shape, strides = ((values[0], *values[2:], values[1]) for values in (spec.shape, spec.strides))
        steps = (reach.step if stepped else 1 for reach in self.reaches)
        return TensorMap(spec.dtype, shape, strides, (*self.box, channels), (*steps, 1))

    def arguments(
        self, share: int, weights: TensorSpec, tap_strides: Ints, source_axis: int
    ) -> dict[str, Any]:
        """What both kernels take. `source_axis` is that of the source's channels in the weights."""
        from faltung.kernels.sliding import walk

        dtype, last = weights.dtype, len(self.box) - 1
        axes = tuple(
            walk.Axis(
                boxes=divisor(self.boxes[i]),
                box=Const(self.box[i]),
                taps=Const(reach.taps),
                period=Const(self.chunks * math.prod(inner.taps for inner in self.reaches[i + 1 :])),
                origin=reach.origin,
                step=unit_or_any(reach.step),
                dilation=reach.dilation,
                size=Multiple(size, math.gcd(size, weights.vector_length) if i == last else 1),
                tap_stride=hinted((0, *tap_strides)[i], dtype),
            )
            for i, (size, reach) in enumerate(zip(self.sizes, self.reaches, strict=True))
        )

        def side(count: int, axis: int, folding: Folding | None = None) -> Any:
            per_group = Const(count // self.pack) if self.pack > 1 else None
            fold = (Const(folding.pitch), weights.shape[1], tap_strides[-1]) if folding else (None,) * 3
            stride = hinted(weights.live_strides[axis], dtype)
            return walk.Channels(hinted(count, dtype), stride, per_group, *fold)

        live, pitches = (self.first_live, self.end_live), (self.source_pitch, self.target_pitch)
        return {
            "axes": axes,
            "walk": walk.Walk(divisor(self.planes), self.steps, share, *live, *pitches),
            "sides": (
                side(self.source_channels, source_axis, self.folding),
                side(self.target_channels, 1 - source_axis),
            ),
            "column_tiles": divisor(self.column_tiles),
            "packs": divisor(self.packs),
        }
