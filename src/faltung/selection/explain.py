"""Make a decision as `plan_for` would, and then look at every candidate that it did not need to."""

from __future__ import annotations

import contextlib

from faltung import algorithms
from faltung.errors import NoCandidateError
from faltung.policy import Policy
from faltung.problem import Problem
from faltung.selection.deterministic import FixedSearch
from faltung.selection.measure.trial import running_on
from faltung.selection.plan import exclusively, search_for
from faltung.selection.report import Explanation, explanation
from faltung.selection.search import TIMING_MODES, Search


def explain_problem(problem: Problem, policy: Policy) -> Explanation:
    """It tunes this very problem where the policy allows timing, and stores what it measures."""
    with exclusively(), running_on(problem.device):
        search = search_for(problem, policy, reuse=policy.search == "stored")
        chosen = source = None
        with contextlib.suppress(NoCandidateError):
            choice = search.choose()
            chosen, source = choice.candidate.id, choice.source
        listing = search.listing
        for candidate in listing.eligible():
            if isinstance(search, FixedSearch) and (reason := search.refusal(candidate)):
                listing.refusals[candidate.id] = reason
        for name in algorithms.NAMES:
            if name not in listing.preferences:
                listing.refusals.setdefault(name, "the rules leave it out for this problem")
        if chosen and isinstance(search, Search) and policy.search in TIMING_MODES:
            _fill_in(search, chosen)
        return explanation(listing, search.evidence.record, chosen, source)


def _fill_in(search: Search, chosen: str) -> None:
    """A choice times no lone candidate and checks no loser, but a reader wants those figures too."""
    if not search.may_time():
        return
    with search.evidence as evidence:
        entries = evidence.record.entries
        if chosen not in entries or entries[chosen].time is None:
            search.time([chosen])
        for id_ in [id_ for id_, entry in entries.items() if entry.time is not None and entry.right is None]:
            if candidate := search.listing.rebuild(id_):
                search.check(candidate)
