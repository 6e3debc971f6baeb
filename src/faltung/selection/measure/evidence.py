"""Checks and times for one problem: from the store where it has them, and otherwise by trial."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from faltung.algorithms.base import Candidate
from faltung.policy import Policy
from faltung.problem import Problem
from faltung.selection import usage
from faltung.selection.failures import is_capturing, is_out_of_memory, log
from faltung.selection.measure.trial import Trial
from faltung.selection.store.folder import Store
from faltung.selection.store.records import Record, Scope
from faltung.selection.text import describe_pass


class Evidence:
    """Leaving it as a context frees the test tensors and stores what was learnt."""

    def __init__(self, problem: Problem, policy: Policy, reuse: bool) -> None:
        self.problem, self.trial = problem, Trial(problem)
        self.capturing = is_capturing(problem.device)
        self._store, self._reuse = Store(policy), reuse
        self.record = self._store.load(problem)
        self._learnt = False

    def __enter__(self) -> Evidence:
        return self

    def __exit__(self, *_: object) -> None:
        self.trial.release()
        if self._learnt:
            self._learnt = False
            self._store.save(self.record)

    @functools.cached_property
    def neighbours(self) -> list[Record]:
        return self._store.nearby(self.problem) if self._reuse else []

    def can_try(self) -> bool:
        return not self.capturing and self.trial.make_operands()

    def vouches_for(self, candidate_id: str) -> bool:
        """Whether it passed its check on this problem or, failing any verdict here, on nearby shapes."""
        verdict = self.record.verdict(candidate_id)
        if verdict is not None:
            return verdict
        return {record.verdict(candidate_id) for record in self.neighbours} - {None} == {True}

    def check(self, candidate: Candidate) -> str | None:
        """What is wrong with its result. None if nothing is, or if it can't be tried now."""
        if not self.can_try():
            return None
        try:
            verdict = self.trial.check(candidate)
        except (RuntimeError, MemoryError) as error:
            if is_out_of_memory(error):
                return None  # without the test tensors beside it, the real call may well fit
            raise
        entry = self.record.entry(candidate)
        entry.right, entry.error = verdict.right, verdict.error
        self._learnt = True
        usage.effort.checked += 1
        if verdict.right:
            return None
        log.warning("%s is wrong for %s: %s", candidate.id, describe_pass(self.problem), verdict.detail)
        return f"wrong: {verdict.detail}"

    def time(self, candidates: Sequence[Candidate]) -> None:
        for candidate, timing in zip(candidates, self.trial.time(candidates), strict=True):
            entry = self.record.entry(candidate)
            entry.time, entry.host_time = round(timing.device, 3), round(timing.host, 3)
        self._learnt = True
        usage.effort.timed += len(candidates)

    def note_search(self, scope: Scope, short_list: Sequence[str]) -> None:
        self.record.searches[scope] = tuple(short_list)
        self._learnt = True
