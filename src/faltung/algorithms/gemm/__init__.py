"""The algorithm `gemm`: one matrix product where patches don't overlap, and otherwise im2col in tiles."""

from __future__ import annotations

import contextlib
import math
import re
from collections.abc import Iterator
from dataclasses import replace

from faltung.algorithms.base import Candidate, Runner, Unsupported
from faltung.algorithms.gemm.direct import DirectProduct, covers_x
from faltung.algorithms.gemm.im2col import Im2col
from faltung.algorithms.shared.finish import Finished, finish_attributes, finish_workspace, raw_problem
from faltung.algorithms.shared.products import has_half_products
from faltung.algorithms.shared.tiled.budgets import budget_within
from faltung.algorithms.shared.tiled.runner import Tiling
from faltung.problem import ALIGNMENT, Problem

_ID = re.compile(r"gemm:(?:direct|im2col-(?P<budget>\w+))(?P<by_sample>-by-sample)?")


def _parse(candidate_id: str) -> tuple[str | None, bool]:
    match = _ID.fullmatch(candidate_id)
    if not match:
        raise Unsupported(f"{candidate_id!r} is not like gemm:direct or gemm:im2col-16MiB-by-sample")
    return match["budget"], bool(match["by_sample"])


def _in_one_product(problem: Problem) -> Problem:
    """The part of the problem that the direct product does itself."""
    bias = problem.epilogue.bias
    fuses = (
        problem.epilogue.at_most_bias
        and problem.result.dtype.is_floating_point
        and (bias is None or (bias == problem.dtype and (problem.kind == "forward" or covers_x(problem))))
    )
    return replace(problem, bias_grad=False) if fuses else raw_problem(problem)


class Gemm:
    name = "gemm"

    def candidates(self, problem: Problem, limit: int | None) -> Iterator[Candidate]:
        direct = []
        for candidate_id in ("gemm:direct", "gemm:direct-by-sample"):
            with contextlib.suppress(Unsupported):
                direct.append(self.candidate(problem, candidate_id))
        # Fast kernels need aligned rows, and a sample's row of positions may not be.
        if (
            math.prod(problem.y.shape[2:]) * problem.dtype.itemsize % ALIGNMENT == 0
            or not problem.device.is_gpu
        ):
            direct.sort(key=lambda candidate: candidate.workspace or 0)
        yield from direct
        budget = budget_within(limit, "256MiB" if problem.device.is_gpu else "16MiB")
        yield self.candidate(problem, f"gemm:im2col-{budget}")
        yield self.candidate(problem, f"gemm:im2col-{budget}-by-sample")

    def candidate(self, problem: Problem, candidate_id: str) -> Candidate:
        budget, by_sample = _parse(candidate_id)
        attributes = {"direct"} | (
            {"tensor_core"} if has_half_products(problem.dtype, problem.device) else set()
        )
        if budget:
            return Tiling(Im2col(problem), budget, by_sample).candidate(candidate_id, attributes)
        inner = _in_one_product(problem)
        workspace = DirectProduct(inner, by_sample).workspace + finish_workspace(problem, inner=inner)
        attributes |= finish_attributes(problem)  # some cuBLAS kernels round even before a fused bias
        # BLAS picks its kernel, and so the order of its sums, by more of an address than a spec describes.
        return Candidate(candidate_id, workspace, frozenset(attributes), unknown=frozenset({"deterministic"}))

    def build(self, problem: Problem, candidate: Candidate) -> Runner:
        budget, by_sample = _parse(candidate.id)
        if budget:
            return Tiling(Im2col(problem), budget, by_sample).build()
        runner = DirectProduct(_in_one_product(problem), by_sample)
        return runner if runner.problem == problem else Finished(problem, runner)


ALGORITHM = Gemm()
