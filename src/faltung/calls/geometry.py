"""Check a layer's arguments, and reduce them to one form. Sizes may be symbolic: Dynamo traces this."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from faltung.problem import Ints

PerAxis = int | Sequence[int]
Padding = int | str | Sequence[int | Sequence[int]]


class Geometry(NamedTuple):
    """A layer as its user sees it: x is its input and y its output, also when it is transposed."""

    x_shape: Ints
    w_shape: Ints
    y_shape: Ints
    stride: Ints
    padding: Ints  # before the data; the shapes imply the rest
    dilation: Ints
    groups: int
    transposed: bool
    flip: bool


def is_whole(value: Any) -> bool:
    return isinstance(value, int) or (hasattr(value, "__index__") and not getattr(value, "ndim", 0))


def whole(name: str, value: Any, least: int | None = None) -> int:
    if not isinstance(value, (int, torch.SymInt)):
        if not is_whole(value):
            raise TypeError(f"{name} must be an int, not {value!r}")
        value = value.__index__()
    if least is not None and value < least:
        raise ValueError(f"{name} must be at least {least}, not {value}")
    return value


def _each_axis(name: str, value: Any, rank: int) -> tuple[Any, ...]:
    if not isinstance(value, (list, tuple)):
        if is_whole(value):
            return (value,) * rank
        raise TypeError(f"{name} must be an int or one for each axis, not {value!r}")
    if len(value) not in (1, rank):
        raise ValueError(f"{name} must have one entry for each of the {rank} spatial axes, not {value!r}")
    return tuple(value) * (rank // len(value))


def per_axis(name: str, value: PerAxis, rank: int, least: int) -> Ints:
    return tuple([whole(name, entry, least) for entry in _each_axis(name, value, rank)])


def _padding_pair(entry: Any) -> tuple[int, int]:
    if isinstance(entry, int):
        return entry, entry
    pair = entry if isinstance(entry, (list, tuple)) else (entry, entry)
    if len(pair) != 2:
        raise ValueError(f"padding for an axis must be an int or a (before, after) pair, not {entry!r}")
    return whole("padding", pair[0]), whole("padding", pair[1])


def padding_pairs(padding: Padding, rank: int) -> list[tuple[int, int] | None]:
    """None stands for "same"."""
    if not isinstance(padding, str):
        return [_padding_pair(entry) for entry in _each_axis("padding", padding, rank)]
    if padding not in ("valid", "same"):
        raise ValueError(f"padding as text must be 'valid' or 'same', not {padding!r}")
    return [None if padding == "same" else (0, 0)] * rank


def _check_shapes(x_shape: Ints, w_shape: Ints, groups: int, transposed: bool) -> None:
    if not 3 <= len(w_shape) <= 5:
        raise ValueError(f"w must have 3, 4 or 5 axes (1D, 2D or 3D), but its shape is {w_shape}")
    if len(x_shape) != len(w_shape):
        raise ValueError(
            f"x must have {len(w_shape)} axes (batch, channels and space) to go with w of shape {w_shape}, "
            f"but its shape is {x_shape}"
        )
    if x_shape[0] < 0 or any([size < 1 for size in x_shape[1:] + w_shape]):
        raise ValueError(f"only the batch may be empty, but x has shape {x_shape} and w {w_shape}")
    if w_shape[0] % groups != 0:
        raise ValueError(f"groups={groups} must divide the first axis of w, whose shape is {w_shape}")
    channels = w_shape[0] if transposed else w_shape[1] * groups
    if x_shape[1] != channels:
        raise ValueError(
            f"x of shape {x_shape} has {x_shape[1]} channels, but w of shape {w_shape} with groups={groups} "
            f"and transposed={transposed} takes {channels}"
        )


def output_size(size: int, extent: int, stride: int, padding: int, transposed: bool, added: int) -> int:
    """`padding` is that of both sides together."""
    return (
        (size - 1) * stride + extent + added - padding
        if transposed
        else (size + padding - extent) // stride + 1
    )


def _axis(
    size: int, extent: int, stride: int, pair: tuple[int, int] | None, transposed: bool, added: int
) -> tuple[int, int]:
    """The padding before the data, and the output's size."""
    if pair is not None:
        return pair[0], output_size(size, extent, stride, pair[0] + pair[1], transposed, added)
    if transposed:
        return max(extent + added - stride, 0) // 2, size * stride
    output = (size + stride - 1) // stride
    return max((output - 1) * stride + extent - size, 0) // 2, output


def make_geometry(
    x_shape: Sequence[int],
    w_shape: Sequence[int],
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    transposed: bool = False,
    output_padding: PerAxis = 0,
    flip: bool = False,
) -> Geometry:
    x_shape, w_shape, groups = tuple(x_shape), tuple(w_shape), whole("groups", groups, 1)
    _check_shapes(x_shape, w_shape, groups, transposed)
    rank = len(w_shape) - 2
    stride = per_axis("stride", stride, rank, 1)
    dilation = per_axis("dilation", dilation, rank, 1)
    added = per_axis("output_padding", output_padding, rank, 0)
    if any(added) and not transposed:
        raise ValueError(f"output_padding={output_padding} needs transposed=True")
    if any([added[i] >= max(stride[i], dilation[i]) for i in range(rank)]):
        raise ValueError(
            f"output_padding={output_padding} must be smaller than stride={stride} or dilation={dilation}"
        )
    pairs, before, size = padding_pairs(padding, rank), [], []
    for i in range(rank):
        extent = (w_shape[2 + i] - 1) * dilation[i] + 1
        axis = _axis(x_shape[2 + i], extent, stride[i], pairs[i], transposed, added[i])
        before.append(axis[0])
        size.append(axis[1])
    if any([length < 1 for length in size]):
        raise ValueError(
            f"the output would have size {tuple(size)}: x of shape {x_shape} is too small for the kernel "
            f"{w_shape[2:]} with padding={padding!r} and dilation={dilation}"
        )
    y_shape = (x_shape[0], w_shape[1] * groups if transposed else w_shape[0], *size)
    return Geometry(
        x_shape, w_shape, y_shape, stride, tuple(before), dilation, groups, bool(transposed), bool(flip)
    )
