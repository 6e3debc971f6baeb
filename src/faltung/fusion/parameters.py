"""Prepare many layers' parameters in one kernel, and finish their gradients in one.

Inductor would launch a kernel for each cast, layout copy or folded batch norm. A launch takes the host longer
than such a kernel takes the device.
"""

import itertools
import math
import operator
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

import torch
from torch.fx import Graph, Node

from faltung import compat
from faltung.fusion.graphs import (
    calls,
    hints,
    is_pointwise,
    is_static,
    is_tensor,
    is_view,
    mutates,
    outputs,
    proxy,
    value,
)

# A batch's tensors are all alive at once. They may add this share to the memory that the graph needs anyway.
LARGEST_SHARE = 1 / 32
# A larger tensor hides its launch. It could also need a longer grid than a shared kernel can have.
_MOST_ELEMENTS = 2**21
# Each is one more `elif`, which Triton compiles by recursion. About 100 overflow Python 3.12.1's stack.
MOST_TENSORS = 32


def _bytes(nodes: Iterable[Any]) -> int:
    tensors = map(value, filter(is_tensor, nodes))
    return sum(math.prod(hints(tensor.shape)) * tensor.dtype.itemsize for tensor in tensors)


def _is_elementwise(node: Node) -> bool:
    return is_pointwise(node) or is_view(node)


def _steps_before(nodes: Iterable[Node], through: Callable[[Node], bool] = _is_elementwise) -> set[Node]:
    """Such steps that lead to the nodes, and what those start from."""
    seen: set[Node] = set()
    level = set(nodes)
    while level := {source for step in filter(through, level) for source in step.all_input_nodes} - seen:
        seen |= level
    return seen


def _kernel_of(node: Any, is_source: Callable[[Node], bool]) -> Node | None:
    """The elementwise step that writes a tensor, if it needs nothing but such steps on those sources."""
    while is_tensor(node) and (is_view(node) or calls(node, compat.force_stride_order)):
        node = node.args[0]
    if not (is_tensor(node) and is_pointwise(node) and is_static(value(node))):
        return None
    if value(node).numel() > _MOST_ELEMENTS or not value(node).is_floating_point():
        return None
    starts = [step for step in _steps_before([node]) if not _is_elementwise(step)]
    return node if all(map(is_source, starts)) else None


def _batches(kernels: Iterable[Node], budget: float) -> Iterator[list[Node]]:
    batch: list[Node] = []
    for node in kernels:
        if len(batch) == MOST_TENSORS or _bytes([*batch, node]) > budget:
            yield batch
            batch = []
        batch += [node] * (_bytes([node]) <= budget)
    yield batch


def _join(batch: list[Node]) -> None:
    """Inductor gives a `foreach` operator one kernel, which takes in the steps before it."""
    with batch[0].graph.inserting_before(max(batch).next):
        results = compat.multiply_each([proxy(node) for node in batch], 1)
        copies = [results[index].node for index in range(len(batch))]
    for node, copy in zip(batch, copies, strict=True):
        node.replace_all_uses_with(copy, lambda user: user is not results.node)


def batch_small_kernels(graph: Graph, rewritten: Collection[Node]) -> None:
    """Those that feed the new calls from the graph's inputs, and those from their results to its outputs."""
    # Steps will move, but none past a write to one of the graph's inputs.
    movable = set(itertools.takewhile(lambda node: not mutates(node), graph.nodes))
    made = sorted(movable.intersection(rewritten))
    inputs, results = graph.find_nodes(op="placeholder"), outputs(graph)
    needs = [_bytes(inputs), _bytes(results), *(_bytes([call, *call.all_input_nodes]) for call in made)]

    def is_gradient(node: Node) -> bool:
        return calls(node, operator.getitem) and calls(
            node.args[0], torch.ops.faltung.packed_conv_backward.default
        )

    operands = [operand for call in made for operand in call.all_input_nodes]
    prepared = [_kernel_of(node, lambda source: source.op == "placeholder") for node in operands]
    # A gradient that another call reads can't wait for that call's results.
    unread = movable - _steps_before(made, through=lambda node: True)
    finished = sorted(unread.intersection(_kernel_of(node, is_gradient) for node in results))
    for kernels in (list(dict.fromkeys(filter(None, prepared))), finished):
        # One kernel can't both write a tensor and read it.
        earlier = _steps_before(kernels)
        apart = [node for node in kernels if node not in earlier]
        for batch in _batches(apart, LARGEST_SHARE * max(needs)):
            if len(batch) > 1:
                _join(batch)
    compat.topological_sort(graph)
