"""Ways to walk a whole tensor: as rows of channels for kernels, and in bounded slices for torch ops."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence

from faltung.launch.arguments import Hinted, divisor, hinted_together, is_short_sequence, multiple
from faltung.launch.kernel import triton_unavailable
from faltung.problem import Device, Ints, TensorSpec


def runs_kernels(device: Device) -> bool:
    return device.is_gpu and triton_unavailable(device) is None


class Rows:
    """All axes of `shape` but the channels, merged wherever every one of `specs` allows it."""

    def __init__(self, shape: Ints, specs: Sequence[TensorSpec]) -> None:
        self._axes, sizes = [0], [shape[0]]
        for axis, size in enumerate(shape[2:], 2):
            if size == 1:
                continue
            outer = self._axes[-1]
            if sizes[-1] == 1 or all(spec.strides[outer] == size * spec.strides[axis] for spec in specs):
                self._axes[-1], sizes[-1] = axis, sizes[-1] * size
            else:
                self._axes.append(axis)
                sizes.append(size)
        self.count = math.prod(sizes)
        self._vector = 1  # the adjacent rows that one access may move
        for spec in specs:
            if spec.strides[self._axes[-1]] == 1 and not is_short_sequence(spec):
                self._vector = max(self._vector, math.gcd(sizes[-1], spec.vector_length))
        self.run = self._vector if len(sizes) > 1 else 1
        inner_sizes = (sizes[-1] // self.run, *sizes[-2:0:-1])
        # For `kernels.shared.finish_pass.coordinates_of`.
        self.arguments = {
            "inner_sizes": tuple(map(divisor, inner_sizes)),
            "AXES": len(sizes),
            "RUN": self.run,
        }

    def hinted(self, count: int) -> Hinted:
        return multiple(count, math.gcd(count, self._vector))

    def strides(self, spec: TensorSpec) -> tuple[Hinted, ...]:
        live, (outermost, *inner) = spec.live_strides, self._axes
        strides = (live[outermost], live[1], *[live[axis] for axis in inner])
        return hinted_together(strides, spec.vector_length if live[1] == 1 else self._vector)

    def scattered(self, spec: TensorSpec) -> bool:
        """Whether a kernel can see no adjacent elements along either the channels or the rows."""
        live = spec.live_strides
        return live[1] != 1 and not (live[self._axes[-1]] == 1 and (self.run > 1 or len(self._axes) == 1))


def slice_elements(spec: TensorSpec, device: Device, bytes_per_element: int) -> int:
    """How many elements torch ops take at a time: what fits a CPU's cache, or keeps a GPU busy."""
    return min(spec.numel, (2**24 if device.is_gpu else 2**18) // bytes_per_element)


def slices(spec: TensorSpec, most: int) -> Iterator[tuple[slice, ...]]:
    """Cover a tensor with boxes of at most `most` elements, whole along the axes of smallest stride."""
    extents = list(spec.shape)
    for axis in sorted(range(len(extents)), key=lambda axis: spec.strides[axis]):
        extents[axis] = min(extents[axis], most)
        most //= extents[axis]
    return itertools.product(
        *(
            [slice(start, min(start + extent, size)) for start in range(0, size, extent)]
            for size, extent in zip(spec.shape, extents, strict=True)
        )
    )
