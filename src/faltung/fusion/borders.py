"""Padding by anything but zeros, without the padded copy.

The layer pads with zeros, which is right for all outputs but those at the borders. One small call for each
padded axis computes those again from their own windows, and overwrites them.
"""

import math
from collections.abc import Callable, Container, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node, Proxy, map_arg

from faltung import compat
from faltung.calls.layouts import looks_channels_last
from faltung.fusion.graphs import CAST, arguments, aten, calls, constant, is_static, proxy, sole_user, value
from faltung.fusion.layers import Draft, Layer
from faltung.fusion.prologue import Prologue, Strip, amounts_of, before_widening, padded_more
from faltung.integers import ceil_div
from faltung.problem import Ints

# For each padded axis. Copying fewer takes no longer than a strip's three launches.
FEWEST_BYTES = 2**26
LARGEST_SHARE = 1 / 8  # of an axis, for its strip's windows

# From positions that may lie outside an axis of a given size, to those whose values they have.
Mode = Callable[[Any, int], Any]
_MODES: dict[str, Mode] = {
    "reflect": lambda at, size: _from_end(aten.abs.default(_from_end(aten.abs.default(at), size)), size),
    "replicate": lambda at, size: aten.clamp_max.default(aten.clamp_min.default(at, 0), size - 1),
    "circular": lambda at, size: aten.remainder.Scalar(aten.add.Tensor(at, size), size),
}
_EMPTY = aten.empty.memory_format
_MOVES = (aten.slice.Tensor, aten.slice_scatter.default, aten.copy.default, aten.clone.default, _EMPTY)


def _from_end(at: Any, size: int) -> Any:
    return aten.add.Tensor(aten.neg.default(at), size - 1)


class _Padding(NamedTuple):
    source: Node
    before: Ints
    after: Ints
    nodes: list[Node]
    applied: Callable[[Proxy], Proxy]  # Inductor computes only the elements of it that are read


def _range(start: int, length: int, like: Proxy) -> Any:
    settings = {"start": start, "step": 1, "dtype": torch.int64, "device": value(like).device}
    settings["requires_grad"] = False
    with value(like).fake_mode:
        return like.tracer.create_proxy("call_function", torch.ops.prims.iota.default, (length,), settings)


def _along(axis: int, index: Any) -> list[Any]:
    return [*[None] * (2 + axis), index]


def _filled(x: Node, rank: int) -> _Padding | None:
    if not calls(x, aten.constant_pad_nd.default) or not (amounts := amounts_of(x, rank)):
        return None
    source, *settings = arguments(x)
    return _Padding(source, *amounts, [x], lambda tensor: aten.constant_pad_nd.default(tensor, *settings))


def _moved_tensors(node: Node) -> list[Node] | None:
    """None unless the node only moves elements within the planes of its inputs."""
    if calls(node, compat.unchecked_index):
        source, indices = arguments(node)[:2]
        return [source] if len(indices) > 2 and list(indices[:2]) == [None, None] else None
    return node.all_input_nodes if calls(node, *_MOVES) else None


def _moves_before(x: Node) -> tuple[list[Node], list[Node]]:
    """The moves that give x, in the graph's order, and the tensors that they start from."""
    moves, sources, pending = set(), set(), [x]
    while pending:
        if (inputs := _moved_tensors(node := pending.pop())) is None:
            sources.add(node)
        elif node not in moves:
            moves.add(node)
            pending += inputs
    return sorted(moves), sorted(sources)


def _moved_plane(moves: list[Node], source: Node, plane: Tensor) -> Tensor | None:
    planes: dict[Node, Any] = {source: plane}
    for node in moves:
        planes |= {each: constant(each) for each in node.all_input_nodes if each not in planes}
        if any(planes[each] is None for each in node.all_input_nodes):
            return None
        if calls(node, _EMPTY):
            planes[node] = plane.new_full((1, 1, *value(node).shape[2:]), -1)
        else:
            values, named = map_arg((node.args, node.kwargs), planes.get)
            planes[node] = node.target(*values, **named)  # type: ignore[operator]
    return planes[moves[-1]]


def _repeated(x: Node) -> _Padding | None:
    """Inductor has decomposed the padding. So its steps run on one plane, whose elements are numbered."""
    moves, sources = _moves_before(x)
    if not moves or len(sources) != 1 or not all(isinstance(value(node), Tensor) for node in sources):
        return None
    source, shape = sources[0], value(sources[0]).shape
    like_x = value(x).dim(), value(x).shape[:2], value(x).dtype
    if any(
        not is_static(t) or (t.dim(), t.shape[:2], t.dtype) != like_x for t in map(value, [source, *moves])
    ):
        return None
    if any(not node.users.keys() <= {*moves} for node in moves[:-1]):
        return None
    with compat.no_dispatch_modes():
        plane = torch.arange(math.prod(shape[2:]), device="cpu").view(1, 1, *shape[2:])
        found, middle = _moved_plane(moves, source, plane), [size // 2 for size in shape[2:]]
        if found is None or len(places := (found == plane[(0, 0, *middle)]).nonzero()) != 1:
            return None
        before = tuple(at - own for at, own in zip(places[0, 2:].tolist(), middle, strict=True))
        after = tuple(found.shape[2 + i] - shape[2 + i] - amount for i, amount in enumerate(before))
        axes = [(i, shape[2 + i], found.shape[2 + i]) for i in range(len(before)) if before[i] or after[i]]
        if not axes or min(*before, *after) < 0 or any(length >= 2 * size for _, size, length in axes):
            return None

        def applied(mode: Mode, tensor: Any, positions: Callable[[int, int], Any]) -> Any:
            for i, size, length in axes:
                tensor = compat.unchecked_index(tensor, _along(i, mode(positions(-before[i], length), size)))
            return tensor

        def real_range(start: int, length: int) -> Tensor:
            return torch.arange(start, start + length, device="cpu")

        mode = next((m for m in _MODES.values() if torch.equal(applied(m, plane, real_range), found)), None)
    if mode is None:
        return None
    return _Padding(source, before, after, moves, lambda t: applied(mode, t, partial(_range, like=t)))


def _border_rows(layer: Layer, padding: _Padding, axis: int, x_shape: Ints) -> tuple[int, int, int]:
    """How many outputs read the padding at the start, how many after those read none, and then the rest."""
    stride, extent = layer.stride[axis], (layer.w_shape[2 + axis] - 1) * layer.dilation[axis] + 1
    rows = (x_shape[2 + axis] - extent) // stride + 1
    first = min(ceil_div(padding.before[axis], stride), rows)
    end = max((x_shape[2 + axis] - padding.after[axis] - extent) // stride + 1, first)
    return first, end - first, rows - end


def _strip(draft: Draft, layer: Layer, padded: Proxy, axis: int, counts: tuple[int, int, int]) -> Strip:
    """Its windows lie side by side, so its layer takes steps of a whole kernel."""
    (first, inner, last), taps = counts, layer.w_shape[2 + axis]

    def rows_of(index: Any) -> Any:
        return aten.where.self(aten.lt.Scalar(index, first), index, aten.add.Tensor(index, inner))

    def on_axis(values: Ints, new: int) -> Ints:
        return (*values[:axis], new, *values[axis + 1 :])

    index, rows = _range(0, (first + last) * taps, padded), rows_of(_range(0, first + last, padded))
    starts = rows_of(aten.div.Tensor_mode(index, taps, rounding_mode="floor"))
    offsets = aten.mul.Tensor(aten.remainder.Scalar(index, taps), layer.dilation[axis])
    positions = aten.add.Tensor(aten.mul.Tensor(starts, layer.stride[axis]), offsets)
    y_shape = list(layer.geometry(tuple(value(padded).shape)).y_shape)
    strip = replace(
        draft,
        layer=layer._replace(stride=on_axis(layer.stride, taps), dilation=on_axis(layer.dilation, 1)),
        x=compat.unchecked_index(padded, _along(axis, positions)),
        sums=[
            compat.unchecked_index(aten.expand.default(s, y_shape), _along(axis, rows)) for s in draft.sums
        ],
    )
    return Strip(_along(axis, rows), strip)


def _is_in_memory(source: Node, results: Container[Node]) -> bool:
    """Otherwise Inductor writes it in a kernel of its own, which pads it on the way."""
    if source.op == "placeholder":
        return looks_channels_last(tuple(value(source).shape), value(source).stride())
    return source in results


def borders_before(x: Node, layer: Layer, results: Container[Node]) -> Prologue | None:
    """`results` are the nodes that Faltung's calls will write."""
    shape, dtype = tuple(value(x).shape), value(x).dtype
    # Under PyTorch's switch, Inductor would copy the whole result to write a strip into it.
    if layer.transposed or not is_static(value(x)) or compat.deterministic_algorithms():
        return None
    if value(x).numel() * dtype.itemsize < FEWEST_BYTES:
        return None
    padded = arguments(x)[0] if calls(x, CAST) else x
    if not (sole_user(x) and sole_user(padded)):
        return None
    if not (padding := _filled(padded, len(layer.stride)) or _repeated(padded)):
        return None
    source = before_widening(padding.source, dtype)
    axes = [i for i, amounts in enumerate(zip(padding.before, padding.after, strict=True)) if any(amounts)]
    if value(source).dtype != dtype or not _is_in_memory(source, results):
        return None
    if value(x).numel() * dtype.itemsize < FEWEST_BYTES * len(axes):
        return None
    counts = {axis: _border_rows(layer, padding, axis, shape) for axis in axes}
    for axis, (first, _, last) in counts.items():
        is_thin = (first + last) * layer.w_shape[2 + axis] <= LARGEST_SHARE * shape[2 + axis]
        if layer.before[axis] or not is_thin:
            return None

    def apply(draft: Draft) -> None:
        draft.x, draft.layer = proxy(source), padded_more(layer, padding.before, padding.after)

    def strips(draft: Draft) -> Iterator[Strip]:
        for axis, (first, inner, last) in counts.items():
            if first or last:
                yield _strip(draft, layer, padding.applied(proxy(source)), axis, (first, inner, last))

    casts = [each for each in (x, padding.source) if calls(each, CAST) and each is not source]
    return Prologue("borders", [*casts, *padding.nodes], apply, strips)
