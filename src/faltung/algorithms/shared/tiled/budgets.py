"""A fixed ladder of memory budgets, and the tile that fits each."""

from __future__ import annotations

import math
from collections.abc import Callable

from faltung.algorithms.base import Unsupported
from faltung.algorithms.shared.tiled.correlations import Tile
from faltung.algorithms.shared.tiled.method import Method
from faltung.integers import ceil_div
from faltung.problem import Ints

BUDGETS = {
    "1GiB": 1 << 30,
    "256MiB": 1 << 28,
    "64MiB": 1 << 26,
    "16MiB": 1 << 24,
    "4MiB": 1 << 22,
    "1MiB": 1 << 20,
    "256KiB": 1 << 18,
    "64KiB": 1 << 16,
}
_LONG_ROW = 32  # channels; shorter rows copy slowly, so taps are divided first


def budget_within(limit: int | None, preferred: str) -> str:
    """The largest budget up to the preferred one and the limit, or the smallest of all."""
    most = BUDGETS[preferred] if limit is None else min(limit, BUDGETS[preferred])
    return next((name for name, size in BUDGETS.items() if size <= most), "64KiB")


def _half(count: int, step: int = 1) -> int:
    return ceil_div(count, 2 * step) * step


def _halve_outermost(sizes: Ints, steps: Ints) -> Ints:
    axis = next(axis for axis, size in enumerate(sizes) if size > steps[axis])
    return (*sizes[:axis], _half(sizes[axis], steps[axis]), *sizes[axis + 1 :])


def _smaller(tile: Tile, method: Method) -> Tile | None:
    """Halve the groups, which costs no reuse, or else the longest side of the product."""
    if tile.groups > 1:
        return tile._replace(groups=_half(tile.groups))
    taps = math.prod(tile.taps) if method.splits_taps else 1
    positions = method.positions(tile)
    longest = max(positions, tile.filters, tile.channels * taps)
    if longest == 1:
        return None
    if longest == positions:
        if tile.batch > 1:
            return tile._replace(batch=_half(tile.batch))
        return tile._replace(outputs=_halve_outermost(tile.outputs, method.step))
    if longest == tile.filters:
        return tile._replace(filters=_half(tile.filters))
    if taps == 1 or tile.channels > _LONG_ROW:
        return tile._replace(channels=_half(tile.channels))
    return tile._replace(taps=_halve_outermost(tile.taps, (1,) * len(tile.taps)))


def fit(start: Tile, method: Method, need: Callable[[Tile], int], budget: str) -> Tile:
    tile = start
    while need(tile) > BUDGETS[budget]:
        smaller = _smaller(tile, method)
        if smaller is None:
            raise Unsupported(f"its smallest tile needs {need(tile)} bytes, more than {budget}")
        tile = smaller
    return tile
