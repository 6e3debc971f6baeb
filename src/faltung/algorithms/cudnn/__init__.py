"""Individual cuDNN plans, through the C interface of the cuDNN that PyTorch brought."""

from __future__ import annotations

from collections.abc import Iterator

from faltung.algorithms.base import Candidate, Runner
from faltung.algorithms.cudnn import library
from faltung.algorithms.cudnn.candidate import make_candidate, parse_id
from faltung.algorithms.cudnn.library import may_compile
from faltung.algorithms.cudnn.listing import PlanOffers
from faltung.algorithms.cudnn.runner import PlanRunner
from faltung.algorithms.shared.finish import Finished
from faltung.algorithms.shared.staging import Staged
from faltung.problem import Problem

__all__ = ["ALGORITHM", "may_compile"]


class Cudnn:
    name = "cudnn"

    def candidates(self, problem: Problem, limit: int | None) -> Iterator[Candidate]:
        library.require(problem.device)
        return iter(PlanOffers(problem, limit))

    def candidate(self, problem: Problem, candidate_id: str) -> Candidate:
        library.require(problem.device)
        variant, name = parse_id(candidate_id)
        return make_candidate(problem, variant, variant.inner(problem), name)

    def build(self, problem: Problem, candidate: Candidate) -> Runner:
        variant, name = parse_id(candidate.id)
        runner = PlanRunner(variant.inner(problem), name)
        if runner.problem == problem:
            return runner
        wrapper = Staged if variant.staged or variant.padded else Finished
        return wrapper(problem, runner, partial_sums=not variant.lean)


ALGORITHM = Cudnn()
