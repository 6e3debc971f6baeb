"""The ways to put a problem to cuDNN: as it is or on copies, with the epilogue fused or after it."""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

import torch

from faltung.algorithms.base import Unsupported
from faltung.algorithms.cudnn.graph import check_geometry, has_one_layout, is_channels_last, pointwise_nodes
from faltung.algorithms.shared.finish import raw_problem
from faltung.algorithms.shared.staging import staged_problem
from faltung.problem import ALIGNMENT, Epilogue, Problem


def _is_raw(problem: Problem) -> bool:
    """Whether `raw_problem`, which takes far longer, would change nothing."""
    finishes = problem.bias_grad or problem.epilogue != Epilogue() or problem.result.dtype != problem.dtype
    return not (finishes or problem.is_integer)


class Variant(NamedTuple):
    """Each field that is set appears in the candidate's id."""

    staged: bool = False  # on channels-last copies
    padded: bool = False  # on copies whose channels also fill whole vectors
    fused: bool = False
    lean: bool = False  # the bias gradient keeps no partial sums

    @property
    def words(self) -> list[str]:
        return [word for word, is_set in zip(self._fields, self, strict=True) if is_set]

    @functools.lru_cache(32)  # noqa: B019  (a candidate and its runner both ask; there are only 16 variants)
    def inner(self, problem: Problem) -> Problem:
        """The problem that cuDNN sees."""
        inner = problem if self.fused or _is_raw(problem) else raw_problem(problem)
        if self.staged or self.padded:
            inner = staged_problem(inner, "xwy", ALIGNMENT // problem.dtype.itemsize if self.padded else 1)
        check_geometry(inner)
        if inner.result.dtype == torch.int32:  # the engines that accept it write the bits of floats
            raise Unsupported("gives no int32 sums, and takes integers only with a scale, bias or post-op")
        if not has_one_layout(inner):
            raise Unsupported("without copies, takes only dense, aligned tensors in one layout")
        if self.fused:
            if problem.kind == "wgrad" or inner.result != problem.result:
                raise Unsupported("fuses nothing into a weight gradient, or a result that is copied back")
            pointwise_nodes(inner)
        return inner


def uses_tensor_cores(problem: Problem) -> bool:
    is_depthwise = problem.groups > 1 and problem.group_channels == 1
    return not is_depthwise and (problem.tf32 or problem.dtype not in (torch.float32, torch.float64))


def is_matrix_product(problem: Problem) -> bool:
    """Whether tensor cores can read a channels-first problem where it lies."""
    size = problem.x.shape[2:]
    pointwise = problem.taps == 1 and problem.groups == 1 and size == problem.y.shape[2:]
    whole_vectors = math.prod(size) * problem.dtype.itemsize % ALIGNMENT == 0
    return pointwise and whole_vectors and uses_tensor_cores(problem) and not is_channels_last(problem)


def variants(problem: Problem) -> dict[Variant, Problem]:
    """Each distinct inner problem, the best guess first."""
    direct, staged, padded = Variant(), Variant(staged=True), Variant(padded=True)
    if not uses_tensor_cores(problem):
        layouts = [direct, staged]
    else:  # cuDNN's own transposing and padding are slower than the copies
        layouts = [direct, padded, staged] if is_matrix_product(problem) else [padded, staged, direct]
    named: dict[Problem, Variant] = {}
    reason = None
    # An inner problem goes by the simplest variant that gives it.
    for variant in (layout._replace(fused=f) for layout in (direct, staged, padded) for f in (False, True)):
        try:
            named.setdefault(variant.inner(problem), variant)
        except Unsupported as error:
            reason = str(error) if variant == staged else reason  # the error would keep its callers' tensors
    inners = {variant: inner for inner, variant in named.items()}
    order = (layout._replace(fused=fused) for layout in layouts for fused in (True, False))
    found = {variant: inners[variant] for variant in order if variant in inners}
    if not found:
        raise Unsupported(str(reason))
    return found
