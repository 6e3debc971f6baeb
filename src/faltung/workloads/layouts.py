"""How a tensor lies in memory, apart from its sizes. Imports no torch."""

from dataclasses import dataclass, replace

from faltung.integers import ceil_div
from faltung.workloads.layer import Ints, sizes_text

FIRST, LAST = "channels-first", "channels-last"


def _axes_inside_out(name: str, rank: int) -> list[int]:
    spatial = list(range(rank - 1, 1, -1))
    return [1, *spatial, 0] if name == LAST else [*spatial, 1, 0]


def _dense(name: str, shape: Ints) -> Ints:
    strides, step = [0] * len(shape), 1
    for axis in _axes_inside_out(name, len(shape)):
        strides[axis], step = step, step * shape[axis]
    return tuple(strides)


def _inside_out(shape: Ints, strides: Ints) -> list[int]:
    """The stride of an axis of size 1 may be anything, so a dense order is preferred where one fits."""

    def fits(order: list[int]) -> bool:
        steps = [strides[axis] for axis in order if shape[axis] > 1 and strides[axis]]
        return steps == sorted(steps)

    by_stride = sorted(range(len(shape)), key=lambda axis: (strides[axis], shape[axis], -axis))
    dense = (_axes_inside_out(name, len(shape)) for name in (FIRST, LAST))
    return min(filter(fits, dense), key=lambda order: order != by_stride, default=by_stride)


def resized_strides(shape: Ints, strides: Ints, wanted: Ints) -> Ints:
    """For another shape: the same order of axes, with gaps and broadcasts where there were any."""
    if wanted == shape:
        return strides
    made, former_extent, extent = [0] * len(shape), 1, 1
    for axis in _inside_out(shape, strides):
        # A chunk of one sample still has the stride that it would have in a batch.
        is_telling = shape[axis] > 1 or axis == 0
        if shape[axis] > 1 and not strides[axis]:
            continue
        has_gap = is_telling and strides[axis] > former_extent
        made[axis] = ceil_div(extent * strides[axis], former_extent) if has_gap else extent
        extent = made[axis] * wanted[axis]
        if shape[axis] > 1:
            former_extent = strides[axis] * shape[axis]
    return tuple(made)


@dataclass(frozen=True)
class Layout:
    order: str | Ints  # FIRST or LAST, which hold for any sizes, or else the strides
    aligned: bool = True

    @classmethod
    def of(cls, shape: Ints, strides: Ints, aligned: bool = True) -> "Layout":
        return cls(next((name for name in (FIRST, LAST) if _dense(name, shape) == strides), strides), aligned)

    def strides(self, shape: Ints) -> Ints:
        return _dense(self.order, shape) if isinstance(self.order, str) else self.order

    def resized(self, shape: Ints, wanted: Ints) -> "Layout":
        if isinstance(self.order, str):
            return self
        return replace(self, order=resized_strides(shape, self.order, wanted))

    def __str__(self) -> str:
        order = self.order if isinstance(self.order, str) else sizes_text(self.order)
        return order + " unaligned" * (not self.aligned)
