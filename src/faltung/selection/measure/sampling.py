"""A pass's sums in float64 at sampled elements of its result, in bounded memory."""

from __future__ import annotations

import itertools
import math
import random
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from faltung.problem import Ints, Problem
from faltung.selection.measure.operands import Operands, flat, terms_of

_CHUNK = 2**21  # float64 elements in one temporary
_POSITIONS = 48
_CHANNELS = 8
_TAPS = 5

Widen = Callable[[Tensor], Tensor]  # an operand's values as float64


class Sums(NamedTuple):
    """One row for each sampled element, on the CPU."""

    where: np.ndarray  # its index in the result
    value: Tensor
    scale: Tensor  # the root of its products' summed squares, which is the scale of its rounding errors


def sampled_sums(problem: Problem, operands: Operands, to_tf32: bool = False) -> Sums:
    """With `to_tf32`, of the operands rounded to nearest."""
    widen = _rounded_to_tf32 if to_tf32 else Tensor.double
    rng = random.Random(0)
    if problem.kind == "wgrad":
        return _weight_sums(problem, operands.first, operands.second, widen, rng)
    return _window_sums(problem, operands, widen, rng)


def sampled_bias_sums(gradient: Tensor) -> Sums:
    channels = np.array(_spread(gradient.shape[1], 4, random.Random(0)))
    index = torch.from_numpy(channels).to(gradient.device)
    total = _sum_over_positions([(gradient, index)], Tensor.double).cpu()
    return Sums(channels[:, None], total[0], total[1].sqrt())


def gather(tensor: Tensor, where: np.ndarray) -> Tensor:
    """The elements at the rows of `where`, as float64 on the CPU."""
    offsets = torch.from_numpy(where @ np.array(tensor.stride()))
    return flat(tensor)[offsets.to(tensor.device)].cpu().double()


def _rounded_to_tf32(values: Tensor) -> Tensor:
    return (values.view(torch.int32) + 0x1000).bitwise_and_(-0x2000).view(torch.float32).double()


def _spread(size: int, count: int, rng: random.Random) -> list[int]:
    """The first, the last, and some between."""
    return list(range(size)) if size <= count else [0, *rng.sample(range(1, size - 1), count - 2), size - 1]


def _positions(sizes: Ints, rng: random.Random) -> np.ndarray:
    """Every corner, then places that mix borders, their neighbours and the interior."""
    chosen = list(itertools.product(*((0, size - 1) for size in sizes)))
    chosen.append(tuple(size // 2 for size in sizes))
    while len(chosen) < _POSITIONS:
        inside = [rng.randrange(size) for size in sizes]
        near_border = [rng.choice((0, 1, -2, -1)) % size for size in sizes]
        chosen.append(
            tuple(a if rng.random() < 0.65 else b for a, b in zip(inside, near_border, strict=True))
        )
    return np.array(sorted(set(chosen)))


def _windows(problem: Problem, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each position and tap, the first operand's offset and whether it exists; and each tap's in w."""
    source, taps = problem.first, np.indices(problem.kernel).reshape(problem.rank, -1).T
    shifts, stride = taps * problem.dilation - problem.padding, np.array(problem.stride)
    if problem.kind == "forward":
        places, remainders = np.divmod(positions[:, None, 1:] * stride + shifts, 1)
    else:
        places, remainders = np.divmod(positions[:, None, 1:] - shifts, stride)
    exists = ((places >= 0) & (places < source.shape[2:]) & (remainders == 0)).all(-1)
    offsets = (positions[:, :1] * source.strides[0] + places @ np.array(source.strides[2:])) * exists
    weight_taps = np.array(problem.kernel) - 1 - taps if problem.flip else taps
    return offsets, exists, weight_taps @ np.array(problem.w.strides[2:])


def _window_sums(problem: Problem, operands: Operands, widen: Widen, rng: random.Random) -> Sums:
    """Forward and dgrad. The axes are position, group, channel made, channel summed over, and tap."""
    first, weight, extras = operands
    device, result, forward = first.device, problem.result, problem.kind == "forward"
    made, summed = problem.group_filters, problem.group_channels
    made_stride, summed_stride = problem.w.strides[:2]
    if not forward:
        made, summed, made_stride, summed_stride = summed, made, summed_stride, made_stride
    groups = np.array(_spread(problem.groups, max(3, _CHANNELS // made), rng))[:, None]
    within = np.array(_spread(made, max(3, _CHANNELS // len(groups)), rng))
    channels = groups * made + within
    positions = _positions((result.shape[0], *result.shape[2:]), rng)
    offsets, exists, tap_offsets = _windows(problem, positions)

    def on_device(array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(device)

    first_offsets = on_device(offsets[:, None, None, None, :])
    group_starts = on_device(groups[..., None, None] * summed)
    filter_offsets = groups * problem.group_filters * problem.w.strides[0] + within * made_stride
    weight_offsets = on_device(filter_offsets[..., None, None] + tap_offsets)
    mask, zero_point = on_device(exists[:, None, None, None, :]), extras.weight_zero_point
    if isinstance(zero_point, Tensor):
        zero_point = zero_point[on_device(channels)][..., None, None]
    total = torch.zeros((2, len(positions), *channels.shape), dtype=torch.float64, device=device)
    rows = max(1, _CHUNK // (channels.size * problem.taps))
    step = max(1, rows // len(positions))
    for start, row in itertools.product(range(0, summed, step), range(0, len(positions), rows)):
        some = slice(row, row + rows)
        along = torch.arange(start, min(start + step, summed), device=device)[:, None]
        left = widen(flat(first)[first_offsets[some] + (group_starts + along) * problem.first.strides[1]])
        right = widen(flat(weight)[weight_offsets + along * summed_stride])
        products = (left - extras.input_zero_point) * mask[some] * (right - zero_point)
        total[0, some] += products.sum((3, 4))
        total[1, some] += products.square_().sum((3, 4))
    where = np.insert(
        positions.repeat(channels.size, 0), 1, np.tile(channels.ravel(), len(positions)), axis=1
    )
    total = total.flatten(1).cpu()
    return Sums(where, total[0], total[1].sqrt())


def _weight_sums(problem: Problem, x: Tensor, y: Tensor, widen: Widen, rng: random.Random) -> Sums:
    """Each element sums over every position, so a large problem gets few: some pairs of channels a tap."""
    count = max(4, min(24, 2**18 // terms_of(problem)))
    taps = _spread(problem.taps, _TAPS, rng)
    where: list[list[int]] = []
    totals: list[Tensor] = []
    for flat_tap in taps:
        tap = [int(t) for t in np.unravel_index(flat_tap, problem.kernel)]
        ends = itertools.product((0, problem.w.shape[0] - 1), (0, problem.group_channels - 1))
        others = [
            (rng.randrange(problem.w.shape[0]), rng.randrange(problem.group_channels)) for _ in range(count)
        ]
        # The far corner always; the other corners in turns, which leaves room for the interior.
        *corners, far = ends
        pairs = np.array(sorted({far, corners[len(totals) % 3], *others[2:]}))
        x_channels = pairs[:, 0] // problem.group_filters * problem.group_channels + pairs[:, 1]
        index = torch.from_numpy(np.stack([x_channels, pairs[:, 0]])).to(x.device)
        in_x, in_y = _tap_window(problem, tap)
        totals.append(_sum_over_positions([(x[in_x], index[0]), (y[in_y], index[1])], widen))
        in_w = [k - 1 - t for k, t in zip(problem.kernel, tap, strict=True)] if problem.flip else tap
        where += [[*pair, *in_w] for pair in pairs]
    total = torch.cat(totals, 1).cpu()
    return Sums(np.array(where), total[0], total[1].sqrt())


def _tap_window(problem: Problem, tap: Sequence[int]) -> tuple[tuple[slice, ...], tuple[slice, ...]]:
    """The positions of x and of y that one tap joins."""
    in_x, in_y = [slice(None)] * 2, [slice(None)] * 2
    for axis, t in enumerate(tap):
        stride, shift = problem.stride[axis], t * problem.dilation[axis] - problem.padding[axis]
        start = max(0, -(shift // stride))
        stop = min(problem.y.shape[2 + axis], (problem.x.shape[2 + axis] - 1 - shift) // stride + 1)
        count, origin = max(0, stop - start), start * stride + shift
        in_y.append(slice(start, start + count))
        in_x.append(slice(origin, origin + count * stride, stride))
    return tuple(in_x), tuple(in_y)


def _sum_over_positions(factors: list[tuple[Tensor, Tensor]], widen: Widen) -> Tensor:
    """The sums and summed squares of the product of some channels of each tensor."""
    tensor, index = factors[0]
    total = torch.zeros((2, len(index)), dtype=torch.float64, device=tensor.device)
    axes = (0, *range(2, tensor.dim()))
    for piece in _pieces((tensor.shape[0], *tensor.shape[2:]), _CHUNK // len(index)):
        product, *rest = (factor[piece[0], :, *piece[1:]][:, channels] for factor, channels in factors)
        product = widen(product)
        for factor in rest:
            product *= widen(factor)
        total[0] += product.sum(axes)
        total[1] += product.square_().sum(axes)
    return total


def _pieces(sizes: Ints, most: int) -> Iterator[tuple[slice, ...]]:
    """Boxes of at most `most` elements that tile `sizes`."""
    if not math.prod(sizes):
        return iter(())
    cuts = []
    for size in reversed(sizes):
        step = max(1, min(size, most))
        cuts.append([slice(start, start + step) for start in range(0, size, step)])
        most //= step
    return itertools.product(*reversed(cuts))
