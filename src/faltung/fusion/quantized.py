"""Turn the dequantise, convolve, quantise of PyTorch's PT2E flow into one int8 call."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node, map_arg

from faltung import compat
from faltung.dtypes import BYTES
from faltung.fusion.epilogue import Link, rescale
from faltung.fusion.graphs import (
    are_equal,
    arguments,
    aten,
    calls,
    cast,
    is_tensor,
    is_view,
    proxy,
    replace,
    sole_user,
    value,
)
from faltung.fusion.layers import Draft, Layer
from faltung.fusion.prologue import Prologue

_MOST_TERMS = (2**31 - 1) // 255**2  # in a sum that can't overflow
_COMMUTE_WITH_A_SCALE = {"cast", "scale", "sum", "relu", "leaky_relu", "clipped_relu"}


def _is(node: Any, name: str) -> bool:
    """By name, because the operators exist only once something has imported them."""
    return isinstance(node, Node) and str(node.target) == f"quantized_decomposed.{name}.default"


def _has_constants(node: Node) -> bool:
    """A per-tensor operator's scale is a number, and its zero point lies in the range of its bytes."""
    _, scale, zero_point, _, _, dtype = arguments(node)[:6]
    if dtype not in BYTES or type(scale) is not float or type(zero_point) is not int:
        return False
    return 0 < scale < math.inf and torch.iinfo(dtype).min <= zero_point <= torch.iinfo(dtype).max


def _is_dequantized(node: Any) -> bool:
    return _is(node, "dequantize_per_tensor") and _has_constants(node) and value(node).dtype == torch.float32


def drop_constant_zeros(module: GraphModule) -> None:
    """In a graph from Dynamo. Symmetric weights come with zero points too, which rule out the fast kernels.

    Dynamo compiles again if their buffer is replaced or written to.
    """
    count = len(module.graph.nodes)
    for node in module.graph.nodes:
        if not (
            _is(node, "dequantize_per_channel") and len(node.args) > 2 and isinstance(node.args[2], Node)
        ):
            continue
        given = node.args[2].meta.get("grapharg")
        if given is None or "_buffers_" not in node.args[2].name:  # an argument may be new in each call
            continue
        with compat.no_dispatch_modes():
            if type(given.example) is not torch.Tensor or given.example.is_inference() or given.example.any():
                continue
        version = compat.AttrSource(given.source, compat.VERSION_ATTRIBUTE)
        compat.install_guard(
            given.source.make_guard(compat.GuardBuilder.ID_MATCH),
            version.make_guard(compat.GuardBuilder.EQUALS_MATCH),
        )
        with module.graph.inserting_before(node):  # not None, which Inductor can't lower
            zeros = module.graph.call_function(torch.zeros_like, (node.args[2],))
        zeros.meta["example_value"] = node.args[2].meta["example_value"]
        node.update_arg(2, zeros)
    if len(module.graph.nodes) > count:
        module.recompile()


def _sum_bytes(draft: Draft) -> None:
    """A quantised residual is read as it is, unless it has a zero point, or is an input that may change."""
    steps, places = list(draft.tail.steps), [i for i, step in enumerate(draft.tail.steps) if step[0] == "sum"]
    for index, (place, addend) in enumerate(zip(places, draft.sums, strict=True)):
        if _is_dequantized(addend.node):
            source, scale, zero_point = arguments(addend.node)[:3]
            if zero_point == 0 and source.op == "call_function" and not is_view(source):
                draft.sums[index], steps[place] = proxy(source), ("sum", steps[place][1] * scale)
    draft.tail = draft.tail._replace(steps=tuple(steps))


def dequantizing_before(x: Node, w: Node, layer: Layer) -> Prologue | None:
    by_channel = _is(w, "dequantize_per_channel") and arguments(w)[3] == 0 and value(w.args[0]).dtype in BYTES
    if not (_is_dequantized(x) and (by_channel or _is_dequantized(w))):
        return None
    if layer.transposed or math.prod(layer.w_shape[1:]) > _MOST_TERMS:
        return None
    (x_bytes, x_scale, x_zero), (w_bytes, w_scale, w_zero) = arguments(x)[:3], arguments(w)[:3]

    def apply(draft: Draft) -> None:
        """It comes after the epilogue's links, so that the bias is whole when it changes its units."""
        draft.x, draft.w = proxy(x_bytes), proxy(w_bytes)
        draft.tail = draft.tail._replace(input_zero_point=x_zero)
        if by_channel:
            unit = aten.mul.Tensor(cast(proxy(w_scale), torch.float32), x_scale)
            draft.scales = unit if draft.scales is None else aten.mul.Tensor(draft.scales, unit)
            are_zero = w_zero is None or (calls(w_zero, aten.full.default) and arguments(w_zero)[1] == 0)
            draft.zero_points = None if are_zero else cast(proxy(w_zero), torch.int32)
        else:
            unit = x_scale * w_scale
            draft.tail = draft.tail._replace(scale=draft.tail.scale * unit, weight_zero_point=w_zero)
        if draft.bias is not None:
            draft.bias = aten.div.Tensor(draft.bias, unit)
        _sum_bytes(draft)

    return Prologue("int8", [x, w], apply)


def quantizer_after(node: Node, links: Sequence[Link]) -> Node | None:
    """The node that alone reads a chain's result, and rounds it to the whole range of a byte."""
    user = sole_user(node)
    if user is None or not (_is(user, "quantize_per_tensor") and _has_constants(user)):
        return None
    least, most, dtype = arguments(user)[3:6]
    is_whole_range = (least, most) == (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
    return user if is_whole_range and all(link.kind in _COMMUTE_WITH_A_SCALE for link in links) else None


def quantize(draft: Draft, quantizer: Node) -> None:
    _, scale, zero_point, _, _, dtype = arguments(quantizer)
    rescale(draft, 1 / scale)
    draft.tail = draft.tail._replace(out_dtype=dtype, output_zero_point=zero_point)


def _picking_call(node: Any) -> Any:
    """The call behind a result whose every element is one of its inputs', and the same one at any scale."""
    if calls(node, operator.getitem) and node.args[1] == 0:
        return node.args[0] if calls(node.args[0], compat.max_pool_with_offsets) else None
    return node if calls(node, aten.cat.default, aten.view.default) else None


def _undoes(node: Any, settings: list[Any]) -> bool:
    """Whether it dequantises what the graph has quantised with these settings."""
    if not (_is_dequantized(node) and _is(source := node.args[0], "quantize_per_tensor")):
        return False
    is_alike = arguments(node)[1:6] == arguments(source)[1:6] == settings
    return is_alike and are_equal(value(node).stride(), value(source).stride())


def _in_bytes(node: Any) -> Any:
    return proxy(node.args[0] if is_tensor(node) else node)


def stay_in_bytes(graph: Graph) -> None:
    """Pool, join and view quantised tensors as they are, where the result is quantised in the same way.

    Inductor would lower those to steps of its own, which no later pass can see through.
    """
    for quantizer in [node for node in graph.nodes if _is(node, "quantize_per_tensor")]:
        source, *settings = arguments(quantizer)
        call = _picking_call(source)
        if call and all(_undoes(each, settings) for each in call.all_input_nodes if is_tensor(each)):
            with graph.inserting_before(call):
                values, named = map_arg((call.args, call.kwargs), _in_bytes)
                result = call.target(*values, **named)
                replace(quantizer, (result if source is call else result[0]).node)
