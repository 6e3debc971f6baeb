"""How boxes cover a collapsed problem: the host's side of `kernels.sliding_parts`."""

from __future__ import annotations

import functools
import itertools
import math
from typing import Any

from faltung.algorithms.base import Unsupported
from faltung.algorithms.sliding.config import Config
from faltung.integers import ceil_div, round_up
from faltung.launch.arguments import Const, Multiple, TensorMap, divisor, hinted
from faltung.problem import ALIGNMENT, Ints, Problem, TensorSpec

BOX = 64


def sliding_axis(problem: Problem) -> int:
    """The outermost spatial axis whose taps are neighbours."""
    for axis, (size, dilation) in enumerate(zip(problem.kernel, problem.dilation, strict=True)):
        if size > 1 and dilation == 1:
            return axis
    raise Unsupported("needs an axis with several taps and no dilation to slide along")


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
    """It overhangs little, shares few inputs with its neighbours, and is `run` long where that is free."""

    def cost(box: Ints) -> float:
        covered = math.prod(map(round_up, sizes, box))
        axes = zip(box, sizes, reaches, strict=True)
        halo = math.prod(1 + reach / side for side, size, reach in axes if side < size)
        return covered * (3 + halo) * (1 + 0.25 * (box[-1] < run) + 0.01 / box[-1])

    sides = ([1] if i == slide else [1 << bits for bits in range(7)] for i in range(len(sizes)))
    return min((box for box in itertools.product(*sides) if math.prod(box) == BOX), key=cost)


class Walk:
    """Axis 0 is the samples. The boxes cover `covered`, and slide through `planes`."""

    def __init__(self, problem: Problem, config: Config) -> None:
        self.slide = 1 + sliding_axis(problem)
        self.window = problem.kernel[self.slide - 1]
        self.taps = tuple(1 if i == self.slide else k for i, k in enumerate((1, *problem.kernel)))
        self.dilations = (1, *problem.dilation)
        self.origins = (0, *(-before for before in problem.padding))
        if problem.kind == "dgrad":
            axes = zip(problem.padding, problem.kernel, problem.dilation, strict=True)
            self.origins = (0, *(before - (size - 1) * dilation for before, size, dilation in axes))

        is_wgrad = problem.kind == "wgrad"
        covered = problem.y if is_wgrad else problem.result
        self.sizes = (problem.batch, *covered.shape[2:])
        self.planes = (problem.x if is_wgrad else covered).shape[1 + self.slide]
        reaches = tuple((taps - 1) * d for taps, d in zip(self.taps, self.dilations, strict=True))
        run = 1 if covered.live_strides[1] == 1 else 2 * covered.vector_length
        self.box = _best_box(self.sizes, reaches, self.slide, run)
        self.boxes = [1 if i == self.slide else n for i, n in enumerate(map(ceil_div, self.sizes, self.box))]
        self.steps = math.prod(self.boxes) * self.planes

        self.packs = problem.groups // config.pack
        self.source_channels, self.target_channels = (
            s.shape[1] // self.packs for s in (problem.first, covered)
        )
        self.chunks = ceil_div(self.source_channels, config.channels)
        self.loads = math.prod(self.taps) * self.chunks
        self.column_tiles = ceil_div(self.target_channels, config.columns)

    def tensor_map(self, spec: TensorSpec, channels: int) -> TensorMap:
        def channels_last(values: Ints) -> Ints:
            return (values[0], *values[2:], values[1])

        return TensorMap(
            spec.dtype, channels_last(spec.shape), channels_last(spec.strides), (*self.box, channels)
        )

    def arguments(self, share: int, weights: TensorSpec, tap_strides: Ints) -> dict[str, Any]:
        from faltung.kernels import sliding_parts

        axes = tuple(
            sliding_parts.Axis(
                boxes=divisor(self.boxes[i]),
                box=Const(self.box[i]),
                taps=Const(self.taps[i]),
                period=Const(self.chunks * math.prod(self.taps[i + 1 :])),
                origin=self.origins[i],
                dilation=self.dilations[i],
                size=Multiple(size, math.gcd(size, weights.vector_length) if i == len(self.box) - 1 else 1),
                tap_stride=hinted((0, *tap_strides)[i], weights.dtype),
            )
            for i, size in enumerate(self.sizes)
        )
        return {
            "axes": axes,
            "walk": sliding_parts.Walk(divisor(self.planes), self.steps, share),
            "column_tiles": divisor(self.column_tiles),
            "packs": divisor(self.packs),
        }


def channels_argument(count: int, pack: int, weights: TensorSpec, axis: int) -> Any:
    from faltung.kernels.sliding_parts import Channels

    per_group = Const(count // pack) if pack > 1 else None
    return Channels(
        hinted(count, weights.dtype), hinted(weights.live_strides[axis], weights.dtype), per_group
    )
