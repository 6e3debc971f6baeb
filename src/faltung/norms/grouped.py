"""Faltung's own group norm: it reads its input where it lies, and may end in an activation and another dtype.

Its statistics are float32. Instance norm is group norm with a group for each channel.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from faltung.activations import ACTIVATIONS
from faltung.calls.call import Call, Planned
from faltung.norms.aten import group_sizes
from faltung.norms.jobs import Job, backward_job, forward_job
from faltung.norms.planning import is_wanted, operator_of, plan_job
from faltung.problem import TensorSpec, dense_strides


def _planned(job: Job, call: Call) -> Planned | None:
    a = call.arguments
    form = job.form._replace(activation=a.activation, alpha=a.alpha)
    return plan_job(job._replace(form=form), call, a.channels_last)


def _plan_forward(call: Call) -> Planned | None:
    a = call.arguments
    if not is_wanted(a.x, call.settings.enabled.policy):
        return None
    sizes, y = group_sizes(a.x, a.groups), TensorSpec.dense(tuple(a.x.shape), a.dtype)
    return _planned(forward_job(a, sizes, y, TensorSpec.dense((sizes.batch, a.groups), torch.float32)), call)


def _plan_backward(call: Call) -> Planned | None:
    a = call.arguments
    if not is_wanted(a.x, call.settings.enabled.policy):
        return None
    job = backward_job(a, group_sizes(a.x, a.groups), dense_strides(tuple(a.x.shape)), a.wanted)
    if a.activation and a.bias is not None:
        job = job._replace(form=job.form._replace(bias=a.bias.dtype), sources=job.sources | {"bias": "bias"})
    return _planned(job, call)


def empty_like_x(a: Any, dtype: torch.dtype) -> Tensor:
    """With the strides of y and dx."""
    channels_last = a.channels_last and 3 <= a.x.dim() <= 5
    return a.x.new_empty_strided(a.x.shape, dense_strides(tuple(a.x.shape), channels_last), dtype=dtype)


def _laid_out(values: Tensor, a: Any, dtype: torch.dtype) -> Tensor:
    if a.channels_last:
        return empty_like_x(a, dtype).copy_(values)
    return values.to(dtype).contiguous()


def _forward_by_pytorch(a: Any) -> tuple[Tensor, Tensor, Tensor]:
    x, weight, bias = (
        None if each is None else each.float().contiguous() for each in (a.x, a.weight, a.bias)
    )
    sizes = group_sizes(a.x, a.groups)
    y, mean, rstd = torch.ops.aten.native_group_norm(
        x, weight, bias, sizes.batch, sizes.channels, sizes.positions, a.groups, a.eps
    )
    if a.activation:
        ACTIVATIONS[a.activation].in_place(y, a.alpha)
    return _laid_out(y, a, a.dtype), mean, rstd


def backward_by_pytorch(a: Any) -> tuple[Tensor | None, ...]:
    """It can be differentiated and transformed, since it takes the statistics from x again."""
    sizes = group_sizes(a.x, a.groups)
    shape, axes = (sizes.batch, sizes.groups, sizes.group_size, sizes.positions), (2, 3)
    x, dy = a.x.float().reshape(shape), a.dy.float().reshape(shape)
    weight, bias = (
        absent if each is None else each.view(*shape[1:3], 1) for each, absent in ((a.weight, 1), (a.bias, 0))
    )
    variance, mean = torch.var_mean(x, axes, correction=0, keepdim=True)
    rstd = (variance + a.eps).rsqrt()
    normalized = (x - mean) * rstd
    if a.activation:
        dy = ACTIVATIONS[a.activation].gradient_at(dy, normalized * weight + bias, a.alpha)
    scaled = dy * weight
    dx = rstd * (scaled - scaled.mean(axes, True) - normalized * (scaled * normalized).mean(axes, True))
    of_parameters = (
        terms.sum((0, 3)).reshape(-1).to(a.weight.dtype) if wanted else None
        for terms, wanted in zip((dy * normalized, dy), a.wanted[1:], strict=True)
    )
    return _laid_out(dx.reshape(a.x.shape), a, a.x.dtype) if a.wanted[0] else None, *of_parameters


# No activation is "".
_ENDING = "channels_last activation alpha"
FORWARD = operator_of(
    f"x weight bias groups eps dtype {_ENDING}",
    _plan_forward,
    lambda call: _forward_by_pytorch(call.arguments),
)
BACKWARD = operator_of(
    f"dy x mean rstd weight bias groups eps wanted {_ENDING}",
    _plan_backward,
    lambda call: backward_by_pytorch(call.arguments),
)
