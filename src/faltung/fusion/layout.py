"""Carry channels-last from one rewritten call to the next, and restore the strides wherever they show.

Inductor lays out a graph's outputs, and decides what it may overwrite in place, by the nodes' fake values.
So those are worked out again for all that follows a rewritten call.
"""

import functools
import itertools
import operator
import re
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node, map_arg

from faltung import compat
from faltung.fusion import accumulation, norms
from faltung.fusion.graphs import (
    are_equal,
    aten,
    calls,
    evaluate,
    hints,
    is_operator,
    is_pointwise,
    is_static,
    is_tensor,
    is_view,
    outputs,
    proxy,
    size,
    value,
)
from faltung.fusion.layers import BACKWARD, BROADCAST, FORWARD

_READS_STRIDES = re.compile(
    r"as_strided|stride\b|resize|storage|\.set_?\.|view_as_|view\.dtype|alias\w|contiguous"
)
_TAKE_ANY_STRIDES = ("aten", "prims", "quantized_decomposed")


@functools.cache
def allow_symbolic_strides() -> None:
    """Before torch 2.14, Inductor can't sort strides such as `4` and `4 * h * w`. Their present values do."""
    lower = compat.lowerings[compat.force_stride_order]
    compat.lowerings[compat.force_stride_order] = lambda tensor, strides: lower(
        tensor, compat.inductor_state.graph.sizevars.size_hints(strides)
    )


def _needs_its_strides(node: Any) -> bool:
    """Whether its result may depend on how its inputs lie in memory, as a custom operator's may."""
    if calls(node, FORWARD, BACKWARD, *norms.OPERATORS) or not is_operator(node):
        return False
    return (
        node.target.namespace not in _TAKE_ANY_STRIDES
        or bool(_READS_STRIDES.search(str(node.target)))
        # Inductor hands these kernels the fake values' strides, trusting that they ran in eager mode.
        or compat.layout_constraint(node.target) is not None
    )


def _order(tensor: Tensor) -> list[int]:
    """Its axes, from the innermost."""
    strides = hints(tensor.stride())
    return sorted(range(tensor.dim()), key=lambda axis: (strides[axis], -axis))


def _is_dense(tensor: Tensor, order: Sequence[int]) -> bool:
    shape, strides, step = hints(tensor.shape), hints(tensor.stride()), 1
    for axis in order:
        if shape[axis] > 1 and strides[axis] != step:
            return False
        step *= shape[axis]
    return True


def _channels_last(tensor: Tensor) -> list[int]:
    return [1, *range(tensor.dim() - 1, 1, -1), 0]


def _copy(node: Node, order: Sequence[int], like: Tensor | None = None) -> Node:
    """A dense copy. Inductor merges it into the kernel that computes the node, if that is one of its own."""
    source = proxy(node)
    steps = [1, *itertools.accumulate([size(source, axis) for axis in order[:-1]], operator.mul)]
    strides = [steps[order.index(axis)] for axis in range(len(order))]
    if like is not None:  # the stride of an axis of size 1 can be any of them
        strides = [
            next((step for step in steps if are_equal([value(step)], [wanted])), stride)
            for stride, wanted in zip(strides, like.stride(), strict=True)
        ]
    return compat.force_stride_order(aten.clone.default(source), strides).node


def _bases(nodes: Sequence[Any]) -> Iterator[Node]:
    for node in nodes:
        while isinstance(node, Node) and is_view(node):
            node = node.args[0]
        if is_tensor(node) and node.op == "call_function" and value(node).dim() > 1:
            yield node


def _read_bases(graph: Graph) -> list[Node]:
    readers = filter(_needs_its_strides, graph.nodes)
    return list(dict.fromkeys(_bases([source for node in readers for source in node.all_input_nodes])))


def _has_no_gaps(node: Node) -> bool:
    return _is_dense(value(node), _order(value(node)))


def _hold(node: Node, users: Sequence[Node]) -> None:
    with node.graph.inserting_before(users[0] if len(users) == 1 else node.next):
        held = compat.force_stride_order(proxy(node), list(value(node).stride()))
    for user in users:
        user.replace_input_with(node, held.node)


def free_saved_strides(joint: Graph) -> bool:
    """Let the tensors that forward saves for backward change their strides, and say whether they may.

    Inductor works out backward's fake values from the saved tensors. So the strides that must not follow
    those are written into the graph, before it is cut in two.
    """
    # For a saved tensor with other strides, AOTAutograd compiles backward with their values in this call.
    if not all(is_static(value(node)) for node in joint.nodes if is_tensor(node)):
        return False
    of_backward = {node for node in joint.find_nodes(op="placeholder") if "tangents" in str(node.target)}
    if not of_backward:
        return True
    if not all(map(_has_no_gaps, read := _read_bases(joint))):
        return False
    for node in joint.nodes:
        if not of_backward.isdisjoint(node.all_input_nodes):
            of_backward.add(node)
    output = joint.output_node()
    for node in output.all_input_nodes:
        if node in of_backward and any(_bases([node])) and value(node).dim() > 1 and _has_no_gaps(node):
            _hold(node, [output])
    for node in read:
        _hold(node, list(node.users))  # all, because Inductor may make the two share their memory
    return True


class Layout:
    """Make it before any rewrite, while the fake values have the strides of eager mode.

    Args:
        free: The places of the outputs whose strides may change.
    """

    def __init__(self, graph: Graph, free: Collection[int]) -> None:
        self._graph, self._free = graph, free
        visible = [node for place, node in enumerate(outputs(graph)) if place not in free]
        self._readers = {node for node in graph.nodes if _needs_its_strides(node)}
        self._kept = dict.fromkeys([*_bases(visible), *_read_bases(graph)])
        self._pins: dict[Node, Tensor] = {}

    def can_restore(self) -> bool:
        return all(map(_has_no_gaps, self._kept))

    def pin(self) -> None:
        """Put a stand-in between each tensor whose strides show and all that could see them."""
        for node in self._kept:
            with self._graph.inserting_after(node):
                pin = self._graph.call_function(aten.clone.default, (node,))
            self._pins[pin] = pin.meta["val"] = value(node)
            node.replace_all_uses_with(
                pin, lambda user: user.op == "output" or user in self._readers or is_view(user)
            )

    def settle(self, rewritten: Collection[Node]) -> None:
        """After the rewrites, whose new calls are given."""
        moved = set(rewritten)
        for node in list(self._graph.nodes):
            is_stale = not moved.isdisjoint(node.all_input_nodes)
            if node in self._pins:
                moved.add(self._restored(node))
                continue
            if node in rewritten:
                self._feed(node, rewritten)
            elif is_stale and accumulation.adds_channels_last_values(node):
                moved.add(node := accumulation.turned(node))
            elif is_stale and node.op == "call_function":
                self._refresh(node)
                if isinstance(value(node), Tensor | list | tuple):
                    moved.add(node)
            if self._should_relay(node, rewritten):
                moved.add(self._relay(node))

    def _restored(self, pin: Any) -> Node:
        source, before = pin.args[0], self._pins[pin]
        if not are_equal(value(source).stride(), before.stride()):
            with self._graph.inserting_before(pin):
                source = _copy(source, _order(before), before)
        pin.replace_all_uses_with(source)
        self._graph.erase_node(pin)
        return source

    def _refresh(self, node: Any) -> None:
        if calls(node, aten.view.default):
            node.target = aten.reshape.default
        evaluate(node)
        if calls(node, aten.reshape.default):
            # Inductor takes every reshape for a view, so one that can't be a view needs a copy of its own.
            source = node.args[0]
            if value(node).untyped_storage() is not value(source).untyped_storage():
                with self._graph.inserting_before(node):
                    copy = aten.clone.default(proxy(source), memory_format=torch.contiguous_format)
                node.replace_input_with(source, copy.node)
                evaluate(node)

    def _should_relay(self, node: Node, rewritten: Collection[Node]) -> bool:
        """Otherwise Inductor would write an elementwise result once for a call, and again for the others."""
        is_shared = is_pointwise(node) and len(node.users) > 1
        return is_shared and any(user in rewritten and node in _images(user) for user in node.users)

    def _relay(self, node: Node) -> Node:
        users = [user for user in node.users if user not in self._pins]
        with self._graph.inserting_before(node.next):
            copy = _copy(node, _channels_last(value(node)))
        for user in users:
            user.replace_input_with(node, copy)
        return copy

    def _feed(self, call: Node, rewritten: Collection[Node]) -> None:
        for source in _images(call):
            if not _is_dense(value(source), order := _channels_last(value(source))):
                with self._graph.inserting_before(call):
                    copy = _copy(source, order)
                for user in [user for user in source.users if user in rewritten]:
                    user.replace_input_with(source, copy)
                self._save_instead(source, copy)
        # Inductor gives the operator exactly these strides.
        call.meta["eager_input_vals"] = map_arg(call.args, value), {}

    def _save_instead(self, source: Node, copy: Node) -> None:
        """So that a tensor is written once. An input is there anyway, and a held one must stay as it is."""
        if any(not calls(base, compat.force_stride_order) for base in _bases([source])):
            nodes = outputs(self._graph)
            if places := [place for place in self._free if nodes[place] is source]:
                results = tuple(copy if place in places else node for place, node in enumerate(nodes))
                self._graph.output_node().args = (results,)


def _images(call: Node) -> list[Node]:
    """The operands that a call wants channels-last: all but vectors and broadcast sums."""
    tensors = [source for source in call.all_input_nodes if is_tensor(source) and value(source).dim() > 2]
    return [source for source in tensors if not source.meta.get(BROADCAST)]
