"""Read and extend Inductor's graphs, in which each node holds a fake value."""

import contextlib
import functools
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node, Proxy, map_arg
from torch.fx.experimental.symbolic_shapes import is_concrete_int, statically_known_true
from torch.fx.proxy import GraphAppendingTracer

from faltung import compat
from faltung.problem import Ints

aten = torch.ops.aten
_ARITHMETIC = {"Add": operator.add, "Mul": operator.mul, "FloorDiv": operator.floordiv}  # by SymPy's names
CAST = torch.ops.prims.convert_element_type.default


def value(source: Any) -> Any:
    """What a node or a proxy stands for. A constant stands for itself."""
    source = source.node if isinstance(source, Proxy) else source
    return source.meta.get("val") if isinstance(source, Node) else source


def is_tensor(source: Any) -> bool:
    return isinstance(value(source), Tensor)


def calls(source: Any, *targets: Any) -> bool:
    return isinstance(source, Node) and source.op == "call_function" and source.target in targets


def is_operator(node: Node) -> bool:
    return isinstance(node.target, compat.OpOverload)


@functools.cache
def _schema(target: Any) -> Any:
    name, _, overload = target.name().partition(".")
    return compat.find_schema(name, overload)


def arguments(node: Node) -> list[Any]:
    """An operator's arguments in the order of its schema, with their defaults."""
    rest = _schema(node.target).arguments[len(node.args) :]
    return [*node.args, *(node.kwargs.get(each.name, each.default_value) for each in rest)]


def mutates(node: Node) -> bool:
    return is_operator(node) and _schema(node.target).is_mutable


def is_view(node: Any) -> bool:
    if calls(node, operator.getitem):
        return is_view(node.args[0])
    return is_operator(node) and node.target.is_view


def is_pointwise(node: Any) -> bool:
    return calls(node, CAST) or (is_operator(node) and torch.Tag.pointwise in node.target.tags)


def outputs(graph: Graph) -> list[Any]:
    results = graph.output_node().args[0]
    return list(results) if isinstance(results, list | tuple) else [results]


def sole_user(node: Node) -> Node | None:
    return next(iter(node.users)) if len(node.users) == 1 else None


def leads_to(first: Node, second: Node) -> bool:
    """Whether the second is computed from the first."""
    seen, level = {first}, {first}
    while level := {user for node in level for user in node.users} - seen:
        seen |= level
    return second in seen


def are_equal(first: Sequence[Any], second: Sequence[Any]) -> bool:
    """At every size that the graph may meet."""
    return len(first) == len(second) and all(map(statically_known_true, map(operator.eq, first, second)))


def is_static(tensor: Tensor) -> bool:
    return all(isinstance(number, int) for number in (*tensor.shape, *tensor.stride()))


def hints(numbers: Sequence[Any]) -> Ints:
    """Their values in the call that is being compiled. Unlike `int`, this doesn't tie the graph to them."""
    return tuple(number if isinstance(number, int) else int(number.node.hint) for number in numbers)


def constant(node: Any) -> Tensor | None:
    """The value of a node that is only arithmetic on a range."""
    if calls(node, torch.ops.prims.iota.default) and not node.all_input_nodes:
        return node.kwargs["start"] + node.kwargs["step"] * torch.arange(node.args[0], device="cpu")
    if not (is_pointwise(node) or is_view(node)):
        return None
    inputs = {source: constant(source) for source in node.all_input_nodes}
    if any(each is None for each in inputs.values()):
        return None
    values, named = map_arg((node.args, node.kwargs), inputs.get)
    return node.target(*values, **named)


def evaluate(node: Any) -> None:
    """Work out a node's fake value from those of its inputs."""
    values, named = map_arg((node.args, node.kwargs), value)
    modes = (value(source).fake_mode for source in node.all_input_nodes if is_tensor(source))
    with next(modes, contextlib.nullcontext()), compat.python_dispatcher():
        node.meta["val"] = node.target(*values, **named)


class _Builder(GraphAppendingTracer):
    def create_node(self, *values: Any, **named: Any) -> Node:
        node = super().create_node(*values, **named)
        evaluate(node)
        return node

    def __eq__(self, other: object) -> bool:
        """An operator takes only proxies whose builders are equal."""
        return isinstance(other, _Builder) and other.graph is self.graph

    def __hash__(self) -> int:
        return hash(self.graph)


def proxy(node: Node) -> Proxy:
    """Operators that are called on it add nodes to the graph."""
    return Proxy(node, _Builder(node.graph))


def _from_inputs(expression: Any, graph: Graph) -> Any:
    """A symbolic size as arithmetic on the graph's inputs. None where it is more than that."""
    if expression.is_Integer:
        return int(expression)
    if expression.is_Symbol:
        numbers = (
            node for node in graph.find_nodes(op="placeholder") if isinstance(value(node), torch.SymInt)
        )
        return next((proxy(node) for node in numbers if value(node).node.expr == expression), None)
    join = _ARITHMETIC.get(type(expression).__name__)
    parts = [_from_inputs(part, graph) for part in expression.args] if join else [None]
    return functools.reduce(join, parts) if join and all(part is not None for part in parts) else None


def size(tensor: Proxy, axis: int) -> Any:
    """Asking the tensor is the last resort. Inductor counts that as a reader, and then fuses less."""
    length = value(tensor).shape[axis]
    if is_concrete_int(length):
        return int(length)
    found = _from_inputs(length.node.expr, tensor.node.graph)
    return aten.sym_size.int(tensor, axis) if found is None else found


def sizes(tensor: Proxy) -> tuple[Any, ...]:
    return tuple(size(tensor, axis) for axis in range(value(tensor).dim()))


def cast(tensor: Proxy, dtype: torch.dtype) -> Proxy:
    return tensor if value(tensor).dtype == dtype else CAST(tensor, dtype)


def erase_unused(node: Node) -> None:
    """Erase a node that nothing reads, and then what only it read."""
    pending = {node: None}
    while pending:
        node, _ = pending.popitem()
        if node.op == "call_function" and not node.users and not mutates(node):
            pending |= dict.fromkeys(node.all_input_nodes)
            node.graph.erase_node(node)


def erase_unused_views(graph: Graph) -> None:
    """Inductor's own passes leave some, which would count as readers."""
    for node in reversed(graph.nodes):
        if not node.users and is_operator(node) and is_view(node):
            graph.erase_node(node)


def replace(old: Node, new: Node) -> None:
    old.replace_all_uses_with(new)
    erase_unused(old)
