"""Describe a torch device, and allocate on it."""

import contextlib
import functools
import os
import platform
from collections.abc import Callable
from typing import Any

import torch

from faltung import compat, recording
from faltung.problem import Device, Ints, TensorSpec


@functools.cache
def _describe_gpu(index: int) -> Device:
    gpu: Any = torch.cuda.get_device_properties(index)
    return Device(
        "cuda",
        index,
        gpu.name,
        (gpu.major, gpu.minor),
        gpu.multi_processor_count,
        getattr(gpu, "shared_memory_per_block_optin", 0),  # ROCm has none, and runs no own kernel
    )


@functools.cache
def _describe_host(kind: str) -> Device:
    return Device(kind, name=f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}")


def describe(device: torch.device | str) -> Device:
    device = torch.device(device) if isinstance(device, str) else device
    if (kind := device.type) == "cuda":
        return _describe_gpu(torch.cuda.current_device() if device.index is None else device.index)
    return _describe_host(kind)


def cudnn_version() -> int | None:
    """PyTorch's first answer is an error if any GPU in the machine is too old for its cuDNN."""
    with contextlib.suppress(RuntimeError):
        return torch.backends.cudnn.version()
    with contextlib.suppress(RuntimeError):
        return torch.backends.cudnn.version()
    return None


def cudnn_graphs_are_off() -> bool:
    """Whether PyTorch was told to avoid the interface of cuDNN that the algorithm `cudnn` uses."""
    return os.environ.get("TORCH_CUDNN_V8_API_DISABLED") == "1"


def tf32_is_overridden() -> bool:
    """NVIDIA's libraries then keep to float32, whatever a program asks of them."""
    return os.environ.get("NVIDIA_TF32_OVERRIDE") == "0"


def allocator(shape: Ints, strides: Ints, dtype: torch.dtype, device: Device) -> Callable[[], torch.Tensor]:
    """Uninitialised memory on the CPU or the current GPU, for a tensor whose every element gets written.

    These are Inductor's allocators: they skip the dispatcher, and deterministic mode's fill with NaN.
    """
    empty = compat.empty_cuda if device.is_gpu else compat.empty_cpu
    thread = recording.thread

    def allocate_one() -> torch.Tensor:
        if thread.tape is None:
            return empty(shape, strides, dtype)
        return thread.tape.placeholder(TensorSpec(shape, strides, dtype))

    return allocate_one


def allocator_of(spec: TensorSpec, device: Device) -> Callable[[], torch.Tensor]:
    return allocator(spec.shape, spec.strides, spec.dtype, device)


def allocate(shape: Ints, strides: Ints, dtype: torch.dtype, device: Device) -> torch.Tensor:
    return allocator(shape, strides, dtype, device)()
