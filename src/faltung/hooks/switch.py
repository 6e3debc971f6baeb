"""Turn Faltung on and off for the whole process."""

import contextlib
import warnings
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import torch

from faltung import compat, forks, selection
from faltung.calls import replay, state
from faltung.calls.stepping_aside import leave_all_to_stock
from faltung.hooks import convolution, fusing, norms, pooling, scatters
from faltung.policy import Policy, policy_from_environment

_lock = forks.Lock()
# By the module of hooks that filled it. Dropping one raises in threads that are running its kernels.
_libraries: dict[ModuleType, torch.library.Library] = {}
# The state outside any block, and then that of each open block. The last one rules.
_scopes: dict[object, Policy | None] = {None: None}


def _register(hooks: ModuleType) -> None:
    with _lock, warnings.catch_warnings():
        if hooks not in _libraries:
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            _libraries[hooks] = torch.library.Library("aten", "IMPL")
            hooks.register(_libraries[hooks])


def _prepare(fields: dict[str, Any]) -> Policy | None:
    """The policy to put in force, with all that it needs in place."""
    policy = policy_from_environment(**fields)
    if compat.lacking("torch"):
        leave_all_to_stock(policy, on_gpu=torch.cuda.device_count() > 0)
        return None
    selection.open_plan_file(policy)
    _register(convolution)
    _register(pooling)
    _register(scatters)
    if policy.norms:
        _register(norms)
    return policy


def _set(policy: Policy | None) -> None:
    with _lock:
        _scopes[next(reversed(_scopes))] = policy
        state.set_enabled_policy(policy)
        fusing.follow(policy)


def enable(**fields: Any) -> None:
    """Run every convolution of this process through Faltung, and on a GPU its norms.

    The keywords are `Policy`'s fields. Those left out come from FALTUNG_<FIELD> variables or the defaults.
    """
    _set(_prepare(fields))


def disable() -> None:
    """Hand convolutions back to PyTorch."""
    _set(None)


@contextlib.contextmanager
def enabled(**fields: Any) -> Iterator[None]:
    """`enable` for a block, in all threads, and then the former state. Keep `backward()` inside it."""
    policy, block = _prepare(fields), object()
    with _lock:
        _scopes[block] = None
        _set(policy)
    try:
        yield
    finally:
        with _lock:
            del _scopes[block]
            _set(next(reversed(_scopes.values())))


def remove_overrides() -> None:
    """`disable`, and spare PyTorch the overrides' host time. Only while no thread runs one of them."""
    with _lock:
        disable()
        while _libraries:
            hooks, library = _libraries.popitem()
            for name in getattr(hooks, "OPERATORS", ()):
                replay.replayer.uncover(f"aten::{name}")
            compat.destroy_library(library)
