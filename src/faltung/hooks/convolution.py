"""The kernels that `enable` puts in the dispatcher for convolutions. They run below autograd and autocast."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from faltung import compat
from faltung.algorithms.base import NO_EXTRAS, quick_extras
from faltung.algorithms.stock import inside_stock, stock_kernel, stock_kernels
from faltung.calls import replay, state
from faltung.calls.call import Call, Operator, Planned
from faltung.calls.convolution import Backward, Convolution, ForwardTensors, Tail, plan_forward
from faltung.calls.geometry import Geometry, make_geometry
from faltung.calls.layouts import stock_layout_of
from faltung.calls.serving import serve
from faltung.calls.stepping_aside import broken_demands, refusal
from faltung.compat import hidden_from_dynamo
from faltung.dtypes import FLOATS
from faltung.policy import Policy

_GEOMETRY = [
    ("stride", Sequence[int]),
    ("padding", Sequence[int]),
    ("dilation", Sequence[int]),
    ("transposed", bool),
    ("output_padding", Sequence[int]),
    ("groups", int),
]
_FORWARD = [("x", Tensor), ("w", Tensor), ("bias", Tensor | None), *_GEOMETRY]
# Traced TorchScript passes the flags from the time of tracing.
_FLAGS = [(name, bool) for name in ("benchmark", "deterministic", "cudnn_enabled", "tf32")]
_BACKWARD = [
    *((name, Tensor) for name in ("dy", "x", "w")),
    ("bias_sizes", Sequence[int] | None),
    *_GEOMETRY,
    ("wanted", Sequence[bool]),
]


def _stock(name: str, values: Sequence[Any]) -> Any:
    with inside_stock:
        return stock_kernel(name, values[0].is_cuda)(*values)


def _policy(call: Call) -> Policy:
    settings, arguments = call.settings, call.arguments
    if hasattr(arguments, "tf32"):
        deterministic, tf32 = (
            settings.deterministic or arguments.deterministic,
            settings.tf32 and arguments.tf32,
        )
        settings = settings._replace(deterministic=deterministic, tf32=tf32)
    return state.resolve(None, settings)


def _valid_geometry(arguments: Any) -> Geometry | None:
    a, x = arguments, arguments.x
    other = a.dy if hasattr(a, "dy") else a.bias
    kind = x.dtype, x.device
    if min(a.padding, default=0) < 0 or any(
        t is not None and (t.dtype, t.device) != kind for t in (a.w, other)
    ):
        return None
    try:
        geometry = make_geometry(
            x.shape, a.w.shape, a.stride, a.padding, a.dilation, a.groups, a.transposed, a.output_padding
        )
    except ValueError:
        return None
    shape = geometry.y_shape if hasattr(a, "dy") else geometry.y_shape[1:2]
    return geometry if other is None or other.shape == shape else None


def _layer(call: Call) -> Convolution | None:
    """None for a call that Faltung has no algorithm for, or that came just as another thread disabled it."""
    x, geometry = call.arguments.x, _valid_geometry(call.arguments)
    if geometry is None or x.dtype not in FLOATS or x.numel() == 0 or not call.settings.enabled:
        return None
    return Convolution(geometry, stock_layout_of(geometry, x, call.arguments.w), _policy(call))


def _leave_to_stock(name: str, call: Call) -> Any:
    """PyTorch gets the first word on a call that seems invalid."""
    x, w = call.arguments.x, call.arguments.w
    broken = broken_demands(_policy(call), x.is_cuda) if x.numel() and call.settings.enabled else []
    if not broken:
        return _stock(name, call.arguments)
    if _valid_geometry(call.arguments) is None:
        _stock(name, call.arguments)
    operands = f"{x.dtype} {tuple(x.shape)} with {w.dtype} {tuple(w.shape)}"
    raise refusal(f"Faltung has no algorithm for this convolution of {operands}", broken)


def _plan_forward(call: Call) -> Planned | None:
    if (layer := _layer(call)) is None:
        return None
    a = call.arguments
    plan = plan_forward(layer, Tail(a.x.dtype), ForwardTensors(a.x, a.w, a.bias), call.earlier)

    def run(a: Any) -> Tensor:
        return plan(a.x, a.w, NO_EXTRAS if a.bias is None else quick_extras(a.bias.contiguous(), None, None))

    return Planned(run, [plan])


def _plan_backward(call: Call) -> Planned | None:
    if (layer := _layer(call)) is None:
        return None
    a = call.arguments
    wants_x, wants_w, wants_bias = a.wanted
    backward = Backward(
        layer, a.dy, a.x if wants_w else None, a.w if wants_x else None, wants_bias, call.earlier
    )
    return Planned(lambda a: backward(a.dy, a.x, a.w), backward.plans)


OPERATORS = {
    name: Operator(NamedTuple("Arguments", fields), plan, functools.partial(_leave_to_stock, name))
    for name, fields, plan in (
        ("convolution", _FORWARD, _plan_forward),
        ("_convolution", _FORWARD + _FLAGS, _plan_forward),
        ("convolution_backward", _BACKWARD, _plan_backward),
    )
}


def _override(name: str) -> Callable[..., Any]:
    operator, is_outermost = OPERATORS[name], name == "convolution"

    @hidden_from_dynamo
    def override(*values: Any) -> Any:
        if is_outermost and compat.is_tracing():
            # On to `_convolution`, which is what the TorchScript tracer records.
            return stock_kernel(name, values[0].is_cuda)(*values)
        if not state.active or inside_stock.depth:
            return _stock(name, values)
        return serve(operator, values)

    return override


def register(library: torch.library.Library) -> None:
    stock_kernels()  # they can't be had once overridden
    for name, operator in OPERATORS.items():
        for key in ("CPU", "CUDA"):
            library.impl(name, _override(name), key)
        replay.replayer.cover(f"aten::{name}", operator)
