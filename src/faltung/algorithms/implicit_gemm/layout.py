"""Facts about a problem's memory that both kernels' hosts need."""

from __future__ import annotations

import math
from dataclasses import replace

from faltung.integers import round_up
from faltung.launch.arguments import Const
from faltung.problem import ROLES, Ints, Problem, Role, SumStep, TensorSpec, dense_strides, joint_stride


def unit_or_any(value: int) -> Const | int:
    return Const(1) if value == 1 else value


def positions_adjacent(spec: TensorSpec) -> bool:
    """Whether neighbouring positions lie closer in memory than neighbouring channels."""
    channel, *spatial = (stride or math.inf for stride in spec.live_strides[1:])
    return min(spatial) < channel


def reads_inside(problem: Problem, axis: int) -> bool:
    """Whether an axis has one tap, which starts at x's first element and never leaves x."""
    return problem.kernel[axis] == 1 and problem.padding[axis] == 0 and problem.padding_after[axis] <= 0


def merged_stride(spec: TensorSpec, start: int, stop: int) -> int | None:
    """The stride of spatial axes start to stop taken as one, or None where they can't be."""
    return joint_stride(zip(spec.shape[2:][start:stop], spec.strides[2:][start:stop], strict=True))


def collapsed(problem: Problem) -> Problem:
    """The same problem with as few spatial axes as its memory allows, since each axis costs divisions."""
    for axis in reversed(range(problem.rank - 1)):
        problem = _merge_with_next(problem, axis) or problem
    return problem


def _merge_with_next(problem: Problem, axis: int) -> Problem | None:
    def is_copied(i: int) -> bool:
        same_size = problem.x.shape[2 + i] == problem.y.shape[2 + i]
        return reads_inside(problem, i) and same_size and (problem.stride[i] == 1 or is_unit(i))

    def is_unit(i: int) -> bool:
        return problem.x.shape[2 + i] == problem.y.shape[2 + i] == 1 and reads_inside(problem, i)

    specs = [problem.x, problem.w, problem.y, *(step.tensor for step in problem.epilogue.sums)]
    if not (is_unit(axis) or is_unit(axis + 1) or (is_copied(axis) and is_copied(axis + 1))):
        return None
    if any(merged_stride(spec, axis, axis + 2) is None for spec in specs):
        return None
    dropped = axis + 1 if is_unit(axis + 1) else axis

    def without(values: Ints) -> Ints:
        return values[:dropped] + values[dropped + 1 :]

    def merge(spec: TensorSpec) -> TensorSpec:
        at = 2 + axis
        return replace(
            spec,
            shape=(*spec.shape[:at], spec.shape[at] * spec.shape[at + 1], *spec.shape[at + 2 :]),
            strides=(*spec.strides[:at], merged_stride(spec, axis, axis + 2) or 0, *spec.strides[at + 2 :]),
        )

    steps = (
        replace(s, tensor=merge(s.tensor)) if isinstance(s, SumStep) else s for s in problem.epilogue.steps
    )
    return replace(
        problem,
        x=merge(problem.x),
        w=merge(problem.w),
        y=merge(problem.y),
        stride=without(problem.stride),
        padding=without(problem.padding),
        dilation=without(problem.dilation),
        epilogue=replace(problem.epilogue, steps=tuple(steps)),
    )


def weight_walk(problem: Problem, strides: Ints) -> tuple[int, Ints]:
    """Where tap 0 lies in weights with these spatial strides, and the strides from tap to tap."""
    if not problem.flip:
        return 0, strides
    last = sum((size - 1) * stride for size, stride in zip(problem.kernel, strides, strict=True))
    return last, tuple(-stride for stride in strides)


def with_copies(problem: Problem, copies: str) -> Problem:
    """The problem on copies of the named tensors that the kernel can move in whole vectors."""
    epilogue = problem.epilogue
    may_pad = problem.groups == 1 and not (epilogue.input_zero_point or epilogue.weight_zero_point)
    counts = {"x": problem.x.shape[1], "y": problem.y.shape[1]}
    for role in ("x", "y"):
        is_read = role in ROLES[problem.kind][:2]
        if may_pad and is_read and role in copies and ("w" in copies or problem.kind == "wgrad"):
            # An image's few channels fill only part of a vector.
            counts[role] = round_up(counts[role], 4 if counts[role] <= 4 else problem.first.vector_length)
    shapes: dict[Role, Ints] = {
        "x": (problem.batch, counts["x"], *problem.x.shape[2:]),
        "w": (counts["y"], counts["x"] // problem.groups, *problem.kernel),
        "y": (problem.batch, counts["y"], *problem.y.shape[2:]),
    }
    specs = {
        role: TensorSpec.dense(shapes[role], problem.spec(role).dtype, channels_last=True)
        for role in ROLES[problem.kind]
        if role in copies or shapes[role] != problem.spec(role).shape
    }
    if "w" in specs and problem.kind == "dgrad":  # tensor cores want the summed channels innermost
        filters, channels, *kernel = shapes["w"]
        channel_stride, filter_stride, *rest = dense_strides((channels, filters, *kernel), channels_last=True)
        specs["w"] = replace(specs["w"], strides=(filter_stride, channel_stride, *rest))
    return problem.with_specs(specs)
