"""Choose freely: from a plan file, the store, a nearby shape, by timing, or by the rules, in that order."""

from __future__ import annotations

import time
from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace

import torch

from faltung.algorithms.base import Candidate
from faltung.launch import compiler
from faltung.launch.kernel import Compilations
from faltung.policy import Policy
from faltung.problem import Problem
from faltung.selection import ranking, usage
from faltung.selection.choice import Basis, Choice, nothing_serves
from faltung.selection.failures import DeviceFault, is_out_of_memory, log
from faltung.selection.listing import SLOW_TO_LIST, Listing
from faltung.selection.measure.evidence import Evidence, Verdicts
from faltung.selection.store import plan_files
from faltung.selection.store.folder import Store
from faltung.selection.store.records import Record
from faltung.selection.text import describe_pass

TIMING_MODES = ("measure", "background", "exhaustive")
Proposal = tuple[Basis, Iterable[str]]


class Search:
    def __init__(
        self,
        problem: Problem,
        policy: Policy,
        reuse: bool,
        verdicts: Verdicts,
        failed: dict[str, str] | None = None,
    ) -> None:
        """`failed` has the candidates that a real call failed with. It is then no time for timing."""
        self.problem, self.policy = problem, policy
        self.listing, self.evidence = (
            Listing(problem, policy),
            Evidence(problem, Store(policy), verdicts, reuse),
        )
        self.listing.refusals.update(failed or {})
        self.basis = Basis(problem, "rules")  # of the choice, once there is one
        self._recovering = bool(failed)

    def choose(self) -> Choice:
        with self.evidence:
            for basis, ids in self._proposals():
                source = (
                    "nearby"
                    if basis.source == "stored" and basis.problem is not self.problem
                    else basis.source
                )
                for candidate_id in ids:
                    if choice := self._serve(candidate_id, source):
                        self.basis = basis
                        return choice
        raise nothing_serves(self.listing, self.evidence.record)

    def has_answer(self) -> bool:
        return self._known_id() is not None

    def prefetch(self, thorough: bool = False) -> Compilations:
        """Build what `choose` would. Unless `thorough`, it leaves out what is slow to list."""
        known = self._known_id()
        candidates: Iterable[Candidate | None] = ()
        if known:
            is_skipped = not thorough and known.partition(":")[0] in SLOW_TO_LIST
            candidates = [None if is_skipped else self.listing.rebuild(known)]
        elif self.policy.search in TIMING_MODES and self.may_time():
            candidates = self.listing.short_list(quick_only=not thorough)
        elif self.policy.search != "stored":
            candidates = [next(self.listing.eligible(), None) if thorough else self.listing.quick_guess()]
        built = filter(self._build, filter(None, candidates))
        return tuple(each for candidate in built for each in self.evidence.trial.compilations[candidate.id])

    def is_ready(self, candidate: Candidate) -> bool:
        """Whether it builds, and waits for no compiler."""
        return self._build(candidate) and compiler.have_ended(self.evidence.trial.compilations[candidate.id])

    def is_right(self, candidate: Candidate, nearby: bool = True) -> bool:
        """For a built candidate. It is checked unless the store knows."""
        if self.evidence.record.verdict(candidate.id) is False:
            return False
        return self.evidence.vouches_for(candidate, nearby) or self.check(candidate)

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
                self.evidence.warm(candidate)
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

    def _known_id(self) -> str | None:
        return next((id_ for _, ids in self._known() for id_ in ids), None)

    def _proposals(self) -> Iterator[Proposal]:
        """Each source is asked only if those before it had nothing that serves."""
        yield from self._known(complete=True)
        if self.policy.search == "stored":
            return
        record = self.evidence.record
        if self.policy.search != "heuristic":
            if self.may_time() and self.evidence.can_try():
                yield self._ranked(record, self._measure(), "measured")
            elif self._recovering:
                yield self._ranked(record, (), "stored")
        yield Basis(self.problem, "rules"), (candidate.id for candidate in self.listing.eligible())

    def _known(self, complete: bool = False) -> Iterator[Proposal]:
        """Earlier choices. `complete` times what was on their short list but failed in another process."""
        if pin := plan_files.pinned(self.problem, self.policy, nearby=True):
            yield Basis(pin.problem, "plan file"), [pin.choice]
        if self.policy.search == "heuristic":
            return
        record = self.evidence.record
        if (short_list := self._answer(record)) is not None:
            timed_before = usage.effort.timed
            if complete and self.policy.search in ("measure", "exhaustive") and self.may_time():
                self._time_contenders(short_list, time.perf_counter())
            yield self._ranked(
                record, short_list, "stored" if usage.effort.timed == timed_before else "measured"
            )
        for neighbour in self.evidence.neighbours:
            if (short_list := self._answer(neighbour)) is not None:
                basis, ids = self._ranked(neighbour, short_list, "stored")
                yield basis._replace(problem=replace(neighbour.problem, device=self.problem.device)), ids[:1]

    def _answer(self, record: Record) -> Collection[str] | None:
        if self.policy.search == "stored":
            return ranking.served(record)
        return ranking.answering_list(record, self.listing)

    def _ranked(self, record: Record, short_list: Collection[str], source: str) -> tuple[Basis, list[str]]:
        entries = ranking.ranked(ranking.contenders(record, self.listing, short_list), self.problem)
        return Basis(self.problem, source, entries), [entry.candidate.id for entry in entries]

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
        if not self.is_right(candidate, nearby=source not in ("measured", "stored")):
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
