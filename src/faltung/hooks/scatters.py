"""Under `enable`, in deterministic mode, replace the GPU kernels of the operators in `scatters`."""

import functools
from collections import namedtuple
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from faltung import compat
from faltung.calls import replay
from faltung.calls.call import Call, Operator, Planned
from faltung.calls.serving import serve
from faltung.compat import hidden_from_dynamo
from faltung.devices import describe
from faltung.hooks import decompositions
from faltung.hooks.pooling import is_deterministic
from faltung.scatters import planning
from faltung.scatters.aten import SCATTERS
from faltung.scatters.nll_loss import UNREDUCED

_CUDNN_SAMPLING = "cudnn_grid_sampler_backward"
# By operator and by whether it is for a GPU. Each has its dispatch keys.
_stock_kernels: dict[tuple[str, bool], tuple[Any, Any]] = {}


def _stock(name: str, values: Sequence[Any]) -> Any:
    kernel, keys = _stock_kernels[name, values[0].is_cuda]
    return kernel.call_boxed(keys, *values)


def _plan(name: str, call: Call) -> Planned | None:
    """Where it declines, PyTorch's kernel raises under PyTorch's switch, and runs without it."""
    first = call.arguments[0]
    try:
        if job := SCATTERS[name].read(call.arguments):
            return planning.plan_job(job, describe(first.device))
        reason = f"it has no kernel for these arguments of {first.dtype}"
    except planning.CannotServe as error:
        reason = str(error)
    compat.warn_once(f"Faltung can't make {name} repeat: {reason}", "it is left to PyTorch")
    return None


def _leave_to_stock(name: str, call: Call) -> Any:
    return _stock(name, call.arguments)


OPERATORS = {
    name: Operator(
        namedtuple("Arguments", scatter.fields),
        functools.partial(_plan, name),
        functools.partial(_leave_to_stock, name),
    )
    for name, scatter in SCATTERS.items()
}


def _override(name: str) -> Callable[..., Any]:
    operator = OPERATORS[name]
    fields = operator.arguments._fields
    reduction = fields.index("reduction") if "reduction" in fields else None

    @hidden_from_dynamo
    def override(*values: Any) -> Any:
        if not is_deterministic() or (reduction and values[reduction] == UNREDUCED):
            return _stock(name, values)
        # The dispatcher leaves out trailing arguments that have their default, which here is None.
        return serve(operator, values + (None,) * (len(fields) - len(values)))

    return override


@hidden_from_dynamo
def _cudnn_sampling_gradients(x: Tensor, grid: Tensor, dy: Tensor) -> Any:
    """`grid_sample` goes to cuDNN for bilinear images with zero padding and aligned corners."""
    if not is_deterministic():
        return _stock(_CUDNN_SAMPLING, (x, grid, dy))
    return torch.ops.aten.grid_sampler_2d_backward(dy, x, grid, 0, 0, True, [True, True])


def register(library: torch.library.Library, key: str = "CUDA") -> None:
    """Add the overrides to an aten IMPL library. PyTorch's CPU kernels stay as they are."""
    if key == "CUDA" and not torch.backends.cuda.is_built():
        return
    keys = compat.DispatchKeySet(getattr(compat.DispatchKey, key))
    overrides = {name: _override(name) for name in OPERATORS}
    if key == "CUDA":
        overrides[_CUDNN_SAMPLING] = _cudnn_sampling_gradients
    for name, override in overrides.items():
        _stock_kernels[name, key == "CUDA"] = torch.library.get_kernel(f"aten::{name}", key), keys
        library.impl(name, override, key)
        if name in OPERATORS and key == replay.replayer.dispatch_key:
            replay.replayer.cover(f"aten::{name}", OPERATORS[name])
    decompositions.install()
