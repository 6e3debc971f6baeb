"""The kernels that `enable` puts in the dispatcher for group, instance and batch norm."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from faltung import compat, recording
from faltung.calls import replay, state
from faltung.calls.call import Call, Planned
from faltung.calls.serving import serve
from faltung.compat import hidden_from_dynamo
from faltung.devices import describe
from faltung.hooks import composite_norms
from faltung.hooks.callers import by_caller
from faltung.norms import aten, planning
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
    is_wanted = planning.is_wanted(call.arguments.x, call.settings.enabled.policy, name)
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
    return _plan_stock(name, call.arguments) if planning.is_small(x, name) else None


def _leave_to_stock(name: str, call: Call) -> Any:
    a = call.arguments
    if name == "cudnn_batch_norm" and a.training and planning.has_kernels(a.x.device) and _job(name, call):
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


def _may_change_layout(name: str, values: Sequence[Any]) -> bool:
    """Under `channels_last`. Batch norm's results have x's layout already, but for some of its gradients."""
    if name == "native_batch_norm_backward":
        a = OPERATORS[name].arguments._make(values)
        return not (a.training and a.x.dim() > 3)
    return "group" in name


def _override(name: str) -> Callable[..., Any]:
    operator = OPERATORS[name]
    pick = by_caller(operator, functools.partial(_plan, name, channels_last=True))

    @hidden_from_dynamo
    def override(*values: Any) -> Any:
        if (policy := state.active.policy) is None or not policy.norms:
            return _stock(name, values)
        return serve(
            pick() if policy.channels_last and _may_change_layout(name, values) else operator, values
        )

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
    composite_norms.register(library, key)
