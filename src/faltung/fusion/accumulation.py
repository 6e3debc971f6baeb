"""Have the gradient of a gather, as in upsampling or padding, add into channels-last memory.

Inductor adds with atomics into channels-first zeros. With channels-last values, neighbouring threads would
then be a whole plane apart.
"""

import torch
from torch.fx import Node, Proxy

from faltung import compat
from faltung.calls.layouts import looks_channels_last
from faltung.fusion.graphs import are_equal, arguments, aten, calls, hints, proxy, replace, value


def adds_channels_last_values(node: Node) -> bool:
    """Into a new tensor, at indices along neighbouring spatial axes."""
    if not calls(node, aten.index_put.default, compat.unchecked_index_put):
        return False
    target, indices, values, accumulates = arguments(node)
    axes, found = [axis for axis, index in enumerate(indices) if index is not None], value(values)
    return (
        accumulates
        and calls(target, aten.full.default)
        and axes[0] >= 2
        and axes[-1] - axes[0] + 1 == len(axes) == max(value(indices[axis]).dim() for axis in axes)
        and all(value(indices[axis]).dtype == torch.int64 for axis in axes)
        and found.dim() == value(target).dim()
        and are_equal(found.shape[:2], value(target).shape[:2])
        and looks_channels_last(hints(found.shape), hints(found.stride()))
    )


def _with_channels_last(node: Node) -> Proxy:
    return aten.permute.default(proxy(node), [0, *range(2, value(node).dim()), 1])


def turned(node: Node) -> Node:
    """Replace it by the same sums with the channels as the last axis."""
    (target, indices, values, _), last = arguments(node), value(node).dim() - 1
    with node.graph.inserting_before(node):
        zeros = aten.clone.default(_with_channels_last(target), memory_format=torch.contiguous_format)
        given = [None, *(index and proxy(index) for index in indices[2:])]
        sums = node.target(zeros, given, _with_channels_last(values), True)  # type: ignore[operator]
        result = aten.permute.default(sums, [0, last, *range(1, last)]).node
    replace(node, result)
    return result
