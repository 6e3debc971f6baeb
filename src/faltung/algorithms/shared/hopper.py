"""What the algorithms that read through TMA and multiply with `wgmma` have in common."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Generic, TypeVar

from faltung.algorithms.base import Candidate, Runner, Unsupported
from faltung.algorithms.implicit_gemm.layout import collapsed
from faltung.algorithms.shared.staging import Staged
from faltung.dtypes import HALVES
from faltung.launch.arguments import needs_wide_offsets
from faltung.launch.kernel import triton_unavailable
from faltung.problem import Problem

_LONGEST_AXIS = 2**28
Config = TypeVar("Config")


def require_tma(problem: Problem) -> None:
    if reason := triton_unavailable(problem.device):
        raise Unsupported(reason)
    if problem.device.capability[0] != 9:
        raise Unsupported("needs a GPU of compute capability 9.0")
    if problem.dtype not in HALVES and not problem.tf32:
        raise Unsupported("takes float16, bfloat16 and TF32")
    if max(*problem.x.shape, *problem.y.shape) >= _LONGEST_AXIS or needs_wide_offsets(problem.w):
        raise Unsupported("an axis or the weights are too long to count in 32 bits")


class HopperAlgorithm(Generic[Config]):
    """The problem alone decides what is copied, so all candidates share one `kernel_problem`."""

    name: str
    listed: int
    kernel_problem: Callable[[Problem], Problem]  # it raises `Unsupported`, and so does `ranked`
    ranked: Callable[[Problem], list[Config]]
    parse: Callable[[str], Config]
    describe: Callable[[Problem, Problem, Config], Candidate]
    convolve: Callable[[Problem, Config], Runner]
    weight_gradient: Callable[[Problem, Config], Runner]

    def candidates(self, problem: Problem, limit: int | None) -> Iterator[Candidate]:
        inner = self.kernel_problem(problem)
        for config in self.ranked(collapsed(inner))[: self.listed]:
            yield self.describe(problem, inner, config)

    def candidate(self, problem: Problem, candidate_id: str) -> Candidate:
        return self.describe(problem, self.kernel_problem(problem), self.parse(candidate_id))

    def build(self, problem: Problem, candidate: Candidate) -> Runner:
        config, inner = self.parse(candidate.id), self.kernel_problem(problem)
        runner = (self.weight_gradient if problem.kind == "wgrad" else self.convolve)(inner, config)
        return runner if inner is problem or inner == problem else Staged(problem, runner)
