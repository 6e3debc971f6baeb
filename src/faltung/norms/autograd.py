"""Faltung's own group norm in eager mode, in place of PyTorch's and of the copy that it would make first."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from faltung.api.autograd import are_plain, may_differentiate
from faltung.calls.serving import serve
from faltung.compat import hidden_from_dynamo
from faltung.norms.grouped import BACKWARD, FORWARD, backward_by_pytorch

_NO_ACTIVATION = ("", 0.0)


class GroupNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *values: Any) -> Tensor:
        x, weight, _, ctx.groups, ctx.eps, _, ctx.channels_last = values
        y, mean, rstd = serve(FORWARD, values + _NO_ACTIVATION)
        ctx.save_for_backward(x, mean, rstd, weight)
        return y

    @staticmethod
    @hidden_from_dynamo
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        tensors, wanted = (dy, *ctx.saved_tensors), ctx.needs_input_grad[:3]
        values = (*tensors, None, ctx.groups, ctx.eps, wanted, ctx.channels_last, *_NO_ACTIVATION)
        if torch.compiler.is_compiling() or not are_plain(tensors) or may_differentiate(tensors):
            arguments = BACKWARD.arguments(*values)._replace(channels_last=False)
            return *backward_by_pytorch(arguments), None, None, None, None
        return *serve(BACKWARD, values), None, None, None, None


# `Function.apply` first deals with function transforms, which takes as long as a launch.
_apply = super(torch.autograd.Function, GroupNorm).apply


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
    if may_differentiate(values[:3]):
        return _apply(*values)
    return serve(FORWARD, values + _NO_ACTIVATION)[0]
