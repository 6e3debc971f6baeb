"""What a search gives, and what a layer's later sizes remember of it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from faltung.algorithms.base import Candidate, Runner
from faltung.errors import NoCandidateError
from faltung.launch.kernel import Compilations
from faltung.problem import Ints, Problem
from faltung.recording import NEVER
from faltung.selection.listing import Listing
from faltung.selection.report import explanation
from faltung.selection.store import plan_files
from faltung.selection.store.records import Entry, Record


class Choice(NamedTuple):
    candidate: Candidate
    runner: Runner
    source: str
    # A better choice is to be had after this many calls, or once these kernels have compiled.
    patience: int = NEVER
    awaited: Compilations = ()
    anchor: Basis | None = None  # if the sizes that it `reaches` would get this choice too


class Basis(NamedTuple):
    """The problem whose record, plan or rules gave a choice."""

    problem: Problem
    source: str  # of the choice, for that very problem
    rivals: Sequence[Entry] = ()  # those that were timed there and may serve, the best first
    unread: Sequence[Ints] = ()  # other sizes of the layer, whose stored choices may differ


def nothing_serves(listing: Listing, record: Record) -> NoCandidateError:
    hint = ""
    if listing.policy.search == "stored":
        hint = "\nsearch='stored' takes only stored choices: run `faltung tune` first, or pass a plan file"
        hint += f"\n{plan_files.explain_miss(record.problem, listing.policy)}"
    return NoCandidateError(f"{explanation(listing, record)}{hint}")
