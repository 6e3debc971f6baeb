"""Choose freely: from a plan file, the store, a nearby shape, by timing, or by the rules, in that order."""

from __future__ import annotations

import time
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

import torch

from faltung.algorithms.base import Candidate, Runner
from faltung.errors import NoCandidateError
from faltung.policy import Policy
from faltung.problem import Problem
from faltung.selection import ranking, usage
from faltung.selection.failures import DeviceFault, is_out_of_memory, log
from faltung.selection.listing import SLOW_TO_LIST, Listing
from faltung.selection.measure.evidence import Evidence
from faltung.selection.report import explanation
from faltung.selection.store import plan_files
from faltung.selection.store.records import Record
from faltung.selection.text import describe_pass


class Choice(NamedTuple):
    candidate: Candidate
    runner: Runner
    source: str


def nothing_serves(listing: Listing, record: Record) -> NoCandidateError:
    hint = ""
    if listing.policy.search == "stored":
        hint = "\nsearch='stored' takes only stored choices: run `faltung tune` first, or pass a plan file"
    return NoCandidateError(f"{explanation(listing, record)}{hint}")


class Search:
    def __init__(
        self, problem: Problem, policy: Policy, reuse: bool, failed: dict[str, str] | None = None
    ) -> None:
        """`failed` has the candidates that a real call failed with. It is then no time for timing."""
        self.problem, self.policy = problem, policy
        self.listing, self.evidence = Listing(problem, policy), Evidence(problem, policy, reuse)
        self.listing.refusals.update(failed or {})
        self._recovering = bool(failed)

    def choose(self) -> Choice:
        with self.evidence:
            for source, ids in self._proposals():
                for candidate_id in ids:
                    if choice := self._serve(candidate_id, source):
                        return choice
        raise nothing_serves(self.listing, self.evidence.record)

    def prefetch(self) -> None:
        """Build what `choose` would, as far as that takes no waiting."""
        known = next((id_ for _, ids in self._known() for id_ in ids), None)
        candidates: Iterable[Candidate | None] = ()
        if known:
            candidates = [None if known.partition(":")[0] in SLOW_TO_LIST else self.listing.rebuild(known)]
        elif self.policy.search in ("measure", "exhaustive") and self.may_time():
            candidates = self.listing.short_list(quick_only=True)
        elif self.policy.search != "stored":
            candidates = [self.listing.quick_guess()]
        for candidate in filter(None, candidates):
            self._build(candidate)

    def may_time(self) -> bool:
        budget = self.policy.tune_budget
        return not (self._recovering or self.evidence.capturing or torch.utils.data.get_worker_info()) and (
            budget is None or usage.effort.tuning_seconds < budget
        )

    def time(self, ids: Iterable[str]) -> None:
        """Time those that build and run. The others' errors are this process's, and are not stored."""
        built = [
            candidate for candidate in map(self.listing.rebuild, ids) if candidate and self._build(candidate)
        ]
        if not built or not self.evidence.can_try():
            return
        # What needs no compiler runs first, while the rest compiles.
        built.sort(key=lambda candidate: candidate.algorithm not in SLOW_TO_LIST)
        warm = []
        for candidate in built:
            try:
                self.evidence.trial.warm(candidate)
                warm.append(candidate)
            except Exception as error:
                self._note_failure(candidate.id, error)
        try:
            if warm:
                self.evidence.time(warm)
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise

    def check(self, candidate: Candidate) -> bool:
        try:
            if fault := self.evidence.check(candidate):
                self.listing.refusals[candidate.id] = fault
        except Exception as error:
            self._note_failure(candidate.id, error)
        return candidate.id not in self.listing.refusals

    def _proposals(self) -> Iterator[tuple[str, Iterable[str]]]:
        """Each source is asked only if those before it had nothing that serves."""
        yield from self._known(complete=True)
        if self.policy.search == "stored":
            return
        record = self.evidence.record
        if self.policy.search != "heuristic":
            if self.may_time() and self.evidence.can_try():
                yield "measured", self._ranked(record, self._measure())
            elif self._recovering:
                yield "stored", self._ranked(record, ())
        yield "rules", (candidate.id for candidate in self.listing.eligible())

    def _known(self, complete: bool = False) -> Iterator[tuple[str, Iterable[str]]]:
        """Earlier choices. `complete` times what was on their short list but failed in another process."""
        yield "plan file", plan_files.pinned(self.problem, self.policy, nearby=True)
        if self.policy.search == "heuristic":
            return
        record = self.evidence.record
        if (short_list := self._answer(record)) is not None:
            timed_before = usage.effort.timed
            if complete and self.policy.search != "stored" and self.may_time():
                self._time_contenders(short_list, time.perf_counter())
            yield (
                "stored" if usage.effort.timed == timed_before else "measured",
                self._ranked(record, short_list),
            )
        for neighbour in self.evidence.neighbours:
            if (short_list := self._answer(neighbour)) is not None:
                yield "nearby", self._ranked(neighbour, short_list)[:1]

    def _answer(self, record: Record) -> Collection[str] | None:
        if self.policy.search == "stored":
            return ranking.served(record)
        return ranking.answering_list(record, self.listing)

    def _ranked(self, record: Record, short_list: Collection[str]) -> list[str]:
        entries = ranking.contenders(record, self.listing, short_list)
        return [entry.candidate.id for entry in ranking.ranked(entries, self.problem)]

    def _measure(self) -> list[str]:
        log.debug("tuning %s", describe_pass(self.problem))
        began, record, short_list = time.perf_counter(), self.evidence.record, []
        for candidate in self.listing.short_list():
            entry = record.entry(candidate)
            short_list.append(candidate.id)
            if entry.time is None and entry.right is not False:
                self._build(candidate)  # it compiles while the next ones are listed
        self._time_contenders(short_list, began)
        if short_list and not self.listing.incomplete:
            scope = ranking.scope_of(self.problem, self.policy)
            self.evidence.note_search(
                scope, [id_ for id_ in short_list if id_ not in self.listing.unsupported]
            )
        return short_list

    def _time_contenders(self, short_list: Collection[str], began: float) -> None:
        entries = ranking.contenders(self.evidence.record, self.listing, short_list)
        untimed = [entry.candidate.id for entry in entries if entry.time is None]
        if untimed and len(entries) > 1:
            self.time(untimed)
            usage.effort.tuning_seconds += max(0.0, time.perf_counter() - began)

    def _serve(self, candidate_id: str, source: str) -> Choice | None:
        verdict = self.evidence.record.verdict(candidate_id)
        candidate = None if verdict is False else self.listing.rebuild(candidate_id)
        if not candidate or not self._build(candidate):
            if source == "plan file":
                reason = self.listing.refusals.get(candidate_id, "wrong in an earlier check")
                plan_files.report_unused(candidate_id, self.problem, reason)
            return None
        trusted = verdict if source in ("measured", "stored") else self.evidence.vouches_for(candidate_id)
        if not trusted and not self.check(candidate):
            return None
        return Choice(candidate, self.evidence.trial.build(candidate), source)

    def _build(self, candidate: Candidate) -> bool:
        try:
            self.evidence.trial.build(candidate)
        except Exception as error:
            self._note_failure(candidate.id, error)
            return False
        return True

    def _note_failure(self, candidate_id: str, error: Exception) -> None:
        if isinstance(error, DeviceFault):
            raise error
        # Short of memory beside the test tensors, it stays in as a last resort.
        if not is_out_of_memory(error):
            self.listing.note_failure(candidate_id, error)
