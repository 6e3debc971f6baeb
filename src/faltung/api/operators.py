"""`faltung::conv` and `faltung::conv_backward`: the passes, for whatever traces or wraps tensors.

Plain tensors take the same arguments straight to the call path.
"""

import ast
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from faltung import compat
from faltung.calls import state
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

# Saved exports hold these schemas.
_LAYER = (
    "SymInt[] x_shape, SymInt[] w_shape, SymInt[] y_shape, SymInt[] stride, SymInt[] padding, "
    "SymInt[] dilation, SymInt groups, bool transposed, bool flip, bool channels_last, str policy"
)
_FORWARD = (
    "Tensor x, Tensor w, Tensor? bias, Tensor? scales, Tensor? zero_points, Tensor[] sums, "
    "ScalarType out_dtype, str steps, float[] step_numbers, float scale, SymInt[] scalar_zero_points, "
    f"{_LAYER}"
)
_BACKWARD = f"Tensor dy, Tensor? x, Tensor? w, bool bias_grad, {_LAYER}"
_POLICY_FIELDS = tuple(field.name for field in dataclasses.fields(Policy))

library = torch.library.Library("faltung", "FRAGMENT")
for _schema in (f"conv({_FORWARD}) -> Tensor", f"conv_backward({_BACKWARD}) -> Tensor[]"):
    library.define(_schema, tags=(torch.Tag.needs_exact_strides, torch.Tag.pt2_compliant_tag))


def _named(parameters: str) -> Any:
    return NamedTuple("Arguments", [(each.split()[1], Any) for each in parameters.split(", ")])


def _flat_layer(layer: Convolution) -> tuple[Any, ...]:
    """The policy travels as text, so that it is part of the graph and of the compile cache's key."""
    text = ""
    if layer.policy is not None:
        fields = [getattr(layer.policy, name) for name in _POLICY_FIELDS]
        # An infinite budget has no literal, and a policy reads numbers from text.
        text = repr(tuple([repr(field) if isinstance(field, float) else field for field in fields]))
    return (*layer.geometry, layer.channels_last, text)


def _flat_forward(layer: Convolution, tail: Tail, tensors: Sequence[MaybeTensor]) -> tuple[Any, ...]:
    x, w, bias, scales, zero_points, *sums = tensors
    steps = " ".join([name for name, _ in tail.steps]), [number for _, number in tail.steps]
    scalars = tail.scale, [tail.input_zero_point, tail.weight_zero_point, tail.output_zero_point]
    return (x, w, bias, scales, zero_points, sums, tail.out_dtype, *steps, *scalars, *_flat_layer(layer))


@functools.lru_cache(maxsize=64)
def _read_policy(text: str) -> Policy | None:
    return Policy(*ast.literal_eval(text)) if text else None


def _layer_of(a: Any) -> Convolution:
    lists = map(tuple, (a.x_shape, a.w_shape, a.y_shape, a.stride, a.padding, a.dilation))
    geometry = Geometry._make([*lists, a.groups, a.transposed, a.flip])
    return Convolution(geometry, a.channels_last, _read_policy(a.policy))


def _tail_of(a: Any) -> Tail:
    return Tail(
        a.out_dtype, tuple(zip(a.steps.split(), a.step_numbers, strict=True)), a.scale, *a.scalar_zero_points
    )


def _tensors_of(a: Any) -> ForwardTensors:
    return ForwardTensors(a.x, a.w, a.bias, a.scales, a.zero_points, a.sums)


def _spread(results: Sequence[Tensor], bias_grad: bool, x: MaybeTensor, w: MaybeTensor) -> Gradients:
    """The operator returns only the gradients that were asked for."""
    return (
        None if w is None else results[0],
        None if x is None else results[0 if w is None else 1],
        results[-1] if bias_grad else None,
    )


def resolved(layer: Convolution, settings: state.Settings) -> Convolution:
    return layer._replace(policy=state.resolve(layer.policy, settings))


def run_plan(plan: Any, tail: Tail, tensors: ForwardTensors) -> Tensor:
    # Without the guard a result could count as a view, which autograd then forbids changing in place.
    with compat.below_views():
        return plan(tensors.x, tensors.w, tensors.extras(tail))


def _plan_forward(call: Call) -> Planned | None:
    a = call.arguments
    if a.x.numel() == 0:
        return None
    plan = plan_forward(resolved(_layer_of(a), call.settings), _tail_of(a), _tensors_of(a), call.earlier)
    return Planned(lambda a: run_plan(plan, _tail_of(a), _tensors_of(a)), [plan])


def _plan_backward(call: Call) -> Planned | None:
    a = call.arguments
    if a.dy.numel() == 0:
        return None
    backward = Backward(resolved(_layer_of(a), call.settings), a.dy, a.x, a.w, a.bias_grad, call.earlier)

    def run(a: Any) -> list[Tensor]:
        with compat.below_views():
            return [result for result in backward(a.dy, a.x, a.w) if result is not None]

    return Planned(run, backward.plans)


def _empty_output(a: Any) -> Tensor:
    return a.x.new_empty_strided(a.y_shape, dense_strides(a.y_shape, a.channels_last), dtype=a.out_dtype)


def _empty_gradients(a: Any) -> list[Tensor]:
    shapes = [shape for shape, other in ((a.x_shape, a.w), (a.w_shape, a.x)) if other is not None]
    results = [a.dy.new_empty_strided(shape, dense_strides(shape, a.channels_last)) for shape in shapes]
    return [*results, a.dy.new_empty(a.dy.shape[1])] if a.bias_grad else results


FORWARD = Operator(
    _named(_FORWARD),
    _plan_forward,
    lambda call: _empty_output(call.arguments),
    ("scale", "scalar_zero_points"),
)
BACKWARD = Operator(
    _named(_BACKWARD), _plan_backward, lambda call: [t.zero_() for t in _empty_gradients(call.arguments)]
)


def run_forward(layer: Convolution, tail: Tail, *tensors: MaybeTensor) -> Tensor:
    """For plain tensors, which are those of `ForwardTensors.of`."""
    return serve(FORWARD, _flat_forward(layer, tail, tensors))


def run_backward(
    layer: Convolution, bias_grad: bool, dy: Tensor, x: MaybeTensor, w: MaybeTensor
) -> Gradients:
    """The input's gradient if given w, the weight's if given x, and the bias's if asked."""
    return _spread(serve(BACKWARD, (dy, x, w, bias_grad, *_flat_layer(layer))), bias_grad, x, w)


def forward_operator(layer: Convolution, tail: Tail, *tensors: MaybeTensor) -> Tensor:
    return torch.ops.faltung.conv.default(*_flat_forward(layer, tail, tensors))


def backward_operator(
    layer: Convolution, bias_grad: bool, dy: Tensor, x: MaybeTensor, w: MaybeTensor
) -> Gradients:
    results = torch.ops.faltung.conv_backward.default(dy, x, w, bias_grad, *_flat_layer(layer))
    return _spread(results, bias_grad, x, w)


def forward_kernel(run: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """The kernel of a function that takes `run_forward`'s arguments."""

    @hidden_from_dynamo
    def kernel(*values: Any) -> Tensor:
        a = FORWARD.arguments._make(values)
        return run(_layer_of(a), _tail_of(a), a.x, a.w, a.bias, a.scales, a.zero_points, *a.sums)

    return kernel


def backward_kernel(run: Callable[..., Gradients]) -> Callable[..., list[Tensor]]:
    @hidden_from_dynamo
    def kernel(*values: Any) -> list[Tensor]:
        a = BACKWARD.arguments._make(values)
        return [result for result in run(_layer_of(a), a.bias_grad, a.dy, a.x, a.w) if result is not None]

    return kernel


def _one_at_a_time(operator: Any, info: Any, in_dims: Any, *arguments: Any) -> tuple[Any, int]:
    """The rule for vmap."""

    def pick(value: Any, dim: Any, index: int) -> Any:
        if isinstance(dim, list | tuple):
            return [pick(*pair, index) for pair in zip(value, dim, strict=True)]
        return value if dim is None else value.select(dim, index)

    results = [operator(*pick(arguments, in_dims, index)) for index in range(info.batch_size)]
    if isinstance(results[0], Tensor):
        return torch.stack(results), 0
    return [torch.stack(parts) for parts in zip(*results, strict=True)], 0


def register(name: str, operator: Operator) -> None:
    """All kernels below autograd."""
    fake = _empty_output if operator is FORWARD else _empty_gradients

    @hidden_from_dynamo
    def kernel(*values: Any) -> Any:
        return serve(operator, values)

    for key in ("CPU", "CUDA"):
        library.impl(name, kernel, key)
    rule = functools.partial(_one_at_a_time, getattr(torch.ops.faltung, name).default)
    torch.library.register_fake(f"faltung::{name}", lambda *a: fake(operator.arguments._make(a)), lib=library)
    torch.library.register_vmap(f"faltung::{name}", rule, lib=library)
