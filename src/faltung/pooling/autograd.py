"""The pooling operators' gradients, of every order, for autograd and for `torch.func`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from faltung import compat
from faltung.pooling import operators

Gradients = tuple[Tensor | None, ...]
_UNKNOWN_TORCH = compat.lacking("torch") is not None


def _differentiable(
    operator: Any, keep: Callable[..., None], gradient: Callable[..., Tensor | None]
) -> Callable[..., Any]:
    """`gradient` gives that of the operator's first argument, from what `keep` put in the context."""

    def backward(ctx: Any, of_result: Tensor | None, *_: Any) -> Gradients:
        first = None if of_result is None else gradient(ctx, of_result)
        return first, *[None] * (len(ctx.needs_input_grad) - 1)

    class Pool(Function):
        generate_vmap_rule = True

        @staticmethod
        def forward(*arguments: Any) -> Any:
            return operator(*arguments)

        @staticmethod
        def jvp(ctx: Any, *tangents: Any) -> Any:
            raise NotImplementedError(
                "Faltung's pools have no forward-mode derivative; torch.nn.functional's do"
            )

    Pool.setup_context, Pool.backward = staticmethod(keep), staticmethod(backward)  # type: ignore[method-assign]
    operator.register_autograd(backward, setup_context=keep)

    def call(*arguments: Any) -> Any:
        # torch.func can't see the gradient of an operator, and forward mode would drop its tangents.
        if (
            _UNKNOWN_TORCH
            or compat.in_dual_level()
            or (not torch.compiler.is_compiling() and compat.transforms_active())
        ):
            return Pool.apply(*arguments)
        return operator(*arguments)

    return call


def _keep_max_pool(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    x, ctx.channels_last, index_dtype, *ctx.geometry = inputs
    ctx.size, ctx.has_indices = x.shape[2:], index_dtype is not None
    ctx.save_for_backward(output[1] if ctx.has_indices else x)
    ctx.set_materialize_grads(False)  # no zeros for the indices


def _max_pool_gradient(ctx: Any, dy: Tensor) -> Tensor:
    (saved,) = ctx.saved_tensors
    if not ctx.has_indices:  # under vmap, x doesn't show that it needs a gradient
        index_dtype = operators.index_dtype_for(ctx.size)
        saved = max_pool(saved.detach(), ctx.channels_last, index_dtype, *ctx.geometry)[1]
    return _max_pool_backward(dy, saved, ctx.size, ctx.channels_last, *ctx.geometry)


def _keep_indices(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(inputs[1])


def _values_at_indices(ctx: Any, ddx: Tensor) -> Tensor:
    (indices,) = ctx.saved_tensors
    values = ddx.flatten(2).gather(2, indices.flatten(2).long().clamp(min=0))
    return values.view(indices.shape).where(indices >= 0, 0)


def _keep_avg_pool(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.arguments = (inputs[0].shape[2:], *inputs[1:])


def _keep_avg_pool_backward(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.arguments = inputs[2:]


max_pool = _differentiable(operators.max_pool, _keep_max_pool, _max_pool_gradient)
_max_pool_backward = _differentiable(operators.max_pool_backward, _keep_indices, _values_at_indices)
avg_pool = _differentiable(
    operators.avg_pool, _keep_avg_pool, lambda ctx, dy: _avg_pool_backward(dy, *ctx.arguments)
)
_avg_pool_backward: Callable[..., Tensor] = _differentiable(
    operators.avg_pool_backward, _keep_avg_pool_backward, lambda ctx, ddx: avg_pool(ddx, *ctx.arguments)
)
