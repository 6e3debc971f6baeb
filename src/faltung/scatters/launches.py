"""Set up kernels that take a run of places each. Sizes and strides carry no hints, to save binaries."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from faltung.devices import allocator_of
from faltung.integers import ceil_div
from faltung.launch.arguments import Long, Pointer, divisor
from faltung.launch.kernel import Launch
from faltung.pooling.launches import THREADS
from faltung.problem import Device, Ints, TensorSpec


def unaligned(dtype: torch.dtype) -> Pointer:
    return Pointer(dtype, aligned=False)


def sum_type(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def offset(value: int, wide: bool) -> Long | int:
    """A stride or a count of elements."""
    return Long(value) if wide else value


def strides_of(spec: TensorSpec, wide: bool) -> tuple[Long | int, ...]:
    return tuple(offset(stride, wide) for stride in spec.live_strides)


def divisors(sizes: Ints) -> tuple[Any, ...]:
    """An empty axis has no places to divide."""
    return tuple(divisor(max(size, 1)) for size in sizes)


def programs_for(count: int, per_thread: int) -> int:
    """A grid can't be empty."""
    return max(ceil_div(count, THREADS * per_thread), 1)


def over_places(
    kernel: Any,
    count: int,
    per_thread: int,
    wide: bool,
    device: Device,
    arguments: dict[str, Any],
    **options: int,
) -> Launch:
    arguments = arguments | {"PLACES": THREADS * per_thread, "WIDE": wide}
    grid = (programs_for(count, per_thread),)
    return Launch(kernel, grid, device, arguments, num_warps=THREADS // 32, **options)


def zeros(spec: TensorSpec, wide: bool, device: Device) -> Callable[[], Tensor]:
    """An allocator of dense tensors."""
    from faltung.kernels.scatters.places import clear

    new, count, dtype = allocator_of(spec, device), spec.numel, spec.dtype
    launch = over_places(
        clear, count, 16, wide, device, {"target": Pointer(dtype), "count": offset(count, wide)}
    )

    def new_zeros() -> Tensor:
        target = new()
        launch(target)
        return target

    return new_zeros


# Triton drops `device_assert` without the first, and would assert that no int overflows without the second.
ASSERTING = {"debug": True, "sanitize_overflow": False}
