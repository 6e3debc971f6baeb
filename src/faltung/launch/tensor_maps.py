"""Describe tensors to the copy engine (TMA) of compute capability 9.0 and later."""

from __future__ import annotations

import ctypes
import operator
from collections.abc import Callable
from typing import NamedTuple

from faltung.launch.arguments import TensorMap
from faltung.launch.cuda import check, library
from faltung.problem import ALIGNMENT, Ints

BYTES, _MAP_ALIGNMENT = 128, 64
_UNSIGNED_TYPES = {2: 1, 4: 2}  # by size: the engine only moves bits
_TFLOAT32 = 11
_SWIZZLES = {32: 1, 64: 2, 128: 3}  # by the bytes in a row of the box
_FETCH_128_BYTES = 2
# Drivers up to this one set a flag on small tensors that makes the engine read past their end.
_LAST_FAULTY_DRIVER, _SMALL_BYTES, _FAULTY_BIT = 13010, 128 * 1024, 1 << 21


class Encoding(NamedTuple):
    """A map in the driver's terms, which count from the innermost axis."""

    data_type: int
    sizes: Ints
    strides: Ints  # in bytes, without the innermost
    box: Ints
    steps: Ints
    swizzle: int
    fetch: int
    faulty_bits: int  # to clear in the map's second word


def encoding_of(tensor: TensorMap) -> Encoding:
    itemsize, sizes, box, steps = (
        tensor.dtype.itemsize,
        tensor.shape[::-1],
        (tensor.sides or tensor.box)[::-1],
        tensor.steps[::-1],
    )
    axes = list(zip(sizes, tensor.strides[::-1], strict=True))
    version = ctypes.c_int()
    check(library().cuDriverGetVersion(ctypes.byref(version)))
    span = itemsize * sum((size - 1) * stride for size, stride in axes)
    return Encoding(
        _TFLOAT32 if tensor.tf32 else _UNSIGNED_TYPES[itemsize],
        sizes,
        # The driver wants a valid stride even where the size is 1.
        tuple(stride * itemsize if size > 1 else ALIGNMENT for size, stride in axes[1:]),
        tuple(map(operator.mul, box, steps)),
        steps,
        _SWIZZLES[box[0] * itemsize] if tensor.swizzled else 0,
        _FETCH_128_BYTES,
        _FAULTY_BIT if version.value <= _LAST_FAULTY_DRIVER and span < _SMALL_BYTES else 0,
    )


def encode(tensor: TensorMap) -> tuple[int, Callable[[int], None]]:
    """The address of a new map, and the function that points it at a tensor and keeps it alive."""
    cuda, rank, encoding = library(), len(tensor.shape), encoding_of(tensor)
    memory = ctypes.create_string_buffer(BYTES + _MAP_ALIGNMENT)
    words = (ctypes.c_uint64 * (BYTES // 8)).from_buffer(memory, -ctypes.addressof(memory) % _MAP_ALIGNMENT)
    address, faulty_bits = ctypes.c_void_p(), encoding.faulty_bits
    arguments = (
        words,
        encoding.data_type,
        rank,
        address,
        (ctypes.c_uint64 * rank)(*encoding.sizes),
        (ctypes.c_uint64 * rank)(*encoding.strides),
        (ctypes.c_uint32 * rank)(*encoding.box),
        (ctypes.c_uint32 * rank)(*encoding.steps),
        0,  # no interleaving
        encoding.swizzle,
        encoding.fetch,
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
        if faulty_bits:
            words[1] &= ~faulty_bits

    return ctypes.addressof(words), point_at
