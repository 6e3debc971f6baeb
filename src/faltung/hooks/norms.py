"""The kernels that `enable(norms=True)` puts in the dispatcher for group, instance and batch norm."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from faltung import compat, recording
from faltung.api.autograd import are_plain
from faltung.calls import replay, state
from faltung.calls.call import Call, Planned
from faltung.calls.serving import serve
from faltung.compat import hidden_from_dynamo
from faltung.devices import describe
from faltung.dtypes import HALVES
from faltung.hooks.callers import by_caller, is_eager
from faltung.launch.kernel import triton_unavailable
from faltung.norms import aten, autograd, planning
from faltung.norms.jobs import Job
from faltung.problem import TensorSpec
from faltung.selection.failures import is_capturing

# By operator and by whether it is for a GPU. Each has its dispatch keys.
_stock_kernels: dict[tuple[str, bool], tuple[Any, Any]] = {}


def _stock(name: str, values: Sequence[Any]) -> Any:
    """Whatever the policy is by now, cuDNN's backward never follows Faltung's forward."""
    if name == "cudnn_batch_norm_backward" and aten.is_own_reserve(values[-1]):
        x, dy, *statistics, eps, _ = values
        name, values = "native_batch_norm_backward", (dy, x, *statistics, True, eps, [True] * 3)
    kernel, keys = _stock_kernels[name, values[0].is_cuda]
    return kernel.call_boxed(keys, *values)


def _job(name: str, call: Call) -> Job | None:
    is_wanted = planning.is_wanted(call.arguments.x, call.settings.enabled.policy)
    return aten.NORMS[name].read(call.arguments) if is_wanted else None


def _plan_stock(name: str, a: Any) -> Planned | None:
    """So that native code can make a small call without Python. A first run shows its results' layouts."""
    if is_capturing(describe(a.x.device)) or ("reserve" in a._fields and aten.is_own_reserve(a.reserve)):
        return None
    running = {field: value for field, value in a._asdict().items() if field.startswith("running_")}
    spared = a._replace(**{field: value.clone() for field, value in running.items() if value is not None})
    specs = [None if result is None else TensorSpec.of(result) for result in _stock(name, spared)]
    kernel, _ = _stock_kernels[name, a.x.is_cuda]

    def run(a: Any) -> Any:
        tape = recording.thread.tape
        return tape.call(kernel, a, specs) if tape else _stock(name, a)

    return Planned(run)


def _plan(name: str, call: Call, channels_last: bool = False) -> Planned | None:
    if job := _job(name, call):
        return planning.plan_job(job, call, channels_last)
    x = call.arguments.x
    planning.note_lapse(
        call.settings.enabled.policy, x, f"Faltung has no kernels for this {name} of {x.dtype}"
    )
    return _plan_stock(name, call.arguments) if planning.is_small(x) else None


def _leave_to_stock(name: str, call: Call) -> Any:
    a = call.arguments
    if name == "cudnn_batch_norm" and a.training and _has_kernels(a.x.device) and _job(name, call):
        # The kernels may be ready when a checkpoint repeats this call, and it must then save the same shapes.
        reserve = a.x.new_empty(aten.OWN_RESERVE.shape, dtype=aten.OWN_RESERVE.dtype)
        return *_stock("native_batch_norm", a), reserve
    return _stock(name, a)


OPERATORS = {
    name: planning.operator_of(
        norm.fields, functools.partial(_plan, name), functools.partial(_leave_to_stock, name)
    )
    for name, norm in aten.NORMS.items()
}


def _is_on() -> bool:
    return (policy := state.active.policy) is not None and policy.norms


def _override(name: str) -> Callable[..., Any]:
    operator = OPERATORS[name]
    pick = by_caller(operator, functools.partial(_plan, name, channels_last=True))

    @hidden_from_dynamo
    def override(*values: Any) -> Any:
        if (policy := state.active.policy) is None or not policy.norms:
            return _stock(name, values)
        return serve(pick() if policy.channels_last else operator, values)

    return override


@functools.cache
def _has_kernels(device: torch.device) -> bool:
    return triton_unavailable(describe(device)) is None


def _reads_in_place(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> bool:
    """It doesn't ask whether the kernels are ready, as a checkpoint's two runs must save the same tensors."""
    return (
        are_plain((x, weight, bias))  # first, since a traced tensor's sizes may be symbols
        and x.dtype in HALVES
        and planning.is_wanted(x, state.active.policy)
        and not compat.in_dual_level()
        and (weight is not None or bias is None)
        and aten.are_parameters(x, weight, bias)
        and _has_kernels(x.device)
    )


def _wants_channels_last() -> bool:
    return (policy := state.active.policy) is not None and policy.channels_last and is_eager()


def _group_norm(
    x: Tensor,
    groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *_: bool,
) -> Tensor | None:
    """The dispatcher leaves out trailing arguments that have their defaults."""
    if _reads_in_place(x, weight, bias) and groups > 0 and x.shape[1] % groups == 0:
        return autograd.group_norm(x, weight, bias, groups, eps, torch.float32, _wants_channels_last())
    return None


def _instance_norm(x: Tensor, weight: Tensor | None, bias: Tensor | None, *rest: Any) -> Tensor | None:
    running_mean, running_var, uses_own_statistics, _, eps, _ = rest
    if (
        uses_own_statistics
        and running_mean is None
        and running_var is None
        and _reads_in_place(x, weight, bias)
    ):
        return autograd.group_norm(x, weight, bias, x.shape[1], eps, x.dtype, _wants_channels_last())
    return None


def _autocast_override(name: str, attempt: Callable[..., Tensor | None], key: str) -> Callable[..., Tensor]:
    """A kernel at autograd's key or the device's would stop `torch.export` from decomposing the operator."""
    operator = getattr(torch.ops.aten, name).default
    casts = operator.has_kernel_for_dispatch_key(getattr(compat.DispatchKey, key))
    stock = torch.library.get_kernel(operator, key) if casts else None

    @hidden_from_dynamo
    def override(keys: Any, *values: Any) -> Tensor:
        if _is_on() and (y := attempt(*values)) is not None:
            return y
        if stock is not None:
            return stock.call_boxed(keys, *values)
        with compat.no_autocast():
            return operator(*values)

    return override


def register(library: torch.library.Library, key: str = "CUDA") -> None:
    """Add the overrides to an aten IMPL library. PyTorch's CPU kernels stay as they are."""
    if key == "CUDA" and not torch.backends.cuda.is_built():
        return
    keys = compat.DispatchKeySet(getattr(compat.DispatchKey, key))
    for name, operator in OPERATORS.items():
        _stock_kernels[name, key == "CUDA"] = torch.library.get_kernel(f"aten::{name}", key), keys
        library.impl(name, _override(name), key)
        if key == replay.replayer.dispatch_key:
            replay.replayer.cover(f"aten::{name}", operator)
    attempts: dict[str, Callable[..., Any]] = {"group_norm": _group_norm, "instance_norm": _instance_norm}
    for name, attempt in attempts.items():
        library.impl(
            name, _autocast_override(name, attempt, f"Autocast{key}"), f"Autocast{key}", with_keyset=True
        )
