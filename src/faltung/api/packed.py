"""The passes as compiled graphs call them, and as plain tensors take them straight to the call path.

PyTorch spends microseconds on each list that Python hands an operator. So all that is constant travels as one
JSON text, with null for each symbolic size, and those follow in `symbols`.
"""

import ast
import dataclasses
import functools
import json
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from faltung import compat
from faltung.api.overflow import SumCheck, needs_check
from faltung.calls import replay, state
from faltung.calls.call import Call, Operator, Planned
from faltung.calls.convolution import (
    Backward,
    Convolution,
    ForwardTensors,
    Gradients,
    MaybeTensor,
    Tail,
    plan_forward,
)
from faltung.calls.geometry import Geometry
from faltung.calls.serving import serve
from faltung.compat import hidden_from_dynamo
from faltung.policy import Policy
from faltung.problem import dense_strides
from faltung.selection import Plan
from faltung.selection.text import dtype_name

TAGS = (torch.Tag.needs_exact_strides, torch.Tag.pt2_compliant_tag)
PACKED = "str constants, SymInt[] symbols, str policy"
_TENSORS = "Tensor x, Tensor w, Tensor? bias, Tensor? scales, Tensor? zero_points, Tensor[] sums"
_FORWARD = f"{_TENSORS}, float scale, {PACKED}"
_BACKWARD = f"Tensor dy, Tensor? x, Tensor? w, bool bias_grad, {PACKED}"
_POLICY_FIELDS = tuple(field.name for field in dataclasses.fields(Policy))

library = torch.library.Library("faltung", "FRAGMENT")
library.define(f"packed_conv({_FORWARD}) -> Tensor", tags=TAGS)
library.define(f"packed_conv_backward({_BACKWARD}) -> Tensor[]", tags=TAGS)


def named(parameters: str) -> Any:
    """The named tuple of a schema's parameters."""
    return NamedTuple("Arguments", [(each.split()[1], Any) for each in parameters.split(", ")])


def policy_text(policy: Policy | None) -> str:
    """A policy travels as text, so that it is part of the graph and of the compile cache's key."""
    if policy is None:
        return ""
    fields = [getattr(policy, name) for name in _POLICY_FIELDS]
    # An infinite budget has no literal, and a policy reads numbers from text.
    return repr(tuple([repr(field) if isinstance(field, float) else field for field in fields]))


@functools.lru_cache(maxsize=64)
def read_policy(text: str) -> Policy | None:
    return Policy(*ast.literal_eval(text)) if text else None


def _pack(layer: Convolution, *more: Any) -> tuple[str, list[Any], str]:
    symbols: list[Any] = []
    text = json.dumps(
        (layer.geometry, layer.channels_last, *more), separators=(",", ":"), default=symbols.append
    )
    # Inductor's C++ wrapper puts the text between double quotes as it is.
    return text.replace('"', "'"), symbols, policy_text(layer.policy)


def _unpack(a: Any) -> tuple[Convolution, list[Any]]:
    symbols = iter(a.symbols)

    def filled(value: Any) -> Any:
        return tuple(map(filled, value)) if type(value) is list else next(symbols) if value is None else value

    geometry, channels_last, *more = filled(json.loads(a.constants.replace("'", '"')))
    return Convolution(Geometry._make(geometry), channels_last, read_policy(a.policy)), more


def _pack_forward(layer: Convolution, tail: Tail, tensors: Sequence[MaybeTensor]) -> tuple[Any, ...]:
    x, w, bias, scales, zero_points, *sums = tensors
    numbers = tail.input_zero_point, tail.weight_zero_point, tail.output_zero_point
    packed = _pack(layer, dtype_name(tail.out_dtype), tail.steps, numbers)
    return (x, w, bias, scales, zero_points, sums, tail.scale, *packed)


def _unpack_forward(a: Any) -> tuple[Convolution, Tail]:
    layer, (out_dtype, steps, zero_points) = _unpack(a)
    return layer, Tail(getattr(torch, out_dtype), steps, a.scale, *zero_points)


def _tensors_of(a: Any) -> ForwardTensors:
    return ForwardTensors(a.x, a.w, a.bias, a.scales, a.zero_points, a.sums)


def gathered(gradients: Gradients) -> list[Tensor]:
    """The operators return only the gradients that were asked for."""
    return [gradient for gradient in gradients if gradient is not None]


def spread(results: Sequence[Tensor], bias_grad: bool, x: MaybeTensor, w: MaybeTensor) -> Gradients:
    return (
        None if w is None else results[0],
        None if x is None else results[0 if w is None else 1],
        results[-1] if bias_grad else None,
    )


def resolved(layer: Convolution, settings: state.Settings) -> Convolution:
    return layer._replace(policy=state.resolve(layer.policy, settings))


def plan_conv(
    layer: Convolution, tail: Tail, tensors: ForwardTensors, call: Call
) -> tuple[Callable[[Tail, ForwardTensors], Tensor], Plan]:
    """The forward pass's plan, and the function that runs it."""
    layer = resolved(layer, call.settings)
    assert layer.policy is not None
    plan = plan_forward(layer, tail, tensors, call.earlier)
    check = SumCheck(plan.problem, layer.policy.limit) if needs_check(plan.problem) else None

    def run(tail: Tail, tensors: ForwardTensors) -> Tensor:
        extras = tensors.extras(tail)
        # Without the guard a result could count as a view, which autograd then forbids changing in place.
        with compat.below_views():
            if check:
                check(tensors.x, tensors.w, extras)
            return plan(tensors.x, tensors.w, extras)

    return run, plan


def _plan_forward(call: Call) -> Planned | None:
    if call.arguments.x.numel() == 0:
        return None
    layer, tail = _unpack_forward(call.arguments)
    run, plan = plan_conv(layer, tail, _tensors_of(call.arguments), call)
    return Planned(lambda a: run(tail._replace(scale=a.scale), _tensors_of(a)), [plan])


def _plan_backward(call: Call) -> Planned | None:
    a = call.arguments
    if a.dy.numel() == 0:
        return None
    backward = Backward(resolved(_unpack(a)[0], call.settings), a.dy, a.x, a.w, a.bias_grad, call.earlier)

    def run(a: Any) -> list[Tensor]:
        with compat.below_views():
            return gathered(backward(a.dy, a.x, a.w))

    return Planned(run, backward.plans)


def _empty_output(a: Any) -> Tensor:
    layer, tail = _unpack_forward(a)
    shape = layer.geometry.y_shape
    return a.x.new_empty_strided(shape, dense_strides(shape, layer.channels_last), dtype=tail.out_dtype)


def _empty_gradients(a: Any) -> list[Tensor]:
    geometry, channels_last, _ = _unpack(a)[0]
    shapes = [
        shape for shape, other in ((geometry.x_shape, a.w), (geometry.w_shape, a.x)) if other is not None
    ]
    results = [a.dy.new_empty_strided(shape, dense_strides(shape, channels_last)) for shape in shapes]
    return [*results, a.dy.new_empty(a.dy.shape[1])] if a.bias_grad else results


FORWARD = Operator(named(_FORWARD), _plan_forward, lambda call: _empty_output(call.arguments), ["scale"])
BACKWARD = Operator(
    named(_BACKWARD), _plan_backward, lambda call: [t.zero_() for t in _empty_gradients(call.arguments)]
)


def run_forward(layer: Convolution, tail: Tail, *tensors: MaybeTensor) -> Tensor:
    """For plain tensors, which are those of `ForwardTensors.of`."""
    return serve(FORWARD, _pack_forward(layer, tail, tensors))


def run_backward(
    layer: Convolution, bias_grad: bool, dy: Tensor, x: MaybeTensor, w: MaybeTensor
) -> Gradients:
    """For plain tensors: the input's gradient if given w, the weight's if given x, and the bias's."""
    return spread(serve(BACKWARD, (dy, x, w, bias_grad, *_pack(layer))), bias_grad, x, w)


def forward_operator(layer: Convolution, tail: Tail, *tensors: MaybeTensor) -> Tensor:
    return torch.ops.faltung.packed_conv.default(*_pack_forward(layer, tail, tensors))


def backward_operator(
    layer: Convolution, bias_grad: bool, dy: Tensor, x: MaybeTensor, w: MaybeTensor
) -> Gradients:
    results = torch.ops.faltung.packed_conv_backward.default(dy, x, w, bias_grad, *_pack(layer))
    return spread(results, bias_grad, x, w)


def one_at_a_time(operator: Any, info: Any, in_dims: Any, *arguments: Any) -> tuple[Any, int]:
    """The rule for vmap."""

    def pick(value: Any, dim: Any, index: int) -> Any:
        if isinstance(dim, list | tuple):
            return [pick(*pair, index) for pair in zip(value, dim, strict=True)]
        return value if dim is None else value.select(dim, index)

    results = [operator(*pick(arguments, in_dims, index)) for index in range(info.batch_size)]
    if isinstance(results[0], Tensor):
        return torch.stack(results), 0
    return [torch.stack(parts) for parts in zip(*results, strict=True)], 0


def _register(
    name: str, operator: Operator, fake: Callable[[Any], Any], autograd: Callable[[Any], Any]
) -> None:
    make, qualified = operator.arguments._make, f"faltung::{name}"
    for key in ("CPU", "CUDA"):
        library.impl(name, hidden_from_dynamo(lambda *values: serve(operator, values)), key)
    library.impl(name, hidden_from_dynamo(lambda *values: autograd(make(values))), "Autograd")
    torch.library.register_fake(qualified, lambda *values: fake(make(values)), lib=library)
    rule = functools.partial(one_at_a_time, getattr(torch.ops.faltung, name).default)
    torch.library.register_vmap(qualified, rule, lib=library)
    for above_autograd in (False, True):
        replay.replayer.cover(qualified, operator, above_autograd)


def register(forward: Callable[..., Tensor], backward: Callable[..., Gradients]) -> None:
    """The two functions take the arguments of `run_forward` and `run_backward`, and are differentiable."""
    _register(
        "packed_conv",
        FORWARD,
        _empty_output,
        lambda a: forward(*_unpack_forward(a), a.x, a.w, a.bias, a.scales, a.zero_points, *a.sums),
    )
    _register(
        "packed_conv_backward",
        BACKWARD,
        _empty_gradients,
        lambda a: gathered(backward(_unpack(a)[0], a.bias_grad, a.dy, a.x, a.w)),
    )
