"""What these kernels share: a program's run of places, and clearing scratch memory."""

import triton
import triton.language as tl

from faltung.kernels.shared.common import program


@triton.jit
def places_of(count, PLACES: tl.constexpr, WIDE: tl.constexpr):
    """This program's places, and which of them exist."""
    place = program(WIDE) * PLACES + tl.arange(0, PLACES)
    return place, place < count


@triton.jit
def clear(target, count, PLACES: tl.constexpr, WIDE: tl.constexpr):
    place, live = places_of(count, PLACES, WIDE)
    tl.store(target + place, tl.zeros(place.shape, target.dtype.element_ty), live)
