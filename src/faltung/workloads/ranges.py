"""A workload at enough batches and sizes that each one in a range is near one of them. Imports no torch."""

import contextlib
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from faltung.workloads.layer import Ints, Layer, sizes_text
from faltung.workloads.table import parse_sizes
from faltung.workloads.text import quoted

# The furthest that a shape may lie from the grid, all axes' ratios multiplied. A choice reaches 3, and the
# rest is room for layers whose sizes are rounded or padded.
_REACH = 2.25
_WIDEST_STEP = 2.0
MOST_POINTS = 1000


class Range(NamedTuple):
    least: Ints
    most: Ints


def parse_range(text: str, option: str) -> Range:
    ends = text.split("..")
    if len(ends) != 2:
        raise ValueError(f"{option} must be like 1..32 or 224x224..512x640, not {quoted(text)}")
    rank = max(len(parse_sizes(end, option)) for end in ends)
    least, most = (parse_sizes(end, option, rank) for end in ends)
    if len(least) != len(most) or not all(1 <= low <= high for low, high in zip(least, most, strict=True)):
        raise ValueError(
            f"{option} must go from at least 1 up to as much or more, on each axis, not {quoted(text)}"
        )
    return Range(least, most)


def _points(least: int, most: int, step: float) -> list[int]:
    gaps = math.ceil(math.log(most / least, step) - 1e-9)
    return sorted({least, *(round(least * (most / least) ** ((i + 1) / gaps)) for i in range(gaps))})


def _points_through(own: int, least: int, most: int, step: float) -> list[int]:
    """The workload's own value is among them, for layers that don't grow along this axis."""
    middle = min(max(own, least), most)
    return sorted({own, *_points(least, middle, step), *_points(middle, most, step)})


def _grid(own: Ints, span: Range) -> list[Ints]:
    varying = sum(low < high for low, high in zip(*span, strict=True))
    step = min(_WIDEST_STEP, _REACH ** (2 / max(varying, 1)))
    axes = [_points_through(*axis, step) for axis in zip(own, *span, strict=True)]
    if (count := math.prod(map(len, axes))) > MOST_POINTS:
        raise ValueError(f"these ranges take {count} shapes of each layer, and the most is {MOST_POINTS}")
    return list(itertools.product(*axes))


def _scaled(layer: Layer, first: Layer, point: Ints) -> Iterator[Layer]:
    """The layer when the model's first has this batch and size, unless its output would be empty."""
    batch, *size = point
    # The last axes correspond, as where a video model has 2D layers with its frames in their batch.
    factors = [1.0] * layer.rank + [new / old for new, old in zip(size, first.size, strict=True)]
    axes = zip(layer.size, factors[-layer.rank :], strict=True)
    # An axis of 1 has been pooled away, unless the input has it too.
    is_pooled = max(layer.size) == 1 < max(first.size)
    sizes = layer.size if is_pooled else tuple(max(1, round(old * factor)) for old, factor in axes)
    with contextlib.suppress(ValueError):
        yield layer.resized(max(1, round(layer.batch * batch / first.batch)), sizes)


def _spread_model(layers: list[Layer], batches: Range | None, sizes: Range | None) -> list[Layer]:
    first = layers[0]
    batches, sizes = batches or Range((first.batch,), (first.batch,)), sizes or Range(first.size, first.size)
    if len(sizes.least) == 1:
        sizes = Range(sizes.least * first.rank, sizes.most * first.rank)
    if len(sizes.least) != first.rank:
        raise ValueError(
            f"--sizes has {len(sizes.least)} axes, but the first layer of {first.model} has the size"
            f" {sizes_text(first.size)}"
        )
    grid = _grid((first.batch, *first.size), Range(batches.least + sizes.least, batches.most + sizes.most))
    return [*layers, *(each for layer in layers for point in grid for each in _scaled(layer, first, point))]


def spread(layers: Sequence[Layer], batches: Range | None, sizes: Range | None) -> list[Layer]:
    """The ranges are those of each model's first layer. Its other layers grow and shrink in proportion."""
    if batches and len(batches.least) > 1:
        raise ValueError("--batches must be two numbers, such as 1..32")
    models: dict[str, list[Layer]] = {}
    for layer in layers:
        models.setdefault(layer.model, []).append(layer)
    return list(
        dict.fromkeys(each for model in models.values() for each in _spread_model(model, batches, sizes))
    )
