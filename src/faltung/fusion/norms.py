"""Give large group and instance norms, with the activation that follows, to Faltung's kernels.

This happens in Dynamo's graph, because Inductor decomposes the norms before its passes see them. Only a norm
that a convolution reads is taken: Inductor would merge any other with the elementwise steps after it.
"""

import inspect
import logging
import math
import operator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from faltung import compat
from faltung.calls.layouts import looks_channels_last
from faltung.dtypes import KERNEL_FLOATS
from faltung.fusion.graphs import CAST, arguments, calls, hints, proxy, replace, sole_user, value
from faltung.norms import grouped, operators, planning

log = logging.getLogger("faltung.fusion")

OPERATORS = (operators.FORWARD, operators.BACKWARD)
_ACTIVATIONS: dict[Any, str] = {
    **dict.fromkeys((F.relu, torch.relu, torch.relu_, "relu", "relu_"), "relu"),
    F.leaky_relu: "leaky_relu",
    F.silu: "silu",
}
_CONVOLUTIONS = (F.conv1d, F.conv2d, F.conv3d, F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d)
_DROPOUTS = (F.dropout, F.dropout1d, F.dropout2d, F.dropout3d)


class _Norm(NamedTuple):
    x: Node
    weight: Node | None
    bias: Node | None
    groups: int
    eps: float


def _example(node: Node) -> Any:
    return node.meta.get("example_value")


def _named(node: Any) -> dict[str, Any]:
    bound = inspect.signature(node.target).bind(*node.args, **node.kwargs)
    bound.apply_defaults()
    return bound.arguments


def _is_ordinary(node: Node) -> bool:
    """Not a subclass, nor one that a function transform has wrapped."""
    return type(_example(node)) is compat.FakeTensor and not compat.is_transformed(_example(node))


def _norm_of(node: Node) -> _Norm | None:
    if not calls(node, F.group_norm, F.instance_norm):
        return None
    named = _named(node)
    x, weight, bias = named["input"], named["weight"], named["bias"]
    if not all(map(_is_ordinary, filter(None, (x, weight, bias)))) or not 3 <= _example(x).dim() <= 5:
        return None
    if (
        named.get("running_mean")
        or named.get("running_var")
        or named.get("use_input_stats", True) is not True
    ):
        return None
    groups = named.get("num_groups", _example(x).shape[1])
    is_constant = type(groups) is int and type(named["eps"]) is float
    return _Norm(x, weight, bias, groups, named["eps"]) if is_constant and (weight or not bias) else None


def _suits_the_kernels(norm: _Norm) -> bool:
    x, vectors = _example(norm.x), [_example(each) for each in (norm.weight, norm.bias) if each]
    return (
        x.dtype in KERNEL_FLOATS
        and planning.has_kernels(x.device)
        and not free_unbacked_symbols(x)
        and math.prod(hints(x.shape)) >= planning.FEWEST_ELEMENTS
        and {each.dtype for each in vectors} in (set(), {x.dtype}, {torch.float32})
        and all(each.dim() == 1 and each.is_contiguous() for each in vectors)
    )


def _activation_after(node: Node) -> tuple[Node, str, float]:
    """The node that gives the fused result, and its activation."""
    user = sole_user(node)
    if user is None or not user.op.startswith("call_") or user.target not in _ACTIVATIONS:
        return node, "", 0.0
    alpha = _named(user)["negative_slope"] if calls(user, F.leaky_relu) else 0.0
    if type(alpha) not in (int, float) or not math.isfinite(alpha):
        return node, "", 0.0
    return user, _ACTIVATIONS[user.target], float(alpha)


def _is_convolved(node: Node) -> bool:
    for user in node.users:
        does_nothing = calls(user, *_DROPOUTS) and not (_named(user)["p"] and _named(user)["training"])
        if calls(user, *_CONVOLUTIONS) or (does_nothing and _is_convolved(user)):
            return True
    return False


def _take(graph: Graph, node: Node, norm: _Norm) -> None:
    last, activation, alpha = _activation_after(node)
    if not _is_convolved(last):
        log.info("%s: left to Inductor, since no convolution reads it", node.name)
        return
    y = _example(node)
    channels_last = looks_channels_last(hints(y.shape), hints(y.stride()))
    with graph.inserting_before(node):  # its input may change before the activation
        call = graph.call_function(operators.FORWARD, (*norm, y.dtype, channels_last, activation, alpha))
        result = graph.call_function(operator.getitem, (call, 0))
    call.meta, result.meta = dict(node.meta), dict(last.meta)
    statistics = y.new_empty(y.shape[0], norm.groups, dtype=torch.float32)
    call.meta["example_value"] = y, statistics, statistics
    last.replace_all_uses_with(result)
    for old in dict.fromkeys((last, node)):
        graph.erase_node(old)
    log.info("%s: Faltung's norm, fused with %s", node.name, activation or "nothing")


def take_norms(module: GraphModule) -> None:
    """In a graph from Dynamo, and in those of its checkpoints."""
    for each in module.modules():
        if not isinstance(each, GraphModule) or any("dual" in str(node.target) for node in each.graph.nodes):
            continue
        for node in list(each.graph.nodes):
            if (norm := _norm_of(node)) and _suits_the_kernels(norm):
                _take(each.graph, node, norm)
        each.recompile()


def made_channels_last(node: Any) -> Node:
    """Replace a norm's call in Inductor's graph. The new one also makes the casts of its result or of dy."""
    results = {user.args[1]: user for user in node.users}
    if calls(node, operators.FORWARD):
        a = grouped.FORWARD.arguments(*arguments(node))
        cast = sole_user(results[0]) if 0 in results and a.dtype == torch.float32 else None
        if cast and calls(cast, CAST) and value(cast).dtype in KERNEL_FLOATS:
            a, results[0] = a._replace(dtype=value(cast).dtype), cast
    else:
        a = grouped.BACKWARD.arguments(*arguments(node))
        if calls(a.dy, CAST) and value(a.dy).dtype == torch.float32:
            a = a._replace(dy=a.dy.args[0]) if value(a.dy.args[0]).dtype in KERNEL_FLOATS else a
    with node.graph.inserting_before(node):
        values = [proxy(each) if isinstance(each, Node) else each for each in a._replace(channels_last=True)]
        call = node.target(*values)
        new = {index: call[index].node for index in results}
    for index, old in results.items():
        replace(old, new[index])
    return call.node
