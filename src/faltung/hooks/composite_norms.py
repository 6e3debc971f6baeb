"""Catch group and instance norm before PyTorch copies their input, which happens above the device's kernels.

Autocast makes a float32 copy for group norm. Instance norm makes a channels-first one, and so does group norm
before torch 2.14. A kernel at the device's key would stop `torch.export` from decomposing these operators.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from faltung import compat
from faltung.api.autograd import are_plain
from faltung.calls import state
from faltung.compat import hidden_from_dynamo
from faltung.dtypes import HALVES
from faltung.hooks.callers import is_eager
from faltung.norms import aten, autograd, planning
from faltung.policy import Policy


def _can_serve(x: Tensor, weight: Tensor | None, bias: Tensor | None, policy: Policy) -> bool:
    """It doesn't ask whether the kernels are ready, as a checkpoint's two runs must save the same tensors."""
    return (
        are_plain((x, weight, bias))  # first, since a traced tensor's sizes may be symbols
        and planning.is_wanted(x, policy)
        and not compat.in_dual_level()
        and (weight is not None or bias is None)
        and aten.are_parameters(x, weight, bias)
        and planning.has_kernels(x.device)
    )


def _group_norm(
    policy: Policy,
    casts: bool,
    channels_last: bool,
    x: Tensor,
    groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *_: bool,
) -> Tensor | None:
    """The dispatcher leaves out trailing arguments that have their defaults."""
    if not (_can_serve(x, weight, bias, policy) and groups > 0 and x.shape[1] % groups == 0):
        return None
    if not casts and weight is not None and weight.dtype != x.dtype:
        return None
    dtype = torch.float32 if casts else x.dtype
    return autograd.group_norm(x, weight, bias, groups, eps, dtype, channels_last)


def _instance_norm(
    policy: Policy,
    _casts: bool,
    channels_last: bool,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    *rest: Any,
) -> Tensor | None:
    running_mean, running_var, uses_own_statistics, _, eps, _ = rest
    if not uses_own_statistics or running_mean is not None or running_var is not None:
        return None
    if not _can_serve(x, weight, bias, policy):
        return None
    return autograd.group_norm(x, weight, bias, x.shape[1], eps, x.dtype, channels_last)


_COPY_CHANNELS_LAST = ("instance_norm", *["group_norm"] * (torch.__version__ < "2.14"))
# Each gives None for a call that it leaves to PyTorch.
_ATTEMPTS: dict[str, Callable[..., Tensor | None]] = {
    "group_norm": _group_norm,
    "instance_norm": _instance_norm,
}


def _autocast_override(name: str, key: str) -> Callable[..., Tensor]:
    operator, attempt = getattr(torch.ops.aten, name).default, _ATTEMPTS[name]
    casts = operator.has_kernel_for_dispatch_key(getattr(compat.DispatchKey, key))
    stock = torch.library.get_kernel(operator, key) if casts else None

    @hidden_from_dynamo
    def override(keys: Any, *values: Any) -> Tensor:
        if (policy := state.active.policy) is not None and values[0].dtype in HALVES:
            y = attempt(policy, True, policy.channels_last and is_eager(), *values)
            if y is not None:
                return y
        if stock is not None:
            return stock.call_boxed(keys, *values)
        with compat.no_autocast():
            return operator(*values)

    return override


def _plain_override(name: str, stock: Callable[..., Tensor], device: str) -> Callable[..., Tensor]:
    attempt = _ATTEMPTS[name]

    @hidden_from_dynamo
    def override(keys: Any, *values: Any) -> Tensor:
        x, y = values[0], None
        if (policy := state.active.policy) is not None and x.device.type == device:
            channels_last = policy.channels_last and is_eager()
            if channels_last or (are_plain([x]) and not x.is_contiguous()):
                y = attempt(policy, False, channels_last, *values)
        return stock(keys, *values) if y is None else y

    return override


def _past_backend_select(operator: Any, keys: Any, *values: Any) -> Tensor:
    return operator.redispatch(keys.remove(compat.DispatchKey.BackendSelect), *values)


def register(library: torch.library.Library, key: str) -> None:
    for name in _ATTEMPTS:
        library.impl(name, _autocast_override(name, f"Autocast{key}"), f"Autocast{key}", with_keyset=True)
    # Every call of these then enters Python. Inference mode skips autograd's key, but not BackendSelect.
    for name in _COPY_CHANNELS_LAST:
        operator = getattr(torch.ops.aten, name).default
        stocks: dict[str, Callable[..., Tensor]] = {
            f"Autograd{key}": torch.library.get_kernel(operator, f"Autograd{key}").call_boxed,
            "BackendSelect": functools.partial(_past_backend_select, operator),
        }
        for at, stock in stocks.items():
            library.impl(name, _plain_override(name, stock, key.lower()), at, with_keyset=True)
