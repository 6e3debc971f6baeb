"""Hopper kernels for layers with several taps, in which one loaded plane feeds all taps of an axis."""

from __future__ import annotations

from faltung.algorithms.base import Candidate, Unsupported
from faltung.algorithms.implicit_gemm.layout import collapsed
from faltung.algorithms.shared.hopper import HopperAlgorithm, require_tma
from faltung.algorithms.shared.staging import staged_problem, staging_bytes
from faltung.algorithms.sliding import convolve, tiles, wgrad
from faltung.algorithms.sliding.config import NAME, Config
from faltung.algorithms.sliding.folding import folds
from faltung.algorithms.sliding.walk import is_mappable
from faltung.problem import ROLES, Problem, changed

LISTED = 8
_LONGEST_STRIDE = 4  # the copy engine spans 256 positions


def _require_support(problem: Problem) -> None:
    require_tma(problem)
    if max(problem.stride) > (1 if problem.kind == "dgrad" else _LONGEST_STRIDE):
        raise Unsupported(f"takes strides up to {_LONGEST_STRIDE}, and in the input gradient only 1")
    if problem.tf32 and problem.kind == "wgrad":
        raise Unsupported("takes only float16 and bfloat16 in the weight gradient")


def kernel_problem(problem: Problem) -> Problem:
    """What the kernel itself computes, on copies of what it can't read well. `Staged` does the rest."""
    _require_support(problem)
    is_folded, vector = folds(problem), problem.first.vector_length
    read = set(ROLES[problem.kind][:2]) - {"w", "x" * is_folded}
    copied = [role for role in read if not is_mappable(problem.spec(role))]
    is_padded = any(problem.spec(role).shape[1] % vector for role in copied)
    is_scattered = problem.kind != "wgrad" and not is_folded and 1 not in problem.w.live_strides[:2]
    staged = staged_problem(problem, "".join(copied) + "w" * (is_padded or is_scattered), vector)
    return changed(staged, bias_grad=False) if problem.transposed and staged.bias_grad else staged


def _describe(problem: Problem, inner: Problem, config: Config) -> Candidate:
    tiling = tiles.fitted(collapsed(inner), config)
    workspace = staging_bytes(problem, inner) + (tiling.folding.rows.nbytes if tiling.folding else 0)
    attributes = {"deterministic", "direct", "tensor_core"}
    if isinstance(tiling, wgrad.Tiling):
        # Where a box overhangs y, x meets zeros.
        return Candidate(config.id, workspace + tiling.workspace, frozenset({*attributes, "spreads_nan"}))
    reads_other_groups = problem.groups > 1 and (config.pack > 1 or tiling.source_channels % config.channels)
    if reads_other_groups or tiling.kernel % tiling.reaches[tiling.slide].taps:
        attributes.add("spreads_nan")
    return Candidate(config.id, workspace, frozenset({*attributes, "batch_invariant"}))


class Sliding(HopperAlgorithm[Config]):
    name, listed = NAME, LISTED
    kernel_problem = staticmethod(kernel_problem)
    ranked = staticmethod(tiles.ranked)
    parse = staticmethod(Config.parse)
    describe = staticmethod(_describe)
    convolve, weight_gradient = convolve.Convolve, wgrad.WeightGradient


ALGORITHM = Sliding()
