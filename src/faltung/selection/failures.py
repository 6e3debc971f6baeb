"""Tell apart the ways in which a candidate fails."""

from __future__ import annotations

import logging

import torch

from faltung import compat
from faltung.algorithms.base import Unsupported
from faltung.errors import FaltungError
from faltung.problem import Device, Problem
from faltung.selection.text import describe_pass

log = logging.getLogger("faltung")

_OUT_OF_MEMORY_TEXTS = (
    "out of memory",
    "bad_alloc",
    "DefaultCPUAllocator",
    "_ALLOC_FAILED",
    "ALLOCATION_FAILED",
)


class DeviceFault(FaltungError):
    """The device itself failed, as with an illegal address."""


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or any(
        text in str(error) for text in _OUT_OF_MEMORY_TEXTS
    )


def is_capturing(device: Device) -> bool:
    if not device.is_gpu:
        return False
    if compat.current_device() == device.index:
        return torch.cuda.is_current_stream_capturing()
    with torch.cuda.device(device.index):
        return torch.cuda.is_current_stream_capturing()


def wait_for(device: Device) -> None:
    """Only for the current stream: another may hold a collective that waits for other ranks."""
    if device.is_gpu and not is_capturing(device):
        torch.cuda.current_stream(device.index).synchronize()


def raise_device_fault(culprit: str, problem: Problem) -> None:
    """After a fault every call on the device fails, so nothing else is worth trying."""
    try:
        wait_for(problem.device)
    except RuntimeError as fault:
        raise DeviceFault(f"device fault while {culprit} ran {describe_pass(problem)}: {fault}") from fault


def failure_reason(culprit: str, problem: Problem, error: Exception) -> str:
    """A line for the user. The error itself is not kept, as its frames hold tensors."""
    if isinstance(error, Unsupported):
        return str(error)
    if is_out_of_memory(error):
        return "ran out of memory"
    reason = f"failed: {type(error).__name__}: {' '.join(str(error).split())[:300]}"
    log.warning("%s is passed over for %s: it %s", culprit, describe_pass(problem), reason)
    log.debug("the whole error of %s: %s", culprit, str(error))
    return reason
