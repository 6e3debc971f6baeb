"""A choice that was made at one size, and how it serves the sizes near it without a search."""

from __future__ import annotations

import math
from collections.abc import Sequence

from faltung import algorithms
from faltung.algorithms.base import Candidate
from faltung.launch import compiler
from faltung.launch.kernel import Compilations, collecting
from faltung.policy import Policy
from faltung.problem import Problem
from faltung.recording import NEVER
from faltung.selection import filtering, rules
from faltung.selection.choice import Basis, Choice
from faltung.selection.failures import DeviceFault, failure_reason
from faltung.selection.measure.evidence import Evidence, Verdicts

_EXPECTED_CALLS = 4  # at a size that has not come before; a model repeats its layers


class Anchor:
    def __init__(self, chosen: Candidate, basis: Basis) -> None:
        self.problem, self.source, self._chosen = basis.problem, basis.source, chosen.id
        self.nearby = Basis(self.problem, "nearby" if self.source in ("measured", "stored") else self.source)
        # The best of each algorithm, since each may have kernels at hand that the others lack.
        rivals = {chosen.algorithm: chosen}
        times = {entry.candidate.id: entry.time for entry in basis.rivals if entry.time is not None}
        for entry in basis.rivals if chosen.id in times else ():
            if entry.time is not None:
                rivals.setdefault(entry.candidate.algorithm, entry.candidate)
        self._for_frequent = self._for_new = [candidate.id for candidate in rivals.values()]
        self._break_even = 0
        if len(rivals) > 1 and (setup := rules.setup_time(chosen, self.problem)):
            setups = {each.id: rules.setup_time(each, self.problem) for each in rivals.values()}
            self._for_new = sorted(setups, key=lambda id_: setups[id_] + _EXPECTED_CALLS * times[id_])
            if (thrifty := self._for_new[0]) != chosen.id:
                # It serves until it has lost as much time as the setup would have taken.
                loss = times[thrifty] - times[chosen.id]
                self._break_even = math.ceil((setup - setups[thrifty]) / loss) if loss > 0 else NEVER

    def serve(self, problem: Problem, policy: Policy, earlier: int, verdicts: Verdicts) -> Choice | None:
        """None if the problem needs a search of its own. It has had `earlier` calls."""
        if problem.x.shape == self.problem.x.shape and problem == self.problem:
            return first_ready([self._chosen], problem, policy, self.source, verdicts)
        source = self.nearby.source
        if earlier >= self._break_even:
            return first_ready(self._for_frequent, problem, policy, source, verdicts)
        choice = first_ready(self._for_new, problem, policy, source, verdicts)
        if choice is None or choice.candidate.id == self._chosen:
            return choice
        return choice._replace(patience=self._break_even - earlier)


def first_ready(
    ids: Sequence[str], problem: Problem, policy: Policy, source: str, verdicts: Verdicts
) -> Choice | None:
    """The first whose kernels have compiled, until those of a better one have. If none has, it waits."""
    compiling: list[tuple[Choice, Compilations]] = []
    for id_ in ids:
        try:
            algorithm = algorithms.get(filtering.algorithm_of(id_))
            candidate = algorithm.candidate(problem, id_)
            if filtering.refusal(candidate, problem, policy):
                if id_ == ids[0]:
                    return None  # a search has more answers to a limit, such as `split`
                continue
            runner, compilations = collecting(algorithm.build, problem, candidate)
        except Exception as error:
            failure_reason(id_, problem, error)
            continue
        choice = Choice(candidate, runner, source, NEVER, compiling[0][1] if compiling else ())
        if not compiler.have_ended(compilations):
            compiling.append((choice, compilations))
        elif verdicts.get((id_, compilations)) or _passes(candidate, compilations, problem, verdicts):
            return choice
    if compiling and _passes(compiling[0][0].candidate, compiling[0][1], problem, verdicts):
        return compiling[0][0]
    return None


def _passes(candidate: Candidate, compilations: Compilations, problem: Problem, verdicts: Verdicts) -> bool:
    """Binaries that are new to the layer get their check, except under capture."""
    key = candidate.id, compilations
    if key in verdicts:
        return verdicts[key]
    try:
        with Evidence(problem, None, verdicts) as evidence:
            return evidence.check(candidate) is None
    except DeviceFault:
        raise
    except Exception as error:
        failure_reason(candidate.id, problem, error)
        verdicts[key] = False
        return False
