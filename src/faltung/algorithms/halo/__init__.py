"""Hopper kernels that read either layout in place, and gather all taps of the last axis from one load."""

from __future__ import annotations

from faltung.algorithms.base import Candidate, Unsupported
from faltung.algorithms.halo import convolve, tiles, wgrad
from faltung.algorithms.halo.config import LONGEST_STRIDE, NAME, Config
from faltung.algorithms.halo.walk import has_mappable_rows
from faltung.algorithms.implicit_gemm.layout import collapsed, positions_adjacent
from faltung.algorithms.shared.hopper import HopperAlgorithm, require_tma
from faltung.algorithms.shared.staging import staging_bytes
from faltung.algorithms.sliding.walk import is_mappable
from faltung.integers import round_up
from faltung.problem import ROLES, Problem, TensorSpec, changed, dense_strides

LISTED = 8
_LONGEST_REACH = 2**20


def _require_support(problem: Problem) -> None:
    require_tma(problem)
    if max(problem.stride) > LONGEST_STRIDE:
        raise Unsupported(f"takes strides up to {LONGEST_STRIDE}")
    if max(*problem.dilation, *map(abs, problem.padding)) > _LONGEST_REACH:
        raise Unsupported("its dilation or padding is too long to count in 32 bits")
    if problem.kind != "dgrad":
        return
    if any(min(pair) > 1 for pair in zip(problem.stride, problem.dilation, strict=True)):
        raise Unsupported("takes no input gradient with both a stride and a dilation on one axis")
    merged = collapsed(problem)
    if merged.stride[-1] > 1 and not (positions_adjacent(merged.x) and merged.stride[-1] in (2, 4, 8)):
        raise Unsupported("takes a strided input gradient only channels-first, and for strides of 2, 4 or 8")


def _with_whole_rows(spec: TensorSpec, merged: TensorSpec) -> TensorSpec:
    """The rows of a single column may be the axis before it."""
    shape = list(spec.shape)
    last = max(axis for axis, size in enumerate(shape) if size > 1 or merged.shape[-1] == 1)
    shape[last] = round_up(shape[last], spec.vector_length)
    return TensorSpec(spec.shape, dense_strides(tuple(shape)), spec.dtype)


def _is_readable(spec: TensorSpec, needs_rows: bool) -> bool:
    return has_mappable_rows(spec) or (is_mappable(spec) and not needs_rows)


def kernel_problem(problem: Problem) -> Problem:
    """What the kernel itself computes, on copies of what TMA can't read. `Staged` does the rest."""
    _require_support(problem)
    # TMA rounds y to TF32, but a bias gradient sums it as it was given.
    inner = changed(problem, bias_grad=problem.bias_grad and not (problem.transposed or problem.tf32))
    first, second, _ = ROLES[problem.kind]
    needs_rows = {first: False} if second == "w" else {first: False, second: problem.tf32}
    # A copy with padded rows can keep axes apart that the other operand needs merged.
    for role in (*needs_rows, *needs_rows):
        spec, merged = problem.spec(role), collapsed(inner).spec(role)
        if not _is_readable(merged, needs_rows[role]):
            keeps_rows = needs_rows[role] or (second == "w" and positions_adjacent(spec))
            if keeps_rows or spec.shape[1] % spec.vector_length:
                inner = inner.with_specs({role: _with_whole_rows(spec, merged)})
            else:
                inner = inner.with_specs({role: TensorSpec.dense(spec.shape, spec.dtype, channels_last=True)})
    if not all(_is_readable(collapsed(inner).spec(role), rows) for role, rows in needs_rows.items()):
        raise Unsupported("TMA can read neither it nor a copy")
    return inner


def _describe(problem: Problem, inner: Problem, config: Config) -> Candidate:
    tiling = tiles.fitted(collapsed(inner), config)
    attributes = {"deterministic", "direct", "tensor_core"}
    if problem.kind != "wgrad":
        attributes.add("batch_invariant")
    reads_other_groups = problem.groups > 1 and (config.pack > 1 or tiling.source_channels % config.depth)
    # Phases meet zeros for the taps that they lack, and so does x where a box overhangs y.
    is_patch_layer = problem.kernel == problem.stride and not any(problem.padding)
    if reads_other_groups or problem.kind == "wgrad" or (max(tiling.phases) > 1 and not is_patch_layer):
        attributes.add("spreads_nan")
    return Candidate(config.id, staging_bytes(problem, inner) + tiling.workspace, frozenset(attributes))


class Halo(HopperAlgorithm[Config]):
    name, listed = NAME, LISTED
    kernel_problem = staticmethod(kernel_problem)
    ranked = staticmethod(tiles.ranked)
    parse = staticmethod(Config.parse)
    describe = staticmethod(_describe)
    convolve, weight_gradient = convolve.Convolve, wgrad.WeightGradient


ALGORITHM = Halo()
