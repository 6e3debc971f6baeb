"""The configurations worth trying for a problem, the best guess first."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Hashable, Iterator
from dataclasses import replace

from faltung.algorithms.implicit_gemm import convolve, cost, wgrad
from faltung.algorithms.implicit_gemm.config import Config
from faltung.algorithms.implicit_gemm.layout import collapsed, with_copies
from faltung.algorithms.shared.guesses import varied
from faltung.integers import ceil_div, power_of_two_from
from faltung.launch.limits import TENSOR_MEMORY_COLUMNS, cluster_sizes
from faltung.problem import ROLES, Problem

LISTED = 12
_SIMILAR_PENALTY = 1.12


def _copy_sets(problem: Problem) -> list[str]:
    """No copies, and each set of tensors whose copies all differ from the originals, if only by rounding."""
    roles = "xy" if problem.kind == "wgrad" else "xwy"

    def is_useful(copies: str) -> bool:
        staged = with_copies(problem, copies)
        pairs = (
            (problem.spec(role), staged.spec(role))
            for role in ROLES[problem.kind]
            if role in copies and not (role == "w" and problem.tf32)
        )
        return all(
            (original.shape, original.live_strides, original.aligned) != (copy.shape, copy.live_strides, True)
            for original, copy in pairs
        )

    subsets = (subset for size in range(len(roles) + 1) for subset in itertools.combinations(roles, size))
    return list(filter(is_useful, map("".join, subsets)))


def _packs(problem: Problem) -> list[int]:
    widest = max(problem.group_channels, problem.group_filters)
    if problem.epilogue.weight_zero_point:
        return [1]
    packs = [pack for pack in (2, 4, 8, 16, 32) if problem.groups % pack == 0 and 16 <= pack * widest <= 64]
    return packs if packs and widest < 16 else [1, *packs]


def _widths(channels: int) -> list[int]:
    whole = power_of_two_from(channels)
    return (
        [whole]
        if whole <= 32
        else [width for width in (32, 64, 128, 256) if whole >= width >= min(64, whole // 2)]
    )


def _warps(rows: int, columns: int) -> tuple[int, ...]:
    return (8,) if rows * columns > 128 * 128 or rows == 256 else (4, 8) if rows == 128 <= columns else (4,)


def _convolve_configs(problem: Problem, pack: int) -> Iterator[Config]:
    may_band = convolve.can_band(convolve.walks_of(problem)[-1]) and not problem.epilogue.weight_zero_point
    source_width, target_width = convolve.group_widths(problem)
    vector, total_depth = problem.first.vector_length, source_width * pack * problem.taps
    depths = [4 * vector] + [8 * vector] * (total_depth > 4 * vector)
    for width, band in itertools.product(_widths(target_width * pack), (1, 2, 4, 8) if may_band else (1,)):
        columns = max(16, width * band)
        for rows, depth in itertools.product((64, 128, 256), depths):
            if (band > 1 and columns > 128) or rows * columns > 256 * 128:
                continue
            config = Config(rows, columns, depth, 4, 1, band, pack)
            steps = convolve.Tiling(problem, config).steps
            for warps in _warps(rows, columns):
                for stages in (1,) if steps == 1 else (2, 3) if steps < 4 else (3, 4):
                    yield replace(config, warps=warps, stages=stages)
            if steps > convolve.MOST_RESIDENT_STEPS or rows == 256:
                continue
            # A lone program gets a second set of warps, to hide its own instructions' latency.
            for warps, stages in itertools.product((4, 8) if columns >= 128 else (4,), (2, 3)):
                resident = replace(config, warps=warps, stages=stages, resident=1)
                slots = cost.slots(problem, resident, cost.work_of(problem, resident))
                if warps in _warps(rows, columns) or (warps, slots) == (8, 1):
                    yield replace(resident, resident=slots * problem.device.multiprocessors)


def _wgrad_configs(problem: Problem, pack: int) -> Iterator[Config]:
    kernel = problem.kernel[-1]
    bands = {1, 2, 4, *(ceil_div(kernel, parts) for parts in (1, 2, 3))} if wgrad.can_shift(problem) else {1}
    for width, band in itertools.product(_widths(problem.group_filters * pack), sorted(bands)):
        columns = max(16, width * power_of_two_from(band))
        total_rows = problem.group_channels * pack * problem.taps // kernel * ceil_div(kernel, band)
        for rows in _widths(max(total_rows, 64)):
            if (band > 1 and (columns > 128 or band > kernel)) or rows < 64 or rows * columns > 256 * 128:
                continue
            depth = 8 * problem.x.vector_length * (2 if rows + columns <= 96 else 1)
            for warps, (box, stages) in itertools.product(
                _warps(rows, columns), ((depth, 3), (depth, 4), (depth // 2, 4))
            ):
                config = Config(rows, columns, box, warps, stages, band, pack)
                slots = cost.slots(problem, config, cost.work_of(problem, config))
                for share in sorted({slots, ceil_div(slots, 2), 0.5, 0}):
                    yield replace(config, split=int(share * problem.device.multiprocessors))


def _clustered_configs(problem: Problem, pack: int) -> Iterator[Config]:
    """Smaller tiles than a split would take, since a cluster has few programs."""
    filters, total_rows = problem.group_filters * pack, problem.group_channels * pack * problem.taps
    for rows, columns in itertools.product((16, 32, 64, 128), repeat=2):
        if rows > max(16, power_of_two_from(total_rows)) or columns > max(16, power_of_two_from(filters)):
            continue
        depth = (
            8 * problem.x.vector_length * (4 if rows + columns <= 48 else 2 if rows + columns <= 128 else 1)
        )
        for cluster in cluster_sizes(problem.device):
            yield Config(rows, columns, depth, _warps(rows, columns)[-1], 4, pack=pack, cluster=cluster)


def _needs_no_workspace(problem: Problem) -> Config:
    """Small tiles: without splits, only they give the weight gradient more than a few programs."""
    if problem.kind == "wgrad":
        return Config(32, 16, 32 * problem.x.vector_length // 2, 4, 3)
    columns = max(16, min(64, power_of_two_from(convolve.group_widths(problem)[1])))
    return Config(128, columns, 32, 4, 3)


def copied_bytes(problem: Problem, staged: Problem) -> int:
    pairs = ((problem.spec(role), staged.spec(role)) for role in ROLES[problem.kind])
    return sum(original.nbytes + copy.nbytes for original, copy in pairs if original != copy)


def _guesses(problem: Problem) -> dict[Config, float]:
    """Estimated microseconds for every sensible configuration."""
    guesses = {}
    room = problem.device.shared_memory or 2**17
    for copies in _copy_sets(problem):
        staged = with_copies(problem, copies)
        copied, seen = copied_bytes(problem, staged), collapsed(staged)
        for pack in _packs(problem):
            configs = (_wgrad_configs if problem.kind == "wgrad" else _convolve_configs)(seen, pack)
            if problem.kind == "wgrad" and not copies:
                configs = itertools.chain(configs, _clustered_configs(seen, pack))
            for config in configs:
                config = replace(config, copies=copies)
                work = cost.work_of(seen, config)
                fits = (
                    cost.shared_bytes(seen, config, work) <= room
                    and cost.registers(seen, config, work) <= 256
                    and cost.tensor_memory(seen, config, work) <= TENSOR_MEMORY_COLUMNS
                )
                is_idle = (config.split and not work.partial_bytes) or (config.resident and work.tiles == 1)
                if fits and not is_idle:
                    guesses[config] = cost.microseconds(seen, config, work, copied)
    return guesses


def _kinds(config: Config) -> list[Hashable]:
    is_resident, is_clustered = config.resident > 0, config.cluster > 0
    return [
        (is_resident, config.copies),
        (config.band, config.pack, config.copies, is_resident, is_clustered),
        (config.rows, config.columns, config.warps, config.band, config.pack, is_resident, is_clustered),
    ]


@functools.lru_cache(maxsize=256)
def ranked(problem: Problem) -> list[Config]:
    """The best guesses, then the best for tighter limits, down to one that needs no workspace."""
    guesses = sorted(_guesses(problem).items(), key=lambda pair: (pair[1], pair[0].id))
    order = varied(guesses, _kinds, _SIMILAR_PENALTY)
    frugal = [
        config
        for config in order
        if not (config.copies or config.split) and config.rows * config.columns <= 128 * 128
    ]
    in_place = [config for config in order if not config.copies]
    few_splits = [config for config in in_place if config.split < problem.device.multiprocessors]
    tighter = (*in_place[:2], *few_splits[:2], *frugal[: 4 if problem.kind == "wgrad" else 2])
    listed = (*order[:LISTED], *sorted(tighter, key=order.index), _needs_no_workspace(problem))
    return list(dict.fromkeys(listed))
