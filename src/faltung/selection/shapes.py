"""Relatives of a problem: the same layer at other sizes, at another batch, or on aligned tensors."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace

from faltung.problem import ROLES, Ints, Problem, SumStep, TensorSpec
from faltung.selection.store.encoding import digest
from faltung.selection.text import layout_name

# The most that batch and image sizes may differ, all axes' ratios multiplied, for a choice to be reused.
# It is below 4, so that the levels of an image pyramid are each tuned.
NEARBY = 3.0


def sizes_of(problem: Problem) -> Ints:
    return (problem.batch, *problem.x.shape[2:])


def distance(sizes: Ints, others: Ints) -> float:
    return math.prod(max(a, b) / min(a, b) for a, b in zip(sizes, others, strict=True))


def family_of(problem: Problem) -> str:
    """A name shared by problems that differ only in batch and image size, and the strides that follow."""

    def sizeless(spec: TensorSpec) -> TensorSpec:
        return TensorSpec(spec.shape[1:2], (), spec.dtype, spec.aligned)

    specs = (problem.x, problem.y, *(step.tensor for step in problem.epilogue.sums))
    # Code that is right below 2**31 bytes or elements is often wrong above, so no check carries across.
    traits = [(_layout(s), s.span * s.dtype.itemsize >= 2**31, s.span >= 2**31) for s in specs]
    return digest([_map_activations(problem, sizeless), traits])


def aligned(problem: Problem) -> Problem:
    problem = _map_activations(problem, lambda spec: replace(spec, aligned=True))
    return replace(problem, w=replace(problem.w, aligned=True))


def with_batch(problem: Problem, batch: int) -> Problem:
    """Nothing of the real batch is left: neither its stride, nor the arbitrary strides of size-1 axes."""

    def rebatched(spec: TensorSpec) -> TensorSpec:
        sample = replace(spec, shape=(1, *spec.shape[1:]))
        shape = (batch, *spec.shape[1:])
        if sample.is_channels_first or sample.is_channels_last:
            return TensorSpec.dense(shape, spec.dtype, channels_last=not sample.is_channels_first)
        # A batch axis that is not outermost leaves its size in the other strides, so only their order counts.
        return TensorSpec.dense(shape, spec.dtype, channels_last=sample.live_strides[1] == 1)

    return _map_activations(problem, rebatched)


def batch_free(problem: Problem) -> Problem:
    """What the rules see in batch-invariant mode: the same for every batch of the same samples."""
    sample = max(problem.x.numel, problem.y.numel) // problem.batch
    problem = with_batch(aligned(problem), max(2, min(64, 2**25 // sample)))
    if problem.device.is_gpu:
        return problem
    # On a CPU the layout that PyTorch gives a result depends on the batch, through its choice of backend.
    last = not (problem.first.is_channels_first and problem.w.is_channels_first)
    result = TensorSpec.dense(problem.result.shape, problem.result.dtype, last)
    return problem.with_specs({ROLES[problem.kind][2]: result})


def _layout(spec: TensorSpec) -> object:
    if (name := layout_name(spec)) != "view":
        return name
    strides = spec.live_strides
    return sorted(range(len(strides)), key=strides.__getitem__), [min(stride, 2) for stride in strides]


def _map_activations(problem: Problem, change: Callable[[TensorSpec], TensorSpec]) -> Problem:
    """Change every tensor that has a batch axis."""
    steps = tuple(
        replace(step, tensor=change(step.tensor)) if isinstance(step, SumStep) else step
        for step in problem.epilogue.steps
    )
    epilogue = replace(problem.epilogue, steps=steps)
    return replace(problem, x=change(problem.x), y=change(problem.y), epilogue=epilogue)
