"""Choose so that nothing but the problem, the policy and the versions can decide the bits."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator
from dataclasses import replace

from torch import Tensor

from faltung import algorithms
from faltung.algorithms.base import NO_EXTRAS, Candidate, Extras, Runner, Unsupported
from faltung.devices import allocate
from faltung.errors import FaltungError
from faltung.policy import Policy
from faltung.problem import Problem, TensorSpec
from faltung.selection import filtering, shapes
from faltung.selection.choice import Choice, nothing_serves
from faltung.selection.failures import is_out_of_memory
from faltung.selection.listing import Listing
from faltung.selection.measure.evidence import Evidence, Verdicts
from faltung.selection.measure.operands import flat, operand_specs, span_bytes
from faltung.selection.store import plan_files
from faltung.selection.store.folder import Store
from faltung.selection.text import describe_pass

_HUGE_BATCH = 2**16
# How far down the rules' order for a range of sizes to look: first, and if that candidate doesn't fit.
_DEPTHS = (1, 8)
_MOST_RANGES = 256

# For the problem that stands for a range of sizes, the rules' first eligible ids at each depth seen so far.
Ranges = dict[Problem, list[list[str]]]


class FixedSearch:
    def __init__(
        self, problem: Problem, policy: Policy, reuse: bool, verdicts: Verdicts, ranges: Ranges
    ) -> None:
        self.problem, self.policy, self._reuse, self._ranges = problem, policy, reuse, ranges
        self._invariant = filtering.needs_batch_invariance(problem, policy)
        self._aligned = shapes.aligned(problem)
        self.listing = Listing(shapes.batch_free(problem) if self._invariant else self._aligned, policy)
        self._evidence_for = functools.partial(Evidence, store=Store(policy), verdicts=verdicts, reuse=reuse)
        self.evidence = self._evidence_for(self._aligned)
        # What the rules see in place of the problem.
        self._ranked = shapes.representative(
            shapes.with_batch(self._aligned, 2) if self._invariant else self._aligned
        )
        if self._invariant:
            self._ranked = shapes.batch_free(self._ranked)

    @property
    def is_ranked(self) -> bool:
        """Whether the rules have already ordered the candidates for its range of sizes."""
        return self._ranked in self._ranges

    def choose(self) -> Choice:
        source, chosen = self._first_eligible()
        # The record is that of the problem which the candidate really gets, on copies or not.
        target = self.problem if chosen.any_alignment else self._aligned
        if target is not self._aligned:
            self.evidence = self._evidence_for(target)
        try:
            candidate = chosen if target is self.listing.problem else _rebuilt(chosen.id, target)
            budgeted = _with_copies(candidate, target)
            if reason := filtering.refusal(budgeted, target, self.policy):
                raise Unsupported(reason)
            runner = self._checked_runner(candidate, source)
        except Exception as error:
            if isinstance(error, FaltungError) or is_out_of_memory(error):
                raise
            raise cannot_replace(chosen.id, self.problem, error) from error
        return Choice(
            budgeted, runner if target is self.problem else _OnAlignedCopies(self.problem, runner), source
        )

    def prefetch(self) -> None:
        if guess := Listing(self._ranked, self.policy).quick_guess():
            self.evidence.trial.build(_rebuilt(guess.id, self._aligned))

    def refusal(self, candidate: Candidate) -> str | None:
        """What the limit says with aligned copies counted, and at any batch if bits must not depend on it."""
        if self.policy.limit is None:
            return None
        if reason := filtering.limit_refusal(_with_copies(candidate, self.listing.problem), self.policy):
            return f"with room for aligned copies it {reason}"
        if not self._invariant:
            return None
        huge = shapes.with_batch(self.listing.problem, _HUGE_BATCH)
        try:
            reason = filtering.limit_refusal(_with_copies(_rebuilt(candidate.id, huge), huge), self.policy)
        except Unsupported as error:
            reason = str(error)
        return reason and f"at a larger batch: {reason}"

    def _first_eligible(self) -> tuple[str, Candidate]:
        # With nothing but stored choices, a plan also serves nearby shapes. That too follows from the policy.
        nearby = self.policy.search == "stored"
        pin = plan_files.pinned(self._aligned, self.policy, nearby=nearby, any_batch=self._invariant)
        proposals = itertools.chain(
            [("plan file", self.listing.rebuild(pin.choice))] if pin else (),
            (("rules", candidate) for candidate in map(self.listing.rebuild, self._ids_for_range())),
            (("rules", candidate) for candidate in self.listing.eligible()),
        )
        for source, candidate in proposals:
            if candidate and (reason := self.refusal(candidate)):
                self.listing.refusals[candidate.id] = reason
            elif candidate:
                if pin and source != "plan file":
                    plan_files.report_unused(pin.choice, self.problem, self.listing.refusals[pin.choice])
                return source, candidate
        raise nothing_serves(self.listing, self.evidence.record)

    def _ids_for_range(self) -> Iterator[str]:
        ranked = self._ranked
        known = self._ranges.setdefault(ranked, [])
        if len(self._ranges) > _MOST_RANGES:
            del self._ranges[next(iter(self._ranges))]
        for level, depth in enumerate(_DEPTHS):
            if level == len(known):
                listing = self.listing if ranked == self.listing.problem else Listing(ranked, self.policy)
                known.append([candidate.id for candidate in itertools.islice(listing.eligible(), depth)])
            yield from known[level]

    def _checked_runner(self, candidate: Candidate, source: str) -> Runner:
        """A stored "wrong" is only a reason to check again: it must not change the choice."""
        with self.evidence as evidence:
            if self.policy.search == "stored":
                evidence.saves = not self._reuse  # or one size's check would make the next one "stored"
                is_on_record = source == "plan file" or evidence.record.verdict(candidate.id)
                if not (is_on_record or evidence.passed_nearby(candidate.id)):
                    raise nothing_serves(self.listing, evidence.record)
            runner = evidence.trial.build(candidate)
            if (self._reuse and evidence.recalled(candidate)) or evidence.vouches_for(candidate):
                return runner
            if evidence.record.has_faulted(candidate.id):
                raise cannot_replace(candidate.id, self.problem, "it faulted the device in an earlier run")
            if fault := evidence.check(candidate):
                raise cannot_replace(candidate.id, self.problem, fault)
        return runner


def cannot_replace(candidate_id: str, problem: Problem, cause: object) -> FaltungError:
    return FaltungError(
        f"{candidate_id} failed on {describe_pass(problem)}, and deterministic mode takes no other "
        f"candidate unless this one is in `deny`: {cause}"
    )


def _rebuilt(candidate_id: str, problem: Problem) -> Candidate:
    return algorithms.get(filtering.algorithm_of(candidate_id)).candidate(problem, candidate_id)


def _with_copies(candidate: Candidate, problem: Problem) -> Candidate:
    """The copies count even for aligned tensors, or alignment would decide what fits the limit."""
    if candidate.any_alignment or candidate.workspace is None:
        return candidate
    return replace(candidate, workspace=candidate.workspace + sum(map(span_bytes, operand_specs(problem))))


class _OnAlignedCopies(Runner):
    def __init__(self, problem: Problem, inner: Runner) -> None:
        super().__init__(problem)
        self._inner, self._specs = inner, operand_specs(problem)

    def __call__(self, first: Tensor, second: Tensor, extras: Extras = NO_EXTRAS) -> Tensor:
        return self._inner(*self._aligned(first, second, extras))

    def write(self, first: Tensor, second: Tensor, result: Tensor, extras: Extras) -> None:
        first, second, extras = self._aligned(first, second, extras)
        self._inner.write(first, second, result, extras)

    def _aligned(self, first: Tensor, second: Tensor, extras: Extras) -> tuple[Tensor, Tensor, Extras]:
        first, second, *sums = map(self._copy, (first, second, *extras.sums), self._specs)
        # Shared layout copies are found by their source, which here is gone after the call.
        return first, second, extras._replace(sums=tuple(sums), shared_copies=None)

    def _copy(self, tensor: Tensor, spec: TensorSpec) -> Tensor:
        if spec.aligned:
            return tensor
        memory = allocate((spec.span,), (1,), spec.dtype, self.problem.device)
        return memory.copy_(flat(tensor)).as_strided(spec.shape, spec.strides)
