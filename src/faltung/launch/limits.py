"""Whether a device can run a binary as a launch would start it."""

import struct
from collections.abc import Sequence

from faltung.integers import ceil_div, round_up
from faltung.launch import tensor_maps
from faltung.launch.arguments import INT32_MAX, TensorMap
from faltung.launch.worker import Binary
from faltung.problem import Device, Ints

TENSOR_MEMORY_COLUMNS = 512
_MOST_THREADS = 1024
_QUARTER_REGISTERS = 2**14  # a program's warps are dealt out to the four quarters of a multiprocessor
_LONGEST_OUTER_GRID_AXIS = 2**16 - 1
_SCRATCH_POINTERS = ("Q", "Q")

Parameters = Sequence[int | str | TensorMap]

# A binary's launches differ only in their grids and values, so all else is checked once.
_verdicts: dict[tuple[Binary, int, int], str | None] = {}


def has_tensor_memory(device: Device) -> bool:
    return device.capability[0] in (10, 11)


def cluster_sizes(device: Device) -> Ints:
    """Any GPU that has clusters takes 8 programs in one. 16 need the large groups of multiprocessors."""
    if device.capability < (9, 0):
        return ()
    return (2, 4, 8, 16) if device.capability[0] in (9, 10) and device.multiprocessors >= 100 else (2, 4, 8)


def misfit(binary: Binary, device: Device, grid: Ints, parameters: Parameters) -> str | None:
    """Why not, if not. The parameters are those of `driver.Kernel`, without the scratch pointers."""
    if min(grid) < 1 or grid[0] > INT32_MAX or max(grid[1:]) > _LONGEST_OUTER_GRID_AXIS:
        return f"has a grid of {grid}, which no device can launch"
    key = (binary, device.shared_memory, len(parameters))
    try:
        return _verdicts[key]
    except KeyError:
        return _verdicts.setdefault(key, _shortage(binary, device) or _mismatch(binary, parameters))


def _shortage(binary: Binary, device: Device) -> str | None:
    if binary.shared_memory > device.shared_memory:
        return f"needs {binary.shared_memory} bytes of shared memory; the device has {device.shared_memory}"
    if binary.tensor_memory > TENSOR_MEMORY_COLUMNS:
        return (
            f"needs {binary.tensor_memory} columns of tensor memory; the device has {TENSOR_MEMORY_COLUMNS}"
        )
    registers = ceil_div(binary.threads, 4 * 32) * 32 * round_up(binary.registers, 8)
    if binary.threads > _MOST_THREADS or registers > _QUARTER_REGISTERS:
        return f"needs {binary.threads} threads of {binary.registers} registers, which no program can have"
    if binary.scratch:
        return "needs Triton's scratch allocator, which no workspace bound covers"
    if not binary.launches_plainly:
        return "needs clusters, a cooperative grid or a dependent launch, which the launcher doesn't make"
    if binary.only_traps:
        return "compiled to nothing but a trap"
    return None


def _mismatch(binary: Binary, parameters: Parameters) -> str | None:
    passed = (*parameters, *_SCRATCH_POINTERS)
    if len(passed) != len(binary.parameters):
        return f"takes {len(binary.parameters)} parameters; the launcher passes {len(passed)}"
    for position, (parameter, size) in enumerate(zip(passed, binary.parameters, strict=True)):
        if size not in _sizes_of(parameter):
            return f"takes {size} bytes as parameter {position}; the launcher passes {parameter!r}"
    return None


def _sizes_of(parameter: int | str | TensorMap) -> Ints:
    if isinstance(parameter, int):  # it is passed in 8 bytes, the low ones first
        return (4, 8) if -INT32_MAX - 1 <= parameter <= INT32_MAX else (8,)
    return (struct.calcsize(parameter),) if isinstance(parameter, str) else (tensor_maps.BYTES,)
