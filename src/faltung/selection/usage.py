"""What has run in this process, and what choosing it has cost."""

from __future__ import annotations

import contextlib
import itertools
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from faltung.algorithms.base import Candidate
from faltung.problem import Pass, Problem
from faltung.recording import NEVER, Meter
from faltung.selection.text import describe_problem, format_bytes, format_table

MOST_ROWS = 4096


class Tally:
    __slots__ = ("calls", "replays")

    def __init__(self) -> None:
        self.calls = 0
        self.replays = Meter(0, NEVER)  # further calls, counted by native code

    @property
    def total(self) -> int:
        return self.calls + self.replays.calls


@dataclass
class Effort:
    timed: int = 0
    checked: int = 0
    tuning_seconds: float = 0.0
    planning_seconds: float = 0.0  # on new calls of any operator: tuning, checks and waits for the compiler


@dataclass(frozen=True)
class Usage:
    problem: Problem
    candidate: str
    workspace: int | None
    source: str  # "measured", "stored", "nearby", "rules", "plan file" or "interim"
    calls: int = 0

    @property
    def layer_pass(self) -> Pass:
        return self.problem.layer_pass

    @property
    def algorithm(self) -> str:
        return self.candidate.partition(":")[0]


@dataclass(frozen=True)
class Stats:
    """A snapshot, with a row for each problem and candidate that ran. Print it, or loop over it."""

    rows: tuple[Usage, ...]
    calls: int  # also counts those on problems beyond the last row that is kept
    timed: int  # candidates that this process timed
    checked: int  # candidates that it compared with float64
    tuning_seconds: float

    def __iter__(self) -> Iterator[Usage]:
        return iter(self.rows)

    def __len__(self) -> int:
        return len(self.rows)

    def to_json(self) -> dict[str, Any]:
        rows = [
            {**vars(row), "problem": describe_problem(row.problem), "pass": row.layer_pass}
            for row in self.rows
        ]
        return {**vars(self), "rows": rows}

    def __str__(self) -> str:
        summary = (
            f"{self.calls} calls; {self.timed} candidates timed and {self.checked} checked; "
            f"{self.tuning_seconds:.1f} s of tuning"
        )
        if not self.rows:
            return summary
        cells = [
            (
                describe_problem(r.problem),
                r.layer_pass,
                r.candidate,
                format_bytes(r.workspace),
                r.source,
                str(r.calls),
            )
            for r in self.rows
        ]
        header = ("problem", "pass", "candidate", "workspace", "source", "calls")
        return f"{format_table(header, cells)}\n{summary}"


effort = Effort()
_rows: dict[tuple[Problem, str], tuple[tuple[int | None, str], Tally]] = {}  # with the workspace and source
_overflow = Tally()
planning_listeners: list[Callable[[], None]] = []  # called after each planning


def note_planning(seconds: float) -> None:
    """After the planning of a new call, on the thread that made the call."""
    effort.planning_seconds += seconds
    for listener in planning_listeners:
        listener()


@contextlib.contextmanager
def listening(listener: Callable[[], None]) -> Iterator[None]:
    planning_listeners.append(listener)
    try:
        yield
    finally:
        planning_listeners.remove(listener)


def tally_for(problem: Problem, candidate: Candidate, source: str) -> Tally:
    key = (problem, candidate.id)
    if len(_rows) >= MOST_ROWS and key not in _rows:
        return _overflow
    return _rows.setdefault(key, ((candidate.workspace, source), Tally()))[1]


def stats() -> Stats:
    """What ran so far: problem, pass, candidate and calls, and how much was timed and checked."""
    rows = tuple(
        Usage(*key, *about, tally.total) for key, (about, tally) in list(_rows.items()) if tally.total
    )
    calls = sum(row.calls for row in rows) + _overflow.total
    return Stats(rows, calls, effort.timed, effort.checked, effort.tuning_seconds)


def counts() -> list[int]:
    """A cheap snapshot, for `calls_since`."""
    return [tally.total for _, tally in list(_rows.values())]


def calls_since(earlier: list[int]) -> Counter[Problem]:
    calls: Counter[Problem] = Counter()
    befores = itertools.chain(earlier, itertools.repeat(0))
    for ((problem, _), (_, tally)), before in zip(list(_rows.items()), befores, strict=False):
        if tally.total > before:
            calls[problem] += tally.total - before
    return calls


def reset() -> None:
    global effort, _overflow
    effort, _overflow = Effort(), Tally()
    _rows.clear()
