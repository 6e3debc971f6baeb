"""Find the steps after a convolution that its epilogue can take, and add them to a draft."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Node, Proxy

from faltung.fusion.activations import activation_of, is_number
from faltung.fusion.graphs import (
    CAST,
    are_equal,
    arguments,
    aten,
    calls,
    cast,
    hints,
    is_pointwise,
    is_tensor,
    proxy,
    sole_user,
    value,
)
from faltung.fusion.layers import Draft

_MOST_STEPS = 6
# A number outside these bounds is left to Inductor, so that no product of scales leaves float32's range.
_SMALLEST, _LARGEST = 2.0**-12, 2.0**12


class Link(NamedTuple):
    """One step from a convolution towards `result`."""

    kind: str  # "sum", "scale", "cast", or an activation's name
    result: Node
    number: float = 1.0  # a factor, or the activation's alpha
    operand: Node | None = None


def _is_factor(argument: Any) -> bool:
    return is_number(argument) and _SMALLEST <= abs(argument) <= _LARGEST


def _is_per_channel(operand: Any, y: torch.Tensor) -> bool:
    shape = (1,) * (y.dim() - value(operand).dim()) + tuple(value(operand).shape)
    return are_equal(shape, (1, y.shape[1], *[1] * (y.dim() - 2)))


def _arithmetic(node: Node, user: Node, links: Sequence[Link], dtypes: Sequence[torch.dtype]) -> Link | None:
    """A scale comes before all steps, so it can't follow an activation, and only a number can pass a sum."""
    y, (first, second, *alpha) = value(node), arguments(user)
    is_first, other = first is node, second if first is node else first
    kinds = {link.kind for link in links} - {"cast", "scale"}
    if _is_factor(other) and is_first and kinds <= {"sum"} and calls(user, aten.mul.Tensor, aten.div.Tensor):
        return Link("scale", user, other if calls(user, aten.mul.Tensor) else 1 / other)
    if other is node or not is_tensor(other):
        return None
    if value(other).device != y.device or value(other).dtype not in dtypes:
        return None
    if calls(user, aten.mul.Tensor):
        is_scale = _is_per_channel(other, y) and all(_goes_before_steps(links, y))
        return Link("scale", user, 1.0, other) if is_scale else None
    if calls(user, aten.add.Tensor) and (alpha == [1] or (is_first and _is_factor(*alpha))):
        return Link("sum", user, float(*alpha), other)
    if calls(user, aten.sub.Tensor) and is_first and _is_factor(*alpha):
        return Link("sum", user, -float(*alpha), other)
    return None


def _goes_before_steps(links: Sequence[Link], y: torch.Tensor) -> list[bool]:
    """For each link, whether it becomes part of the bias or the scale."""
    found, is_scaled = [True], False
    for link in links:
        is_bias = link.kind == "sum" and not is_scaled and _is_per_channel(link.operand, y)
        found.append(found[-1] and (is_bias or link.kind in ("cast", "scale")))
        is_scaled |= link.kind == "scale"
    return found[1:]


def _next_link(node: Node, links: Sequence[Link], dtypes: Sequence[torch.dtype]) -> Link | None:
    if match := activation_of(node):
        return Link(match.name, match.result, match.alpha)
    user = sole_user(node)
    if user is None or not is_tensor(user) or value(user).dtype not in dtypes:
        return None
    if calls(user, CAST):
        return Link("cast", user)
    is_arithmetic = calls(user, aten.add.Tensor, aten.sub.Tensor, aten.mul.Tensor, aten.div.Tensor)
    if is_arithmetic and are_equal(value(user).shape, value(node).shape):
        return _arithmetic(node, user, links, dtypes)
    return None


def links_after(convolution: Node) -> list[Link]:
    """The longest chain that ends in the convolution's dtype, and whose inner results nothing else reads."""
    dtype = value(convolution).dtype
    dtypes = dtype, torch.promote_types(dtype, torch.float32)
    links: list[Link] = []
    node, length = convolution, 0
    while sum(link.kind != "cast" for link in links) <= _MOST_STEPS:
        if (link := _next_link(node, links, dtypes)) is None:
            break
        links.append(link)
        node = link.result
        length = len(links) if value(node).dtype == dtype else length
    return links[:length]


def sum_after(dx: Node) -> Link | None:
    """The sum of an input gradient and the gradient from another use of that input."""
    link = _next_link(dx, [], [value(dx).dtype])
    is_whole = link and link.kind == "sum" and are_equal(value(link.operand).shape, value(dx).shape)
    return link if link and is_whole and not joins_a_kernel(link.result) else None


def joins_a_kernel(node: Node) -> bool:
    """Whether Inductor's next elementwise kernel would compute it on the way, with no pass over memory."""
    user = sole_user(node)
    if user is None or calls(user, aten.clone.default):
        return False
    return joins_a_kernel(user) if calls(user, CAST) else is_pointwise(user)


def _vector(draft: Draft, link: Link) -> Proxy:
    assert link.operand
    vector = cast(aten.reshape.default(proxy(link.operand), [draft.layer.filters]), draft.wide)
    return vector if link.number == 1 else aten.mul.Tensor(vector, link.number)


def rescale(draft: Draft, factor: float) -> None:
    """Multiply the result. Its activations, if any, must commute with that, given a new ceiling."""
    steps = tuple(
        (name, number * factor if name in ("sum", "clipped_relu") else number)
        for name, number in draft.tail.steps
    )
    draft.tail = draft.tail._replace(scale=draft.tail.scale * factor, steps=steps)


def _may_scale_weights(draft: Draft, y: torch.Tensor) -> bool:
    """It takes a pass over them in each call, and float16's range may not hold the products."""
    w = value(draft.w)
    is_cheap = math.prod(draft.layer.w_shape) <= math.prod(hints(y.shape))
    return is_cheap and w.dtype != torch.float16 and not draft.layer.transposed


def _scale_weights(draft: Draft) -> None:
    assert draft.scales is not None
    scales, ones = aten.mul.Tensor(draft.scales, draft.tail.scale), [1] * (len(draft.layer.w_shape) - 1)
    scaled = aten.mul.Tensor(cast(draft.w, draft.wide), aten.reshape.default(scales, [-1, *ones]))
    draft.w, draft.scales = cast(scaled, value(draft.w).dtype), None
    draft.bias = None if draft.bias is None else aten.mul.Tensor(scales, draft.bias)
    draft.tail = draft.tail._replace(scale=1.0)


def extend(draft: Draft, links: Sequence[Link], keeps_weights: bool) -> None:
    """Batch norm's scale goes into the weights where it can, so that its shift is a bias.

    Otherwise the shift is a sum, since a bias would need a division by the scale, which may be 0.
    """
    are_early = _goes_before_steps(links, value(links[0].result)) if links else []
    for link, is_early in zip(links, are_early, strict=True):
        y = value(link.result)
        is_shift = link.kind == "sum" and not draft.tail.steps and _is_per_channel(link.operand, y)
        if is_shift and draft.scales is not None and not keeps_weights and _may_scale_weights(draft, y):
            _scale_weights(draft)
            is_early = True
        if link.kind == "scale" and link.operand is None:
            rescale(draft, link.number)
        elif link.kind == "scale":
            vector = _vector(draft, link)
            draft.scales = vector if draft.scales is None else aten.mul.Tensor(draft.scales, vector)
        elif link.kind == "sum" and is_early:
            vector = _vector(draft, link)
            draft.bias = vector if draft.bias is None else aten.add.Tensor(vector, draft.bias)
        elif link.kind != "cast":
            draft.append((link.kind, link.number))
            draft.sums += [proxy(link.operand)] if link.operand else []
