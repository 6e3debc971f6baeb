"""The geometry of the report's plots. Positions run from 0 to 1; the template turns them into SVG."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from faltung.bench import units
from faltung.bench.results import Row, label

MOST_TICKS = 8


class Tick(NamedTuple):
    at: float
    text: str


class Dot(NamedTuple):
    x: float
    y: float
    side: str  # "ours" or "theirs"
    text: str


class Scatter(NamedTuple):
    x_ticks: list[Tick]
    y_ticks: list[Tick]
    dots: list[Dot]
    roof: Sequence[tuple[float, float]] = ()


class LogAxis:
    """Spans whole powers of `base` round the values, over the stretch from `start` to `end`."""

    def __init__(self, values: Iterable[float], base: float, start: float = 0.0, end: float = 1.0) -> None:
        powers = [round(math.log(value, base), 9) for value in values]
        self._base, self._start, self._end = base, start, end
        self._low = math.floor(min(powers))
        self._high = max(math.ceil(max(powers)), self._low + 1)

    @property
    def limits(self) -> tuple[float, float]:
        return self._base**self._low, self._base**self._high

    def at(self, value: float) -> float:
        fraction = (math.log(value, self._base) - self._low) / (self._high - self._low)
        return self._start + fraction * (self._end - self._start)

    def ticks(self, text: Callable[[float], str]) -> list[Tick]:
        step = math.ceil((self._high - self._low + 1) / MOST_TICKS)
        values = (self._base**power for power in range(self._low, self._high + 1) if power % step == 0)
        return [Tick(self.at(value), text(value)) for value in values]


def ratio_axis(ratios: Iterable[float]) -> LogAxis:
    """Logarithmic, so that half the speed lies as far from 1 as twice the speed."""
    return LogAxis([0.5, 2.0, *ratios], 2)


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 1 else f"{value:g}"


def roofline(rows: Sequence[Row], rival: str, flops: float, bandwidth: float) -> Scatter:
    """TFLOP/s against operations per byte, under the roof that the device's two ceilings make."""
    points = [
        (
            row["flops"] / row["bytes"],
            row["flops"] / us / 1e6,
            side,
            f"{label(row)}, {who}: {units.duration(us)}",
        )
        for side in ("theirs", "ours")
        for row in rows
        for who, us in [(row["winner"], row["us"]) if side == "ours" else (rival, row["rivals"][rival])]
    ]
    peak, ridge = flops / 1e12, flops / bandwidth
    across = LogAxis([2 * ridge, ridge / 2, *(point[0] for point in points)], 10)
    left, right = across.limits
    roof = [(left, peak * left / ridge), (ridge, peak), (right, peak)]
    up = LogAxis([1.2 * peak, roof[0][1], *(point[1] for point in points)], 10)
    return Scatter(
        across.ticks(_number),
        up.ticks(_number),
        [Dot(across.at(x), up.at(y), side, f"{text}, {y:.3g} TFLOP/s") for x, y, side, text in points],
        [(across.at(x), up.at(y)) for x, y in roof],
    )


def workspace(rows: Sequence[Row], rival: str) -> Scatter:
    """Time against scratch memory. Zero and "no bound" have columns of their own, beside the log scale."""
    points = [(row["rival_peak"], row["rivals"][rival], "theirs", f"{label(row)}, {rival}") for row in rows]
    points += [
        (
            row["workspace"] if row["peak"] is None else row["peak"],
            row["us"],
            "ours",
            f"{label(row)}, {row['winner']}",
        )
        for row in rows
    ]
    columns: dict[int | None, float] = {0: 0.04}
    if any(point[0] is None for point in points):
        columns[None] = 0.95
    sizes = [2**10, 2**20, *(point[0] for point in points if point[0])]
    across = LogAxis(sizes, 32, start=0.15, end=0.8 if None in columns else 0.97)
    up = LogAxis((point[1] for point in points), 10)
    return Scatter(
        [Tick(at, units.size(count)) for count, at in columns.items()] + across.ticks(units.size),
        up.ticks(lambda us: f"{_number(us / 1e3)} ms" if us >= 1e3 else f"{_number(us)} µs"),
        [
            Dot(
                across.at(count) if count else columns[count],
                up.at(us),
                side,
                f"{text}: {units.duration(us)}, {units.size(count)}",
            )
            for count, us, side, text in points
        ],
    )
