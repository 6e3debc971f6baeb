"""Under `enable`, in deterministic mode, replace the GPU gradients of pooling and reflection padding."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from faltung import compat
from faltung.calls import state
from faltung.compat import hidden_from_dynamo
from faltung.errors import FaltungError
from faltung.pooling import aten, passes

_ALREADY_REPEATABLE = ("max_pool2d_with_indices_backward", "avg_pool2d_backward")


def is_deterministic() -> bool:
    """For operators beside convolution, PyTorch's switch counts whatever the policy says."""
    policy = state.enabled_policy()
    if policy is None:
        return False
    by_policy = compat.cudnn_deterministic() if policy.deterministic is None else policy.deterministic
    return by_policy or compat.deterministic_algorithms()


def _takes_over(name: str, dy: Tensor) -> bool:
    policy = state.enabled_policy()
    if policy is None or not is_deterministic():
        return False
    if passes.has_kernels(dy.device):
        return True
    # Under its own switch, PyTorch refuses what it can't repeat.
    if name not in _ALREADY_REPEATABLE and policy.deterministic and not compat.deterministic_algorithms():
        raise FaltungError(
            f"the policy is deterministic, but a repeatable {name} needs Triton and an NVIDIA GPU of "
            f"compute capability 8.0 or later"
        )
    return False


def _override(name: str, stock: Any) -> Callable[..., Tensor]:
    @hidden_from_dynamo
    def override(keyset: Any, dy: Tensor, *arguments: Any) -> Tensor:
        if _takes_over(name, dy):
            with contextlib.suppress(aten.InvalidCall):
                return aten.gradient(name, dy, *arguments)
        return stock.call_boxed(keyset, dy, *arguments)

    return override


def register(library: torch.library.Library, key: str = "CUDA") -> None:
    """Add the overrides to an aten IMPL library. PyTorch's CPU kernels are repeatable as they are."""
    if key == "CUDA" and not torch.backends.cuda.is_built():
        return
    for name in aten.OPERATORS:
        stock = torch.library.get_kernel(f"aten::{name}", key)
        library.impl(name, _override(name, stock), key, with_keyset=True)
