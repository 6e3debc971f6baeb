"""What the depthwise kernels have compiled in: which elements a thread moves, and which it multiplies.

These are dataclasses because Triton takes named tuples apart. Its compile workers unpickle them.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, is_dataclass, replace
from typing import Any

import triton.language as tl

Ints = tuple[int, ...]
Triple = tuple[int, int, int]


@dataclass(frozen=True)
class Axis:
    """Tap t joins output o to input (o * stride + t * dilation - padding) / spread, where that is whole.

    The input gradient is such an axis too: its taps are reversed, and the layer's stride is the spread.
    """

    taps: int
    stride: int
    dilation: int
    padding: int
    spread: int

    def links(self, outputs: Iterable[int]) -> list[Triple]:
        """(output, tap, input) for every product of these outputs."""
        reached = (
            (o, t, o * self.stride + t * self.dilation - self.padding)
            for o in outputs
            for t in range(self.taps)
        )
        return [(o, t, i // self.spread) for o, t, i in reached if i % self.spread == 0]


@dataclass(frozen=True)
class Access:
    """The loads or stores of one row of a thread's strip. Each moves `width` adjacent elements."""

    count: int
    width: int
    offsets: Ints  # in elements, from the strip's origin, without what the next two add
    column_steps: Ints  # times the column stride, where that changes with the sizes
    channel_steps: Ints  # the same for the channel stride
    columns: Ints
    checked: tuple[bool, ...]  # whether it can fall outside the tensor


@dataclass(frozen=True)
class Terms:
    """Total k gets `left[k][i]` of one operand times `right[k][i]` of the other, for i below `counts[k]`."""

    counts: Ints
    left: tuple[Ints, ...]
    right: tuple[Ints, ...]

    @classmethod
    def of(cls, totals: int, products: Iterable[Triple]) -> Terms:
        """`products` are (total, left, right), in the order of their sums."""
        pairs: list[list[tuple[int, int]]] = [[] for _ in range(totals)]
        for total, left, right in products:
            pairs[total].append((left, right))
        return cls(
            tuple(len(terms) for terms in pairs),
            tuple(tuple(left for left, _ in terms) for terms in pairs),
            tuple(tuple(right for _, right in terms) for terms in pairs),
        )


@dataclass(frozen=True)
class Slide:
    """A walk down the rows that keeps a window of output rows in registers.

    Each step reads `inputs` rows, the first of them `first_input` from the step's origin, and moves the
    window, whose top is `first_output` from the origin, by `outputs` rows.
    """

    inputs: int
    outputs: int
    first_input: int
    first_output: int
    window: int
    taps: int  # kernel rows that a step covers
    looped: bool  # a step covers one kernel row, and something outside it goes over them


@dataclass(frozen=True)
class Walk:
    """All that a thread does. Its rows are flat tuples: columns, and within each its channels."""

    channels: int  # of a thread
    strip: int  # output columns of a thread
    advance: int  # input columns from one strip to the next
    depth: Axis
    height: Axis
    slide: Slide
    source: Access
    output: Access
    row_terms: Terms  # which rows meet in a step
    column_terms: Terms  # which elements meet when two rows do


def compiled_in(table: Any) -> Any:
    """A table with each entry a `tl.constexpr`: Triton doesn't make one of an attribute by itself."""

    def constant(entry: Any) -> Any:
        return tuple(map(constant, entry)) if isinstance(entry, tuple) else tl.constexpr(compiled_in(entry))

    return (
        replace(table, **{name: constant(entry) for name, entry in vars(table).items()})  # type: ignore[type-var]
        if is_dataclass(table)
        else table
    )
