"""The order in which plans are offered. A plan is built only when its turn comes."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from faltung.algorithms.base import Candidate, Unsupported
from faltung.algorithms.cudnn.candidate import make_candidate
from faltung.algorithms.cudnn.constants import HeurMode
from faltung.algorithms.cudnn.library import may_compile
from faltung.algorithms.cudnn.plans import HEURISTICS, PlanName, suggested_plans
from faltung.algorithms.cudnn.variants import Variant, is_matrix_product, uses_tensor_cores, variants
from faltung.problem import Problem

MOST_COMPILED = 2  # plans of one problem that run a compiler, for most of a second each
_TURNS = (0, 0, 1, 0, 0, 2)  # whose plan comes next, by the variants' ranks


def interleaved(streams: list[Iterator[Candidate]]) -> Iterator[Candidate]:
    turns = itertools.cycle(_TURNS)
    turn = next(turns)
    while streams:
        stream = streams[min(turn, len(streams) - 1)]
        if candidate := next(stream, None):
            yield candidate
            turn = next(turns)
        else:
            streams.remove(stream)


class PlanOffers:
    def __init__(self, problem: Problem, limit: int | None) -> None:
        self._problem, self._limit = problem, limit
        self._variants = variants(problem)
        self._offered: set[tuple[Variant, PlanName]] = set()
        self._compiled = 0
        self._reason = "cuDNN has no plan for it"

    def __iter__(self) -> Iterator[Candidate]:
        yield from interleaved([self._likely(variant) for variant in self._variants])
        for compiles, heuristic, variant in itertools.product((False, True), HEURISTICS, self._variants):
            for name, needs_compiler in self._names(variant, heuristic):
                if needs_compiler == compiles and (candidate := self._build(variant, name, compiles)):
                    self._offered.add((variant, name))
                    yield candidate
        if not self._offered:
            raise Unsupported(self._reason)

    def _likely(self, variant: Variant) -> Iterator[Candidate]:
        problem = self._problem
        worth_compiling = problem.is_integer or (variant.fused and not problem.epilogue.at_most_bias)
        in_place_only = is_matrix_product(problem) and not (variant.staged or variant.padded)
        # These variants lead the others only with a fast engine.
        tensor_cores_only = in_place_only or (variant.fused and uses_tensor_cores(problem))
        passed_over = set()
        for name, compiles in self._names(variant, HEURISTICS[0]):
            if name.engine in passed_over or (compiles and not worth_compiling):
                continue
            if not (candidate := self._build(variant, name, compiles)):
                continue
            # An engine with room for both activations transposes them.
            transposes = (candidate.workspace or 0) >= problem.x.nbytes + problem.y.nbytes
            if (in_place_only and transposes) or (
                tensor_cores_only and "tensor_core" not in candidate.attributes
            ):
                passed_over.add(name.engine)
                continue
            self._offered.add((variant, name))
            yield candidate

    def _names(self, variant: Variant, heuristic: HeurMode) -> list[tuple[PlanName, bool]]:
        try:
            suggested = suggested_plans(self._variants[variant], heuristic)
        except Unsupported as error:
            self._reason = str(error)
            return []
        return [(name, compiles) for name, compiles in suggested.items() if may_compile.get() or not compiles]

    def _build(self, variant: Variant, name: PlanName, compiles: bool) -> Candidate | None:
        if (variant, name) in self._offered or (compiles and self._compiled >= MOST_COMPILED):
            return None
        problem, inner, limit = self._problem, self._variants[variant], self._limit
        try:
            candidate = make_candidate(problem, variant, inner, name)
            if problem.bias_grad and limit is not None and (candidate.workspace or 0) > limit:
                lean = make_candidate(problem, variant._replace(lean=True), inner, name)
                candidate = lean if (lean.workspace or 0) <= limit else candidate
        except Unsupported as error:
            self._reason = str(error)
            return None
        self._compiled += compiles
        return candidate
