"""Fold zero padding or nearest upsampling into the convolution that reads it."""

import functools
import operator
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch.fx import Node, Proxy

from faltung import compat
from faltung.dtypes import HALVES
from faltung.fusion.graphs import (
    CAST,
    arguments,
    aten,
    calls,
    cast,
    constant,
    hints,
    is_static,
    proxy,
    sole_user,
    value,
)
from faltung.fusion.layers import Draft, Layer
from faltung.problem import Ints


class Strip(NamedTuple):
    """A further call, whose result replaces part of the first one's."""

    indices: list[Any]
    draft: Draft


class Prologue(NamedTuple):
    name: str
    nodes: list[Node]  # those that the call stands in for
    apply: Callable[[Draft], None]
    strips: Callable[[Draft], Iterable[Strip]] = lambda draft: ()


def amounts_of(pad: Node, rank: int) -> tuple[Ints, Ints] | None:
    """A constant padding's, before and after each spatial axis. None if it crops, or pads another axis."""
    source, amounts = arguments(pad)[:2]  # pairs, with the last axis first
    if not all(type(amount) is int and amount >= 0 for amount in amounts):
        return None
    if any(amounts[2 * rank :]) or value(source).numel() == 0:
        return None
    amounts = [*amounts, *[0] * 2 * rank][: 2 * rank]
    return tuple(amounts[-2::-2]), tuple(amounts[::-2])


def padded_more(layer: Layer, before: Ints, after: Ints) -> Layer:
    before, after = (
        tuple(map(operator.add, layer.before, before)),
        tuple(map(operator.add, layer.after, after)),
    )
    return layer._replace(before=before, after=after)


def padding_before(x: Node, layer: Layer) -> Prologue | None:
    if not calls(x, aten.constant_pad_nd.default) or not sole_user(x) or layer.transposed:
        return None
    source, _, fill = arguments(x)
    if fill != 0 or not (amounts := amounts_of(x, len(layer.stride))):
        return None

    def apply(draft: Draft) -> None:
        draft.x, draft.layer = proxy(source), padded_more(layer, *amounts)

    return Prologue("padding", [x], apply)


def before_widening(node: Any, dtype: torch.dtype) -> Node:
    """PyTorch's decompositions move half-precision values as float32."""
    is_widened = dtype in HALVES and value(node).dtype == torch.float32 and calls(node, CAST)
    return node.args[0] if is_widened and value(node.args[0]).dtype == dtype else node


def _factors(gather: Node) -> Ints | None:
    """How often it repeats each element along each spatial axis, if that is all it does."""
    source, indices = arguments(gather)[:2]
    shape, factors = value(source).shape, []
    if not is_static(value(source)) or len(indices) != len(shape) or list(indices[:2]) != [None, None]:
        return None
    for axis, index in enumerate(indices[2:], 2):
        with compat.no_dispatch_modes():
            found = None if index is None else constant(index)
            if found is None or found.numel() < shape[axis] or not shape[axis]:
                return None
            factors.append(found.numel() // shape[axis])
            repeated = torch.arange(shape[axis], device="cpu").repeat_interleave(factors[-1])
            expected = repeated.view(-1, *[1] * (len(shape) - 1 - axis))
            if found.dtype != torch.int64 or not torch.equal(found, expected):
                return None
    return tuple(factors)


def _phase_weights(w: Proxy, layer: Layer, factors: Ints, wide: torch.dtype) -> Proxy:
    """The taps that read copies of one element are summed, and rounded once."""
    summed = torch.ops.prims.rev.default(cast(w, wide), list(range(2, len(layer.w_shape))))
    for later_axes, factor in enumerate(reversed(factors)):
        amounts = ([0, 0] * later_axes + [shift, factor - 1 - shift] for shift in range(factor))
        summed = functools.reduce(aten.add.Tensor, [aten.constant_pad_nd.default(summed, a) for a in amounts])
    filters, channels, *kernel = hints(value(summed).shape)
    grouped = aten.reshape.default(summed, [layer.groups, filters // layer.groups, channels, *kernel])
    swapped = aten.permute.default(grouped, [0, 2, 1, *range(3, 3 + len(kernel))])
    rounded = aten.clone.default(cast(swapped, value(w).dtype), memory_format=torch.contiguous_format)
    return aten.reshape.default(rounded, [layer.groups * channels, filters // layer.groups, *kernel])


def upsampling_before(x: Node, layer: Layer) -> Prologue | None:
    """Repeating by s and then convolving with k taps is a transposed layer of stride s and k + s - 1 taps."""
    padding = tuple(size - 1 - before for size, before in zip(layer.w_shape[2:], layer.before, strict=True))
    if layer.transposed or max(*layer.stride, *layer.dilation) > 1 or min(padding) < 0:
        return None
    dtype, nodes = value(x).dtype, [x]
    while calls(nodes[-1], aten.clone.default) or (
        calls(nodes[-1], CAST) and value(nodes[-1]).dtype == dtype
    ):
        nodes.append(arguments(nodes[-1])[0])
    if not calls(nodes[-1], compat.unchecked_index) or not all(map(sole_user, nodes)):
        return None
    factors, source = _factors(nodes[-1]), arguments(nodes[-1])[0]
    if not factors or max(factors) == 1:
        return None
    if (narrow := before_widening(source, dtype)) is not source:
        nodes, source = [*nodes, source], narrow

    def apply(draft: Draft) -> None:
        draft.x, draft.w = cast(proxy(source), dtype), _phase_weights(draft.w, layer, factors, draft.wide)
        shape, none = hints(value(draft.w).shape), (0,) * len(factors)
        draft.layer = Layer(shape, factors, padding, padding, layer.dilation, True, none, layer.groups)

    return Prologue("upsampling", nodes, apply)
