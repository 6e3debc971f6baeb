"""A call of a norm as work for the kernels: which tensors they read where they lie, and what they write."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from faltung.devices import allocator_of
from faltung.norms.forms import BackwardForm, Dense, Form, ForwardForm, Sizes
from faltung.problem import ALIGNMENT, Device, Ints, TensorSpec, changed

_FEWEST_ROWS, _LARGEST_PLANE, _NARROW_LOAD = 64, 1024, 4  # the last in bytes


class Job(NamedTuple):
    """The dictionaries' keys are a pass's keywords."""

    form: Form
    sizes: Sizes
    sources: dict[str, str]  # the call's argument for each
    copies: dict[str, TensorSpec]  # of inputs that are misaligned or have gaps
    results: dict[str, TensorSpec | None]  # in the operator's order. No kernel sees an empty one.


def _sources(*names: str, **renamed: str) -> dict[str, str]:
    return dict(zip(names, names, strict=True), **renamed)


def _dense(spec: TensorSpec) -> Dense:
    """Where both layouts describe the memory, vectors lie along the longer axis."""
    return Dense(spec.dtype, spec.is_channels_last and spec.shape[1] > 1)


def _read(name: str, a: Any, channels_last: bool = False) -> tuple[Dense, dict[str, TensorSpec]]:
    """An input, and any copy that the kernels need. It keeps the innermost axis, and so the sums' order."""
    spec = TensorSpec.of(getattr(a, name))
    if spec.is_channels_last or spec.is_channels_first:
        return _dense(spec), {} if spec.aligned else {name: changed(spec, aligned=True)}
    strides = spec.live_strides
    channels_last = strides[1] == 1 or (channels_last and 1 not in strides[2:])
    copy = TensorSpec.dense(spec.shape, spec.dtype, channels_last)
    return _dense(copy), {name: copy}


def _dtype(vector: Tensor | TensorSpec | None) -> torch.dtype | None:
    return None if vector is None else vector.dtype


def forward_job(
    a: Any, sizes: Sizes, y: TensorSpec, saved: TensorSpec, reserve: TensorSpec | None = None
) -> Job:
    """The arguments are x, weight, bias and eps, and batch norm's own."""
    x, copies = _read("x", a)
    form = ForwardForm(x, _dense(y), _dtype(a.weight), _dtype(a.bias), saved.dtype if saved.numel else None)
    sources = _sources("x", "weight", "bias", "eps")
    if sizes.across_batch:
        form = form._replace(running=_dtype(a.running_mean), training=a.training)
        sources |= _sources("running_mean", "running_var", "momentum")
    results: dict[str, TensorSpec | None] = {"y": y, "saved_mean": saved, "saved_rstd": saved}
    return Job(form, sizes, sources, copies, results | ({"reserve": reserve} if reserve else {}))


def backward_job(
    a: Any, sizes: Sizes, dx_strides: Ints, wanted: Sequence[bool], training: bool = True
) -> Job:
    """The arguments are dy, x, weight, mean and rstd. If those two are empty, the running ones serve."""
    x, x_copy = _read("x", a)
    dy, dy_copy = _read("dy", a, x.channels_last)
    dx = TensorSpec(tuple(a.x.shape), dx_strides, x.dtype) if wanted[0] else None
    dweight, dbias = (
        TensorSpec.dense((sizes.channels,), a.weight.dtype) if is_wanted else None for is_wanted in wanted[1:]
    )
    from_variance = a.mean.numel() == 0
    sources = _sources("dy", "x", "weight", "mean", spread="rstd")
    if from_variance:
        sources |= _sources("eps", mean="running_mean", spread="running_var")
    form = BackwardForm(
        dy=dy,
        x=x,
        dx=_dense(dx) if dx else None,
        weight=_dtype(a.weight),
        dweight=_dtype(dweight),
        dbias=_dtype(dbias),
        statistics=getattr(a, sources["mean"]).dtype,
        from_variance=from_variance,
        training=training,
    )
    return Job(form, sizes, sources, dy_copy | x_copy, {"dx": dx, "dweight": dweight, "dbias": dbias})


def made_channels_last(job: Job) -> Job:
    """With a channels-last result. Batch norm's has x's layout, since instance norm takes a view of it."""
    form, name = job.form, "y" if isinstance(job.form, ForwardForm) else "dx"
    spec = job.results[name]
    if spec is None or not 3 <= len(spec.shape) <= 5:
        return job
    spec = TensorSpec.dense(spec.shape, spec.dtype, channels_last=True)
    if job.sizes.across_batch and (isinstance(form, ForwardForm) or not form.x.channels_last):
        return job
    form = form._replace(y=_dense(spec)) if isinstance(form, ForwardForm) else form._replace(dx=_dense(spec))
    return job._replace(form=form, results=job.results | {name: spec})


def with_planes_as_channels(job: Job) -> Job:
    """Small channels-first planes, such as 7 x 7, hold no whole vectors. An item of the batch does.

    So batch norm takes its elements for channels, each plane for a group, and the batch for the rows.
    """
    (batch, channels, positions, _, across_batch), form = job.sizes, job.form
    if not (across_batch and batch >= _FEWEST_ROWS and 1 < positions <= _LARGEST_PLANE):
        return job
    tensors = {name: each for name, each in form._asdict().items() if isinstance(each, Dense)}
    itemsize = form.x.dtype.itemsize
    if (
        any(each.channels_last for each in tensors.values())
        or math.gcd(positions * itemsize, ALIGNMENT) > _NARROW_LOAD
        or channels * positions * itemsize % ALIGNMENT
    ):
        return job
    turned: dict[str, Any] = {name: each._replace(channels_last=True) for name, each in tensors.items()}
    return job._replace(
        form=form._replace(**turned), sizes=Sizes(1, channels * positions, batch, channels, True)
    )


def runner(job: Job, run_pass: Callable[..., None], device: Device) -> Callable[[Any], tuple[Any, ...]]:
    """It takes the call's arguments, or their placeholders, and gives its results."""
    specs = {name: spec for name, spec in (job.copies | job.results).items() if spec}
    allocators = {name: allocator_of(spec, device) for name, spec in specs.items()}
    empty = [name for name, spec in specs.items() if not spec.numel]

    def run(a: Any) -> tuple[Any, ...]:
        operands = {name: getattr(a, source) for name, source in job.sources.items()}
        made = {name: allocate() for name, allocate in allocators.items()}
        results = tuple(map(made.get, job.results))
        for name in job.copies:
            made[name].copy_(operands[name])
        for name in empty:
            tensor = made.pop(name)
            tensor.copy_(tensor)  # a program returns only what some step writes
        run_pass(**operands | made)
        return results

    return run
