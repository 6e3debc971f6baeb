"""All that is known of one problem's candidates."""

from __future__ import annotations

from dataclasses import dataclass, field

from faltung.algorithms.base import Candidate
from faltung.problem import Problem
from faltung.selection.store.environment import Environment


@dataclass
class Entry:
    candidate: Candidate
    time: float | None = None  # µs a call, on the device
    host_time: float | None = None
    right: bool | None = None  # None until it is checked
    error: float | None = None  # the largest sampled error, relative to the size of the values
    faulted: bool = False  # the device, which also makes it wrong


@dataclass(frozen=True)
class Scope:
    """The part of a policy and of the rules that decides a short list."""

    rules: str
    filters: str
    limit: int | None
    exhaustive: bool

    def covers(self, other: Scope) -> bool:
        """Whether this search was free to time whatever `other` may choose."""
        return (
            self.rules == other.rules
            and self.filters in ("", other.filters)
            and (self.limit is None or (other.limit is not None and other.limit <= self.limit))
            and self.exhaustive >= other.exhaustive
        )


@dataclass
class Record:
    problem: Problem
    environment: Environment
    entries: dict[str, Entry] = field(default_factory=dict)
    searches: dict[Scope, tuple[str, ...]] = field(default_factory=dict)  # each one's short list

    def entry(self, candidate: Candidate) -> Entry:
        entry = self.entries.setdefault(candidate.id, Entry(candidate))
        entry.candidate = candidate
        return entry

    def verdict(self, candidate_id: str) -> bool | None:
        entry = self.entries.get(candidate_id)
        return entry.right if entry else None

    def has_faulted(self, candidate_id: str) -> bool:
        return candidate_id in self.entries and self.entries[candidate_id].faulted

    def absorb(self, other: Record) -> None:
        """Add what only `other` knows."""
        self.searches = other.searches | self.searches
        for theirs in other.entries.values():
            ours = self.entries.setdefault(theirs.candidate.id, theirs)
            if ours.time is None:
                ours.time, ours.host_time = theirs.time, theirs.host_time
            if ours.right is None:
                ours.right, ours.error, ours.faulted = theirs.right, theirs.error, theirs.faulted
