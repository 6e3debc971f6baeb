"""Describe tensors to the copy engine (TMA) of compute capability 9.0 and later."""

from __future__ import annotations

import ctypes
import operator
from collections.abc import Callable

from faltung.launch.arguments import TensorMap
from faltung.launch.cuda import check, library
from faltung.problem import ALIGNMENT

_BYTES, _MAP_ALIGNMENT = 128, 64
_UNSIGNED_TYPES = {2: 1, 4: 2}  # by size: the engine only moves bits
_SWIZZLES = {32: 1, 64: 2, 128: 3}  # by the bytes in a row of the box
_FETCH_128_BYTES = 2
# Drivers up to this one set a flag on small tensors that makes the engine read past their end.
_LAST_FAULTY_DRIVER, _SMALL_BYTES, _FAULTY_BIT = 13010, 128 * 1024, 1 << 21


def encode(tensor: TensorMap) -> tuple[int, Callable[[int], None]]:
    """The address of a new map, and the function that points it at a tensor and keeps it alive."""
    cuda, rank, itemsize = library(), len(tensor.shape), tensor.dtype.itemsize
    memory = ctypes.create_string_buffer(_BYTES + _MAP_ALIGNMENT)
    words = (ctypes.c_uint64 * (_BYTES // 8)).from_buffer(memory, -ctypes.addressof(memory) % _MAP_ALIGNMENT)
    # The driver counts from the innermost axis, and wants a valid stride even where the size is 1.
    sizes, box, steps = tensor.shape[::-1], tensor.box[::-1], tensor.steps[::-1]
    axes = list(zip(sizes, tensor.strides[::-1], strict=True))
    strides = [stride * itemsize if size > 1 else ALIGNMENT for size, stride in axes[1:]]
    version = ctypes.c_int()
    check(cuda.cuDriverGetVersion(ctypes.byref(version)))
    span = itemsize * sum((size - 1) * stride for size, stride in axes)
    is_faulty = version.value <= _LAST_FAULTY_DRIVER and span < _SMALL_BYTES
    address = ctypes.c_void_p()
    arguments = (
        words,
        _UNSIGNED_TYPES[itemsize],
        rank,
        address,
        (ctypes.c_uint64 * rank)(*sizes),
        (ctypes.c_uint64 * rank)(*strides),
        (ctypes.c_uint32 * rank)(*map(operator.mul, box, steps)),
        (ctypes.c_uint32 * rank)(*steps),
        0,  # no interleaving
        _SWIZZLES[box[0] * itemsize],
        _FETCH_128_BYTES,
        0,  # zeros outside the tensor
    )

    def point_at(pointer: int) -> None:
        former = address.value
        if pointer == former:
            return
        address.value = pointer
        if former is None:
            status = cuda.cuTensorMapEncodeTiled(*arguments)
        else:
            status = cuda.cuTensorMapReplaceAddress(words, address)
        if status:
            address.value = None
            check(status)
        if is_faulty:
            words[1] &= ~_FAULTY_BIT

    return ctypes.addressof(words), point_at
