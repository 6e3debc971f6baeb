"""The differentiable passes. Plain tensors skip the dispatcher; all others go through the operators."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from faltung import compat
from faltung.api import fallback, operators, packed, post_ops
from faltung.api.packed import run_backward, run_forward
from faltung.calls.convolution import Convolution, Gradients, MaybeTensor, Tail
from faltung.compat import hidden_from_dynamo

_STEPS_ASIDE = compat.lacking("torch") is not None


def are_plain(tensors: Sequence[MaybeTensor]) -> bool:
    """Whether their memory holds their values, and nothing is waiting to see the call."""
    for tensor in tensors:
        # A meta tensor counts as wrapped, and so does any under a dispatch mode.
        if tensor is not None and (
            compat.is_wrapped(tensor) or tensor.is_neg() or compat.is_zero_tensor(tensor)
        ):
            return False
    return not (compat.has_torch_function(tensors) or compat.is_tracing() or compat.transforms_active())


def may_differentiate(tensors: Sequence[MaybeTensor]) -> bool:
    return compat.in_dual_level() or (torch.is_grad_enabled() and compat.any_requires_grad(*tensors))


class _Pass(Function):
    """Its arguments are the function that computes it, two of that function's settings, and tensors."""

    generate_vmap_rule = True

    @staticmethod
    def forward(*arguments: Any) -> Any:
        return arguments[0](*arguments[1:])

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        raise NotImplementedError(
            "faltung.conv has no forward-mode derivative: use torch.nn.functional under faltung.enable()"
        )


class Conv(_Pass):
    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        _, ctx.layer, ctx.tail, x, w, bias, scales, _, *sums = inputs
        steps = ctx.tail.steps
        from_output = post_ops.output_suffices(steps)
        ctx.recomputes = (scales is not None and scales.requires_grad) or (
            post_ops.has_activation(steps) and not from_output
        )
        if ctx.recomputes:
            ctx.save_for_backward(x, w, scales, bias, *sums)
        else:
            ctx.save_for_backward(x, w, scales, output if from_output else None)

    @staticmethod
    @hidden_from_dynamo
    def backward(ctx: Any, dy: Tensor) -> tuple[MaybeTensor, ...]:
        layer, tail = ctx.layer, ctx.tail
        x, w, scales, *saved = ctx.saved_tensors
        wants_x, wants_w, wants_bias, wants_scales, _, *wanted_sums = ctx.needs_input_grad[3:]
        scale = tail.scale if scales is None else _per_channel(scales, dy)
        if ctx.recomputes:
            wide = Tail(torch.promote_types(x.dtype, torch.float32))
            unscaled = convolve(layer, wide, x, w, saved[0], None, None)
            values = post_ops.replay(unscaled * scale, tail.steps, saved[1:])
        else:
            values = saved * (len(tail.steps) + 1)
        dy, of_sums = post_ops.step_gradients(dy, tail.steps, values, wanted_sums)
        of_scales = (dy * unscaled).sum([0, *range(2, dy.dim())]) if wants_scales else None
        of_layer: Gradients = (None, None, None)
        if wants_x or wants_w or wants_bias:
            if scales is not None or scale != 1:
                dy = dy * scale
            of_layer = gradients(
                layer, wants_bias, dy.to(x.dtype), x if wants_w else None, w if wants_x else None
            )
        return None, None, None, *of_layer, of_scales, None, *of_sums


class ConvGradients(_Pass):
    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Gradients) -> None:
        ctx.layer = inputs[1]
        ctx.save_for_backward(*inputs[3:])
        ctx.set_materialize_grads(False)

    @staticmethod
    @hidden_from_dynamo
    def backward(ctx: Any, of_dx: MaybeTensor, of_dw: MaybeTensor, of_db: MaybeTensor) -> Any:
        dy, x, w = ctx.saved_tensors
        wants_dy, wants_x, wants_w = ctx.needs_input_grad[3:]
        terms = []
        if wants_dy:
            for first, second in ((of_dx, w), (x, of_dw)):
                if first is not None and second is not None:
                    terms.append(convolve(ctx.layer, Tail(dy.dtype), first, second, None, None, None))
            if of_db is not None:
                terms.append(_per_channel(of_db, dy).expand_as(dy))
        as_x, as_w = of_dx if wants_w else None, of_dw if wants_x else None
        of_x = of_w = None
        if as_x is not None or as_w is not None:
            of_x, of_w, _ = gradients(ctx.layer, False, dy, as_x, as_w)
        return None, None, None, functools.reduce(torch.add, terms) if terms else None, of_x, of_w


def _per_channel(values: Tensor, like: Tensor) -> Tensor:
    return values.reshape(-1, *[1] * (like.dim() - 2))


def _recorder(function: type[_Pass]) -> Callable[..., Any]:
    """`function.apply`, less the binding of arguments that `setup_context` brings: it costs several calls."""

    def forward(ctx: Any, *arguments: Any) -> Any:
        output = function.forward(*arguments)
        function.setup_context(ctx, arguments, output)
        return output

    methods = {"forward": forward, "backward": function.backward, "jvp": function.jvp}
    recording: Any = type(function.__name__, (Function,), {n: staticmethod(m) for n, m in methods.items()})
    return recording.apply


record_forward, record_backward = _recorder(Conv), _recorder(ConvGradients)


def _autograd_kernel(record: Callable[..., Any], operator: Callable[..., Any]) -> Callable[..., Any]:
    def run(*arguments: Any) -> Any:
        with compat.below_autograd():
            return operator(*arguments)

    def kernel(*arguments: Any) -> Any:
        return record(run, *arguments) if may_differentiate(arguments[2:]) else run(*arguments)

    return kernel


def convolve(layer: Convolution, tail: Tail, *tensors: Any) -> Tensor:
    """`run_forward`, differentiable and open to tracing."""
    if _STEPS_ASIDE:
        return fallback.convolve(layer, tail, *tensors)
    if not torch.compiler.is_compiling():
        if are_plain(tensors):
            if may_differentiate(tensors):
                return record_forward(run_forward, layer, tail, *tensors)
            return run_forward(layer, tail, *tensors)
        if compat.transforms_active():  # torch.func can't see a Function that is inside an operator
            return Conv.apply(operators.forward_operator, layer, tail, *tensors)
    return operators.forward_operator(layer, tail, *tensors)


def gradients(layer: Convolution, bias_grad: bool, *tensors: Any) -> Gradients:
    """`run_backward`, differentiable and open to tracing."""
    if _STEPS_ASIDE:
        return fallback.gradients(layer, bias_grad, *tensors)
    if not torch.compiler.is_compiling():
        if are_plain(tensors):
            if may_differentiate(tensors):
                return record_backward(run_backward, layer, bias_grad, *tensors)
            return run_backward(layer, bias_grad, *tensors)
        if compat.transforms_active():
            return ConvGradients.apply(operators.backward_operator, layer, bias_grad, *tensors)
    return operators.backward_operator(layer, bias_grad, *tensors)


if not _STEPS_ASIDE:
    packed.register(
        _autograd_kernel(record_forward, packed.forward_operator),
        _autograd_kernel(record_backward, packed.backward_operator),
    )
