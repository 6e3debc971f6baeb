"""Facts about a problem's memory that both kernels' hosts need."""

from __future__ import annotations

import functools

from faltung.integers import round_up
from faltung.launch.arguments import ONE, Const
from faltung.problem import ROLES, Ints, Problem, Role, TensorSpec, changed, dense_strides, joint_stride


def unit_or_any(value: int) -> Const | int:
    return ONE if value == 1 else value


def positions_adjacent(spec: TensorSpec) -> bool:
    """Whether neighbouring positions lie closer in memory than neighbouring channels."""
    strides = spec.live_strides
    if strides[1] == 1:
        return False
    nearest = 1 if 1 in strides[2:] else min(filter(None, strides[2:]), default=0)
    return nearest > 0 and not 0 < strides[1] <= nearest


def reads_inside(problem: Problem, axis: int) -> bool:
    """Whether an axis has one tap, which starts at x's first element and never leaves x."""
    if problem.w.shape[2 + axis] != 1 or problem.padding[axis]:
        return False
    return (problem.y.shape[2 + axis] - 1) * problem.stride[axis] < problem.x.shape[2 + axis]


def merged_stride(spec: TensorSpec) -> int | None:
    """The stride of the spatial axes taken as one, or None where they can't be."""
    return joint_stride(zip(spec.shape[2:], spec.strides[2:], strict=True))


@functools.lru_cache(maxsize=8)  # a candidate and its runner both ask
def collapsed(problem: Problem) -> Problem:
    """The same problem with as few spatial axes as its memory allows, since each axis costs divisions."""
    if 1 in problem.kernel:
        for axis in range(problem.rank - 2, -1, -1):
            problem = _merge_with_next(problem, axis) or problem
    return problem


def _copied_size(problem: Problem, axis: int) -> int:
    """The size of an axis on which each position of y reads that of x and no other, else 0."""
    size = problem.x.shape[2 + axis]
    return size if size == problem.y.shape[2 + axis] and reads_inside(problem, axis) else 0


@functools.lru_cache(maxsize=256)
def _merged(spec: TensorSpec, axis: int) -> TensorSpec | None:
    shape, strides, at = spec.shape, spec.strides, 2 + axis
    stride = joint_stride(((shape[at], strides[at]), (shape[at + 1], strides[at + 1])))
    if stride is None:
        return None
    shape = (*shape[:at], shape[at] * shape[at + 1], *shape[at + 2 :])
    return TensorSpec(shape, (*strides[:at], stride, *strides[at + 2 :]), spec.dtype, spec.aligned)


def _merge_with_next(problem: Problem, axis: int) -> Problem | None:
    outer, inner = _copied_size(problem, axis), _copied_size(problem, axis + 1)
    if not (outer == 1 or inner == 1 or (outer and inner)):
        return None
    x, w, y = _merged(problem.x, axis), _merged(problem.w, axis), _merged(problem.y, axis)
    if not (x and w and y) or not all(_merged(step.tensor, axis) for step in problem.epilogue.sums):
        return None
    dropped = axis + 1 if inner == 1 else axis
    return changed(
        problem,
        x=x,
        w=w,
        y=y,
        stride=problem.stride[:dropped] + problem.stride[dropped + 1 :],
        padding=problem.padding[:dropped] + problem.padding[dropped + 1 :],
        dilation=problem.dilation[:dropped] + problem.dilation[dropped + 1 :],
        epilogue=problem.epilogue.with_sums(lambda spec: _merged(spec, axis) or spec),
    )


def weight_walk(problem: Problem, strides: Ints) -> tuple[int, Ints]:
    """Where tap 0 lies in weights with these spatial strides, and the strides from tap to tap."""
    if not problem.flip:
        return 0, strides
    last = sum((size - 1) * stride for size, stride in zip(problem.kernel, strides, strict=True))
    return last, tuple(-stride for stride in strides)


def rounded_by_copies(problem: Problem, staged: Problem, copies: str) -> str:
    """The operands that their copies round to TF32. That is free, while the kernel pays for it in each step.

    Weights are small, so their copy is worth making for that alone. A bias gradient sums y as it was given.
    """
    if not problem.tf32:
        return ""
    operands = ROLES[problem.kind][: 1 if staged.bias_grad else 2]
    return "".join(
        role
        for role in operands
        if role in copies and (role == "w" or staged.spec(role) != problem.spec(role))
    )


def with_copies(problem: Problem, copies: str) -> Problem:
    """The problem on copies of the named tensors that the kernel can move in whole vectors."""
    if not copies:
        return problem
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
        specs["w"] = changed(specs["w"], strides=(filter_stride, channel_stride, *rest))
    return problem.with_specs(specs)
