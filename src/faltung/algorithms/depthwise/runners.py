"""Launches of the depthwise kernels."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from faltung.algorithms.base import Extras, Runner
from faltung.algorithms.depthwise.tiling import (
    Tile,
    Tiling,
    fixed_column_stride,
    tap_strides,
    walk_table,
    weights_layout,
    weights_table,
)
from faltung.algorithms.shared.bias_gradient import BiasGradient, bias_gradient_workspace
from faltung.algorithms.shared.epilogue import epilogue_argument, epilogue_values
from faltung.devices import allocator
from faltung.integers import ceil_div, power_of_two_from
from faltung.launch.arguments import Const, Pointer, Scalar, divisor, needs_wide_offsets
from faltung.launch.kernel import Launch
from faltung.problem import Problem, TensorSpec


def workspace(tiling: Tiling) -> int:
    problem, tile = tiling.problem, tiling.tile
    if problem.kind != "wgrad":
        return _packed(problem).nbytes if tile.packed else 0
    partials = 4 * tiling.splits * _sum_count(problem) if tiling.splits > 1 else 0
    if problem.bias_grad and problem.transposed:  # it runs once the partial sums are freed
        return max(partials, bias_gradient_workspace(problem.x, problem.device, tile.programs > 0))
    return partials


def _packed(problem: Problem) -> TensorSpec:
    filters, _, _, rows, columns = problem.w.shape
    strides = (1, 1, rows * columns * filters, columns * filters, filters)
    return TensorSpec(problem.w.shape, strides, torch.int32 if problem.is_integer else torch.float32)


def _fuses_bias(problem: Problem) -> bool:
    return problem.bias_grad and not problem.transposed


def _sum_count(problem: Problem) -> int:
    return problem.w.numel + problem.w.shape[0] * _fuses_bias(problem)


def _is_wide(problem: Problem) -> bool:
    return needs_wide_offsets(
        problem.x, problem.w, problem.y, *(step.tensor for step in problem.epilogue.sums)
    )


def _strides(spec: TensorSpec) -> tuple[Any, ...]:
    """A fixed column stride is compiled in, which makes a strip's offsets immediates."""
    strides, fixed = spec.live_strides, fixed_column_stride(spec)
    return strides if fixed is None else (*strides[:4], Const(fixed))


def _pointer(spec: TensorSpec) -> Pointer:
    """With no alignment hint: the tables choose the vectors, and Triton then has one layout to pick."""
    return Pointer(spec.dtype, aligned=False)


@functools.lru_cache(maxsize=1024)
def _table(make: Callable[..., object], is_compiled: bool, *key: object) -> object:
    """Tables take far longer to make than the rest of a launch, and most sizes share them."""
    from faltung.kernels.depthwise.tables import compiled_in

    return compiled_in(make(*key)) if is_compiled else make(*key)


def _common_arguments(tiling: Tiling) -> dict[str, Any]:
    return {
        "source": _pointer(tiling.source),
        "source_strides": _strides(tiling.source),
        "source_size": tiling.source.shape[2:],
        "band_divisors": (divisor(tiling.bands), divisor(tiling.output.shape[2])),
        "band_rows": tiling.band_rows,
        "WALK": _table(walk_table, tiling.problem.device.is_gpu, tiling.walk),
        "SHARING": tiling.sharing,
        "THREADS": tiling.tile.threads,
        "WIDE": _is_wide(tiling.problem),
    }


class Convolve(Runner):
    """The forward pass or the input gradient."""

    def __init__(self, problem: Problem, tile: Tile) -> None:
        from faltung.kernels.depthwise.convolve import depthwise_convolve

        super().__init__(problem)
        tiling = Tiling(problem, tile)
        problem, output, epilogue = tiling.problem, tiling.output, tiling.problem.epilogue
        weight = _packed(problem) if tile.packed else problem.w
        self._allocate_packed = allocator(weight.shape, weight.strides, weight.dtype, problem.device)
        self._pack = _pack_launch(problem) if tile.packed else None
        self._epilogue_values = epilogue_values(epilogue)
        self._zero_points = (epilogue.input_zero_point, epilogue.weight_zero_point is not None)

        weight_strides, origin = tap_strides(weight, tiling.reversed)
        taps = range(0, -tiling.width.taps, -1) if tiling.reversed else range(tiling.width.taps)
        lanes = (tiling.channel_lanes, tiling.strips)
        arguments = _common_arguments(tiling) | {
            "weight": _pointer(weight),
            "output": _pointer(output),
            "input_zero_point": Scalar(torch.int32) if epilogue.input_zero_point else None,
            "weight_zero_point": Scalar(torch.int32) if epilogue.weight_zero_point == "tensor" else None,
            "weight_zero_points": Pointer(torch.int32, False)
            if epilogue.weight_zero_point == "channel"
            else None,
            "epilogue": epilogue_argument(epilogue, _strides),
            "weight_strides": tuple(map(Const, weight_strides[:3])),
            "output_strides": _strides(output),
            "output_size": output.shape[2:],
            "lane_count": tiling.lane_count,
            "lane_divisors": tuple(map(divisor, lanes if tiling.channels_inner else lanes[::-1])),
            "WEIGHTS": _table(
                weights_table,
                problem.device.is_gpu,
                weights_layout(weight, tile.channels),
                taps,
                tile.channels,
            ),
            "WEIGHT_ORIGIN": origin,
            "SUMMED": tiling.summed,
            "CHANNELS_INNER": tiling.channels_inner,
        }
        self._launch = Launch(
            depthwise_convolve,
            (tiling.programs,),
            problem.device,
            arguments,
            num_warps=tile.warps,
            num_stages=1,
        )

    def write(self, first: Tensor, second: Tensor, result: Tensor, extras: Extras) -> None:
        if self._pack is not None:
            weight, second = second, self._allocate_packed()
            self._pack(weight, second)
        values = self._epilogue_values(extras)
        if self._zero_points[1]:
            values = (extras.weight_zero_point, *values)
        if self._zero_points[0]:
            values = (extras.input_zero_point, *values)
        self._launch(first, second, result, *values)


def _pack_launch(problem: Problem) -> Launch:
    from faltung.kernels.depthwise.convolve import depthwise_pack

    packed, block = _packed(problem), 128
    arguments = {
        "weight": _pointer(problem.w),
        "packed": _pointer(packed),
        "strides": tap_strides(problem.w, False)[0],
        "packed_strides": tap_strides(packed, False)[0],
        "kernel_divisors": tuple(map(divisor, problem.kernel)),
        "count": packed.numel,
        "BLOCK": block,
        "WIDE": needs_wide_offsets(problem.w),
    }
    return Launch(depthwise_pack, (ceil_div(packed.numel, block),), problem.device, arguments, num_warps=4)


class WeightGradient(Runner):
    def __init__(self, problem: Problem, tile: Tile) -> None:
        from faltung.kernels.depthwise.wgrad import depthwise_wgrad

        super().__init__(problem)
        separate_bias = problem.bias_grad and problem.transposed
        self._bias_gradient = (
            BiasGradient(problem.x, problem.device, tile.programs > 0) if separate_bias else None
        )
        self._fuses_bias = _fuses_bias(problem)
        tiling = Tiling(problem, tile)
        problem, splits, count = tiling.problem, tiling.splits, _sum_count(problem)
        self._allocate_partials = allocator((splits * count,), (1,), torch.float32, problem.device)
        self._sum = _sum_launch(problem, splits) if splits > 1 else None

        result = problem.w
        if splits > 1:
            result = TensorSpec.dense(result.shape, torch.float32)
        result_strides, origin = tap_strides(result, tiling.reversed)
        arguments = _common_arguments(tiling) | {
            "gradient": _pointer(problem.y),
            "result": _pointer(result),
            "bias_result": _pointer(result) if self._fuses_bias else None,
            "gradient_strides": _strides(problem.y),
            "result_strides": result_strides,
            "result_origin": origin,
            "bias_origin": result.numel if splits > 1 else 0,
            "split_stride": count,
            "gradient_size": problem.y.shape[2:],
            "filters": result.shape[0],
            "strip_count": problem.batch * tiling.strips,
            "strip_divisor": divisor(tiling.strips),
            "block_divisor": divisor(tiling.channel_blocks),
            "jobs": tiling.jobs,
            "splits": tile.cluster or splits,
            "kernel_rows": tiling.slide.taps,
            "GUARDED": tiling.overhangs,
            "CLUSTER": tile.cluster,
            "LANES": tile.lanes,
        }
        grid, options = (tiling.programs, tile.cluster or 1), {"num_warps": tile.warps, "num_stages": 1}
        if tile.cluster:
            sums = tile.lanes * power_of_two_from(tiling.width.taps * tile.channels)
            options |= {"cluster": tile.cluster, "mailbox": 4 * sums}
        self._launch = Launch(depthwise_wgrad, grid, problem.device, arguments, **options)

    def write(self, first: Tensor, second: Tensor, result: Tensor, extras: Extras) -> None:
        results: tuple[Any, ...] = (result, extras.bias_grad) if self._fuses_bias else (result,)
        if self._sum is None:
            self._launch(first, second, *results)
        else:
            partials = self._allocate_partials()
            self._launch(first, second, *(partials,) * len(results))
            self._sum(partials, *results)
            del partials
        if self._bias_gradient is not None:
            assert extras.bias_grad is not None
            self._bias_gradient(first, extras.bias_grad)


def _sum_launch(problem: Problem, splits: int) -> Launch:
    from faltung.kernels.depthwise.wgrad import depthwise_sum_partials

    count = _sum_count(problem)
    rows, block = (128, 16) if splits > 32 else (16, 64)
    arguments = {
        "partials": Pointer(torch.float32),
        "result": _pointer(problem.w),
        "bias_result": _pointer(problem.w) if _fuses_bias(problem) else None,
        "strides": tap_strides(problem.w, False)[0],
        "kernel_divisors": tuple(map(divisor, problem.kernel)),
        "weights": problem.w.numel,
        "count": count,
        "splits": splits,
        "ROWS": rows,
        "BLOCK": block,
        "WIDE": needs_wide_offsets(problem.w, TensorSpec.dense((splits + rows, count), torch.float32)),
    }
    return Launch(depthwise_sum_partials, (ceil_div(count, block),), problem.device, arguments, num_warps=4)
