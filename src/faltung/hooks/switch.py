"""Turn Faltung on and off for the whole process."""

import contextlib
import functools
import os
import threading
import warnings
from collections.abc import Iterator
from typing import Any

import torch

from faltung.calls import state
from faltung.hooks import convolution, pooling
from faltung.policy import policy_from_environment

_registering = threading.Lock()


def _renew_lock() -> None:
    global _registering
    _registering = threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_lock)


@functools.cache
def _library() -> torch.library.Library:
    """Kept for good: dropping a library raises in threads that are running its kernels."""
    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        convolution.register(library)
        pooling.register(library)
    return library


def enable(**fields: Any) -> None:
    """Run every convolution of this process through Faltung.

    The keywords are `Policy`'s fields. Those left out come from FALTUNG_<FIELD> variables or the defaults.
    """
    policy = policy_from_environment(**fields)
    with _registering:
        _library()
    state.set_enabled_policy(policy)


def disable() -> None:
    """Hand convolutions back to PyTorch."""
    state.set_enabled_policy(None)


@contextlib.contextmanager
def enabled(**fields: Any) -> Iterator[None]:
    """`enable` for a block, in all threads, and then the former state. Keep `backward()` inside it."""
    former = state.enabled_policy()
    enable(**fields)
    try:
        yield
    finally:
        state.set_enabled_policy(former)
