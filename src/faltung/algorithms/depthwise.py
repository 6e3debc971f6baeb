"""Direct kernels for layers in which each filter reads one channel."""

from __future__ import annotations

import contextlib
import itertools
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

import torch

from faltung.algorithms.base import Candidate, Runner, Unsupported
from faltung.algorithms.depthwise_cost import clocks, copy_clocks
from faltung.algorithms.depthwise_geometry import Geometry, Tile, ceil_div
from faltung.algorithms.depthwise_runners import Convolve, WeightGradient, workspace
from faltung.algorithms.staging import Staged, staged_problem, staging_bytes
from faltung.launch.kernel import triton_unavailable
from faltung.problem import Problem, TensorSpec

LISTED = 9
_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.int8, torch.uint8)
_STRIPS = (1, 2, 4, 7, 8, 14, 16)
_LIKENESS_PENALTY = 0.06  # for each listed tile of the same shape: the model is too rough to bet on one


def _check(problem: Problem) -> None:
    if problem.group_channels != 1:
        raise Unsupported("needs one input channel a group")
    if problem.dtype not in _DTYPES or (problem.is_integer and problem.kind == "wgrad"):
        raise Unsupported(f"has no {problem.kind} kernel for {problem.dtype}")
    if reason := triton_unavailable(problem.device):
        raise Unsupported(reason)


def _is_staged(spec: TensorSpec) -> bool:
    return spec.strides[1] != 1 and spec.shape[1] > 1


def _inner_problem(problem: Problem, staged: bool) -> Problem:
    if not staged:
        return problem
    roles = "x" * _is_staged(problem.x) + "y" * _is_staged(problem.y)
    if not roles:
        raise Unsupported("the tensors are channels-last already")
    return staged_problem(problem, roles)


def _bands(height: int) -> list[int]:
    """Heights that cut a plane into nearly equal bands."""
    return sorted({ceil_div(height, ceil_div(height, most)) for most in (1, 2, 4, 8, 16, 32, 64)})


def _tiles(problem: Problem, staged: bool) -> Iterator[Tile]:
    """Tiles worth pricing for a 3D problem. Not all of them fit it."""
    output = problem.x if problem.kind == "dgrad" else problem.y
    _, filters, _, height, width = output.shape
    spread = problem.stride[2] if problem.kind == "dgrad" else 1
    strips = sorted({ceil_div(strip, spread) * spread for strip in _STRIPS if strip < 2 * width})
    across = not _is_staged(output)
    slides = [(rows, band) for rows in (1, 2) for band in _bands(height) if band >= rows]
    for channels, strip in itertools.product((1, 2) if across else (1,), strips):
        for rows, band in [(0, 1), (0, min(height, 8)), *slides]:
            tile = Tile(channels, strip, rows, band, warps=4, staged=staged)
            if problem.kind != "wgrad":
                yield tile
                yield from [replace(tile, packed=True)] * across
                continue
            widths = [lanes for lanes in (8, 16, 32, 64, 128) if lanes * channels < 2 * filters]
            exact = [lanes for lanes in widths if filters % (lanes * channels) == 0]
            for lanes in (exact[-3:] or widths or [1]) if across else [1]:
                yield from (replace(tile, lanes=lanes, programs=programs) for programs in (0, 2, 3, 4, 6))


def _priced(problem: Problem, staged: bool) -> dict[Tile, float]:
    inner = _inner_problem(problem, staged).lifted()
    copied = [spec for spec in (problem.x, problem.y) if staged and _is_staged(spec)]
    copies = sum(copy_clocks(spec.nbytes, problem.device.multiprocessors) for spec in copied)
    prices = {}
    for tile in _tiles(inner, staged):
        with contextlib.suppress(Unsupported):
            prices[tile] = clocks(Geometry(inner, tile)) + copies
    return prices


def _ranked(problem: Problem) -> list[Tile]:
    """The cheapest tiles, kept diverse, and always one that needs no workspace."""
    prices = _priced(problem, False)
    if not prices:
        raise Unsupported("the kernel or stride is too wide to unroll")
    frugal = min((tile for tile in prices if not tile.packed and not tile.programs), key=prices.__getitem__)
    with contextlib.suppress(Unsupported):
        prices |= _priced(problem, True)
    # Tiles that differ only in their programs or lanes are too alike to list twice.
    best: dict[Tile, Tile] = {}
    for tile in sorted(prices, key=prices.__getitem__):
        best.setdefault(replace(tile, programs=0, lanes=0), tile)
    left, ranked = list(best.values()), []
    seen: Counter[object] = Counter()

    def traits(tile: Tile) -> list[object]:
        shape = (tile.staged, tile.channels, tile.strip)
        return [tile.staged, shape, (shape, tile.rows), (shape, tile.rows, tile.band)]

    while left and len(ranked) < LISTED:
        tile = min(left, key=lambda t: prices[t] * (1 + _LIKENESS_PENALTY * sum(seen[k] for k in traits(t))))
        left.remove(tile)
        ranked.append(tile)
        seen.update(traits(tile))
    return ranked + [frugal] * (frugal not in ranked)


class Depthwise:
    name = "depthwise"

    def candidates(self, problem: Problem, limit: int | None) -> Iterator[Candidate]:
        _check(problem)
        for tile in _ranked(problem):
            yield self.candidate(problem, tile.id)

    def candidate(self, problem: Problem, candidate_id: str) -> Candidate:
        _check(problem)
        tile = Tile.parse(candidate_id)
        inner = _inner_problem(problem, tile.staged)
        needed = workspace(Geometry(inner, tile)) + (staging_bytes(problem, inner) if tile.staged else 0)
        attributes = {"deterministic", "direct"} | (set() if problem.kind == "wgrad" else {"batch_invariant"})
        return Candidate(candidate_id, needed, frozenset(attributes), any_alignment=True)

    def build(self, problem: Problem, candidate: Candidate) -> Runner:
        tile = Tile.parse(candidate.id)
        runner = WeightGradient if problem.kind == "wgrad" else Convolve
        inner = runner(_inner_problem(problem, tile.staged), tile)
        return Staged(problem, inner) if tile.staged else inner


ALGORITHM = Depthwise()
