"""Ask the algorithms for candidates in the rules' order, and note why each refused one was refused."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator

from faltung import algorithms
from faltung.algorithms.base import Candidate, Unsupported
from faltung.policy import ATTRIBUTES, Policy
from faltung.problem import Problem
from faltung.selection import filtering, rules
from faltung.selection.failures import failure_reason
from faltung.selection.filtering import algorithm_of

# Listing these builds cuDNN plans, so it waits until the other algorithms' kernels are compiling.
SLOW_TO_LIST = ("cudnn", *filtering.WRAPPERS)
_SPLIT = "split"
_FEW = 2  # candidates timed of an algorithm that is not on the rules' short list
_MOST_FALL_BACKS = 4
_LOOKS_PER_PLACE = 3


class Listing:
    def __init__(self, problem: Problem, policy: Policy) -> None:
        self.problem, self.policy = problem, policy
        self.seen: dict[str, Candidate] = {}
        self.refusals: dict[str, str] = {}  # by candidate id, or by the name of an algorithm that has none
        self.unsupported: set[str] = set()  # refusals that another process would meet too
        self.incomplete = False  # an error cut some algorithm's list short
        self._cramped = False

    @functools.cached_property
    def preferences(self) -> dict[str, int]:
        """The competing algorithms, with the number of places that each has on the short list."""
        places = dict(rules.preferences(self.problem))
        forced = self.policy.forced(self.problem.layer_pass)
        for name in map(algorithm_of, [forced] if forced else self.policy.allow or ()):
            if name in algorithms.NAMES and name not in places:
                # What the rules omit on a CPU runs in Triton's interpreter, whose times mean nothing.
                places[name] = 0 if self.problem.device.is_gpu else 1
        for name in list(places):
            if reason := filtering.algorithm_refusal(name, self.problem, self.policy):
                self.refusals[name] = reason
                del places[name]
        return places

    def admits(self, candidate: Candidate) -> bool:
        """Whether a candidate, perhaps known only from the store, competes."""
        return (
            candidate.algorithm in self.preferences
            and candidate.id not in self.refusals
            and not filtering.refusal(candidate, self.problem, self.policy)
        )

    def rebuild(self, candidate_id: str) -> Candidate | None:
        """The candidate as its algorithm describes it now, if it is eligible."""
        if candidate_id in self.refusals:
            return None
        try:
            candidate = self.seen.get(candidate_id) or algorithms.get(algorithm_of(candidate_id)).candidate(
                self.problem, candidate_id
            )
        except Exception as error:
            self.note_failure(candidate_id, error)
            return None
        return candidate if self._consider(candidate) else None

    def eligible(self) -> Iterator[Candidate]:
        for name in self.preferences:
            yield from self.first(name)

    def first(self, name: str, count: int | None = None, has_rival: bool = False) -> Iterator[Candidate]:
        """An algorithm's first eligible candidates. Once something can serve, a slow list is cut short."""
        found = 0
        for looks, candidate in enumerate(self._listed(name), 1):
            if self._consider(candidate):
                found += 1
                yield candidate
            elif looks == 1 and candidate.workspace and filtering.limit_refusal(candidate, self.policy):
                self._cramped |= not filtering.demand_refusal(candidate, self.problem, self.policy)
            may_stop = (found or has_rival) and name in SLOW_TO_LIST
            if count and (found == count or (may_stop and looks >= _LOOKS_PER_PLACE * count)):
                return

    def short_list(self, quick_only: bool = False) -> Iterator[Candidate]:
        """What the policy's search mode times."""
        names = sorted(self.preferences, key=lambda name: name in SLOW_TO_LIST)
        exhaustive, found = self.policy.search == "exhaustive", False
        for name in names:
            if (exhaustive or self.preferences[name]) and not (quick_only and name in SLOW_TO_LIST):
                for candidate in self.first(name, None if exhaustive else self.preferences[name], found):
                    found = True
                    yield candidate
        if exhaustive or quick_only:
            return
        fall_backs = [name for name, places in self.preferences.items() if not places]
        if found:
            fall_backs = [name for name in fall_backs if name == _SPLIT and self._cramped]
        more = itertools.chain.from_iterable(self.first(name, _FEW) for name in fall_backs)
        yield from itertools.islice(more, _MOST_FALL_BACKS)

    def quick_guess(self) -> Candidate | None:
        """The rules' choice, unless finding it takes a slow listing."""
        quick = itertools.takewhile(lambda name: name not in SLOW_TO_LIST, self.preferences)
        return next((candidate for name in quick for candidate in self.first(name, 1)), None)

    def note_failure(self, name_or_id: str, error: Exception) -> None:
        if isinstance(error, Unsupported):
            self.unsupported.add(name_or_id)
        elif self.policy.deterministic:
            raise error  # passing over an error that may not recur would let chance choose the bits
        self.refusals[name_or_id] = failure_reason(name_or_id, self.problem, error)

    def _consider(self, candidate: Candidate) -> bool:
        self.seen[candidate.id] = candidate
        if reason := filtering.refusal(candidate, self.problem, self.policy):
            self.refusals[candidate.id] = reason
        return candidate.id not in self.refusals

    def _listed(self, name: str) -> Iterator[Candidate]:
        """Ids that the policy names are rebuilt, since an algorithm accepts more than it lists."""
        forced = self.policy.forced(self.problem.layer_pass)
        entries = [forced] if forced else self.policy.allow or [name]
        ids = [entry for entry in entries if ":" in entry and algorithm_of(entry) == name]
        yield from filter(None, map(self.rebuild, ids))
        if not any(entry == name or entry in ATTRIBUTES for entry in entries):
            return
        try:
            empty = True
            for candidate in algorithms.get(name).candidates(self.problem, self.policy.limit):
                empty = False
                if candidate.id not in ids:
                    yield candidate
            if empty:
                self.refusals[name] = "has no candidate for this problem"
        except Exception as error:
            self.incomplete |= not isinstance(error, Unsupported)
            self.note_failure(name, error)
