"""A model of a configuration's time, which orders the candidates.

A multiprocessor is held up by its busiest unit, or by the time that one program takes from start to end.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from faltung.algorithms.implicit_gemm import convolve, wgrad
from faltung.algorithms.implicit_gemm.config import Config
from faltung.algorithms.implicit_gemm.layout import positions_adjacent
from faltung.integers import ceil_div, power_of_two_from
from faltung.launch.limits import TENSOR_MEMORY_COLUMNS, has_tensor_memory
from faltung.problem import ROLES, Problem, TensorSpec


class Rates(NamedTuple):
    """Nanoseconds for a unit of work on one multiprocessor of an H100, from `benchmarks/fit_costs.py`."""

    multiply: float = 0.598  # a cycle at the tensor cores' peak
    shared: float = 0.28  # 128 bytes of shared memory
    cache: float = 0.00888  # a byte from the L2 cache
    memory: float = 0.0444  # a byte of device memory
    load: float = 5.02  # a warp's load
    plain_load: float = 0.521  # one too narrow to be copied in the background
    turn: float = 4.55  # 32 elements of an operand whose depth isn't innermost, unless they have 16 bits
    rounding: float = 1.02  # 32 elements rounded to TF32 in registers
    store: float = 4.11
    step: float = 9.34  # a warp's bookkeeping in the loop
    locate: float = 2.67  # a warp's work to find a row on one axis
    bias: float = 0.628  # a warp's addition to the bias gradient
    own_load: float = 1.28  # a load, and a store, as the program's own delay
    own_store: float = 8.62
    step_delay: float = 23.7
    piped_delay: float = 652.0
    plain_delay: float = 108.0
    tile_delay: float = 883.0
    program_delay: float = 1450.0
    copy: float = 0.0527  # a byte that a layout copy moves
    partial: float = 0.171  # a byte of partial sums
    launch: float = 2100.0
    cluster_delay: float = 14500.0
    cluster_read: float = 16.5  # a thread's read of another program's sum


RATES = Rates()


class Work(NamedTuple):
    programs: int
    tiles: int  # that each program stores
    steps: float  # for each of those
    left_vector: int  # elements that one access moves
    right_vector: int
    result_vector: int
    left_share: float  # of a tile that is really loaded
    right_share: float
    result_share: float
    turned: int  # rows and columns of the operands whose depth isn't innermost
    rounded_rows: int  # that the kernel rounds to TF32 in each step
    rounded_columns: int
    partial_bytes: int = 0


def _vector(spec: TensorSpec, channels: int, along_positions: bool) -> int:
    if not spec.aligned:
        return 1
    if spec.live_strides[1] == 1:
        return math.gcd(channels, spec.vector_length)
    return math.gcd(spec.shape[-1], spec.vector_length) if along_positions else 1


def _convolve_work(problem: Problem, config: Config) -> Work:
    tiling, w = convolve.Tiling(problem, config), problem.w
    last = tiling.walks[-1]
    in_band = 1 - (config.band - 1) * last.step / last.taps
    used_columns = tiling.target_channels * config.band / (tiling.column_tiles * config.columns)
    used_depth = (
        problem.taps / in_band / tiling.phases * tiling.source_channels / (tiling.steps * config.depth)
    )
    # Phases with fewer taps end early.
    steps = tiling.steps * (1 if config.resident else problem.taps / in_band / tiling.phases / tiling.taps)
    adjacent = (
        w.shape[1] if w.live_strides[1] == 1 else problem.group_filters if w.live_strides[0] == 1 else 1
    )
    weights_turned = w.live_strides[problem.kind == "forward"] != 1 and not config.resident
    return Work(
        programs=tiling.programs,
        tiles=ceil_div(tiling.row_tiles, tiling.row_programs),
        steps=steps,
        left_vector=_vector(problem.first, tiling.source_channels, last.pointwise and last.step == 1),
        right_vector=math.gcd(adjacent, w.vector_length) if w.aligned else 1,
        result_vector=_vector(problem.result, tiling.target_channels, tiling.phases == 1),
        left_share=used_depth * tiling.steps / steps,
        right_share=in_band * used_columns / config.pack,
        turned=config.rows * positions_adjacent(problem.first) + config.columns * weights_turned,
        rounded_rows=config.rows * (problem.tf32 and ROLES[problem.kind][0] not in config.copies),
        rounded_columns=config.columns * (problem.tf32 and "w" not in config.copies and not config.resident),
        # A phase fills only part of each memory sector that it writes.
        result_share=used_columns
        * (min(last.phases, 8) * 2 if last.phases > problem.result.strides[-1] else 1),
    )


def _wgrad_work(problem: Problem, config: Config) -> Work:
    tiling = wgrad.Tiling(problem, config)
    pointwise = problem.kernel[-1] == problem.stride[-1] == 1
    return Work(
        programs=tiling.tiles * (config.cluster or tiling.splits),
        tiles=1,
        steps=tiling.boxes_per_split,
        left_vector=_vector(problem.x, tiling.channels, pointwise),
        right_vector=_vector(problem.y, tiling.filters, config.band == 1),
        result_vector=math.gcd(problem.group_channels, 4),
        left_share=math.prod(tiling.taps) * tiling.channels / (tiling.row_tiles * config.rows),
        right_share=config.band * tiling.filters / (tiling.column_tiles * config.columns),
        result_share=1 / config.pack,
        turned=config.rows * (not positions_adjacent(problem.x))
        + config.columns * (not positions_adjacent(problem.y)),
        rounded_rows=config.rows * (problem.tf32 and "x" not in config.copies),
        rounded_columns=config.columns * (problem.tf32 and ("y" not in config.copies or problem.bias_grad)),
        partial_bytes=tiling.workspace,
    )


def work_of(problem: Problem, config: Config) -> Work:
    """`problem` is collapsed, and laid out as the kernel sees it, here and below."""
    return (_wgrad_work if problem.kind == "wgrad" else _convolve_work)(problem, config)


def shared_bytes(problem: Problem, config: Config, work: Work) -> int:
    """An upper bound. A result passes through shared memory on its way out."""
    result = config.rows * config.columns * (4 if problem.epilogue.sums else problem.result.dtype.itemsize)
    row_bytes = config.depth * problem.dtype.itemsize
    if config.resident:
        return int(work.steps) * (config.stages * config.rows + config.columns) * row_bytes + result
    # Tensor cores take 32-bit operands only with the depth innermost, so some are copied once more.
    buffers = config.stages + (problem.dtype.itemsize == 4)
    mailbox = 4 * config.rows * config.columns * bool(config.cluster)
    return max(buffers * (config.rows + config.columns) * row_bytes, min(result, 2**16)) + mailbox


def registers(problem: Problem, config: Config, work: Work) -> float:
    """A thread keeps its sums, an address and a mask for each load, and the rows that it rounds."""
    loads = config.depth * (config.rows / work.left_vector + config.columns / work.right_vector)
    if config.resident:
        loads = config.rows * config.depth * work.steps / work.left_vector
    sums = config.columns * (config.rows + config.depth * problem.bias_grad)
    rounded = 2 * work.rounded_rows * config.depth * (work.steps if config.resident else 1)
    return 32 + (sums + 3 * loads + rounded) / (32 * config.warps)


def tensor_memory(problem: Problem, config: Config, work: Work) -> int:
    """An upper bound on its columns of 128 words. With resident weights, each step gets sums of its own."""
    if not has_tensor_memory(problem.device) or (problem.dtype.itemsize == 4 and not problem.tf32):
        return 0
    words = config.rows * config.columns + work.rounded_rows * config.depth
    return power_of_two_from(ceil_div(words * (int(work.steps) if config.resident else 1), 128))


def slots(problem: Problem, config: Config, work: Work) -> int:
    """How many programs fit on a multiprocessor at once."""
    by_registers = 2048 // (config.warps * min(255, int(registers(problem, config, work)) + 16))
    by_memory = (problem.device.shared_memory or 2**17) // (shared_bytes(problem, config, work) + 512)
    by_tensor_memory = TENSOR_MEMORY_COLUMNS // (tensor_memory(problem, config, work) or 1)
    return max(1, min(by_registers, by_memory, by_tensor_memory))


def microseconds(
    problem: Problem, config: Config, work: Work, copied_bytes: int, rates: Rates = RATES
) -> float:
    size, multiprocessors = problem.dtype.itemsize, problem.device.multiprocessors
    left, right = config.rows * config.depth, config.columns * config.depth
    streamed = 0 if config.resident else right
    peak = 4096 // size if size < 4 or problem.tf32 else 128
    multiply = rates.multiply * left * config.columns / peak * (1.6 if config.rows < 64 else 1)
    operands = ((left, work.left_vector), (streamed, work.right_vector))
    loads = sum(count / vector for count, vector in operands) / 32
    plain_loads = sum(count / vector for count, vector in operands if vector * size < 4) / 32
    stores = config.rows * config.columns / work.result_vector / 32
    located = problem.rank * config.rows * config.depth / work.left_vector / 32
    bookkeeping = rates.step * config.warps * problem.rank + rates.bias * problem.bias_grad * right / 32
    turning = rates.turn * work.turned * config.depth / 32 * (size != 2)
    # Rounded columns also go back to shared memory.
    turning += rates.rounding * (work.rounded_rows + 2 * work.rounded_columns) * config.depth / 32
    issue = turning + rates.load * loads + rates.plain_load * plain_loads + bookkeeping
    stored_bytes = config.rows * config.columns * work.result_share * problem.result.dtype.itemsize
    busy = (
        work.steps * multiply,
        work.steps * rates.shared * (2 * left + streamed + ceil_div(config.rows, 64) * right) * size / 128,
        rates.cache
        * (work.steps * (left * work.left_share + streamed * work.right_share) * size + stored_bytes),
        work.steps * issue + rates.store * stores + rates.locate * located,
    )

    wait = rates.plain_delay if plain_loads or config.stages == 1 else rates.piped_delay / (config.stages - 1)
    step = multiply + turning + rates.step_delay + rates.own_load * loads * 4 / config.warps
    if config.resident:
        loop = math.hypot(work.steps * step + rates.locate * located, wait)
    else:
        loop = work.steps * math.hypot(step, wait) + rates.locate * located
    alone = (
        work.tiles * (loop + rates.own_store * stores * 4 / config.warps + rates.tile_delay)
        + rates.program_delay
    )
    alone += config.resident and work.steps * (rates.plain_delay + rates.cache * right * size)
    if config.cluster:
        reads = config.cluster * config.rows * config.columns / (32 * config.warps)
        alone += rates.cluster_delay + rates.cluster_read * reads

    programs = ceil_div(work.programs, multiprocessors)
    limits = (
        *(programs * work.tiles * time for time in busy),
        ceil_div(programs, slots(problem, config, work)) * alone,
        rates.memory * (problem.x.nbytes + problem.w.nbytes + problem.y.nbytes) / multiprocessors,
    )
    kernel = sum(limit**4 for limit in limits) ** 0.25  # they overlap, but never perfectly
    around = (rates.copy * copied_bytes + rates.partial * work.partial_bytes) / multiprocessors
    return (kernel + around + rates.launch * (1 + len(config.copies) + bool(work.partial_bytes))) / 1000
