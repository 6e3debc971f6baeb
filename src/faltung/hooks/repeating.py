"""Set all that a whole run needs to repeat bit for bit."""

import contextlib
import operator
import os
import random

import torch
import torch.utils.deterministic

from faltung.calls import state
from faltung.hooks import switch


def _checked(seed: int) -> int:
    if isinstance(seed, bool) or not hasattr(seed, "__index__"):
        raise TypeError(f"seed: expected an int or None, not {seed!r}")
    if not 0 <= seed < 2**32:  # NumPy takes no others
        raise ValueError(f"seed: expected a number from 0 to 2**32 - 1, not {seed!r}")
    return operator.index(seed)


def _seed_generators(seed: int) -> None:
    random.seed(seed)
    torch.manual_seed(seed)
    with contextlib.suppress(ImportError):
        import numpy

        numpy.random.seed(seed)


def repeatable(seed: int | None = None) -> None:
    """Make this process give the same bits on every run. An operator that can't do so raises, by name.

    It enables Faltung's deterministic mode, keeping the rest of a policy that is in force, and turns on
    PyTorch's. With a seed it also seeds the global generators of Python, NumPy and PyTorch.
    """
    seed = None if seed is None else _checked(seed)
    policy = state.enabled_policy()
    switch.enable(**(vars(policy) if policy else {}) | {"deterministic": True})
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True)  # it sets Inductor's mode too
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    torch.backends.cudnn.benchmark = False  # for the convolutions that never reach Faltung
    if seed is not None:
        _seed_generators(seed)
