"""Checks and times for one problem: from memory or the store where they have them, and otherwise by trial."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Sequence
from dataclasses import replace

from faltung.algorithms.base import Candidate, Unsupported
from faltung.launch.kernel import Compilations
from faltung.problem import Problem
from faltung.selection import usage
from faltung.selection.failures import DeviceFault, is_capturing, is_out_of_memory, log
from faltung.selection.measure.trial import Trial, running_on
from faltung.selection.store.folder import Store
from faltung.selection.store.records import Record, Scope
from faltung.selection.text import describe_pass

# Whether a candidate was right on some size of a layer, by its id and the binaries that it ran there.
Verdicts = dict[tuple[str, Compilations], bool]


class Evidence:
    """Leaving it as a context frees the test tensors, and stores what was learnt, if it has a store."""

    def __init__(self, problem: Problem, store: Store | None, verdicts: Verdicts, reuse: bool = True) -> None:
        self.problem, self.trial = problem, Trial(problem)
        self.saves = store is not None
        self._store, self._verdicts, self._reuse = store, verdicts, reuse
        self._learnt = False

    def __enter__(self) -> Evidence:
        return self

    def __exit__(self, *_: object) -> None:
        self.trial.release()
        if self._learnt and self._store and self.saves:
            self._learnt = False
            self._store.save(self.record)

    @property
    def capturing(self) -> bool:
        return is_capturing(self.problem.device)

    @functools.cached_property
    def record(self) -> Record:
        return self._store.load(self.problem) if self._store else Record(self.problem, {})

    @functools.cached_property
    def neighbours(self) -> list[Record]:
        return self._store.nearby(self.problem) if self._store and self._reuse else []

    def can_try(self) -> bool:
        return not self.capturing and self.trial.make_operands()

    def recalled(self, candidate: Candidate) -> bool | None:
        """This process's verdict on the binaries of a built candidate."""
        return self._verdicts.get((candidate.id, self.trial.compilations[candidate.id]))

    def remember(self, candidate: Candidate, is_right: bool) -> None:
        self._verdicts[candidate.id, self.trial.compilations[candidate.id]] = is_right

    def passed_nearby(self, candidate_id: str) -> list[Record]:
        """The records of nearby shapes on which it was right, unless it was wrong on any."""
        judged = [record for record in self.neighbours if record.verdict(candidate_id) is not None]
        return judged if all(record.verdict(candidate_id) for record in judged) else []

    def vouches_for(self, candidate: Candidate, nearby: bool = True) -> bool:
        """Whether the store says that the binaries of a built candidate passed their check."""
        verdict = self.record.verdict(candidate.id)
        if verdict is None and nearby:
            verdict = any(
                self._has_same_binaries(candidate, r.problem) for r in self.passed_nearby(candidate.id)
            )
        if verdict:
            self.remember(candidate, True)
        return bool(verdict)

    def _has_same_binaries(self, candidate: Candidate, other: Problem) -> bool:
        if not (ours := self.trial.compilations[candidate.id]):
            return True
        trial = Trial(replace(other, device=self.problem.device))
        with contextlib.suppress(Unsupported):
            trial.build(candidate)
        return trial.compilations.get(candidate.id) == ours

    def check(self, candidate: Candidate) -> str | None:
        """What is wrong with its result. None if nothing is, or if it can't be tried now."""
        try:
            with running_on(self.problem.device):
                if not self.can_try():
                    return None
                with self._noting_faults(candidate):
                    verdict = self.trial.check(candidate)
        except (RuntimeError, MemoryError) as error:
            if is_out_of_memory(error):
                return None  # without the test tensors beside it, the real call may well fit
            raise
        entry = self.record.entry(candidate)
        entry.right, entry.error = verdict.right, verdict.error
        self.remember(candidate, verdict.right)
        self._learnt = True
        usage.effort.checked += 1
        if verdict.right:
            return None
        log.warning("%s is wrong for %s: %s", candidate.id, describe_pass(self.problem), verdict.detail)
        return f"wrong: {verdict.detail}"

    def warm(self, candidate: Candidate) -> None:
        with self._noting_faults(candidate):
            self.trial.warm(candidate)

    def time(self, candidates: Sequence[Candidate]) -> None:
        for candidate, timing in zip(candidates, self.trial.time(candidates), strict=True):
            entry = self.record.entry(candidate)
            entry.time, entry.host_time = round(timing.device, 3), round(timing.host, 3)
        self._learnt = True
        usage.effort.timed += len(candidates)

    def note_search(self, scope: Scope, short_list: Sequence[str]) -> None:
        self.record.searches[scope] = tuple(short_list)
        self._learnt = True

    @contextlib.contextmanager
    def _noting_faults(self, candidate: Candidate) -> Iterator[None]:
        """A fault ends this process's use of the device. The store spares the next one."""
        try:
            yield
        except DeviceFault:
            entry = self.record.entry(candidate)
            entry.right, entry.faulted, self._learnt = False, True, True
            raise
