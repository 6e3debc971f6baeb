"""Check `first <= index < end` on several axes with one addition and one test.

A tile's bounds checks would otherwise outnumber all its other instructions. One side of the tile packs its
ranges into a word and the other side its indices, two bit fields an axis. Their sum has a field's top bit
set where that bound holds. The two lowest bits say whether each side is wanted at all.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl


class Field(NamedTuple):
    limit: Any  # a power of two above every index
    low: Any  # the place values of the two bit fields
    high: Any


@triton.jit
def range_word(wanted, guards):
    return wanted.to(guards.dtype)


@triton.jit
def index_word(wanted, guards):
    return wanted.to(guards.dtype) * 2


@triton.jit
def add_range(word, first, end, field):
    first = tl.minimum(tl.maximum(first, 0), field.limit).to(word.dtype)
    end = tl.minimum(tl.maximum(end, 0), field.limit).to(word.dtype)
    return word + (field.limit - first) * field.low + (end + (field.limit - 1)) * field.high


@triton.jit
def add_index(word, index, field):
    return word + index.to(word.dtype) * (field.low - field.high)


@triton.jit
def in_range(ranges, indices, guards):
    return ~(ranges + indices) & guards == 0
