"""Keep group and instance norm channels-last outside autocast too.

These hooks are registered only on request, since every call of the two norms then enters Python.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from faltung import compat
from faltung.calls import state
from faltung.compat import hidden_from_dynamo
from faltung.hooks.callers import is_eager
from faltung.hooks.composite_norms import ATTEMPTS


def _override(name: str, stock: Callable[..., Tensor], device: str) -> Callable[..., Tensor]:
    attempt = ATTEMPTS[name]

    @hidden_from_dynamo
    def override(keys: Any, *values: Any) -> Tensor:
        policy = state.active.policy
        is_asked = policy and policy.channels_last and values[0].device.type == device and is_eager()
        y = attempt(policy, False, True, *values) if is_asked else None
        return stock(keys, *values) if y is None else y

    return override


def _past_backend_select(operator: Any, keys: Any, *values: Any) -> Tensor:
    return operator.redispatch(keys.remove(compat.DispatchKey.BackendSelect), *values)


def register(library: torch.library.Library, key: str = "CUDA") -> None:
    """Inference mode skips autograd's key, but not BackendSelect."""
    for name in ATTEMPTS:
        operator = getattr(torch.ops.aten, name).default
        stocks: dict[str, Callable[..., Tensor]] = {
            f"Autograd{key}": torch.library.get_kernel(operator, f"Autograd{key}").call_boxed,
            "BackendSelect": functools.partial(_past_backend_select, operator),
        }
        for at, stock in stocks.items():
            library.impl(name, _override(name, stock, key.lower()), at, with_keyset=True)
