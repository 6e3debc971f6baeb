"""Recognise the epilogue's activations in the forms that Inductor decomposes them into."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch.fx import Node

from faltung.fusion.graphs import aten, calls

# A pattern is an operator and its arguments' patterns, a number, or one of these two.
_X, _ALPHA = "the input", "any number"
_ADD, _MUL, _WHERE = aten.add.Tensor, aten.mul.Tensor, aten.where.self
_IS_POSITIVE, _TIMES_ONE = (aten.gt.Scalar, _X, 0), (_MUL, _X, 1)
_PATTERNS: list[tuple[str, Any]] = [
    ("relu", (aten.relu.default, _X)),
    ("tanh", (aten.tanh.default, _X)),
    ("sigmoid", (aten.sigmoid.default, _X)),
    ("clipped_relu", (aten.clamp_max.default, (aten.clamp_min.default, _X, 0), _ALPHA)),
    ("leaky_relu", (_WHERE, _IS_POSITIVE, _X, (_MUL, _X, _ALPHA))),
    ("elu", (_WHERE, _IS_POSITIVE, _X, (_MUL, (aten.expm1.default, _X), _ALPHA))),
    ("elu", (_WHERE, _IS_POSITIVE, _X, (aten.expm1.default, _X))),
    ("elu", (_WHERE, _IS_POSITIVE, _TIMES_ONE, (_MUL, (aten.expm1.default, _TIMES_ONE), _ALPHA))),
    ("silu", (_MUL, _X, (aten.sigmoid.default, _X))),
    ("silu", (aten.div.Tensor, _X, (_ADD, (aten.exp.default, (aten.neg.default, _X)), 1))),
    ("gelu", (_MUL, (_MUL, _X, 0.5), (_ADD, (aten.erf.default, (_MUL, _X, math.sqrt(0.5))), 1))),
]
_DEPTH = 3  # of the shortest way from the input to the result, in any pattern


class Match(NamedTuple):
    name: str
    alpha: float
    result: Node


def is_number(argument: Any) -> bool:
    return type(argument) in (int, float) and math.isfinite(argument)


def _matches(pattern: Any, argument: Any, x: Node, nodes: set[Node], alphas: list[float]) -> bool:
    if pattern is _X:
        return argument is x
    if pattern is _ALPHA:
        alphas.append(argument)
        return is_number(argument)
    if not isinstance(pattern, tuple):
        return is_number(argument) and argument == pattern
    target, *parts = pattern
    if not calls(argument, target) or argument.kwargs or len(argument.args) != len(parts):
        return False
    nodes.add(argument)
    return all(_matches(*pair, x, nodes, alphas) for pair in zip(parts, argument.args, strict=True))


def _near_descendants(x: Node) -> Iterator[Node]:
    level = [x]
    for _ in range(_DEPTH):
        level = list(dict.fromkeys(user for node in level for user in node.users))
        yield from level


def activation_of(x: Node) -> Match | None:
    """The activation that is all that reads x, if nothing else reads its inner steps."""
    for result in _near_descendants(x):
        for name, pattern in _PATTERNS:
            nodes: set[Node] = set()
            alphas: list[float] = []
            if not _matches(pattern, result, x, nodes, alphas):
                continue
            alpha = float(alphas[0]) if alphas else float(name == "elu")
            is_private = all(nodes.issuperset(node.users) for node in (nodes - {result}) | {x})
            if is_private and (name != "clipped_relu" or alpha > 0):
                return Match(name, alpha, result)
    return None
