"""Replace each convolution of a graph, with what can be fused into it, by one of Faltung's operators."""

import itertools
import logging
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch.fx import Graph, Node

from faltung import compat
from faltung.api import packed
from faltung.calls.convolution import Convolution, Tail
from faltung.fusion import borders, demands, epilogue, norms, prologue, quantized
from faltung.fusion.epilogue import Link
from faltung.fusion.graphs import (
    are_equal,
    arguments,
    aten,
    calls,
    erase_unused,
    leads_to,
    mutates,
    proxy,
    replace,
    sizes,
    value,
)
from faltung.fusion.layers import BACKWARD, BROADCAST, FORWARD, Draft, Layer, layer_of, operands
from faltung.fusion.prologue import Prologue
from faltung.policy import Policy

log = logging.getLogger("faltung.fusion")


class Refused(Exception):
    """The policy can't serve a forward pass in any rewritten form."""


class Rewriter:
    """The calls name no policy. Like the convolutions that they replace, they follow the enabled one."""

    def __init__(self, graph: Graph, policy: Policy, is_trial: bool = False) -> None:
        self._graph, self._policy = graph, policy
        self._say = log.debug if is_trial else log.info
        self._writes_before: dict[Node, int] = {}
        self._results: set[Node] = set()  # what the forward calls will write, with all their steps

    def _count_writes(self) -> dict[Node, int]:
        """No read may move past a write to one of the graph's inputs."""
        nodes = self._graph.nodes
        return dict(zip(nodes, itertools.accumulate(map(mutates, nodes)), strict=True))

    def run(self) -> list[Node]:
        """Give the new calls. It goes backwards, so the sum of two convolutions is part of the later one."""
        of_norms = [node for node in self._graph.nodes if calls(node, *norms.OPERATORS)]
        made = [norms.made_channels_last(node) for node in of_norms]
        self._writes_before = self._count_writes()
        nodes = [node for node in reversed(self._graph.nodes) if calls(node, FORWARD, BACKWARD)]
        self._results = {_end(node, _links_after(node)) for node in nodes if calls(node, FORWARD)}
        for node in nodes:
            if node.users:  # a gradient may have been all that read it, and only for its shape
                made += self._forward(node) if calls(node, FORWARD) else self._backward(node)
        compat.topological_sort(self._graph)
        return made

    def _forward(self, node: Node) -> list[Node]:
        (x, w, _), layer = operands(node), layer_of(node)
        before = (
            quantized.dequantizing_before(x, w, layer)
            or prologue.padding_before(x, layer)
            or prologue.upsampling_before(x, layer)
            or borders.borders_before(x, layer, self._results)
        )
        links = _links_after(node)
        if links and epilogue.joins_a_kernel(links[-1].result):
            self._say("%s: what follows stays in the elementwise kernel that reads it", node.name)
            links = []
        options = itertools.product([before, None] if before else [None], [links, []] if links else [[]])
        return next(made for option in options if (made := self._attempt(node, *option)))

    def _attempt(self, node: Node, before: Prologue | None, links: Sequence[Link]) -> list[Node]:
        """The new calls. There are none if the policy refuses what is fused."""
        last = _end(node, links)
        is_int8 = before is not None and before.name == "int8"
        quantizer = quantized.quantizer_after(last, links) if is_int8 else None
        last = quantizer or last
        parts = [before.name] if before else []
        parts += [link.kind for link in links if link.kind != "cast"] + ["quantise"] * bool(quantizer)
        if len({self._writes_before[each] for each in (node, last, *(before.nodes if before else ()))}) > 1:
            self._say("%s: not fused with %s: an input changes in between", node.name, ", ".join(parts))
            return []
        with self._graph.inserting_before(last):
            x, w, bias = operands(node)
            draft = Draft(layer_of(node), proxy(x), proxy(w), bias and proxy(bias), Tail(value(node).dtype))
            epilogue.extend(draft, links, keeps_weights=is_int8)
            if before:
                before.apply(draft)
            if quantizer:
                quantized.quantize(draft, quantizer)
            emitted = [_emit(draft)]
            result = proxy(emitted[0].node)
            for strip in before.strips(draft) if before else ():
                emitted.append(_emit(strip.draft))
                result = aten.index_put.default(result, strip.indices, proxy(emitted[-1].node))
        refusals = (demands.forward_refusal(self._policy, e.layer, e.tail, e.tensors) for e in emitted)
        if reason := next(filter(None, refusals), None):
            if not parts:
                raise Refused(reason)
            self._say("%s: not fused with %s: %s", node.name, ", ".join(parts), reason)
            erase_unused(result.node)
            return []
        self._say("%s: fused with %s", node.name, ", ".join(parts) or "nothing; channels-last")
        self._replace(last, result.node)
        return [each.node for each in emitted]

    def _replace(self, last: Node, call: Node) -> None:
        added = call
        while added not in self._writes_before:
            self._writes_before[added], added = self._writes_before[last], added.prev
        replace(last, call)

    def _summed_input_gradient(self, node: Node) -> Node | None:
        """The input gradient is the forward pass of the transposed layer, which can take a sum."""
        dx = next((user for user in node.users if user.args[1] == 0), None)
        link = dx and not compat.inductor_config.emulate_precision_casts and epilogue.sum_after(dx)
        if not link or self._writes_before[link.result] != self._writes_before[node]:
            return None
        (x, w, dy), layer = operands(node), layer_of(node)
        if reason := demands.summed_gradient_refusal(self._policy, layer, value(x), link.number):
            self._say("%s: not fused with a sum: %s", node.name, reason)
            return None
        with self._graph.inserting_before(link.result):
            g = layer.reversed_geometry(sizes(proxy(x)))
            tensors: Any = proxy(dy), proxy(w), None, None, None, link.operand and proxy(link.operand)
            tail = Tail(value(dy).dtype, (("sum", link.number),))
            call: Any = packed.forward_operator(Convolution(g, True, None), tail, *tensors)
        self._say("%s: its input gradient is fused with sum", node.name)
        self._replace(link.result, call.node)
        return call.node

    def _backward(self, node: Node) -> list[Node]:
        wanted, calls_made = list(arguments(node)[-1]), []
        if wanted[0] and (call := self._summed_input_gradient(node)):
            wanted[0], calls_made = False, [call]
        return [*calls_made, self._gradients(node, wanted)] if node.users else calls_made

    def _gradients(self, node: Node, wanted: list[bool]) -> Node:
        (x, w, dy), layer = operands(node), layer_of(node)
        results: list[tuple[Node, Any]] = [(user, user.args[1]) for user in node.users]
        summed = _bias_gradient(dy) if wanted[1] and not wanted[2] else None
        if summed and self._writes_before[summed] == self._writes_before[node] and not leads_to(summed, node):
            if reason := demands.backward_refusal(self._policy, layer, value(x), [*wanted[:2], True]):
                self._say("%s: not fused with the bias gradient: %s", node.name, reason)
            else:
                results, wanted[2] = [*results, (summed, 2)], True
        with self._graph.inserting_before(node):
            convolution = Convolution(layer.geometry(sizes(proxy(x))), True, None)
            read: Any = proxy(dy), proxy(x) if wanted[1] else None, proxy(w) if wanted[0] else None
            gradients: Any = packed.backward_operator(convolution, wanted[2], *read)
        self._say(
            "%s: fused with %s", node.name, "the bias gradient" if wanted[2] else "nothing; channels-last"
        )
        call = next(each.node.args[0] for each in gradients if each is not None)
        for old, index in results:
            if gradients[index] is not None:
                replace(old, gradients[index].node)
        return call


def _links_after(convolution: Node) -> list[Link]:
    return [] if compat.inductor_config.emulate_precision_casts else epilogue.links_after(convolution)


def _end(convolution: Node, links: Sequence[Link]) -> Node:
    return links[-1].result if links else convolution


class _Emitted(NamedTuple):
    node: Node
    layer: Layer
    tail: Tail
    tensors: list[Node | None]


def _emit(draft: Draft) -> _Emitted:
    geometry, tail, scales = draft.layer.geometry(sizes(draft.x)), draft.tail, draft.scales
    if scales is not None and tail.scale != 1:
        scales, tail = aten.mul.Tensor(scales, tail.scale), tail._replace(scale=1.0)
    y_shape, sums = [value(size) for size in geometry.y_shape], []
    for addend in draft.sums:
        if not are_equal(value(addend).shape, y_shape):
            addend = aten.expand.default(addend, list(geometry.y_shape))
            addend.node.meta[BROADCAST] = True
        sums.append(addend)
    tensors: list[Any] = [draft.x, draft.w, draft.bias, scales, draft.zero_points, *sums]
    result: Any = packed.forward_operator(Convolution(geometry, True, None), tail, *tensors)
    return _Emitted(result.node, draft.layer, tail, [None if each is None else each.node for each in tensors])


def _bias_gradient(dy: Node) -> Node | None:
    """On a GPU, Inductor splits it off as a sum."""
    rank = value(dy).dim()
    for user in dy.users:
        if calls(user, aten.sum.dim_IntList):
            _, axes, keeps_axes, dtype = arguments(user)
            spares_channels = sorted(axis % rank for axis in axes or ()) == [0, *range(2, rank)]
            if spares_channels and not keeps_axes and dtype is None:
                return user
    return None
