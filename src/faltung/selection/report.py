"""A decision as a table of candidates, for `explain`, the log and errors."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

from faltung.algorithms.base import Candidate
from faltung.problem import Problem
from faltung.selection import filtering
from faltung.selection.listing import Listing
from faltung.selection.store.records import Entry, Record
from faltung.selection.text import describe_pass, describe_problem, format_bytes, format_table

HEADER = ("candidate", "time", "workspace", "error", "attributes", "outcome")


@dataclass(frozen=True)
class Row:
    id: str  # an algorithm's name alone where it has no candidate
    outcome: str  # "chosen", or why it lost
    candidate: Candidate | None = None
    time: float | None = None  # µs a call
    host_time: float | None = None
    error: float | None = None

    @property
    def attributes(self) -> list[str]:
        """Those that it only may have end in a question mark."""
        if not self.candidate:
            return []
        return sorted(self.candidate.attributes) + [f"{name}?" for name in sorted(self.candidate.unknown)]

    def cells(self) -> tuple[str, ...]:
        """The text under each column of HEADER."""
        return (
            self.id,
            "-" if self.time is None else f"{self.time:.1f} us",
            format_bytes(self.candidate.workspace) if self.candidate else "-",
            "-" if self.error is None else f"{self.error:.1e}",
            ",".join(self.attributes) or "-",
            self.outcome,
        )

    def to_json(self) -> dict[str, Any]:
        return {
            "id": self.id,
            "outcome": self.outcome,
            "time_us": self.time,
            "host_time_us": self.host_time,
            "workspace": self.candidate.workspace if self.candidate else None,
            "error": self.error,
            "attributes": self.attributes,
        }


@dataclass(frozen=True)
class Explanation:
    problem: Problem
    chosen: str | None  # None if nothing can serve
    source: str | None
    rows: tuple[Row, ...]

    @property
    def title(self) -> str:
        decision = f"{self.chosen} ({self.source})" if self.chosen else "nothing can serve"
        return f"{describe_pass(self.problem)}: {decision}"

    def to_json(self) -> dict[str, Any]:
        return {
            "problem": describe_problem(self.problem),
            "pass": self.problem.layer_pass,
            "chosen": self.chosen,
            "source": self.source,
            "candidates": [row.to_json() for row in self.rows],
        }

    def __str__(self) -> str:
        return f"{self.title}\n{format_table(HEADER, [row.cells() for row in self.rows])}"


def explanation(
    listing: Listing, record: Record, chosen: str | None = None, source: str | None = None
) -> Explanation:
    """Of the candidates that were listed or are on record."""
    entries = record.entries | {
        id_: record.entries.get(id_) or Entry(candidate) for id_, candidate in listing.seen.items()
    }
    winner = entries.get(chosen or "")
    rows = []
    for id_, entry in entries.items():
        candidate = listing.seen.get(id_, entry.candidate)
        outcome = "chosen" if entry is winner else _why_lost(entry, winner, source, listing)
        rows.append(Row(id_, outcome, candidate, entry.time, entry.host_time, entry.error))
    rows.sort(key=lambda row: (row.id != chosen, math.inf if row.time is None else row.time))
    rows += [Row(name, reason) for name, reason in listing.refusals.items() if name not in entries]
    return Explanation(record.problem, chosen, source, tuple(rows))


def _why_lost(entry: Entry, winner: Entry | None, source: str | None, listing: Listing) -> str:
    candidate, policy = entry.candidate, listing.policy
    if reason := listing.refusals.get(candidate.id) or filtering.refusal(candidate, listing.problem, policy):
        return reason
    if entry.right is False:
        return "faulted the device in an earlier run" if entry.faulted else "wrong in an earlier check"
    if candidate.algorithm not in listing.preferences:
        return "competes only when forced"
    if source == "plan file":
        return "not the plan file's choice"
    if source in ("rules", "interim"):
        return "later in the rules"
    if entry.time is None or not (winner and winner.time):
        return "not stored" if policy.search == "stored" else "not on the short list"
    if entry.time > winner.time:
        return f"slower: {entry.time / winner.time:.2f} times the choice's time"
    return "lost a near-tie"
