"""The kernels that `enable` puts in the dispatcher. They run below autograd and autocast.

A repeated call builds one key, looks it up and runs the plan, so the keys are spelt out in place. On a
GPU the second call is also recorded, and `replays` serves the later ones without coming here. It takes the
settings from a key's first four entries.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from faltung.algorithms.base import quick_extras
from faltung.algorithms.stock import inside_stock, stock_kernels
from faltung.api.post_ops import Tail
from faltung.api.running import signature
from faltung.calls import replay, state
from faltung.calls.convolution import Backward, Layer, calls, plan_forward, remember
from faltung.calls.geometry import Geometry, make_geometry
from faltung.calls.layouts import stock_is_channels_last
from faltung.calls.state import Flags, followed_flags
from faltung.compat import hidden_from_dynamo
from faltung.devices import describe
from faltung.dtypes import FLOATS
from faltung.errors import NoCandidateError
from faltung.policy import ALGORITHMS, Policy
from faltung.problem import ALIGNMENT, PASSES, TensorSpec
from faltung.recording import epoch

_Ints = Sequence[int]
_is_tracing = torch._C._is_tracing
_cudnn_enabled = torch._C._get_cudnn_enabled
_mkldnn_enabled = torch._C._get_mkldnn_enabled


def _cpu_backend_switches() -> tuple[bool, int]:
    """With the tensors, they decide which backend PyTorch would take, and so the results' strides."""
    return _mkldnn_enabled(), torch.get_num_threads()


@functools.cache
def _stock_kernel(name: str, on_gpu: bool) -> Callable[..., Any]:
    key = "CUDA" if on_gpu else "CPU"
    keyset = torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, key))
    return functools.partial(stock_kernels()[key][name].call_boxed, keyset)


def _call_stock(name: str, first: Tensor, *rest: Any) -> Any:
    return _stock_kernel(name, first.is_cuda)(first, *rest)


def _stock(name: str, *arguments: Any) -> Any:
    with inside_stock:
        return _call_stock(name, *arguments)


def _broken_demands(policy: Policy, on_gpu: bool) -> list[str]:
    """The fields of a policy that PyTorch's own kernel isn't known to keep."""
    kept = {
        "workspace_limit": policy.limit is None,
        "deterministic": not (policy.deterministic and on_gpu),
        "batch_invariant": not policy.batch_invariant,
        "allow": policy.allow is None or "torch" in policy.allow,
        "deny": all(entry.partition(":")[0] in set(ALGORITHMS) - {"torch"} for entry in policy.deny),
        "require": set(policy.require) <= (set() if on_gpu else {"deterministic"}),
        "force": all(policy.forced(name) in (None, "torch") for name in PASSES),
    }
    return [f"{name}={getattr(policy, name)!r}" for name, is_kept in kept.items() if not is_kept]


def _leave_to_stock(run: Callable[[], Any], policy: Policy, x: Tensor, w: Tensor, is_valid: bool) -> Any:
    """For calls that Faltung has no algorithm for. PyTorch gets the first word on those that seem invalid."""
    broken = _broken_demands(policy, x.is_cuda) if x.numel() else []
    if not broken:
        return run()
    if not is_valid:
        run()
    raise NoCandidateError(
        f"Faltung has no algorithm for this convolution of {x.dtype} {tuple(x.shape)} with {w.dtype} "
        f"{tuple(w.shape)}, and PyTorch's own may break the policy's {', '.join(broken)}"
    )


def _valid_geometry(x: Tensor, w: Tensor, other: Tensor | None, arguments: Sequence[Any]) -> Geometry | None:
    stride, padding, dilation, transposed, output_padding, groups = arguments
    alike = all(t is None or (t.dtype, t.device) == (x.dtype, x.device) for t in (w, other))
    if not alike or any(entry < 0 for entry in padding):
        return None
    try:
        return make_geometry(x.shape, w.shape, stride, padding, dilation, groups, transposed, output_padding)
    except ValueError:
        return None


def _stock_layer(geometry: Geometry, x: Tensor, w: Tensor, policy: Policy) -> Layer:
    channels_last = stock_is_channels_last(geometry, TensorSpec.of(x), TensorSpec.of(w), describe(x.device))
    return Layer(geometry, channels_last, policy)


@hidden_from_dynamo
def convolution(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None,
    stride: _Ints,
    padding: _Ints,
    dilation: _Ints,
    transposed: bool,
    output_padding: _Ints,
    groups: int,
    flags: Flags | None = None,
) -> Tensor:
    enabled = state.active
    if enabled is None or _is_tracing():
        # On to `_convolution`, which is what the TorchScript tracer records.
        return _call_stock(
            "convolution", x, w, bias, stride, padding, dilation, transposed, output_padding, groups
        )
    dtype, device = x.dtype, x.get_device()
    flags = flags or followed_flags(dtype)
    # fmt: off
    key = (
        epoch.value, enabled, flags, _cpu_backend_switches() if device < 0 else _cudnn_enabled(),
        x.shape, x.stride(), dtype, device, x.data_ptr() % ALIGNMENT,
        w.shape, w.stride(), w.dtype, w.get_device(), w.data_ptr() % ALIGNMENT,
        None if bias is None else signature(bias),
        *stride, None, *padding, None, *dilation, None, *output_padding, transposed, groups,
    )
    # fmt: on
    plan = calls.get(key)
    if plan is None or plan.provisional:
        arguments = (stride, padding, dilation, transposed, output_padding, groups)
        policy = state.resolve(enabled.policy, flags)
        geometry = _valid_geometry(x, w, bias, arguments)
        if geometry is not None and bias is not None and bias.shape != geometry.y_shape[1:2]:
            geometry = None
        if geometry is None or dtype not in FLOATS or x.numel() == 0:
            run = functools.partial(_stock, "convolution", x, w, bias, *arguments)
            return _leave_to_stock(run, policy, x, w, geometry is not None)
        layer = _stock_layer(geometry, x, w, policy)
        replay.expect(key, x.device)
        plan = remember(key, plan_forward(layer, Tail(dtype), (x, w, bias), torch.is_grad_enabled()))
    elif replay.awaited and key in replay.awaited:
        arguments = (stride, padding, dilation, transposed, output_padding, groups)
        replay.record_forward(key, plan, (x, w, bias), arguments)
    if bias is None:
        return plan(x, w)
    return plan(x, w, quick_extras(bias.contiguous(), None, None))


@hidden_from_dynamo
def convolution_with_flags(*arguments: Any) -> Tensor:
    """`aten::_convolution`, which traced TorchScript calls with the flags from the time of tracing."""
    if state.active is None or inside_stock:
        return _stock("_convolution", *arguments)
    _, traced_deterministic, _, traced_tf32 = arguments[9:]
    deterministic, tf32 = followed_flags(arguments[0].dtype)
    flags = (deterministic or traced_deterministic, tf32 and traced_tf32)
    return convolution(*arguments[:9], flags)  # type: ignore[call-arg]


@hidden_from_dynamo
def convolution_backward(dy: Tensor, x: Tensor, w: Tensor, *rest: Any) -> tuple[Tensor | None, ...]:
    enabled = state.active
    if enabled is None:
        return _stock("convolution_backward", dy, x, w, *rest)
    _, stride, padding, dilation, transposed, output_padding, groups, wanted = rest
    dtype, device = x.dtype, x.get_device()
    flags = followed_flags(dtype)
    # fmt: off
    key = (
        epoch.value, enabled, flags, _cpu_backend_switches() if device < 0 else _cudnn_enabled(),
        dy.shape, dy.stride(), dy.dtype, dy.get_device(), dy.data_ptr() % ALIGNMENT,
        x.shape, x.stride(), dtype, device, x.data_ptr() % ALIGNMENT,
        w.shape, w.stride(), w.dtype, w.get_device(), w.data_ptr() % ALIGNMENT,
        *stride, None, *padding, None, *dilation, None, *output_padding, transposed, groups, *wanted,
    )
    # fmt: on
    backward = calls.get(key)
    if backward is None or backward.provisional:
        policy = state.resolve(enabled.policy, flags)
        geometry = _valid_geometry(x, w, dy, rest[1:-1])
        if geometry is not None and dy.shape != geometry.y_shape:
            geometry = None
        if geometry is None or dtype not in FLOATS or x.numel() == 0:
            run = functools.partial(_stock, "convolution_backward", dy, x, w, *rest)
            return _leave_to_stock(run, policy, x, w, geometry is not None)
        layer = _stock_layer(geometry, x, w, policy)
        operands = x if wanted[1] else None, w if wanted[0] else None
        replay.expect(key, x.device)
        backward = remember(key, Backward(layer, dy, *operands, wanted[2]))
    elif replay.awaited and key in replay.awaited:
        replay.record(key, backward, (dy, x, w), rest[1:])
    return backward(dy, x, w)


def register(library: torch.library.Library) -> None:
    stock_kernels()  # they can't be had once overridden
    for key in ("CPU", "CUDA"):
        library.impl("convolution", convolution, key)
        library.impl("_convolution", convolution_with_flags, key)
        library.impl("convolution_backward", convolution_backward, key)
