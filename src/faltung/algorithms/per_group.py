"""The algorithm `per_group`: a grouped problem as dense ones, on views of each group's channels."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from faltung.algorithms.base import Candidate, Runner, Unsupported
from faltung.algorithms.shared.parts import Box, InParts, Part, inner_ids, inner_names, make_part, wrapped
from faltung.problem import Problem, Role


def _parts(problem: Problem) -> list[Part]:
    if problem.groups == 1:
        raise Unsupported("the layer has one group")
    batch, parts = slice(0, problem.batch), []
    of_x = problem.kind == "dgrad" or (problem.kind == "wgrad" and problem.transposed)
    for group in range(problem.groups):
        channels, filters = (
            slice(group * count, (group + 1) * count)
            for count in (problem.group_channels, problem.group_filters)
        )
        boxes: dict[Role, Box] = {"x": (batch, channels), "w": (filters,), "y": (batch, filters)}
        parts.append(make_part(problem, boxes, problem.padding, 1, channels if of_x else filters))
    return parts


class PerGroup:
    name = "per_group"

    def candidates(self, problem: Problem, limit: int | None) -> Iterator[Candidate]:
        parts = _parts(problem)
        for name in inner_names(problem):
            for inner_id in inner_ids(name, parts, limit):
                with contextlib.suppress(Unsupported):
                    yield wrapped(f"per_group:{inner_id}", inner_id, parts)

    def candidate(self, problem: Problem, candidate_id: str) -> Candidate:
        return wrapped(candidate_id, candidate_id.partition(":")[2], _parts(problem))

    def build(self, problem: Problem, candidate: Candidate) -> Runner:
        assert candidate.inner
        return InParts(problem, _parts(problem), candidate.inner)


ALGORITHM = PerGroup()
