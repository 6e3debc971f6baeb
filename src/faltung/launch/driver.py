"""Load and launch binaries through the CUDA driver.

A launch rewrites only the arguments that change, so its host time doesn't grow with the many sizes and
strides that let one binary serve many layers. It also needs no C compiler, unlike Triton's launcher.
"""

from __future__ import annotations

import ctypes
import functools
import struct
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from faltung import compat
from faltung.launch import tensor_maps
from faltung.launch.arguments import TensorMap
from faltung.launch.cuda import check, library
from faltung.launch.worker import Binary

_MAX_DYNAMIC_SHARED_MEMORY, _CLUSTER_SIDES, _LARGE_CLUSTERS = 8, (11, 12, 13), 14  # attributes of a function
_SLOT = 8
_SCRATCH_POINTERS = 2  # Triton appends these to every kernel; ours leave them null
_thread = threading.local()


class _LaunchConfig(ctypes.Structure):
    _fields_ = (
        ("grid", ctypes.c_uint * 3),
        ("block", ctypes.c_uint * 3),
        ("shared_memory", ctypes.c_uint),
        ("stream", ctypes.c_void_p),
        ("attributes", ctypes.c_void_p),
        ("attribute_count", ctypes.c_uint),
    )


@functools.cache
def primary_context(index: int) -> int:
    cuda, context, device = library(), ctypes.c_void_p(), ctypes.c_int()
    check(cuda.cuDeviceGet(ctypes.byref(device), index))
    check(cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), device))
    return context.value or 0


def ensure_context(index: int) -> None:
    """A thread that has only used cached memory has no current context yet."""
    if hasattr(_thread, "has_context"):
        return
    cuda, context = library(), ctypes.c_void_p()
    check(cuda.cuCtxGetCurrent(ctypes.byref(context)))
    if not context:
        check(cuda.cuCtxSetCurrent(ctypes.c_void_p(primary_context(index))))
    _thread.has_context = True


@functools.cache
def _load(binary: Binary, index: int) -> int:
    ensure_context(index)
    cuda, module, function = library(), ctypes.c_void_p(), ctypes.c_void_p()
    check(cuda.cuModuleLoadData(ctypes.byref(module), binary.cubin))
    check(cuda.cuModuleGetFunction(ctypes.byref(function), module, binary.name.encode()))
    check(cuda.cuFuncSetAttribute(function, _MAX_DYNAMIC_SHARED_MEMORY, binary.shared_memory))
    if binary.cluster:
        check(cuda.cuFuncSetAttribute(function, _LARGE_CLUSTERS, 1))
        for attribute, side in zip(_CLUSTER_SIDES, (1, binary.cluster, 1), strict=True):
            check(cuda.cuFuncSetAttribute(function, attribute, side))
    return function.value or 0


class Kernel(NamedTuple):
    """Each parameter is a fixed int, or stands for a value that each call passes, in order: a `struct` code,
    or the map of a tensor.
    """

    function: int
    device_index: int
    grid: tuple[int, int, int]
    threads: int
    shared_memory: int
    parameters: tuple[int | str | TensorMap, ...]
    may_have_maps: bool = True


def load(
    binary: Binary, index: int, grid: tuple[int, int, int], parameters: Sequence[int | str | TensorMap]
) -> Kernel:
    with_scratch, function = (*parameters, *[0] * _SCRATCH_POINTERS), _load(binary, index)
    has_maps = tensor_maps.BYTES in binary.parameters
    return Kernel(function, index, grid, binary.threads, binary.shared_memory, with_scratch, has_maps)


def launcher(kernel: Kernel) -> Callable[..., None]:
    """For one thread at a time."""
    parameters, index, function = kernel.parameters, kernel.device_index, ctypes.c_void_p(kernel.function)
    # The values that change come first, so that one `pack_into` writes them all.
    slots = sorted(range(len(parameters)), key=lambda i: isinstance(parameters[i], int))
    values = (ctypes.c_int64 * len(slots))(*(p if isinstance(p := parameters[i], int) else 0 for i in slots))
    addresses = (ctypes.c_void_p * len(slots))()
    maps = []
    for slot, position in enumerate(slots):
        if isinstance(parameter := parameters[position], TensorMap):
            addresses[position], point_at = tensor_maps.encode(parameter)
            maps.append((slot, point_at))
        else:
            addresses[position] = ctypes.addressof(values) + _SLOT * slot
    codes = [p if isinstance(p, str) else "Q" for p in parameters if not isinstance(p, int)]
    pack = struct.Struct("<" + "".join(c + "x" * (_SLOT - struct.calcsize(c)) for c in codes)).pack_into
    config = _LaunchConfig(kernel.grid, (kernel.threads, 1, 1), kernel.shared_memory)
    config_pointer, launch_kernel = ctypes.byref(config), library().cuLaunchKernelEx
    current_stream = compat.current_stream

    def address_or_number(argument: torch.Tensor | float) -> float:
        return argument.data_ptr() if isinstance(argument, torch.Tensor) else argument

    only_pointers = set(codes) == {"Q"}
    convert: Callable[[Any], float] = torch.Tensor.data_ptr if only_pointers else address_or_number

    def launch(*arguments: torch.Tensor | float) -> None:
        ensure_context(index)
        pack(values, 0, *map(convert, arguments))
        for slot, point_at in maps:
            point_at(values[slot])
        config.stream = current_stream(index)
        if status := launch_kernel(config_pointer, function, addresses, None):
            check(status)

    return launch
