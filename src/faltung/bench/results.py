"""What a race yields, as plain JSON values, and the sums over it. Imports no torch."""

import itertools
import json
import statistics
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NotRequired, TypedDict

from faltung.bench.noise import is_within_noise, ratio_interval

# A pass counts as slower only beyond both margins.
SLOWER_FRACTION = 0.05
SLOWER_MICROSECONDS = 3.0
# A machine counts as busy if this share of the passes has a ratio that is unsure by this factor.
BUSY_SHARE, BUSY_FACTOR = 0.25, 1.5


class Entry(TypedDict, total=False):
    """Faltung under one policy: either `failure` alone, or a time and what goes with it."""

    failure: str
    us: float
    winner: str
    workspace: int | None  # the winner's stated bound
    peak: int | None  # what a call requested beyond its results, by the GPU allocator's count
    wrong: str  # present only if the result is


class Measurement(Entry, total=False):
    flops: int
    bytes: int
    floor_us: float
    rivals: dict[str, float]  # µs by name, the chief rival first
    intervals: dict[str, list[float]]  # by rival, the least and the greatest ratio that the scatter allows
    rival_peak: int | None
    fused: dict[str, float]  # µs of the rivals of which "fused PyTorch" is the faster
    variants: dict[str, Entry]  # further policies, by name


class Row(Measurement):
    model: str
    name: str
    count: int
    shape: str
    layer_pass: str


class Total(TypedDict):
    us: float
    rival_us: float
    floor_us: float
    ratio: float
    left_out: int  # passes with no time, which neither side's total includes
    # Absent where an earlier release measured some pass.
    interval: NotRequired[list[float]]
    within_noise: NotRequired[bool]


class Summary(TypedDict):
    models: dict[str, Total]
    geometric_mean: float | None
    slower: list[str]
    interval: NotRequired[list[float]]  # of the mean
    within_noise: NotRequired[bool]


class Report(TypedDict):
    setup: dict[str, Any]
    notices: list[str]
    summaries: dict[str, Summary]  # by rival
    rows: list[Row]


def label(row: Row) -> str:
    return f"{row['model']} {row['name']} {row['layer_pass']}"


def is_settled(record: Entry | None) -> bool:
    """Whether a rerun may keep it."""
    return record is not None and "failure" not in record and "wrong" not in record


def is_slower(row: Row, rival: str) -> bool:
    theirs = row["rivals"][rival]
    return row["us"] - theirs > max(SLOWER_FRACTION * theirs, SLOWER_MICROSECONDS)


def interval_of(theirs: tuple[float, list[float]], ours: tuple[float, list[float]]) -> list[float]:
    """From two times, each with its samples. It holds the ratio of the times too."""
    ratio, (low, high) = theirs[0] / ours[0], ratio_interval(theirs[1], ours[1])
    return [round(min(low, ratio), 4), round(max(high, ratio), 4)]


def is_noise(row: Row, rival: str) -> bool:
    return rival in row.get("intervals", ()) and is_within_noise(row["intervals"][rival])


def noise_among_slower(rows: Iterable[Row], rival: str) -> str:
    """To follow a count of the slower passes."""
    count = sum(is_slower(row, rival) and is_noise(row, rival) for row in timed(rows, rival))
    return f", {count} of them within the noise" if count else ""


def is_below(floor_us: float, *times: float) -> bool:
    return 0 < floor_us <= min(times)


def has_floor(row: Row) -> bool:
    """A floor that a measured time lies below is none."""
    return is_below(row.get("floor_us", 0), row["us"], *row["rivals"].values())


def timed(rows: Iterable[Row], rival: str) -> list[Row]:
    return [row for row in rows if "us" in row and rival in row["rivals"]]


def ratios(rows: Iterable[Row], rival: str) -> list[float]:
    return [row["rivals"][rival] / row["us"] for row in rows]


def by_model(rows: Iterable[Row]) -> dict[str, list[Row]]:
    groups: dict[str, list[Row]] = {}
    for row in rows:
        groups.setdefault(row["model"], []).append(row)
    return groups


def by_layer(rows: Iterable[Row]) -> list[list[Row]]:
    return [list(group) for _, group in itertools.groupby(rows, lambda row: (row["name"], row["shape"]))]


def totals(rows: Iterable[Row], rival: str) -> dict[str, Total]:
    """Each model's times, weighted by how often its layers occur."""
    sums = {}
    for name, group in by_model(rows).items():
        if rows := timed(group, rival):
            ours = sum(row["count"] * row["us"] for row in rows)
            theirs = sum(row["count"] * row["rivals"][rival] for row in rows)
            sums[name] = Total(
                us=round(ours, 2),
                rival_us=round(theirs, 2),
                floor_us=round(sum(row["count"] * row.get("floor_us", 0.0) for row in rows), 2),
                ratio=round(theirs / ours, 4),
                left_out=len(group) - len(rows),
            )
            if all("intervals" in row for row in rows):
                # As if all passes erred the same way, which on a busy machine they may.
                ends = [
                    round(
                        sum(row["count"] * row["us"] * row["intervals"][rival][end] for row in rows) / ours, 4
                    )
                    for end in (0, 1)
                ]
                sums[name]["interval"], sums[name]["within_noise"] = ends, is_within_noise(ends)
    return sums


def summarise(rows: Sequence[Row], rival: str) -> Summary:
    models = totals(rows, rival)
    gains = [total["ratio"] for total in models.values()]
    summary = Summary(
        models=models,
        geometric_mean=round(statistics.geometric_mean(gains), 4) if gains else None,
        slower=[label(row) for row in timed(rows, rival) if is_slower(row, rival)],
    )
    if models and all("interval" in total for total in models.values()):
        ends = [
            round(
                statistics.geometric_mean(max(total["interval"][end], 1e-4) for total in models.values()), 4
            )
            for end in (0, 1)
        ]
        summary["interval"], summary["within_noise"] = ends, is_within_noise(ends)
    return summary


def doubts(rows: Sequence[Row]) -> list[str]:
    """Signs that the times say more about the machine than about the kernels."""
    measured, found = [row for row in rows if row.get("rivals")], []
    unsure = sum(
        any(high > BUSY_FACTOR * low for low, high in row.get("intervals", {}).values()) for row in measured
    )
    if unsure > BUSY_SHARE * len(measured):
        found.append(
            f"The machine seems busy: in {unsure} of {len(measured)} passes the ratio is unsure by more than"
            f" {BUSY_FACTOR:g}×. Measure again when it is quiet."
        )
    if above := sum("floor_us" in row and not has_floor(row) for row in measured):
        found.append(
            f"No floor is shown for {above} of {len(measured)} passes, which ran faster than it. The machine"
            " was busy when its ceilings were measured, the data stays in a cache, or the algorithm does less"
            " arithmetic."
        )
    return found


def make_report(setup: dict[str, Any], notices: list[str], rows: list[Row]) -> Report:
    rivals = dict.fromkeys(rival for row in rows for rival in row.get("rivals", ()))
    summaries = {rival: summarise(rows, rival) for rival in rivals}
    return Report(setup=setup, notices=notices + doubts(rows), summaries=summaries, rows=rows)


def phase_seconds(records: Iterable[Any]) -> str:
    """Where the wall time of these records went."""
    seconds: Counter[str] = Counter()
    for record in records:
        seconds.update(record.get("seconds", {}))
    return ", ".join(f"{phase} {spent:.1f} s" for phase, spent in seconds.items())


class Journal:
    """Records by key, appended to a JSON-lines file as they come. Several processes may share the file."""

    def __init__(self, path: Path | None) -> None:
        self._path = path
        self.records: dict[str, Any] = {}
        if path is None or not path.exists():
            return
        text = path.read_text(encoding="utf-8", errors="replace")
        for number, line in enumerate(text.splitlines(), 1):
            try:
                entry = json.loads(line)
                self.records[entry["key"]] = entry["record"]
            except (ValueError, KeyError, TypeError):
                # A run that was killed may have left the start of a line.
                if not '{"key": '.startswith(line[:8]):
                    raise ValueError(f"{path}:{number}: this is not a file of benchmark results") from None
        if text and not text.endswith("\n"):
            self._append("")

    def add(self, key: str, record: Any) -> None:
        self.records[key] = record
        self._append(json.dumps({"key": key, "record": record}))

    def _append(self, line: str) -> None:
        if self._path is not None:
            with self._path.open("ab", buffering=0) as file:
                file.write(f"{line}\n".encode())
