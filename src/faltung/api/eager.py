"""An eager `conv` is known by its arguments as they were given, so a repeated one is not checked again."""

from typing import Any

from torch import Tensor

from faltung import compat
from faltung.api.arguments import Arguments, autocast, prepare
from faltung.api.autograd import are_plain, convolve, may_differentiate
from faltung.api.packed import plan_conv
from faltung.api.post_ops import Sum
from faltung.calls import replay
from faltung.calls.call import Call, Operator, Planned
from faltung.calls.convolution import ForwardTensors
from faltung.calls.serving import serve
from faltung.compat import hidden_from_dynamo


def _tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, (list, tuple)):
        return [tensor for item in value if type(item) is not int for tensor in _tensors_in(item)]
    return [value] if isinstance(value, Tensor) else [value.tensor] if isinstance(value, Sum) else []


def _unplanned(arguments: Arguments) -> Tensor:
    layer, tail, tensors = prepare(arguments)
    return convolve(layer, tail, *tensors)


def _plan(call: Call) -> Planned | None:
    layer, tail, flat = prepare(call.arguments)
    # The key can't stand for tensors that need converting, nor for a number held in a tensor.
    given, used = _tensors_in(call.arguments), [tensor for tensor in flat if tensor is not None]
    if sorted(map(id, given)) != sorted(map(id, used)) or call.arguments.x.numel() == 0:
        return None
    tensors = ForwardTensors.of(flat)
    run_plan, plan = plan_conv(layer, tail, tensors, call)
    has_scales, has_zero_points = tensors.scales is not None, tensors.zero_points is not None
    is_scaled = tail.scale != 1

    def run(a: Any) -> Tensor:
        scales, zero_points = (
            a.scale if has_scales else None,
            a.weight_zero_point if has_zero_points else None,
        )
        sums = [post_op.tensor for post_op in a.post_ops if isinstance(post_op, Sum)]
        tensors = ForwardTensors(a.x, a.w, a.bias, scales, zero_points, sums)
        return run_plan(tail._replace(scale=a.scale) if is_scaled else tail, tensors)

    return Planned(run, [plan])


_CONV = Operator(Arguments, _plan, lambda call: _unplanned(call.arguments), ["scale"], screened=True)


@hidden_from_dynamo
def conv_eagerly(values: tuple[Any, ...]) -> Tensor:
    """The values are those of `Arguments`."""
    if compat.lacking("torch"):
        return _unplanned(Arguments(*values))
    if compat.any_autocast():
        x, w, bias, *rest = values
        values = (*autocast(x, w, bias), *rest)
    if (y := replay.replayer.replay(_CONV.native, values)) is not None:
        return y
    arguments, tensors = Arguments(*values), _tensors_in(values)
    if isinstance(arguments.x, Tensor) and are_plain(tensors) and not may_differentiate(tensors):
        return serve(_CONV, values)
    return _unplanned(arguments)
