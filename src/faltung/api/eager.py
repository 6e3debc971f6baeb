"""A repeated eager `conv` is one look-up: arguments that were checked and planned once are known by a key."""

import functools
import operator
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_any

from faltung.api.arguments import autocast, prepare
from faltung.api.autograd import are_plain, convolve, may_differentiate, record_forward
from faltung.api.post_ops import Sum, Tail
from faltung.api.running import resolved, run_plan, signature
from faltung.calls import state
from faltung.calls.convolution import Layer, calls, plan_forward, remember
from faltung.compat import hidden_from_dynamo
from faltung.policy import Policy
from faltung.selection import Plan

_any_autocast = torch._C._is_any_autocast_enabled


class _Known(NamedTuple):
    plan: Plan
    layer: Layer
    tail: Tail
    is_differentiable: bool

    @property
    def provisional(self) -> bool:
        return self.plan.provisional


def _key_and_tensors(
    operands: Sequence[Any], geometry: Sequence[Any], epilogue: Sequence[Any], policy: Policy | None
) -> tuple[Hashable, list[Any]]:
    """The key is None for tensors that must go through the dispatcher."""
    scale, post_ops, out_dtype, input_zero, weight_zero, output_zero = epilogue
    tensors = [*operands, None, None]
    if scale is not None and isinstance(scale, Tensor):
        tensors[3], scale = scale, None
    if type(weight_zero) is not int and isinstance(weight_zero, Tensor):
        tensors[4], weight_zero = weight_zero, None
    steps: list[Any] = []
    for post_op in post_ops:
        if isinstance(post_op, Sum):
            tensors.append(post_op.tensor)
            steps.append(post_op.scale)
        else:
            steps.append((post_op.name, post_op.alpha))
    if not are_plain(tensors):
        return None, tensors
    if list in map(type, geometry):
        geometry = tuple([tuple(value) if type(value) is list else value for value in geometry])
    flags = state.followed_flags(operands[0].dtype)
    values = (geometry, scale, out_dtype, input_zero, weight_zero, output_zero, *steps)
    return (values, policy or state.active, flags, *map(signature, tensors)), tensors


@hidden_from_dynamo
def conv_eagerly(
    x: Tensor, w: Tensor, bias: Any, geometry: Sequence[Any], epilogue: Sequence[Any], policy: Policy | None
) -> Tensor:
    try:
        if _any_autocast():
            x, w, bias = autocast(x, w, bias)
        key, given = _key_and_tensors((x, w, bias), geometry, epilogue, policy)
        known = calls.get(key)
    except (AttributeError, RuntimeError, TypeError):  # unhashable, or wrong in a way that `prepare` names
        key, given, known = None, [], None
    training = may_differentiate(given)
    if known is None or known.provisional or (training and not known.is_differentiable):
        layer, tail, tensors = prepare(x, w, bias, geometry, epilogue, policy)
        # The key can't stand for tensors that need converting, nor for a number held in a tensor.
        is_direct = key is not None and all(map(operator.is_, tensors, given))
        if not is_direct or x.numel() == 0 or tree_any(torch.is_tensor, key):
            return convolve(layer, tail, *tensors)
        plan = plan_forward(resolved(layer), tail, tensors, training)
        known = remember(
            key, _Known(plan, layer, tail, x.is_floating_point() and tail.out_dtype.is_floating_point)
        )
    plan, layer, tail, _ = known
    if training:
        return record_forward(functools.partial(run_plan, plan), layer, tail, *given)
    return run_plan(plan, layer, tail, *given)
