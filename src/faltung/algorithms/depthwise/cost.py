"""A rough model of a depthwise tile's time, from instructions, occupancy and traffic. It orders tiles."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from faltung.algorithms.depthwise.tiling import Tiling
from faltung.integers import ceil_div
from faltung.problem import TensorSpec

REGISTERS = 65536


class Rates(NamedTuple):
    """In clocks of one multiprocessor of an H100, as `benchmarks/fit_costs.py` gives them."""

    issue: float = 3.98  # warp instructions
    memory: float = 12.6  # its share of the device's bytes
    store: float = 15.7  # its share of the bytes that the L2 cache takes, counted in whole sectors
    line: float = 1.6  # lines of the L1 cache
    lone_instruction: float = 1.84  # clocks for one in a warp that is alone
    memory_latency: float = 569.0
    cache_latency: float = 355.0
    launch: float = 2140.0
    cluster_sum: float = 3700.0


RATES = Rates()


class _Thread(NamedTuple):
    """What one thread costs."""

    instructions: float
    cache_clocks: float  # for which its warp holds the L1 cache
    stalls: float  # clocks spent waiting for loads, if its warp were alone
    registers: int


class _Row(NamedTuple):
    elements: int
    instructions: float
    cache_clocks: float
    moves: int


def _row(tiling: Tiling, spec: TensorSpec, columns: int, advance: int) -> _Row:
    """Moving and converting one row of a strip. Alignment is left out, so that it can't change the order."""
    tile, elements = tiling.tile, columns * tiling.tile.channels
    if tiling.channels_inner and spec.strides[1] == 1:
        moves = columns
        lines = max(1, 32 / min(tile.lanes or 32, tiling.channel_lanes))
    elif not tiling.channels_inner and spec.strides[4] == 1:
        width = math.gcd(advance, spec.shape[4], max(8 // spec.dtype.itemsize, 1))
        moves = ceil_div(columns, width) * tile.channels
        along_row = min(tiling.strips, 32) if tile.lanes < 2 else 1
        lines = 32 / along_row + advance * spec.dtype.itemsize / 4
    else:
        moves, lines = elements, 32
    masked = 1 if tiling.overhangs else 1 - min(advance / columns, 1)
    return _Row(elements, 8 + elements + moves * (1 + 2 * masked), moves * lines, moves)


def _rows(tiling: Tiling) -> tuple[_Row, _Row]:
    strip, width = tiling.tile.strip, tiling.width
    reach = ceil_div((strip - 1) * width.stride + (width.taps - 1) * width.dilation + 1, width.spread)
    source = _row(tiling, tiling.source, min(reach, strip * width.taps), tiling.advance)
    return source, _row(tiling, tiling.output, strip, strip)


def _band(tiling: Tiling) -> tuple[float, int, float]:
    """A band's output rows, its steps, and the instructions of its products in one pass."""
    slide, rows = tiling.slide, tiling.output.shape[3] / tiling.bands
    steps = ceil_div(math.ceil(rows) - slide.first_output, slide.outputs)
    products = tiling.row_products * (rows / slide.outputs * tiling.column_products + 4 * steps)
    return rows, steps, products


def _convolving_thread(tiling: Tiling, rates: Rates) -> _Thread:
    tile, slide = tiling.tile, tiling.slide
    source, output = _rows(tiling)
    rows, steps, products = _band(tiling)
    resident = tiling.passes == 1 and not slide.looped
    passes = tiling.passes / tiling.depth.spread / (tiling.height.spread if slide.looped else 1)
    weights = slide.taps * tiling.width.taps * tile.channels
    weight_loads = weights * (1 if resident else passes * steps)
    if tile.packed:
        weight_instructions, weight_lines = 1 / tile.channels, 1.0
    else:
        apart = tiling.problem.w.strides[0] * tiling.problem.w.dtype.itemsize * tile.channels
        lanes = min(32, tiling.channel_lanes) if tiling.channels_inner else 32 / min(tiling.strips, 32)
        weight_instructions, weight_lines = 2, max(1, lanes * min(apart / 128, 1))
    loads, window = passes * steps * slide.inputs, slide.window * output.elements
    instructions = 150 + passes * (products + 25 * steps) + loads * source.instructions + steps * window
    instructions += weight_loads * weight_instructions + rows * (output.instructions + output.elements)
    cache_clocks = loads * source.cache_clocks + weight_loads * weight_lines + 2 * rows * output.cache_clocks
    if resident:
        stalls = rates.memory_latency + max(0, steps * rates.memory_latency - instructions)
    else:
        stalls = rates.memory_latency + passes * steps * rates.cache_latency
    rows_held = slide.inputs * source.elements * (1 + resident / tile.channels)
    return _Thread(instructions, cache_clocks, stalls, 32 + window + weights + int(rows_held))


def _summing_thread(tiling: Tiling, rates: Rates) -> _Thread:
    tile, slide = tiling.tile, tiling.slide
    source, output = _rows(tiling)
    _, steps, products = _band(tiling)
    jobs = ceil_div(tiling.jobs, tile.cluster or tiling.splits)
    totals, window = slide.taps * tiling.width.taps * tile.channels, slide.window * output.elements
    loads = slide.inputs * source.instructions + slide.outputs * output.instructions
    band = 120 + products * (2 if tiling.overhangs else 1) + steps * (loads + window + 10)
    stages = (tile.threads // tile.lanes).bit_length() - 1
    cache_clocks = jobs * steps * (slide.inputs * source.cache_clocks + slide.outputs * output.cache_clocks)
    stalls = (
        jobs * (rates.memory_latency + max(0, steps * rates.memory_latency - band))
        + 150 * stages * slide.taps
    )
    stalls += rates.cluster_sum * slide.taps * bool(tile.cluster)
    rows_held = (
        slide.inputs * source.elements + (slide.inputs * source.elements + output.elements) // tile.channels
    )
    return _Thread(
        jobs * band + totals * (4 + 4 * stages), cache_clocks, stalls, 36 + totals + window + rows_held
    )


def clocks(tiling: Tiling, copied: Sequence[TensorSpec] = (), rates: Rates = RATES) -> float:
    """`copied` are the tensors that go through channels-last copies."""
    problem, tile = tiling.problem, tiling.tile
    multiprocessors = problem.device.multiprocessors
    traffic = problem.x.nbytes + problem.y.nbytes
    if problem.kind == "wgrad":
        thread = _summing_thread(tiling, rates)
        launches, stored = 1 + (tiling.splits > 1), 0
        traffic += 8 * tiling.splits * problem.w.numel
    else:
        thread = _convolving_thread(tiling, rates)
        launches = 1 + tile.packed
        # Where a strip lies along memory, each of its stores writes a part of the same sectors.
        stored = tiling.output.nbytes * (1 if tiling.channels_inner else _rows(tiling)[1].moves)
    programs = ceil_div(tiling.programs * (tile.cluster or 1), multiprocessors)
    resident = max(
        1, min(REGISTERS // (min(thread.registers + 7, 255) // 8 * 8 * tile.threads), 64 // tile.warps, 32)
    )
    alone = rates.lone_instruction * thread.instructions + thread.stalls
    bounds = (
        programs * tile.warps * thread.instructions / rates.issue,
        programs * tile.warps * thread.cache_clocks / rates.line,
        ceil_div(programs, resident) * alone,
        max(traffic / rates.memory, stored / rates.store) / multiprocessors,
    )
    spills = 1 + max(0, thread.registers - 230) / 25
    copies = sum(2 * spec.nbytes / multiprocessors / rates.memory + 2 * rates.launch for spec in copied)
    # Limits that are close to each other overlap only in part.
    return spills * sum(bound**3 for bound in bounds) ** (1 / 3) + launches * rates.launch + copies
