"""Group norm of an input where it lies, with statistics in float32, and its gradients.

Under autocast PyTorch's group norm reads a float32 copy. Its instance norm, which is group norm with a group
for each channel, reads a channels-first one and returns a view. Both happen above the device's kernels.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from faltung.api.autograd import are_plain, may_differentiate
from faltung.calls.call import Call, Planned
from faltung.calls.serving import serve
from faltung.compat import hidden_from_dynamo
from faltung.norms.aten import group_sizes
from faltung.norms.jobs import backward_job, forward_job
from faltung.norms.planning import is_wanted, operator_of, plan_job
from faltung.problem import TensorSpec, dense_strides


def _plan_forward(call: Call) -> Planned | None:
    a = call.arguments
    if not is_wanted(a.x, call.settings.enabled.policy):
        return None
    sizes, y = group_sizes(a.x, a.groups), TensorSpec.dense(tuple(a.x.shape), a.dtype)
    job = forward_job(a, sizes, y, TensorSpec.dense((sizes.batch, a.groups), torch.float32))
    return plan_job(job, call, a.channels_last)


def _plan_backward(call: Call) -> Planned | None:
    a = call.arguments
    if not is_wanted(a.x, call.settings.enabled.policy):
        return None
    job = backward_job(a, group_sizes(a.x, a.groups), dense_strides(tuple(a.x.shape)), a.wanted)
    return plan_job(job, call, a.channels_last)


def _forward_by_pytorch(a: Any) -> tuple[Tensor, Tensor, Tensor]:
    x, weight, bias = (
        None if each is None else each.float().contiguous() for each in (a.x, a.weight, a.bias)
    )
    sizes = group_sizes(a.x, a.groups)
    y, mean, rstd = torch.ops.aten.native_group_norm(
        x, weight, bias, sizes.batch, sizes.channels, sizes.positions, a.groups, a.eps
    )
    return y.to(a.dtype), mean, rstd


def _backward_by_pytorch(a: Any) -> tuple[Tensor | None, ...]:
    """It can be differentiated and transformed, since it takes the statistics from x again."""
    sizes = group_sizes(a.x, a.groups)
    shape, axes = (sizes.batch, sizes.groups, sizes.group_size, sizes.positions), (2, 3)
    x, dy = a.x.float().reshape(shape), a.dy.float().reshape(shape)
    variance, mean = torch.var_mean(x, axes, correction=0, keepdim=True)
    rstd = (variance + a.eps).rsqrt()
    normalized, scaled = (x - mean) * rstd, dy if a.weight is None else dy * a.weight.view(*shape[1:3], 1)
    dx = rstd * (scaled - scaled.mean(axes, True) - normalized * (scaled * normalized).mean(axes, True))
    of_parameters = (terms.sum((0, 3)).reshape(-1) for terms in (dy * normalized, dy))
    gradients = dx.reshape(a.x.shape).contiguous(), *of_parameters
    return tuple(each if wanted else None for each, wanted in zip(gradients, a.wanted, strict=True))


_FORWARD = operator_of(
    "x weight bias groups eps dtype channels_last",
    _plan_forward,
    lambda call: _forward_by_pytorch(call.arguments),
)
_BACKWARD = operator_of(
    "dy x mean rstd weight groups eps wanted channels_last",
    _plan_backward,
    lambda call: _backward_by_pytorch(call.arguments),
)


class GroupNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *values: Any) -> Tensor:
        x, weight, _, ctx.groups, ctx.eps, _, ctx.channels_last = values
        y, mean, rstd = serve(_FORWARD, values)
        ctx.save_for_backward(x, mean, rstd, weight)
        return y

    @staticmethod
    @hidden_from_dynamo
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        tensors = (dy, *ctx.saved_tensors)
        values = (*tensors, ctx.groups, ctx.eps, ctx.needs_input_grad[:3], ctx.channels_last)
        if torch.compiler.is_compiling() or not are_plain(tensors) or may_differentiate(tensors):
            return *_backward_by_pytorch(_BACKWARD.arguments(*values)), None, None, None, None
        return *serve(_BACKWARD, values), None, None, None, None


def group_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    groups: int,
    eps: float,
    dtype: torch.dtype,
    channels_last: bool = False,
) -> Tensor:
    """For valid arguments and plain tensors, outside forward-mode AD."""
    values = (x, weight, bias, groups, eps, dtype, channels_last)
    return GroupNorm.apply(*values) if may_differentiate(values[:3]) else serve(_FORWARD, values)[0]
