"""What `split` and `per_group` share: a problem as smaller ones on views, all run by one inner candidate."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from torch import Tensor

from faltung import algorithms
from faltung.algorithms.base import Candidate, Extras, Runner, Unsupported
from faltung.problem import ALIGNMENT, ROLES, Ints, Problem, Role, SumStep, TensorSpec

Box = tuple[slice, ...]  # on the leading axes, each with its start and stop
_LOOKED_AT = 3  # of an inner algorithm's candidates


class Part(NamedTuple):
    problem: Problem
    boxes: tuple[Box, ...]  # of the first operand, the second and the result
    channels: slice | None  # of the per-channel values, unless it takes them all


def _window(spec: TensorSpec, box: Box) -> TensorSpec:
    offset = sum(part.start * stride for part, stride in zip(box, spec.strides, strict=False))
    shape = (*(part.stop - part.start for part in box), *spec.shape[len(box) :])
    return replace(spec, shape=shape, aligned=spec.aligned and offset * spec.dtype.itemsize % ALIGNMENT == 0)


def make_part(
    problem: Problem, boxes: dict[Role, Box], padding: Ints, groups: int, channels: slice | None = None
) -> Part:
    roles = ROLES[problem.kind]
    steps = tuple(
        replace(step, tensor=_window(step.tensor, boxes[roles[2]])) if isinstance(step, SumStep) else step
        for step in problem.epilogue.steps
    )
    part = replace(problem, padding=padding, groups=groups, epilogue=replace(problem.epilogue, steps=steps))
    specs = {role: _window(problem.spec(role), boxes[role]) for role in roles}
    return Part(part.with_specs(specs), tuple(boxes[role] for role in roles), channels)


def inner_names(problem: Problem) -> tuple[str, ...]:
    return (
        ("depthwise", "cudnn", "implicit_gemm", "gemm", "fft") if problem.device.is_gpu else ("gemm", "fft")
    )


def _distinct(parts: Sequence[Part]) -> list[Problem]:
    return list(dict.fromkeys(part.problem for part in parts))


def inner_ids(name: str, parts: Sequence[Part], limit: int | None) -> Iterator[str]:
    """An algorithm's best guesses for the worst aligned part, which are the likeliest to serve them all."""
    problem = min(_distinct(parts), key=lambda part: part.x.aligned + part.w.aligned + part.y.aligned)
    with contextlib.suppress(Unsupported):
        for candidate in itertools.islice(algorithms.get(name).candidates(problem, limit), _LOOKED_AT):
            yield candidate.id


def wrapped(candidate_id: str, inner_id: str, parts: Sequence[Part]) -> Candidate:
    """A candidate that needs what its neediest part does, and promises only what all of them do."""
    name, problems = inner_id.partition(":")[0], _distinct(parts)
    if name not in inner_names(problems[0]):
        raise Unsupported(f"its parts go to one of {', '.join(inner_names(problems[0]))}, not to {name!r}")
    inners = [algorithms.get(name).candidate(problem, inner_id) for problem in problems]
    needs = [inner.workspace for inner in inners if inner.workspace is not None]
    promises = {"deterministic", "batch_invariant", "direct"}
    everywhere = frozenset.intersection(*(inner.attributes for inner in inners))
    anywhere = frozenset.union(*(inner.attributes for inner in inners))
    return Candidate(
        candidate_id,
        max(needs) if len(needs) == len(inners) else None,
        everywhere | (anywhere - promises),
        frozenset.union(*(inner.unknown for inner in inners)),
        all(inner.any_alignment for inner in inners),
        inners[0],
    )


class InParts(Runner):
    """Each part writes its own box of the result."""

    def __init__(self, problem: Problem, parts: Sequence[Part], inner: Candidate) -> None:
        super().__init__(problem)
        algorithm = algorithms.get(inner.algorithm)
        runners = {
            part: algorithm.build(part, algorithm.candidate(part, inner.id)) for part in _distinct(parts)
        }
        self._parts = [(part, runners[part.problem]) for part in parts]

    def write(self, first: Tensor, second: Tensor, result: Tensor, extras: Extras) -> None:
        for part, runner in self._parts:
            in_first, in_second, in_result = part.boxes
            runner.write(first[in_first], second[in_second], result[in_result], _narrowed(extras, part))


def _narrowed(extras: Extras, part: Part) -> Extras:
    values: dict[str, Any] = {"sums": tuple(tensor[part.boxes[2]] for tensor in extras.sums)}
    if part.channels:
        per_channel = (
            (name, getattr(extras, name)) for name in ("bias", "bias_grad", "scale", "weight_zero_point")
        )
        values |= {name: value[part.channels] for name, value in per_channel if isinstance(value, Tensor)}
    return extras._replace(shared_copies=None, **values)
