"""The process-wide policy, and the PyTorch flags that a call depends on."""

import ctypes
import functools
import itertools
from dataclasses import replace
from typing import NamedTuple

import torch

from faltung import compat
from faltung.devices import cudnn_graphs_are_off, tf32_is_overridden
from faltung.policy import Policy, policy_from_environment


class Enabled(int):
    """A policy that hashes as a number, which is what a repeated call can afford. Number 0 is none."""

    policy: Policy | None = None


class Settings(NamedTuple):
    """All that a call depends on beside its arguments. `read_settings` in native/call.h has the same."""

    enabled: Enabled
    deterministic: bool  # PyTorch asks for deterministic convolutions
    tf32: bool  # it allows them TF32
    # With the tensors, these decide which backend PyTorch would take, and so its results' strides.
    library: bool  # cuDNN is enabled, or on a CPU oneDNN
    benchmark: bool
    threads: int  # 0 on a GPU


active = _DISABLED = Enabled(0)
active_number = ctypes.c_int64()  # for native code
_numbers = itertools.count(1)


@functools.lru_cache(maxsize=64)
def _interned(policy: Policy) -> Enabled:
    """Equal policies share a number, so that switching back and forth keeps the calls that were planned."""
    enabled = Enabled(next(_numbers))
    enabled.policy = policy
    return enabled


def enabled_policy() -> Policy | None:
    """The policy that `enable` has put in force, or None."""
    return active.policy


def set_enabled_policy(policy: Policy | None) -> None:
    global active
    active = active_number.value = _DISABLED if policy is None else _interned(policy)


def settings_for(dtype: torch.dtype, on_gpu: bool) -> Settings:
    """The precision flag is slow to read, and matters to float32 alone."""
    return Settings(
        active,
        compat.deterministic_algorithms() or compat.cudnn_deterministic(),
        dtype is torch.float32 and compat.fp32_precision("cuda", "conv") == "tf32",
        compat.cudnn_enabled() if on_gpu else compat.mkldnn_enabled(),
        on_gpu and compat.cudnn_benchmark(),
        0 if on_gpu else torch.get_num_threads(),
    )


def resolve(policy: Policy | None = None, settings: Settings | None = None) -> Policy:
    """The policy that governs a call, with `deterministic` and `tf32` as bools.

    None stands for the enabled policy or, without one, for the environment's.
    """
    settings = settings or settings_for(torch.float32, on_gpu=True)
    policy = policy or settings.enabled.policy or policy_from_environment()
    without_cudnn = not settings.library and settings.threads == 0
    return _following(policy, settings.deterministic, settings.tf32, without_cudnn)


@functools.lru_cache(maxsize=256)
def _following(policy: Policy, deterministic: bool, tf32: bool, without_cudnn: bool) -> Policy:
    return replace(
        policy,
        deterministic=deterministic if policy.deterministic is None else policy.deterministic,
        tf32=(tf32 if policy.tf32 is None else policy.tf32) and not tf32_is_overridden(),
        deny=(*policy.deny, "cudnn") if without_cudnn or cudnn_graphs_are_off() else policy.deny,
    )
