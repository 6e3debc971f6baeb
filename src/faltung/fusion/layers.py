"""A graph's convolutions as layers, and the call that is drafted to replace a forward pass."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch.fx import Node, Proxy

from faltung.calls.convolution import Step, Tail
from faltung.calls.geometry import Geometry, output_size
from faltung.dtypes import FLOATS
from faltung.fusion.graphs import arguments, aten, calls, hints, value
from faltung.problem import Ints

FORWARD, BACKWARD = aten.convolution.default, aten.convolution_backward.default
BROADCAST = "faltung_broadcast"  # marks a node that expands a summed tensor, which keeps its strides


class Layer(NamedTuple):
    """A layer without its input's sizes, which alone may be symbols."""

    w_shape: Ints
    stride: Ints
    before: Ints  # the padding
    after: Ints
    dilation: Ints
    transposed: bool
    output_padding: Ints
    groups: int

    @property
    def filters(self) -> int:
        return self.w_shape[1] * self.groups if self.transposed else self.w_shape[0]

    def geometry(self, x_shape: tuple[Any, ...]) -> Geometry:
        """The sizes may be proxies."""
        y_shape = [x_shape[0], self.filters]
        for i, size in enumerate(x_shape[2:]):
            extent, padding = (self.w_shape[2 + i] - 1) * self.dilation[i] + 1, self.before[i] + self.after[i]
            y_shape.append(
                output_size(size, extent, self.stride[i], padding, self.transposed, self.output_padding[i])
            )
        settings = self.stride, self.before, self.dilation, self.groups, self.transposed
        return Geometry(x_shape, self.w_shape, tuple(y_shape), *settings, flip=False)

    def reversed_geometry(self, x_shape: tuple[Any, ...]) -> Geometry:
        """That of the layer whose forward pass is this one's input gradient."""
        g = self.geometry(x_shape)
        return g._replace(x_shape=g.y_shape, y_shape=x_shape, transposed=not g.transposed)


@dataclass
class Draft:
    """`steps(scale * scales * (convolution + bias))`, while a rewrite puts it together."""

    layer: Layer
    x: Proxy
    w: Proxy
    bias: Proxy | None
    tail: Tail
    scales: Proxy | None = None
    zero_points: Proxy | None = None
    sums: list[Proxy] = field(default_factory=list)

    @property
    def wide(self) -> torch.dtype:
        """The dtype of the epilogue's arithmetic."""
        return torch.promote_types(value(self.x).dtype, torch.float32)

    def append(self, step: Step) -> None:
        self.tail = self.tail._replace(steps=(*self.tail.steps, step))


def operands(node: Node) -> tuple[Any, Any, Any]:
    """x, w, and the forward pass's bias or the backward pass's output gradient."""
    first, second, third = arguments(node)[:3]
    return (first, second, third) if calls(node, FORWARD) else (second, third, first)


def layer_of(node: Node) -> Layer:
    """As in Inductor's own lowering, the graph becomes tied to the weight's shape and these settings."""
    w_shape = tuple(map(int, value(operands(node)[1]).shape))
    start = 3 if calls(node, FORWARD) else 4
    stride, padding, dilation, transposed, added, groups = arguments(node)[start : start + 6]

    def per_axis(entries: Any) -> Ints:
        return tuple(int(value(entry)) for entry in entries) * ((len(w_shape) - 2) // len(entries))

    before = per_axis(padding)
    return Layer(
        w_shape,
        per_axis(stride),
        before,
        before,
        per_axis(dilation),
        transposed,
        per_axis(added),
        int(value(groups)),
    )


def is_ordinary(node: Node) -> bool:
    """Whether Faltung has algorithms for it, and PyTorch would accept it. Fake tensors let more pass."""
    x, w, other = map(value, operands(node))
    if not (x.dim() == w.dim() and 3 <= x.dim() <= 5 and x.dtype in FLOATS and (x.is_cpu or x.is_cuda)):
        return False
    if any(each is not None and (each.dtype, each.device) != (x.dtype, x.device) for each in (w, other)):
        return False
    layer, x_shape = layer_of(node), hints(x.shape)
    y_shape = layer.geometry(x_shape).y_shape
    axes = zip(layer.output_padding, layer.stride, layer.dilation, strict=True)
    return (
        min(*x_shape, *y_shape, *layer.w_shape, *layer.stride, *layer.dilation) > 0
        and min(*layer.before, *layer.output_padding) >= 0
        and all(added < max(stride, dilation) for added, stride, dilation in axes)
        and layer.w_shape[0] % layer.groups == 0
        and x_shape[1] == (layer.w_shape[0] if layer.transposed else layer.w_shape[1] * layer.groups)
        and (other is None or hints(other.shape) == (y_shape[1:2] if calls(node, FORWARD) else y_shape))
    )
