"""One convolution layer of a workload, as its user would describe it. Imports no torch."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace

from faltung.workloads.text import printable

Ints = tuple[int, ...]
Pairs = tuple[tuple[int, int], ...]

_PER_AXIS = ("kernel", "stride", "padding", "dilation", "output_padding")
_POSITIVE = (
    "count",
    "batch",
    "in_channels",
    "out_channels",
    "groups",
    "size",
    "kernel",
    "stride",
    "dilation",
)
# A transposed layer is planned phase by phase, and has as many phases as the product of its strides.
_MOST_PHASES = 2**20


def sizes_text(values: Iterable[object]) -> str:
    return "x".join(map(str, values))


def padding_text(padding: Pairs) -> str:
    return sizes_text(before if before == after else f"{before}:{after}" for before, after in padding)


def extent(kernel: int, dilation: int) -> int:
    return (kernel - 1) * dilation + 1


def same_padding(size: int, kernel: int, stride: int, dilation: int) -> int:
    """The padding, both sides together, that makes an ordinary layer's output ceil(size / stride)."""
    return max((size - 1) // stride * stride + extent(kernel, dilation) - size, 0)


def plainest_padding(
    before: int, after: int, stride: int, dilation: int, transposed: bool
) -> tuple[tuple[int, int], int]:
    """The most usual padding and output padding that give the same sizes as the least padding does."""
    if transposed and 0 <= before - after < max(stride, dilation):
        return (before, before), before - after
    if not transposed:
        after = next((side for side in (before, 0) if 0 <= side - after < stride), after)
    return (before, after), 0


@dataclass(frozen=True)
class Layer:
    """The fields are the CSV's columns, in order. An impossible layer raises ValueError."""

    model: str
    name: str
    count: int  # how often the model has this layer
    batch: int
    in_channels: int
    out_channels: int
    size: Ints  # of the input
    kernel: Ints
    stride: Ints
    padding: Pairs  # (before, after) for each axis
    dilation: Ints
    groups: int
    transposed: bool
    output_padding: Ints
    bias: bool

    def __post_init__(self) -> None:
        # Names come from users' files and end up in terminals.
        object.__setattr__(self, "model", printable(self.model.strip()))
        object.__setattr__(self, "name", printable(self.name.strip()))
        self._check_values()
        self._check_geometry()

    def _check_values(self) -> None:
        if not 1 <= self.rank <= 3:
            raise ValueError(f"size must have 1 to 3 axes, not {self.rank}")
        for field in _PER_AXIS:
            if (axes := len(getattr(self, field))) != self.rank:
                raise ValueError(f"{field} has {axes} axes, but size {sizes_text(self.size)} has {self.rank}")
        for field in _POSITIVE:
            value = getattr(self, field)
            values = value if isinstance(value, tuple) else (value,)
            if min(values) < 1:
                raise ValueError(f"{field} must be at least 1, not {sizes_text(values)}")

    def _check_geometry(self) -> None:
        if self.in_channels % self.groups or self.out_channels % self.groups:
            raise ValueError(
                f"groups ({self.groups}) must divide in_channels ({self.in_channels})"
                f" and out_channels ({self.out_channels})"
            )
        if self.transposed and math.prod(self.stride) > _MOST_PHASES:
            raise ValueError(
                f"stride {sizes_text(self.stride)} is too large:"
                f" a transposed layer's strides may multiply to at most {_MOST_PHASES}"
            )
        extra = sizes_text(self.output_padding)
        if any(self.output_padding) and not self.transposed:
            raise ValueError(f"output_padding is {extra}, but the layer is not transposed")
        axes = zip(self.output_padding, self.stride, self.dilation, strict=True)
        if not all(0 <= added < max(stride, dilation) for added, stride, dilation in axes):
            raise ValueError(f"output_padding ({extra}) must be from 0 to below the stride or the dilation")
        if min(self.output_size) < 1:
            raise ValueError(
                f"the output is empty: size {sizes_text(self.size)}, kernel {sizes_text(self.kernel)},"
                f" padding {padding_text(self.padding)}, dilation {sizes_text(self.dilation)}"
            )

    @property
    def rank(self) -> int:
        return len(self.size)

    @property
    def output_size(self) -> Ints:
        spans = [
            extent(k, d) - sum(p) for k, d, p in zip(self.kernel, self.dilation, self.padding, strict=True)
        ]
        axes = zip(self.size, spans, self.stride, self.output_padding, strict=True)
        if self.transposed:
            return tuple((size - 1) * stride + span + added for size, span, stride, added in axes)
        return tuple((size - span) // stride + 1 for size, span, stride, _ in axes)

    @property
    def input_shape(self) -> Ints:
        return (self.batch, self.in_channels, *self.size)

    @property
    def weight_shape(self) -> Ints:
        if self.transposed:
            return (self.in_channels, self.out_channels // self.groups, *self.kernel)
        return (self.out_channels, self.in_channels // self.groups, *self.kernel)

    @property
    def output_shape(self) -> Ints:
        return (self.batch, self.out_channels, *self.output_size)

    @property
    def flops(self) -> int:
        """Of one pass."""
        positions = math.prod(self.size if self.transposed else self.output_size)
        return 2 * self.batch * positions * math.prod(self.weight_shape)

    @property
    def geometry(self) -> "Layer":
        """Equal for layers that differ only in their names and counts."""
        return replace(self, model="", name="", count=1)

    def resized(self, batch: int, size: Ints) -> "Layer":
        return replace(self, batch=batch, size=size)

    def describe(self) -> str:
        """Such as `128x3x224x224 -> 64, kernel 7x7, stride 2x2, padding 3x3`."""
        parts = [
            f"{sizes_text(self.input_shape)} -> {self.out_channels}",
            f"kernel {sizes_text(self.kernel)}",
        ]
        optional = {
            f"stride {sizes_text(self.stride)}": max(self.stride) > 1,
            f"padding {padding_text(self.padding)}": any(map(any, self.padding)),
            f"dilation {sizes_text(self.dilation)}": max(self.dilation) > 1,
            f"groups {self.groups}": self.groups > 1,
            "transposed": self.transposed,
            f"output padding {sizes_text(self.output_padding)}": any(self.output_padding),
            "bias": self.bias,
        }
        return ", ".join(parts + [text for text, shown in optional.items() if shown])


def merge_repeats(layers: Iterable[Layer]) -> list[Layer]:
    """One layer for each geometry, under its first name, with the counts added up."""
    merged: dict[Layer, Layer] = {}
    for layer in layers:
        key = layer.geometry
        first = merged.get(key)
        merged[key] = replace(first, count=first.count + layer.count) if first else layer
    return list(merged.values())
