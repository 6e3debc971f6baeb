"""The process-wide policy, and the PyTorch flags that a policy follows."""

import ctypes
import functools
import itertools
from dataclasses import dataclass, field, replace

import torch

from faltung.policy import Policy, policy_from_environment

# Whether PyTorch asks for deterministic convolutions, and whether it allows them TF32.
Flags = tuple[bool, bool]


@dataclass(frozen=True, eq=False)
class Enabled:
    """A policy that hashes by identity, which is what a repeated call can afford."""

    policy: Policy
    number: int = field(default_factory=itertools.count(1).__next__)


active: Enabled | None = None
active_number = ctypes.c_int64()  # for native code; 0 while Faltung is off

# Equal policies share one `Enabled`, so that switching back and forth keeps the calls that were planned.
_interned = functools.lru_cache(maxsize=64)(Enabled)
_deterministic_algorithms = torch._C._get_deterministic_algorithms
_cudnn_deterministic = torch._C._get_cudnn_deterministic
_fp32_precision = torch._C._get_fp32_precision_getter


def enabled_policy() -> Policy | None:
    current = active
    return None if current is None else current.policy


def set_enabled_policy(policy: Policy | None) -> None:
    global active
    enabled = None if policy is None else _interned(policy)
    active, active_number.value = enabled, 0 if enabled is None else enabled.number


def followed_flags(dtype: torch.dtype = torch.float32) -> Flags:
    """The precision flag is slow to read, and matters to float32 alone."""
    return (
        _deterministic_algorithms() or _cudnn_deterministic(),
        dtype is torch.float32 and _fp32_precision("cuda", "conv") == "tf32",
    )


def resolve(policy: Policy | None = None, flags: Flags | None = None) -> Policy:
    """The policy that governs a call, with `deterministic` and `tf32` as bools.

    None stands for the enabled policy or, without one, for the environment's.
    """
    policy = policy or enabled_policy() or policy_from_environment()
    deterministic, tf32 = flags or followed_flags()
    if policy.deterministic is not None:
        deterministic = policy.deterministic
    return replace(
        policy,
        deterministic=deterministic or policy.batch_invariant,
        tf32=tf32 if policy.tf32 is None else policy.tf32,
    )
