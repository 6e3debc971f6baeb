"""The host's side of `kernels.implicit_gemm.wgrad`."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from faltung.algorithms.base import Extras, Runner, Unsupported
from faltung.algorithms.implicit_gemm.config import Config
from faltung.algorithms.implicit_gemm.fields import pack_fields
from faltung.algorithms.implicit_gemm.layout import (
    collapsed,
    positions_adjacent,
    reads_inside,
    unit_or_any,
    weight_walk,
)
from faltung.algorithms.shared.partial_sums import (
    LONGEST_SUM,
    SplitSums,
    partial_weights,
    split_floats,
)
from faltung.integers import ceil_div, power_of_two_from
from faltung.launch.arguments import (
    Const,
    Hinted,
    Multiple,
    Pointer,
    divisor,
    hinted,
    needs_wide_offsets,
    vector_strides,
)
from faltung.launch.kernel import Launch
from faltung.launch.limits import cluster_sizes
from faltung.problem import Ints, Problem, TensorSpec


@functools.lru_cache(maxsize=256)
def _boxes(steps: Ints, bits: int) -> tuple[list[Ints], list[Ints], list[float]]:
    """Each way to share the bits out, the same by axis, and a discount for being long in memory."""
    # A box is flat along a very long stride, which keeps its bounds checks within one word.
    inner_shares = itertools.product(*(range(bits + 1 if step <= 32 else 1) for step in steps))
    boxes = [(bits - sum(inner), *inner) for inner in inner_shares if sum(inner) <= bits]
    return boxes, list(zip(*boxes, strict=True)), [1 - 0.01 * box[-1] - 0.001 * box[-2] for box in boxes]


@functools.lru_cache(maxsize=1024)
def box_bits(positions: Ints, steps: Ints, bits: int) -> Ints:
    """The box of 2**bits positions that overhangs least, leaning to boxes that are long in memory."""
    boxes, by_axis, discounts = _boxes(steps, bits)
    covered: Iterator[int] = itertools.repeat(1)
    for size, shares in zip(positions, by_axis, strict=True):
        rounded = [-(-size >> share) << share for share in range(bits + 1)]
        covered = map(operator.mul, covered, map(rounded.__getitem__, shares))
    costs = list(map(operator.mul, covered, discounts))
    return boxes[costs.index(min(costs))]


def can_shift(problem: Problem) -> bool:
    return problem.stride[-1] == 1 and problem.kernel[-1] > 1


def check(problem: Problem, config: Config) -> None:
    if config.resident or "w" in config.copies:
        raise Unsupported("the weight gradient has no weights to copy or keep resident")
    if config.cluster and (config.split or config.cluster not in cluster_sizes(problem.device)):
        raise Unsupported("needs a GPU with clusters of that size, and no other split")
    if config.band > 1 and not can_shift(collapsed(problem)):
        raise Unsupported("a band needs several taps and a stride of 1 on the last axis")


class Tiling:
    """How one configuration covers a collapsed problem."""

    def __init__(self, problem: Problem, config: Config) -> None:
        x, y = problem.x, problem.y
        self.taps = (*problem.kernel[:-1], ceil_div(problem.kernel[-1], config.band))
        overhang = (config.band - 1) * problem.dilation[-1]
        self.positions = (problem.batch, *y.shape[2:-1], y.shape[-1] + overhang)
        adjacent = positions_adjacent(x) or positions_adjacent(y)
        in_runs = adjacent and config.band == 1 and problem.stride[-1] <= 32
        self.pixel_run = math.gcd(y.shape[-1], y.vector_length) if in_runs else 1
        runs = (*self.positions[:-1], self.positions[-1] // self.pixel_run)
        self.box_bits = box_bits(runs, problem.stride, (config.depth // self.pixel_run).bit_length() - 1)
        self.boxes_along = [ceil_div(size, 1 << bits) for size, bits in zip(runs, self.box_bits, strict=True)]
        self.boxes = math.prod(self.boxes_along)

        self.channels, self.filters = (
            problem.group_channels * config.pack,
            problem.group_filters * config.pack,
        )
        self.width = config.columns // power_of_two_from(config.band)
        self.row_tiles = ceil_div(math.prod(self.taps) * self.channels, config.rows)
        self.column_tiles = ceil_div(self.filters, self.width)
        self.packs = problem.groups // config.pack
        self.tiles = self.row_tiles * self.column_tiles * self.packs
        self.most_splits = max(1, config.split // self.tiles)
        self.boxes_per_split = ceil_div(self.boxes, config.cluster or self.most_splits)
        self.splits = 1 if config.cluster else ceil_div(self.boxes, self.boxes_per_split)
        self.split_floats = split_floats(problem)
        self.workspace = 4 * self.splits * self.split_floats if self.splits > 1 else 0


tiling_of = functools.lru_cache(maxsize=8)(Tiling)  # a candidate and its runner both ask


def _axis_arguments(
    problem: Problem,
    tiling: Tiling,
    x_strides: tuple[Hinted, ...],
    y_strides: tuple[Hinted, ...],
    tap_strides: Ints,
) -> dict[str, Any]:
    from faltung.kernels.implicit_gemm.wgrad import Axis

    x, y, axes = problem.x, problem.y, []
    steps, runs = (1, *problem.stride), (*[1] * problem.rank, tiling.pixel_run)
    spans = (
        ((run << bits) - 1) * step + 1 for run, bits, step in zip(runs, tiling.box_bits, steps, strict=True)
    )
    fields, guards = pack_fields(tuple(spans))
    for i, at in enumerate((0, *range(2, 2 + problem.rank))):
        spatial = i - 1
        axes.append(
            Axis(
                boxes=divisor(tiling.boxes_along[i]),
                taps=divisor(tiling.taps[spatial] if i else 1),
                box_bits=tiling.box_bits[i],
                field=fields[i],
                kernel=problem.kernel[spatial] if i else 1,
                origin=-problem.padding[spatial] if i else 0,
                step=unit_or_any(steps[i]),
                dilation=problem.dilation[spatial] if i else 1,
                positions=tiling.positions[i],
                x_size=x.shape[at],
                x_stride=x_strides[at],
                y_size=y.shape[at],
                y_stride=y_strides[at],
                tap_stride=hinted(tap_strides[spatial] if i else 0, torch.float32),
                pointwise=i == 0 or reads_inside(problem, spatial),
            )
        )
    return {"axes": tuple(axes), "guards": guards, "AXES": len(axes)}


def _multiply(problem: Problem, config: Config, tiling: Tiling, result: TensorSpec, rounded: str) -> Launch:
    """`result` is the weights themselves, or the first split's partial sums."""
    from faltung.kernels.implicit_gemm.wgrad import Channels, weight_gradient

    x, y, is_split = problem.x, problem.y, tiling.splits > 1
    x_in_runs = problem.stride[-1] == 1 and reads_inside(problem, problem.rank - 1)
    x_strides = vector_strides(x, tiling.pixel_run if x_in_runs else 1)
    y_strides, result_strides = vector_strides(y, tiling.pixel_run), result.live_strides

    def side(spec: TensorSpec, stride: Hinted, count: int, result_stride: int) -> Any:
        per_group = Const(count // config.pack) if config.pack > 1 else None
        return Channels(hinted(count, spec.dtype), stride, hinted(result_stride, result.dtype), per_group)

    origin, tap_strides = weight_walk(problem, result_strides[2:])
    channel_run = math.gcd(tiling.channels, x.vector_length)
    chain = LONGEST_SUM // config.depth
    partial_sums = TensorSpec((tiling.splits * tiling.split_floats,), (1,), torch.float32)
    arguments = {
        "x": Pointer.to(x),
        "y": Pointer.to(y),
        "result": Pointer.to(result),
        "bias_result": Pointer(result.dtype, aligned=False) if problem.bias_grad else None,
        **_axis_arguments(problem, tiling, x_strides, y_strides, tap_strides),
        "channels": side(x, x_strides[1], tiling.channels, result_strides[1]),
        "filters": side(y, y_strides[1], tiling.filters, result_strides[0]),
        "channel_runs": divisor(tiling.channels // channel_run),
        "row_runs": math.prod(tiling.taps) * tiling.channels // channel_run,
        "row_tiles": divisor(tiling.row_tiles),
        "column_tiles": divisor(tiling.column_tiles),
        "packs": divisor(tiling.packs),
        "boxes": tiling.boxes,
        "boxes_per_split": tiling.boxes_per_split,
        "result_origin": hinted(origin, result.dtype),
        "bias_origin": problem.w.numel if is_split else 0,
        "split_stride": Multiple(tiling.split_floats, 16),
        "ROWS": config.rows,
        "COLUMNS": config.columns,
        "DEPTH": config.depth,
        "SHIFTS": config.band,
        "WIDTH": tiling.width,
        "CHANNEL_RUN": channel_run,
        "PIXEL_RUN": tiling.pixel_run,
        "X_IN_RUNS": x_in_runs and tiling.pixel_run > 1,
        "X_DEPTH_AXIS": int(positions_adjacent(x)),
        "Y_DEPTH_AXIS": int(positions_adjacent(y)),
        "CHAIN": chain if tiling.boxes_per_split > chain else 0,
        "CLUSTER": config.cluster,
        "TF32": problem.tf32,
        "ROUNDS_X": problem.tf32 and "x" not in rounded,
        "ROUNDS_Y": problem.tf32 and "y" not in rounded,
        "WIDE": needs_wide_offsets(x, y, result, partial_sums),
    }
    grid, options = (tiling.tiles * tiling.splits, config.cluster or 1), {"num_stages": config.stages}
    if config.cluster:
        options |= {"cluster": config.cluster, "mailbox": 4 * config.rows * config.columns}
    return Launch(weight_gradient, grid, problem.device, arguments, num_warps=config.warps, **options)


class WeightGradient(Runner):
    """Its bias gradient is the sum of y, so a transposed layer's is not its job."""

    def __init__(self, problem: Problem, config: Config, rounded: str) -> None:
        """`rounded` names the operands that hold TF32 values already."""
        super().__init__(problem)
        problem = collapsed(problem)
        tiling = tiling_of(problem, config)
        partial = partial_weights(problem)
        self._multiply = _multiply(
            problem, config, tiling, partial if tiling.splits > 1 else problem.w, rounded
        )
        self._sums = SplitSums(problem, tiling.splits, tiling.most_splits) if tiling.splits > 1 else None

    def write(self, first: Tensor, second: Tensor, result: Tensor, extras: Extras) -> None:
        results: tuple[Any, ...] = (result, extras.bias_grad) if self.problem.bias_grad else (result,)
        if self._sums is None:
            self._multiply(first, second, *results)
        else:
            partials = self._sums.allocate()
            self._multiply(first, second, *[partials] * len(results))
            self._sums.add_up(partials, result, extras)
