"""Direct kernels for layers in which each filter reads one channel."""

from __future__ import annotations

import contextlib
import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

from faltung.algorithms.base import Candidate, Runner, Unsupported
from faltung.algorithms.depthwise.cost import clocks
from faltung.algorithms.depthwise.runners import Convolve, WeightGradient, workspace
from faltung.algorithms.depthwise.tiling import Tile, Tiling
from faltung.algorithms.shared.staging import Staged, staged_problem, staging_bytes
from faltung.dtypes import BYTES, KERNEL_FLOATS
from faltung.integers import ceil_div
from faltung.launch.kernel import triton_unavailable
from faltung.launch.limits import cluster_sizes
from faltung.problem import Problem, TensorSpec

LISTED = 9
_REFINED, _CLUSTERED = 20, 8
_STRIPS = (1, 2, 4, 7, 8, 14, 16)
_QUICK_PRODUCTS = 512  # a step with more takes seconds longer to compile, so it is a last resort
_LONGEST_STRIDE = 2**12
_LIKENESS_PENALTY = 0.06  # for each listed tile of the same shape: the model is too rough to bet on one


def _check(problem: Problem) -> None:
    if problem.group_channels != 1:
        raise Unsupported("needs one input channel a group")
    if problem.dtype not in KERNEL_FLOATS + BYTES or (problem.is_integer and problem.kind == "wgrad"):
        raise Unsupported(f"has no {problem.kind} kernel for {problem.dtype}")
    if max(problem.stride) > _LONGEST_STRIDE:
        raise Unsupported("the kernel or stride is too wide to unroll")
    if reason := triton_unavailable(problem.device):
        raise Unsupported(reason)


def _channels_apart(spec: TensorSpec) -> bool:
    return spec.strides[1] != 1 and spec.shape[1] > 1


def inner_problem(problem: Problem, staged: bool) -> Problem:
    if not staged:
        return problem
    roles = "x" * _channels_apart(problem.x) + "y" * _channels_apart(problem.y)
    if not roles:
        raise Unsupported("the tensors are channels-last already")
    return staged_problem(problem, roles)


def copied_specs(problem: Problem, staged: bool) -> list[TensorSpec]:
    return [spec for spec in (problem.x, problem.y) if staged and _channels_apart(spec)]


def _output(problem: Problem) -> TensorSpec:
    return problem.x if problem.kind == "dgrad" else problem.y


def _bands(height: int) -> list[int]:
    """Heights that cut a plane into nearly equal bands."""
    return sorted({ceil_div(height, ceil_div(height, most)) for most in (1, 2, 4, 8, 16, 32, 64)})


def _warps(threads: int) -> int:
    return 4 if threads > 64 else 2 if threads > 32 else 1


def _lane_counts(channel_lanes: int) -> list[int]:
    """Threads side by side along the channels: few enough to stay busy, and enough to read whole sectors."""
    counts = [lanes for lanes in (32, 16, 64, 128, 8) if lanes < 2 * channel_lanes]
    return [lanes for lanes in counts if channel_lanes % lanes == 0][:3] or counts or [1, 2, 4]


def _shapes(problem: Problem) -> Iterator[Tile]:
    """What one thread might do. Not all of them fit the problem."""
    output = _output(problem)
    height, width = output.shape[3:]
    spread = problem.stride[2] if problem.kind == "dgrad" else 1
    strips = sorted({ceil_div(strip, spread) * spread for strip in _STRIPS if strip < 2 * width})
    slides = [(rows, band) for rows in (1, 2) for band in _bands(height) if height > 1 and band >= rows]
    slides.append((0, min(height, 32) if problem.kind == "wgrad" else 1))
    for channels, strip, (rows, band) in itertools.product(
        (1,) if _channels_apart(output) else (1, 2), strips, slides
    ):
        yield Tile(channels, strip, rows, band, warps=4)


def _variants(problem: Problem, shape: Tile) -> Iterator[Tile]:
    """Ways to put such threads into programs, the usual one first."""
    output = _output(problem)
    strip_count = problem.batch * ceil_div(output.shape[4], shape.strip)
    channel_lanes = output.shape[1] // shape.channels
    if problem.kind != "wgrad":
        for packed in (True, False):
            yield replace(shape, warps=_warps(strip_count * channel_lanes), packed=packed)
        return
    for lanes in (1, 2) if _channels_apart(output) else _lane_counts(channel_lanes):
        warps = _warps(strip_count * lanes)
        for resident_warps in (12, 0, 8, 16, 24):
            yield replace(shape, warps=warps, lanes=lanes, programs=resident_warps // warps)


def _price(tiling: Tiling, copied: Sequence[TensorSpec] = ()) -> float:
    slow_to_compile = tiling.row_products * tiling.column_products > _QUICK_PRODUCTS
    return clocks(tiling, copied) * (4 if slow_to_compile else 1)


def _priced(problem: Problem, staged: bool) -> dict[Tile, float]:
    """Every variant of the shapes whose usual variant is cheapest."""
    inner = inner_problem(problem, staged).lifted()
    copied, shapes = copied_specs(problem, staged), {}
    for shape in _shapes(inner):
        with contextlib.suppress(Unsupported):
            tiling = Tiling(inner, next(_variants(inner, shape)))
            shapes[shape] = _price(tiling)
    return {
        replace(tile, staged=staged): _price(Tiling(inner, tile), copied)
        for shape in sorted(shapes, key=shapes.__getitem__)[:_REFINED]
        for tile in _variants(inner, shape)
    }


def _frugal(problem: Problem, prices: dict[Tile, float]) -> list[Tile]:
    """The cheapest tiles that need no workspace."""
    prices = {tile: price for tile, price in prices.items() if not tile.packed and not tile.programs}
    best = [min(prices, key=prices.__getitem__)]
    if problem.kind != "wgrad" or not (sizes := cluster_sizes(problem.device)):
        return best
    # A cluster has few programs, so they are larger, and take fewer channels.
    lane_counts, lifted = (1,) if _channels_apart(problem.y) else (4, 8, 16), problem.lifted()
    shapes = dict.fromkeys(replace(tile, lanes=0, warps=0) for tile in prices)
    for shape, lanes, warps in itertools.product(itertools.islice(shapes, _CLUSTERED), lane_counts, (4, 8)):
        tile = replace(shape, lanes=lanes, warps=warps, cluster=sizes[-1])
        prices[tile] = _price(Tiling(lifted, tile))
    return list(dict.fromkeys(sorted(prices, key=prices.__getitem__)[:3] + best))


def _ranked(problem: Problem) -> list[Tile]:
    """The cheapest tiles, kept diverse, with some that need no workspace and, if it applies, a staged one."""
    prices = _priced(problem, False)
    if not prices:
        raise Unsupported("the kernel or stride is too wide to unroll")
    frugal = _frugal(problem, prices)
    with contextlib.suppress(Unsupported):
        prices |= _priced(problem, True)
    # Tiles that differ only in their programs or lanes are too alike to list twice.
    best: dict[Tile, Tile] = {}
    for tile in sorted(prices, key=prices.__getitem__):
        best.setdefault(replace(tile, programs=0, lanes=0), tile)
    left = list(best.values())
    ranked: list[Tile] = []
    seen: Counter[object] = Counter()

    def traits(tile: Tile) -> list[object]:
        shape = (tile.staged, tile.channels, tile.strip)
        return [tile.staged, shape, (shape, tile.rows), (shape, tile.rows, tile.band)]

    while left and len(ranked) < LISTED:
        tile = min(left, key=lambda t: prices[t] * (1 + _LIKENESS_PENALTY * sum(seen[k] for k in traits(t))))
        left.remove(tile)
        ranked.append(tile)
        seen.update(traits(tile))
    if not any(tile.staged for tile in ranked):
        ranked += [tile for tile in left if tile.staged][:1]
    return ranked + [tile for tile in frugal if tile not in ranked]


class Depthwise:
    name = "depthwise"

    def candidates(self, problem: Problem, limit: int | None) -> Iterator[Candidate]:
        _check(problem)
        for tile in _ranked(problem):
            yield self.candidate(problem, tile.id)

    def candidate(self, problem: Problem, candidate_id: str) -> Candidate:
        _check(problem)
        tile = Tile.parse(candidate_id)
        inner = inner_problem(problem, tile.staged)
        needed = workspace(Tiling(inner, tile)) + (staging_bytes(problem, inner) if tile.staged else 0)
        attributes = ("deterministic", "direct") + ("batch_invariant",) * (problem.kind != "wgrad")
        return Candidate(candidate_id, needed, frozenset(attributes), any_alignment=True)

    def build(self, problem: Problem, candidate: Candidate) -> Runner:
        tile = Tile.parse(candidate.id)
        runner = WeightGradient if problem.kind == "wgrad" else Convolve
        inner = runner(inner_problem(problem, tile.staged), tile)
        return Staged(problem, inner) if tile.staged else inner


ALGORITHM = Depthwise()
