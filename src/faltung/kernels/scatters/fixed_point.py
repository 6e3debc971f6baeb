"""Sums that any number of threads add to, with the same bits in whatever order they come.

Integer addition is associative, so terms are added in fixed point. A first pass finds the largest exponent
among each sum's terms, which places that sum's point. The second scales that exponent to `bits` bits, leaving
room in an int64 for all the terms. float64 keeps as many bits again in a second word.

If a term is not finite, the word counts +inf in its low half and -inf in its high one. NaN is both.
"""

import triton
import triton.language as tl

from faltung.kernels.pooling.tiles import summand
from faltung.kernels.scatters.places import places_of


@triton.jit
def _exponent(values):
    """With its bias."""
    if values.dtype == tl.float64:
        exponent = (values.to(tl.int64, bitcast=True) >> 52).to(tl.int32) & 0x7FF
    else:
        exponent = (values.to(tl.int32, bitcast=True) >> 23) & 0xFF
    return exponent


@triton.jit
def _power_of_two(power, dtype: tl.constexpr):
    if dtype == tl.float64:
        result = ((power + 1023).to(tl.int64) << 52).to(tl.float64, bitcast=True)
    else:
        result = ((power + 127) << 23).to(tl.float32, bitcast=True)
    return result


@triton.jit
def _scaled(values, power):
    """In two steps, since the factor may be out of range where the product is not."""
    half = power >> 1
    return values * _power_of_two(half, values.dtype) * _power_of_two(power - half, values.dtype)


@triton.jit
def _point(exponent, bits, dtype: tl.constexpr):
    """The power of two that takes a sum's terms to just below 2 ** bits, and whether they are all finite."""
    if dtype == tl.float64:
        power, is_finite = bits + 1022 - exponent, exponent < 0x7FF
    else:
        power, is_finite = bits + 126 - exponent, exponent < 0xFF
    return power, is_finite


@triton.jit
def note_exponents(exponents, index, terms, mask):
    tl.atomic_max(exponents + index, _exponent(terms), mask & (terms != 0), sem="relaxed")


@triton.jit
def add_terms(words, index, terms, mask, exponent, bits):
    """The exponent is what `note_exponents` left, in an earlier launch, for the very same terms."""
    mask &= terms != 0
    power, is_finite = _point(exponent, bits, terms.dtype)
    scaled = _scaled(tl.where(is_finite, terms, 0), power)
    whole = scaled.to(tl.int64)
    is_nan = terms != terms
    rising, falling = is_nan | (terms == float("inf")), is_nan | (terms == -float("inf"))
    word = tl.where(is_finite, whole, rising.to(tl.int64) + (falling.to(tl.int64) << 32))
    if terms.dtype == tl.float64:
        rest = (scaled - whole.to(tl.float64)) * _power_of_two(bits, tl.float64)
        tl.atomic_add(words + 2 * index, word, mask, sem="relaxed")
        tl.atomic_add(words + 2 * index + 1, rest.to(tl.int64), mask, sem="relaxed")
    else:
        tl.atomic_add(words + index, word, mask, sem="relaxed")


@triton.jit
def round_sums(exponents, words, sums, count, bits, PLACES: tl.constexpr, WIDE: tl.constexpr):
    place, live = places_of(count, PLACES, WIDE)
    dtype = summand(tl.zeros(place.shape, sums.dtype.element_ty)).dtype
    power, is_finite = _point(tl.load(exponents + place, live, 0), bits, dtype)
    if dtype == tl.float64:
        word = tl.load(words + 2 * place, live, 0)
        rest = tl.load(words + 2 * place + 1, live, 0)
        total = word.to(dtype) + rest.to(dtype) * _power_of_two(-bits, dtype)
    else:
        word = tl.load(words + place, live, 0)
        total = word.to(dtype)
    rising, falling = word.to(tl.int32) != 0, (word >> 32) != 0
    infinite = tl.where(rising, float("inf"), 0.0) - tl.where(falling, float("inf"), 0.0)
    total = tl.where(is_finite, _scaled(total, -power), infinite.to(dtype))
    tl.store(sums + place, total.to(sums.dtype.element_ty), live)
