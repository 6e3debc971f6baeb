"""Which configurations fit a collapsed problem, and their order by a model of their time."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import replace

from faltung.algorithms.sliding import convolve, wgrad
from faltung.algorithms.sliding.config import Config
from faltung.algorithms.sliding.walk import BOX
from faltung.integers import ceil_div
from faltung.problem import ALIGNMENT, Problem

_MOST_SUMS = {2: 160, 3: 96}  # registers that a thread has left for them, by the number of teams
_MOST_LOADS = 36  # the forward kernel unrolls them
_BARRIER_BYTES = 2048

# Bytes that one multiprocessor of an H100 moves in a cycle, and the cycles that a step's waits add.
_SHARED_RATE, _CACHE_RATE, _MEMORY_RATE = 128, 31, 13
_STEP_DELAY, _STAGE_DELAY, _FETCH_DELAY = 300, 200, 1200


def tiling_of(problem: Problem, config: Config) -> convolve.Tiling | wgrad.Tiling:
    return (wgrad if problem.kind == "wgrad" else convolve).Tiling(problem, config)


def misfit(problem: Problem, config: Config) -> str | None:
    """Why a configuration can't serve. The batch never decides, as batch-invariant mode needs."""
    size, is_wgrad = problem.dtype.itemsize, problem.kind == "wgrad"
    if problem.groups % config.pack:
        return f"{problem.groups} groups don't divide into packs of {config.pack}"
    if config.channels * size not in (32, 64, 128):
        return "the kernel has no such tile"
    tiling = tiling_of(problem, config)
    loaded = (tiling.source_channels, tiling.target_channels)[: 1 + is_wgrad]
    if tiling.packs > 1 and any(count * size % ALIGNMENT for count in loaded):
        return f"a pack's channels must fill a multiple of {ALIGNMENT} bytes"
    if tiling.sums > _MOST_SUMS[config.teams]:
        return "its running sums don't fit in registers"
    if tiling.shared_bytes + _BARRIER_BYTES > problem.device.shared_memory:
        return "its tiles don't fit in shared memory"
    if not is_wgrad and (tiling.loads > _MOST_LOADS or tiling.loads % config.tiles):
        return "a step's loads are too many, or don't divide into stages"
    if (
        not is_wgrad
        and tiling.sums + config.tiles * config.channels * size // 8 > _MOST_SUMS[config.teams] + 24
    ):
        return "a stage's tiles don't fit in registers"
    return None


def cycles(problem: Problem, config: Config) -> float:
    tiling, size = tiling_of(problem, config), problem.dtype.itemsize
    if isinstance(tiling, wgrad.Tiling):
        stages, steps = 1, float(tiling.share)
        team_bytes = config.tiles * wgrad.ROWS * BOX * size
        fetched = (tiling.loads * config.channels / tiling.row_tiles + config.columns) * BOX * size
        moved = problem.x.nbytes + problem.y.nbytes + 2 * tiling.workspace
    else:
        legs = 1 + tiling.share / tiling.planes
        stages, steps = tiling.loads // config.tiles, tiling.share + legs * (tiling.window - 1) / 2
        team_bytes = tiling.loads * config.channels * BOX * size
        fetched = config.teams * team_bytes
        moved = problem.x.nbytes + problem.y.nbytes
    multiply = team_bytes * tiling.window * config.columns / 4096
    step_limits = (
        config.teams * multiply,
        config.teams * (multiply / 2 + 2 * team_bytes / _SHARED_RATE),
        fetched / _CACHE_RATE,
        multiply + _STEP_DELAY + stages * _STAGE_DELAY,
        stages * _FETCH_DELAY / (config.stages - 1),
    )
    multiprocessors = problem.device.multiprocessors
    waves = ceil_div(tiling.programs, multiprocessors)
    limits = (*(waves * steps * limit for limit in step_limits), moved / multiprocessors / _MEMORY_RATE)
    return sum(limit**6 for limit in limits) ** (1 / 6)  # they overlap, but never perfectly


def _configs(problem: Problem) -> Iterator[Config]:
    """Each with as many stages as fit."""
    widest = max(problem.group_channels, problem.group_filters)
    packs = [pack for pack in (1, 2, 4, 8, 16, 32) if pack == 1 or pack * widest <= 64]
    for channels, columns, teams, tiles, pack in itertools.product(
        (8, 16, 32, 64), (16, 32, 64), (2, 3), (1, 2, 3, 5), packs
    ):
        config = Config(channels, columns, teams, 2, tiles, pack)
        deepest_first = (replace(config, stages=stages) for stages in (8, 6, 5, 4, 3, 2))
        yield from itertools.islice((each for each in deepest_first if not misfit(problem, each)), 1)


def ranked(problem: Problem) -> list[Config]:
    return sorted(_configs(problem), key=lambda config: (cycles(problem, config), config.id))
