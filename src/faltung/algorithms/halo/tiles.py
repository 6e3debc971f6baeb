"""Which configurations fit a collapsed problem, and their order by a model of their time."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator
from typing import NamedTuple

from faltung.algorithms.base import Unsupported
from faltung.algorithms.halo import convolve, wgrad
from faltung.algorithms.halo.config import Config
from faltung.algorithms.shared.guesses import overlapped, varied
from faltung.algorithms.sliding.walk import is_mappable
from faltung.integers import ceil_div, power_of_two_from
from faltung.problem import ALIGNMENT, Problem

_SIMILAR_PENALTY = 1.1
_GATHERED_BYTES = 2048  # for one slice
_SECTOR = 32  # bytes that the L2 cache moves at once


class Rates(NamedTuple):
    """Of one multiprocessor of an H100, as `benchmarks/fit_costs.py` gives them."""

    shared: float = 87.2  # bytes a cycle, like the next two
    cache: float = 22.4
    memory: float = 7.44
    row: float = 2.53  # cycles for TMA to load one, however short
    product: float = 3.67  # cycles that each costs beyond its arithmetic
    store: float = 9.54  # cycles for a column of a box
    partial: float = 0.42  # cycles for a byte of partial sums
    stage_delay: float = 167.0
    fetch_delay: float = 1100.0
    gather_delay: float = 257.0
    tile_delay: float = 532.0


RATES = Rates()
Tiling = convolve.Tiling | wgrad.Tiling


def fitted(problem: Problem, config: Config) -> Tiling:
    """Raises `Unsupported` if the configuration doesn't fit."""
    if problem.groups % config.pack:
        raise Unsupported(f"{problem.groups} groups don't divide into packs of {config.pack}")
    packs = problem.groups // config.pack
    for spec in (problem.first, problem.second)[: 1 + (problem.kind == "wgrad")]:
        if packs > 1 and is_mappable(spec) and spec.shape[1] // packs % spec.vector_length:
            raise Unsupported(f"a pack's channels must fill a multiple of {ALIGNMENT} bytes")
    return (wgrad if problem.kind == "wgrad" else convolve).Tiling(problem, config)


def cycles(problem: Problem, config: Config, tiling: Tiling, rates: Rates = RATES) -> float:
    multiprocessors, patch = problem.device.multiprocessors, tiling.patch
    if isinstance(tiling, wgrad.Tiling):
        products, patches = 4 * tiling.tiles * tiling.window, config.patches
        gathers = 4 * tiling.tiles * (1 + (patch.channels_first and tiling.gap > 0))
        alone = tiling.team_tiles * (2 * tiling.window * config.columns + rates.gather_delay)
        waves = ceil_div(tiling.programs, multiprocessors)
        stages = waves * tiling.rounds * (tiling.length + (tiling.window - 1) / 2)
        around = rates.partial * tiling.workspace / multiprocessors
    else:
        products, gathers, patches = (
            convolve.TEAMS * tiling.products,
            convolve.TEAMS * tiling.gathers,
            tiling.patches,
        )
        alone = products * config.columns / 2
        waves = ceil_div(tiling.jobs, multiprocessors)
        stages = waves * tiling.loads
        around = waves * (convolve.TEAMS * config.patches * config.columns * rates.store + rates.tile_delay)
    multiply, row = products * config.columns / 2, max(patch.position_stride, patch.channel_stride)
    rows = patches * patch.nbytes // row
    fetch = (tiling.stage_bytes + rows * (-row % _SECTOR)) / rates.cache
    stage = overlapped(
        multiply + products * rates.product,
        alone + rates.stage_delay,
        (multiply * 64 + gathers * _GATHERED_BYTES + tiling.stage_bytes) / rates.shared,
        fetch,
        rows * rates.row,
        (rates.fetch_delay + fetch) / (tiling.stages - 1),
    )
    return overlapped(
        stages * stage + around, (problem.x.nbytes + problem.y.nbytes) / multiprocessors / rates.memory
    )


def _configs(problem: Problem) -> Iterator[Config]:
    widths = (problem.group_channels, problem.group_filters)
    source, target = widths[::-1] if problem.kind == "dgrad" else widths
    spread = problem.stride[-1] if problem.kind == "dgrad" else 1
    packs = [pack for pack in (1, 2, 4, 8, 16, 32) if pack == 1 or pack * max(widths) <= 64]
    for pack, depth, columns in itertools.product(packs, (8, 16, 32, 64, 128), (16, 32, 64, 128, 256)):
        if depth > max(16, power_of_two_from(source * pack)) or columns > max(
            16, power_of_two_from(target * pack * spread)
        ):
            continue
        if problem.kind == "wgrad":
            for patches, teams in itertools.product((1, 2, 3, 4, 6, 9), (2, 3)):
                yield Config(depth, columns, patches, teams, pack)
        else:
            for planes in (1, 2, 4, 8):
                yield Config(depth, columns, planes, pack=pack)


def ranked(problem: Problem) -> list[Config]:
    """The best guess first."""
    guesses = {}
    for config in _configs(problem):
        with contextlib.suppress(Unsupported):
            guesses[config] = cycles(problem, config, fitted(problem, config))
    if not guesses:
        raise Unsupported("its patches or running sums don't fit on a multiprocessor")
    return varied(
        sorted(guesses.items(), key=lambda pair: (pair[1], pair[0].id)),
        lambda config: [(config.columns, config.teams if problem.kind == "wgrad" else config.patches)],
        _SIMILAR_PENALTY,
    )
