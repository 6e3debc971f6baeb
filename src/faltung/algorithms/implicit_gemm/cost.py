"""A rough model of a configuration's time, which orders the candidates. It counts one multiprocessor's cycles."""

from __future__ import annotations

import math
from typing import NamedTuple

from faltung.algorithms.implicit_gemm.config import Config
from faltung.algorithms.implicit_gemm.convolve import banded, channel_pitch, group_widths, walks_of
from faltung.algorithms.implicit_gemm.layout import cdiv, positions_adjacent, vector_length
from faltung.algorithms.implicit_gemm.wgrad import Tiling
from faltung.problem import Problem, TensorSpec


class Rates(NamedTuple):
    """Cycles for one unit of each kind of work."""

    multiply: float = 1.25  # for a cycle at the tensor cores' peak
    shared: float = 1.0  # for 128 bytes of shared memory
    cache: float = 1 / 28  # for a byte from the L2 cache
    access: float = 4.0  # for a warp's load
    step: float = 10.0  # for a warp's bookkeeping in the loop
    piped_latency: float = 700.0
    plain_latency: float = 1200.0
    program_latency: float = 3000.0
    store: float = 8.0  # for a warp's store
    memory: float = 1 / 12  # for a byte of device memory
    copy: float = 1 / 11  # for a byte that a layout copy or the sum of the splits moves
    launch: float = 4000.0


RATES = Rates()


class Work(NamedTuple):
    programs: int
    steps: float  # of each program's loop
    left_vector: int  # elements that one access moves
    right_vector: int
    result_vector: int
    left_share: float = 1.0  # of a tile that is really loaded
    right_share: float = 1.0
    partial_bytes: int = 0


def _vector(spec: TensorSpec, channels: int, along_positions: bool = False) -> int:
    if not spec.aligned:
        return 1
    if spec.live_strides[1] == 1:
        return math.gcd(channels, vector_length(spec))
    return math.gcd(math.prod(spec.shape[2:]), vector_length(spec)) if along_positions else 1


def _convolve_work(problem: Problem, config: Config) -> Work:
    walks = walks_of(problem)
    real_taps = walks[-1].taps
    walks[-1] = banded(walks[-1], config.band)
    source_width, target_width = group_widths(problem)
    phases = math.prod(walk.phases for walk in walks)
    most_taps = math.prod(walk.taps for walk in walks)
    taps = problem.taps / phases * walks[-1].taps / real_taps
    pitch = channel_pitch(problem.first, source_width * config.pack, most_taps, config.depth)
    steps = cdiv(most_taps * pitch, config.depth) * taps / most_taps
    width = config.columns // config.band
    column_tiles = cdiv(target_width * config.pack, width)
    row_tiles = cdiv(problem.batch * math.prod(walk.rows for walk in walks), config.rows)
    w = problem.w
    adjacent = (
        w.shape[1]
        if w.live_strides[1] == 1
        else w.shape[0] // problem.groups
        if w.live_strides[0] == 1
        else 1
    )
    return Work(
        programs=row_tiles * phases * column_tiles * problem.groups // config.pack,
        steps=steps,
        left_vector=_vector(
            problem.first, source_width * config.pack, walks[-1].pointwise and walks[-1].step == 1
        ),
        right_vector=math.gcd(adjacent, vector_length(w)) if w.aligned else 1,
        result_vector=_vector(problem.result, target_width * config.pack, phases == 1),
        right_share=real_taps / walks[-1].taps * target_width / (width * column_tiles),
    )


def _wgrad_work(problem: Problem, config: Config) -> Work:
    tiling = Tiling(problem, config)
    pointwise = problem.kernel[-1] == problem.stride[-1] == 1
    return Work(
        programs=tiling.tiles * tiling.splits,
        steps=tiling.boxes_per_split,
        left_vector=_vector(problem.x, tiling.channels, pointwise),
        right_vector=_vector(problem.y, tiling.filters, config.band == 1),
        result_vector=4,
        left_share=math.prod(tiling.taps) * tiling.channels / (tiling.row_tiles * config.rows),
        right_share=config.band * tiling.filters / (tiling.column_tiles * config.columns),
        partial_bytes=tiling.workspace,
    )


def work_of(problem: Problem, config: Config) -> Work:
    return (_wgrad_work if problem.kind == "wgrad" else _convolve_work)(problem, config)


def shared_bytes(problem: Problem, config: Config) -> int:
    operands = config.stages * (config.rows + config.columns) * config.depth * problem.dtype.itemsize
    return max(operands, config.rows * config.columns * 2)


def resident_programs(problem: Problem, config: Config) -> int:
    """How many programs fit on a multiprocessor at once."""
    threads = 32 * config.warps
    registers = min(255, config.rows * config.columns // threads + 80)
    by_memory = (problem.device.shared_memory or 2**17) // (shared_bytes(problem, config) + 1024)
    return max(1, min(65536 // (threads * registers), by_memory))


def fits_registers(config: Config, work: Work) -> bool:
    """A thread keeps its sums, and an address and a mask for each of its loads."""
    threads = 32 * config.warps
    loads = config.depth * (config.rows / work.left_vector + config.columns / work.right_vector) / threads
    return config.rows * config.columns / threads + 3 * loads <= 224


def _blend(*times: float) -> float:
    """Work that overlaps, but never perfectly."""
    return sum(time**3 for time in times) ** (1 / 3)


def cycles(problem: Problem, config: Config, work: Work, copied_bytes: int, rates: Rates = RATES) -> float:
    """`problem` is collapsed, and laid out as the kernel sees it."""
    size, multiprocessors = problem.dtype.itemsize, problem.device.multiprocessors
    left, right = config.rows * config.depth, config.columns * config.depth
    peak = 4096 // size if size < 4 or problem.tf32 else 128
    waves = cdiv(work.programs, multiprocessors)
    resident = min(waves, resident_programs(problem, config))
    piped = config.stages > 1 and min(work.left_vector, work.right_vector) * size >= 4
    step = _blend(
        rates.multiply * left * config.columns / peak * (1.6 if config.rows < 64 else 1),
        rates.shared * (2 * left + (1 + cdiv(config.rows, 64)) * right) * size / 128,
        rates.cache * (left * work.left_share + right * work.right_share) * size,
        rates.access * (left / work.left_vector + right / work.right_vector) / 32 + rates.step * config.warps,
        (rates.piped_latency / (config.stages - 1) if piped else rates.plain_latency) / resident,
    )
    ends = (
        rates.program_latency / resident
        + rates.store * config.rows * config.columns / work.result_vector / 32
    )
    moved = problem.x.nbytes + problem.w.nbytes + problem.y.nbytes
    kernel = _blend(waves * (work.steps * step + ends), rates.memory * moved / multiprocessors)
    launches = 1 + len(config.copies) + bool(work.partial_bytes)
    return (
        kernel + rates.copy * (copied_bytes + work.partial_bytes) / multiprocessors + rates.launch * launches
    )
