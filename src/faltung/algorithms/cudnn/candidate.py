"""A variant and a plan as a candidate, and its id: "cudnn:staged+fused+eng41_k2.4_k13.0"."""

from __future__ import annotations

import functools

from faltung.algorithms.base import Candidate, Unsupported
from faltung.algorithms.cudnn.constants import NumericalNote
from faltung.algorithms.cudnn.plans import PlanName, execution_plan
from faltung.algorithms.cudnn.runner import aligning_bytes, keeps_nan
from faltung.algorithms.cudnn.variants import Variant
from faltung.algorithms.shared.finish import finish_attributes
from faltung.algorithms.shared.staging import staging_bytes
from faltung.problem import Problem


@functools.lru_cache(1024)
def parse_id(candidate_id: str) -> tuple[Variant, PlanName]:
    *words, name = candidate_id.partition(":")[2].split("+")
    if unknown := set(words) - set(Variant._fields):
        raise Unsupported(f"{candidate_id!r} has {min(unknown)!r}, not one of {', '.join(Variant._fields)}")
    return Variant(*(field in words for field in Variant._fields)), PlanName.parse(name)


def make_candidate(problem: Problem, variant: Variant, inner: Problem, name: PlanName) -> Candidate:
    if not keeps_nan(inner, name.engine):
        raise Unsupported(f"{name} is not known to pass NaN through its activations")
    plan = execution_plan(inner, name)
    transforms = {note.name.lower().partition("_")[0] for note in plan.notes} & {"fft", "winograd"}
    # Some of the older engines that take workspace are Winograd's method, and have no note to say so.
    may_transform = not plan.notes - {NumericalNote.NONDETERMINISTIC} and plan.workspace > 0
    unknown = {"fft", "winograd"} if may_transform else set()
    attributes = transforms | ({"spreads_nan"} if transforms else set() if may_transform else {"direct"})
    if NumericalNote.TENSOR_CORE in plan.notes:
        attributes.add("tensor_core")
    if NumericalNote.NONDETERMINISTIC not in plan.notes:
        attributes.add("deterministic")
    if not transforms and NumericalNote.STRICT_NAN_PROP not in plan.notes:
        unknown.add("spreads_nan")
    # No note says whether a fused graph is one kernel; that of a generic engine may well not be.
    (unknown if variant.fused and "tensor_core" in attributes else attributes).update(
        finish_attributes(problem)
    )
    workspace = plan.workspace + aligning_bytes(inner)
    if inner != problem:  # as in `build`, which otherwise wraps nothing round the plan
        workspace += staging_bytes(problem, inner, not variant.lean)
    candidate_id = "cudnn:" + "+".join([*variant.words, str(name)])
    return Candidate(candidate_id, workspace, frozenset(attributes), frozenset(unknown))
