"""Relatives of a problem: the same layer at other sizes, at another batch, or on aligned tensors."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Hashable
from dataclasses import replace

from faltung.problem import ROLES, ActivationStep, Ints, Problem, SumStep, TensorSpec, changed

# The most that batch and image sizes may differ, all axes' ratios multiplied, for a choice to be reused.
# It is below 4, so that the levels of an image pyramid are each tuned.
NEARBY = 3.0
_ROUND_BITS = 3  # a round size has at most this many significant bits, as 7, 56, 96 and 224 do
_VECTOR = 8


def sizes_of(problem: Problem) -> Ints:
    shape = problem.x.shape
    return shape[:1] + shape[2:]


def size_distance(sizes: Ints, others: Ints) -> float:
    return math.prod(map(max, sizes, others)) / math.prod(map(min, sizes, others))


def distance(problem: Problem, other: Problem) -> float:
    """Between two problems of one family. A batch of 1 can't show whether there is a gap between samples."""
    if problem.x.shape[0] > 1 < other.x.shape[0]:
        for spec, others in zip(_activations(problem), _activations(other), strict=True):
            if _has_gaps(spec) != _has_gaps(others):
                return math.inf
    return size_distance(problem.x.shape, other.x.shape)


def _activations(problem: Problem) -> list[TensorSpec]:
    return [problem.x, problem.y, *[step.tensor for step in problem.epilogue.sums]]


def _has_gaps(spec: TensorSpec) -> bool:
    return spec.strides[0] > math.prod(spec.shape[1:])


def family_of(problem: Problem) -> Hashable:
    """The same for problems that differ only in batch and image size, and in the strides that follow."""
    p, e, w = problem, problem.epilogue, problem.w
    steps = map(_sizeless_step, e.steps)
    tensors = (_sizeless(p.x), _sizeless(p.y), w.shape, w.live_strides, w.dtype, w.aligned)
    geometry = (p.kind, p.stride, p.padding, p.dilation, p.groups, p.flip, p.transposed, p.tf32, p.bias_grad)
    epilogue = (e.bias, e.scale, e.input_zero_point, e.weight_zero_point, e.output_zero_point, *steps)
    return tensors, geometry, epilogue


def _sizeless_step(step: SumStep | ActivationStep) -> Hashable:
    return (_sizeless(step.tensor), step.scaled) if isinstance(step, SumStep) else (step.name, step.alpha)


@functools.lru_cache(maxsize=256)  # a tensor is an operand of several passes
def _sizeless(spec: TensorSpec) -> Hashable:
    layout = _layout(spec)
    # Code that is right below 2**31 bytes or elements is often wrong above, so no check carries across.
    span = spec.span
    return spec.shape[1], spec.dtype, spec.aligned, layout, span * spec.dtype.itemsize >= 2**31, span >= 2**31


def _layout(spec: TensorSpec) -> Hashable:
    """That of one sample, unless samples interleave."""
    if spec.is_channels_first:
        return "channels-first"
    if spec.is_channels_last:
        return "channels-last"
    strides, sample = spec.live_strides, replace(spec, shape=(1, *spec.shape[1:]))
    if strides[0] >= sample.span and (sample.is_channels_first or sample.is_channels_last):
        return _layout(sample)
    return tuple(sorted(range(len(strides)), key=strides.__getitem__)), tuple(
        min(step, 2) for step in strides
    )


def canonical(problem: Problem) -> Problem:
    """Equal for problems that differ only in the strides of size-1 axes, which reach no other element."""

    def live(spec: TensorSpec) -> TensorSpec:
        return replace(spec, strides=spec.live_strides)

    return replace(_map_activations(problem, live), w=live(problem.w))


def aligned(problem: Problem) -> Problem:
    if problem.w.aligned and all(spec.aligned for spec in _activations(problem)):
        return problem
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


def _is_round(size: int) -> bool:
    return size // (size & -size) < 2**_ROUND_BITS


def _middle_of_octave(size: int) -> int:
    return size if size <= _VECTOR else 3 << (size.bit_length() - 2)


def representative(problem: Problem) -> Problem:
    """The one problem that stands for a range of sizes, whichever of them comes first.

    Networks with fixed sizes mostly have round ones, so such a problem stands for itself. For any other, each
    size moves to the middle of its octave.
    """
    sizes = sizes_of(problem)
    if all(map(_is_round, sizes)):
        return problem
    batch, *size = map(_middle_of_octave, sizes)
    if sizes[-1] % _VECTOR and problem.x.strides[-1] == 1 and sizes[-1] > _VECTOR:
        size[-1] += 1  # kernels read rows of whole vectors in another way
    output = []
    for i, least in enumerate(problem.padding_after):
        before, stride = problem.padding[i], problem.stride[i]
        after = min(
            max(before, least), least + stride - 1
        )  # of those that give y's size, the nearest to even
        reach = (problem.kernel[i] - 1) * problem.dilation[i] + 1
        output.append((size[i] + before + after - reach) // stride + 1)
    if min(output) < 1:
        return problem
    made = output if problem.kind == "forward" else size
    x, y = _resized(problem.x, batch, size), _resized(problem.y, batch, output)
    if problem.epilogue.sums:
        problem = _map_activations(problem, lambda spec: _resized(spec, batch, made))
    return changed(problem, x=x, y=y)


def _resized(spec: TensorSpec, batch: int, size: list[int]) -> TensorSpec:
    """A view keeps the order of its axes, and which of them are broadcast or have gaps."""
    shape = (batch, spec.shape[1], *size)
    if spec.is_channels_first or spec.is_channels_last:
        return TensorSpec.dense(shape, spec.dtype, channels_last=not spec.is_channels_first)
    former, strides = spec.live_strides, [0] * len(shape)
    former_extent = extent = 1
    for axis in sorted(range(len(shape)), key=former.__getitem__):
        if former[axis]:
            strides[axis] = extent if former[axis] == former_extent else 2 * extent
            former_extent, extent = former[axis] * spec.shape[axis], strides[axis] * shape[axis]
    return replace(spec, shape=shape, strides=tuple(strides))


def _map_activations(problem: Problem, change: Callable[[TensorSpec], TensorSpec]) -> Problem:
    """Change every tensor that has a batch axis."""
    return changed(
        problem, x=change(problem.x), y=change(problem.y), epilogue=problem.epilogue.with_sums(change)
    )
