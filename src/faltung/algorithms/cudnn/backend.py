"""The descriptors of cuDNN's backend interface: create one, set its attributes, and read them."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from ctypes import byref, c_int64, c_void_p, create_string_buffer
from typing import Any

from faltung.algorithms.cudnn import library
from faltung.algorithms.cudnn.constants import Attr, Kind, Type

# A name, a type, and one value or a sequence of them.
Attribute = tuple[Attr, Type, Any]

_STRUCT_CODES = dict.fromkeys(Type, "i") | {  # most types are enums
    Type.HANDLE: "P",
    Type.BOOLEAN: "?",
    Type.INT64: "q",
    Type.FLOAT: "f",
    Type.DOUBLE: "d",
    Type.VOID_PTR: "P",
    Type.BACKEND_DESCRIPTOR: "P",
}


class Descriptor:
    """With attributes it is finalised. Without, it is a blank for cuDNN to fill."""

    address = 0

    def __init__(self, kind: Kind, *attributes: Attribute) -> None:
        self._cudnn = cudnn = library.load()
        self._attributes = attributes  # it may refer to the descriptors among them
        created = c_void_p()
        if status := cudnn.create(kind, byref(created)):
            raise cudnn.error(status)
        self.address = address = created.value or 0
        for name, type_, value in attributes:
            if isinstance(value, (tuple, list)):
                count, packed = len(value), struct.pack(_STRUCT_CODES[type_] * len(value), *value)
            else:
                count, packed = 1, struct.pack(_STRUCT_CODES[type_], value)
            if status := cudnn.set(address, name, type_, count, packed):
                raise cudnn.error(status)
        if attributes and (status := cudnn.finalize(address)):
            raise cudnn.error(status)

    def __index__(self) -> int:
        return self.address

    def __del__(self) -> None:
        if self.address:
            self._cudnn.destroy(self.address)

    def numbers(self, name: Attr, type_: Type, most: int = 1) -> Sequence[int]:
        code = _STRUCT_CODES[type_]
        values = create_string_buffer(struct.calcsize(code) * most)
        return struct.unpack_from(code * self._get(name, type_, most, values), values)

    def descriptors(self, name: Attr, kind: Kind, most: int | None = None) -> list[Descriptor]:
        if most is None:
            most = self._get(name, Type.BACKEND_DESCRIPTOR, 0, None)
        blanks = [Descriptor(kind) for _ in range(most)]
        addresses = (c_void_p * most)(*(blank.address for blank in blanks))
        return blanks[: self._get(name, Type.BACKEND_DESCRIPTOR, most, addresses)]

    def _get(self, name: Attr, type_: Type, most: int, values: Any) -> int:
        count = c_int64()
        if status := self._cudnn.get(self.address, name, type_, most, byref(count), values):
            raise self._cudnn.error(status)
        return count.value
