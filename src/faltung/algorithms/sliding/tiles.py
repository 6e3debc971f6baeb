"""Which configurations fit a collapsed problem, and their order by a model of their time."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from faltung.algorithms.base import Unsupported
from faltung.algorithms.shared.guesses import overlapped, varied
from faltung.algorithms.sliding import convolve, wgrad
from faltung.algorithms.sliding.config import Config
from faltung.algorithms.sliding.walk import BOX, sliding_axis
from faltung.integers import ceil_div
from faltung.problem import ALIGNMENT, Problem

_SPARE_REGISTERS = {2: 184, 3: 120}  # a thread's, for sums and left operands, by the number of teams
_MOST_LOADS = 36  # the forward kernel unrolls them
_BARRIER_BYTES = 2048
_SIMILAR_PENALTY = 1.1
_SHORTEST_ROW = 64  # bytes that a loaded row costs at least


class Rates(NamedTuple):
    """Of one multiprocessor of an H100, as `benchmarks/fit_costs.py` gives them."""

    shared: float = 136.0  # bytes a cycle, like the next two
    cache: float = 39.0
    memory: float = 9.13
    step_delay: float = 274.0  # cycles, like the next two
    stage_delay: float = 182.0
    fetch_delay: float = 579.0


RATES = Rates()
Tiling = convolve.Tiling | wgrad.Tiling


def fitted(problem: Problem, config: Config) -> Tiling:
    """Raises `Unsupported` if it doesn't fit. Batch-invariant mode needs one answer for every real batch."""
    size, is_wgrad = problem.dtype.itemsize, problem.kind == "wgrad"
    if problem.groups % config.pack:
        raise Unsupported(f"{problem.groups} groups don't divide into packs of {config.pack}")
    if config.channels * size not in (32, 64, 128):
        raise Unsupported("the kernel has no such tile")
    tiling = (wgrad if is_wgrad else convolve).Tiling(problem, config)
    loaded = (tiling.source_channels, tiling.target_channels)[: 1 + is_wgrad]
    if tiling.packs > 1 and any(count * size % ALIGNMENT for count in loaded):
        raise Unsupported(f"a pack's channels must fill a multiple of {ALIGNMENT} bytes")
    if tiling.registers > _SPARE_REGISTERS[config.teams]:
        raise Unsupported("its running sums don't fit in registers")
    if tiling.shared_bytes + _BARRIER_BYTES > problem.device.shared_memory:
        raise Unsupported("its tiles don't fit in shared memory")
    if not is_wgrad and (tiling.loads > _MOST_LOADS or tiling.loads % config.tiles):
        raise Unsupported("a step's loads are too many, or don't divide into stages")
    if tiling.steps >= 2**30:
        raise Unsupported("its steps are too many to count in 32 bits")
    return tiling


def cycles(problem: Problem, config: Config, tiling: Tiling, rates: Rates = RATES) -> float:
    size = problem.dtype.itemsize
    loaded = tiling.loads * BOX * max(config.channels * size, _SHORTEST_ROW)
    teams, moved = config.teams, problem.x.nbytes + problem.y.nbytes
    if isinstance(tiling, wgrad.Tiling):
        stages, steps = config.tiles, float(tiling.share)
        teams = min(teams, ceil_div(tiling.loads * config.channels, config.tiles * wgrad.ROWS))
        team_bytes = config.tiles * wgrad.ROWS * BOX * size
        fetched = loaded / tiling.row_tiles + BOX * max(config.columns * size, _SHORTEST_ROW)
    else:
        legs = 1 + tiling.share / tiling.planes
        stages, steps = tiling.loads // config.tiles, tiling.share + legs * (tiling.window - 1) / 2
        team_bytes = tiling.loads * config.channels * BOX * size
        fetched = config.teams * loaded
    multiply = team_bytes * tiling.window * config.columns / 4096
    step_limits = (
        teams * multiply,
        teams * (multiply / 2 + 2 * team_bytes / rates.shared),
        fetched / rates.cache,
        multiply + rates.step_delay + stages * rates.stage_delay,
        stages * rates.fetch_delay / (config.stages - 1),
    )
    multiprocessors = problem.device.multiprocessors
    waves = ceil_div(tiling.programs, multiprocessors)
    limits = (*(waves * steps * limit for limit in step_limits), moved / multiprocessors / rates.memory)
    partial_sums = tiling.workspace if isinstance(tiling, wgrad.Tiling) else 0
    return overlapped(*limits) + 2 * partial_sums / multiprocessors / rates.memory


def _deepest_tilings(problem: Problem) -> Iterator[tuple[Config, Tiling]]:
    """Each configuration, with as many stages as fit."""
    widest = max(problem.group_channels, problem.group_filters)
    packs = [pack for pack in (1, 2, 4, 8, 16, 32) if pack == 1 or pack * widest <= 64]
    for channels, columns, teams, tiles, pack in itertools.product(
        (8, 16, 32, 64), (16, 32, 64), (2, 3), (1, 2, 3, 5), packs
    ):
        for stages in (8, 6, 5, 4, 3, 2):
            config = Config(channels, columns, teams, stages, tiles, pack)
            try:
                tiling = fitted(problem, config)
            except Unsupported:
                continue
            yield config, tiling
            break


def ranked(problem: Problem) -> list[Config]:
    """The best guess first, and of equals the one with the fewest loads."""
    sliding_axis(problem)  # without one, that is the reason to give
    guesses = [(config, cycles(problem, config, tiling)) for config, tiling in _deepest_tilings(problem)]
    if not guesses:
        raise Unsupported("its weights or running sums don't fit on a multiprocessor")
    guesses.sort(key=lambda pair: (pair[1], -pair[0].channels, pair[0].id))
    return varied(guesses, lambda config: [(config.columns, config.teams)], _SIMILAR_PENALTY)
