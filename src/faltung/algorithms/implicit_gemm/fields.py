"""The host's side of `kernels.implicit_gemm.fields`."""

from __future__ import annotations

import functools
from typing import Any

from faltung.integers import power_of_two_from

WANTED_BITS = 0b11


@functools.lru_cache(maxsize=1024)
def pack_fields(counts: tuple[int | None, ...]) -> tuple[tuple[Any, ...], int]:
    """A field for each axis with `count` indices (None for an unchecked one), and the bits to test."""
    from faltung.kernels.implicit_gemm.fields import Field

    fields, guards, place = [], WANTED_BITS, WANTED_BITS + 1
    for count in counts:
        limit = power_of_two_from(count or 1)
        low, high = place, place * 2 * limit
        fields.append(Field(limit, low, high) if count else None)
        if count:
            guards |= limit * (low + high)
            place = high * 2 * limit
    return tuple(fields), guards
