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
from faltung.calls.geometry import Geometry, make_geometry, output_size, per_axis
from faltung.calls.layouts import stock_layout_of
from faltung.calls.serving import serve
from faltung.calls.stepping_aside import broken_demands, refusal
from faltung.compat import hidden_from_dynamo
from faltung.dtypes import FLOATS
from faltung.hooks import inductor
from faltung.hooks.callers import by_caller
from faltung.hooks.nearby import handed_to_stock
from faltung.policy import Policy
from faltung.problem import Ints

_AMPLE = 2**62  # a size that no kernel or padding is too large for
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
        settings = settings._replace(
            deterministic=settings.deterministic or arguments.deterministic,
            tf32=settings.tf32 and arguments.tf32,
            library=settings.library and arguments.cudnn_enabled,
        )
        inductor.warn_of_unwatched_graphs()  # their forward passes arrive here
    return state.resolve(None, settings)


@functools.lru_cache(maxsize=1024)
def _sizeless_geometry(channels: int, w_shape: Ints, *settings: Any) -> tuple[Geometry, list[Any]] | None:
    """A layer that is valid at some size, and all but the size of each axis's arguments of `output_size`."""
    stride, padding, dilation, groups, transposed, added = settings
    x_shape = (1, channels, *[_AMPLE] * (len(w_shape) - 2))
    try:
        g = make_geometry(x_shape, w_shape, stride, padding, dilation, groups, transposed, added)
    except ValueError:
        return None
    axes = zip(
        w_shape[2:], g.dilation, g.stride, g.padding, per_axis("", added, len(g.stride), 0), strict=True
    )
    axes_settings = [((k - 1) * d + 1, s, 2 * p, transposed, more) for k, d, s, p, more in axes]
    return None if min(g.padding) < 0 else (g, axes_settings)


def _valid_geometry(a: Any) -> Geometry | None:
    x, w, is_backward = a.x, a.w, hasattr(a, "dy")
    other, x_shape = a.dy if is_backward else a.bias, tuple(x.shape)
    if (
        len(x_shape) != w.dim()
        or len(x_shape) < 3
        or 0 in x_shape[1:]
        or (w.dtype, w.device) != (x.dtype, x.device)
    ):
        return None
    settings = (
        tuple(a.stride),
        tuple(a.padding),
        tuple(a.dilation),
        a.groups,
        a.transposed,
        tuple(a.output_padding),
    )
    if (found := _sizeless_geometry(x_shape[1], tuple(w.shape), *settings)) is None:
        return None
    g, axes = found
    y_shape = (x_shape[0], g.y_shape[1], *[output_size(x_shape[2 + i], *axis) for i, axis in enumerate(axes)])
    expected = (y_shape if is_backward else y_shape[1:2], x.dtype, x.device)
    if min(y_shape[2:]) < 1 or (other is not None and (other.shape, other.dtype, other.device) != expected):
        return None
    return Geometry(
        x_shape, g.w_shape, y_shape, g.stride, g.padding, g.dilation, g.groups, g.transposed, False
    )


def _layer(call: Call, channels_last: bool) -> Convolution | None:
    """None for a call that Faltung has no algorithm for, or that came just as another thread disabled it."""
    x, geometry = call.arguments.x, _valid_geometry(call.arguments)
    if geometry is None or x.dtype not in FLOATS or x.numel() == 0 or not call.settings.enabled:
        return None
    channels_last = channels_last or stock_layout_of(geometry, x, call.arguments.w)
    return Convolution(geometry, channels_last, _policy(call))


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


def _plan_forward(call: Call, channels_last: bool = False) -> Planned | None:
    if (layer := _layer(call, channels_last)) is None:
        return None
    a = call.arguments
    plan = plan_forward(layer, Tail(a.x.dtype), ForwardTensors(a.x, a.w, a.bias), call.earlier)

    def run(a: Any) -> Tensor:
        return plan(a.x, a.w, NO_EXTRAS if a.bias is None else quick_extras(a.bias.contiguous(), None, None))

    return Planned(run, [plan], None if channels_last else handed_to_stock([plan]))


def _plan_backward(call: Call, channels_last: bool = False) -> Planned | None:
    if (layer := _layer(call, channels_last)) is None:
        return None
    a = call.arguments
    wants_x, wants_w, wants_bias = a.wanted
    backward = Backward(
        layer, a.dy, a.x if wants_w else None, a.w if wants_x else None, wants_bias, call.earlier
    )
    nearby = None if channels_last else handed_to_stock(backward.plans)
    return Planned(lambda a: backward(a.dy, a.x, a.w), backward.plans, nearby)


OPERATORS = {
    name: Operator(
        NamedTuple("Arguments", fields),
        plan,
        functools.partial(_leave_to_stock, name),
        activations=activations,
    )
    for name, fields, plan, activations in (
        ("convolution", _FORWARD, _plan_forward, 1),
        ("_convolution", _FORWARD + _FLAGS, _plan_forward, 1),
        ("convolution_backward", _BACKWARD, _plan_backward, 2),
    )
}

# Not `_convolution`, which is how TorchScript's and C++ graphs arrive.
_BY_CALLER = {
    name: by_caller(OPERATORS[name], functools.partial(plan, channels_last=True))
    for name, plan in (("convolution", _plan_forward), ("convolution_backward", _plan_backward))
}


def _stays_channels_last(a: Any) -> bool:
    """Whether cuDNN's results would be channels-last, so that native code may replay it for any caller."""
    x = a.x
    has_cudnns_layout = x.is_cuda and (x.dim() == 4 or (x.dim() == 5 and a.groups == 1))
    return has_cudnns_layout and x.dtype != torch.float64 and x.shape[1] > x.stride(1) == 1 < x.stride(-1)


def _override(name: str) -> Callable[..., Any]:
    operator, pick, is_outermost = OPERATORS[name], _BY_CALLER.get(name), name == "convolution"

    @hidden_from_dynamo
    def override(*values: Any) -> Any:
        if is_outermost and compat.is_tracing():
            # On to `_convolution`, which is what the TorchScript tracer records.
            return stock_kernel(name, values[0].is_cuda)(*values)
        if (policy := state.active.policy) is None or inside_stock.depth:
            return _stock(name, values)
        if policy.channels_last and pick and not _stays_channels_last(operator.arguments._make(values)):
            return serve(pick(), values)
        return serve(operator, values)

    return override


def register(library: torch.library.Library) -> None:
    stock_kernels()  # they can't be had once overridden
    for name, operator in OPERATORS.items():
        for key in ("CPU", "CUDA"):
            library.impl(name, _override(name), key)
        replay.replayer.cover(f"aten::{name}", operator)
    inductor.install()
