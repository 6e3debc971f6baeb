"""Triton kernels on tensor cores for any geometry, which never build the unfolded input."""

from __future__ import annotations

import math
from collections.abc import Iterator

import torch

from faltung.algorithms.base import Candidate, Runner, Unsupported
from faltung.algorithms.implicit_gemm import convolve, tiles, wgrad
from faltung.algorithms.implicit_gemm.config import NAME, Config
from faltung.algorithms.implicit_gemm.layout import collapsed, rounded_by_copies, with_copies
from faltung.algorithms.shared.staging import Staged, staging_bytes
from faltung.dtypes import BYTES, KERNEL_FLOATS
from faltung.launch.kernel import triton_unavailable
from faltung.problem import ROLES, Problem, changed

_MOST_PHASES = 2**20  # each one has thread blocks of its own, even if it is empty


def _require_support(problem: Problem) -> None:
    if reason := triton_unavailable(problem.device):
        raise Unsupported(reason)
    if problem.dtype not in (KERNEL_FLOATS if problem.kind == "wgrad" else KERNEL_FLOATS + BYTES):
        raise Unsupported(f"has no {problem.kind} kernel for {problem.dtype}")
    if problem.kind == "dgrad" and math.prod(problem.stride) > _MOST_PHASES:
        raise Unsupported(f"takes strides that multiply to at most {_MOST_PHASES}")


def _kernel_problem(problem: Problem, config: Config) -> Problem:
    """What the kernel itself computes. `Staged` does the rest."""
    staged = with_copies(problem, config.copies)
    sums_y = not problem.transposed and staged.y.shape == problem.y.shape
    return staged if sums_y or not staged.bias_grad else changed(staged, bias_grad=False)


def _staging_bytes(problem: Problem, inner: Problem, config: Config) -> int:
    if inner is problem:
        return 0
    # A named copy counts even where the operand is fit as it is, so that alignment can't change the need.
    copied = {
        role: changed(problem.spec(role), aligned=False)
        for role in ROLES[problem.kind]
        if role in config.copies
    }
    return staging_bytes(problem.with_specs(copied), inner, partial_sums=config.split > 0)


def _describe(problem: Problem, inner: Problem, config: Config) -> Candidate:
    workspace = _staging_bytes(problem, inner, config)
    attributes = {"deterministic", "direct"}
    if problem.kind == "wgrad":
        workspace += wgrad.tiling_of(collapsed(inner), config).workspace
    else:
        attributes.add("batch_invariant")
    if problem.dtype != torch.float32 or problem.tf32:
        attributes.add("tensor_core")
    fills_with_zeros = config.band > 1 or (config.pack > 1 and problem.kind != "wgrad")
    if fills_with_zeros and not problem.is_integer:
        attributes.add("spreads_nan")
    return Candidate(config.id, workspace, frozenset(attributes), any_alignment=True)


class ImplicitGemm:
    name = NAME

    def candidates(self, problem: Problem, limit: int | None) -> Iterator[Candidate]:
        _require_support(problem)
        for config in tiles.ranked(problem):
            yield _describe(problem, _kernel_problem(problem, config), config)

    def candidate(self, problem: Problem, candidate_id: str) -> Candidate:
        _require_support(problem)
        config = Config.parse(candidate_id)
        if problem.groups % config.pack:
            raise Unsupported(f"{problem.groups} groups don't divide into packs of {config.pack}")
        inner = _kernel_problem(problem, config)
        (wgrad if problem.kind == "wgrad" else convolve).check(inner, config)
        return _describe(problem, inner, config)

    def build(self, problem: Problem, candidate: Candidate) -> Runner:
        config = Config.parse(candidate.id)
        inner = _kernel_problem(problem, config)
        rounded = rounded_by_copies(problem, inner, config.copies)
        runner = (wgrad.WeightGradient if problem.kind == "wgrad" else convolve.Convolve)(
            inner, config, rounded
        )
        if not rounded and (inner is problem or inner == problem):
            return runner
        return Staged(problem, runner, config.split > 0, rounded)


ALGORITHM = ImplicitGemm()
