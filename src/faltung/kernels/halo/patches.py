"""A patch is a box of the source with its halo on the last axis, as TMA leaves it in shared memory.

TMA and `wgmma` both need rows that start on 16 bytes, which a tap's shift breaks in channels-first. So each
thread gathers its part of the left operand by address, at any shift and from either layout.

Boxes walk as in `kernels.sliding.walk`, but programs take their legs in turn. Those that run at one time are
then neighbours, and find each other's halos in the L2 cache.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from faltung.kernels.shared.common import divide
from faltung.kernels.shared.hopper import BOX, left_layout, sum_layout

UNIT = gl.constexpr(256)  # bytes; a patch starts on a multiple


class Patch(NamedTuple):
    """All compiled in. Strides are in bytes."""

    depth: Any  # channels
    run: Any  # the box's positions on the last axis
    lead: Any  # positions of the source before the first one that is read
    step: Any
    taps: Any
    dilation: Any
    position_stride: Any
    channel_stride: Any
    run_stride: Any
    channels_first: Any
    nbytes: Any
    units: Any


class Legs(NamedTuple):
    count: Any
    segments: Any  # a divisor: the legs of one box
    length: Any  # in planes
    first_plane: Any
    end_plane: Any
    source_pitch: Any  # positions from one plane to the next
    target_pitch: Any
    loads: Any  # patches for one plane: one for each chunk of the channels, and each tap that needs one
    chunks: Any  # a divisor


@gluon.jit
def leg_at(index, legs, axes, form):
    """The box's corner, and the leg's first plane."""
    corner, segment = (), index
    for i in gl.static_range(form.axes - 1, -1, -1):
        if i == form.slide:
            index, segment = divide(index, legs.segments)
        index, place = divide(index, axes[i].boxes)
        corner = (place * axes[i].box,) + corner
    return corner, legs.first_plane + segment * legs.length


@gluon.jit
def with_channel(start, channel, CHANNELS_FIRST: gl.constexpr, AXES: gl.constexpr):
    """A box's coordinates in its tensor map."""
    if CHANNELS_FIRST:
        start = start[: AXES - 1] + (channel, start[AXES - 1])
    else:
        start += (channel,)
    return start


@gluon.jit
def offset_in(patch, position, channel):
    """Of a position of the box. The offsets of positions that share no bit add up."""
    along = position % patch.run * (patch.step * patch.position_stride)
    return position // patch.run * patch.run_stride + along + channel * patch.channel_stride


@gluon.jit
def shift_of(patch, tap):
    return (patch.lead + tap * patch.dilation) * patch.position_stride


@gluon.constexpr_function
def word_layout():
    """A left operand, as 32-bit words."""
    return left_layout(sum_layout(8, gl.float32), gl.float32)


@gluon.jit
def split_rows(PAIRED: gl.constexpr):
    """What the rows of a left operand stand for, as a thread's part and a constant for each of its two rows.

    Paired, those two are neighbours, so that one word of a 16-bit patch serves both.
    """
    row = gl.arange(0, BOX, gl.SliceLayout(1, word_layout()))[:, None]
    if PAIRED:
        parts = (row & 48) + (row & 7) * 2, row >> 3 & 1
    else:
        parts = row & 55, row & 8
    return parts


@gluon.jit
def split_words(WORDS: gl.constexpr, dtype: gl.constexpr):
    """The same for the first element of each word along the depth."""
    word = gl.arange(0, WORDS, gl.SliceLayout(0, word_layout()))[None, :]
    return (word & 3) * (32 // dtype.primitive_bitwidth), (word & -4) * (32 // dtype.primitive_bitwidth)


@gluon.jit
def filled_address(offset):
    """Of a byte of a kernel's largest buffer, which Triton puts first.

    Ask once the byte has arrived: the compiler can move no load ahead of its address.
    """
    CODE: gl.constexpr = "{ .reg .b32 t; mov.u32 t, global_smem; add.u32 $0, t, $1; }"
    return gl.inline_asm_elementwise(CODE, "=r,r", [offset], gl.int32, False, 1)


@gluon.jit
def _load_word(address):
    """Pure, so that taps that share a word load it once."""
    return gl.inline_asm_elementwise("ld.shared.b32 $0, [$1];", "=r,r", [address], gl.int32, True, 1)


@gluon.jit
def gather(base, first, GAP: gl.constexpr):
    """Start to load a left operand. A word's first element lies `first` bytes after `base`, a multiple of 4.

    Its second lies GAP bytes further. With a GAP of 0 the word is whole in memory.
    """
    words = (_load_word(base + (first & -4)),)
    if GAP != 0:
        second = first + GAP
        words += (_load_word(base + (second & -4)), 0x5410 + (first & 2) * 0x11 + (second & 2) * 0x1100)
    return words


@gluon.jit
def as_left(gathered, COLUMNS: gl.constexpr, dtype: gl.constexpr):
    words = gathered[0]
    if len(gathered) > 1:
        words = gl.inline_asm_elementwise("prmt.b32 $0, $1, $2, $3;", "=r,r,r,r", gathered, gl.int32, True, 1)
    if dtype != gl.float32:
        words = gl.reshape(gl.join(words.to(gl.int16), (words >> 16).to(gl.int16)), [BOX, 2 * words.shape[1]])
    LAYOUT: gl.constexpr = left_layout(sum_layout(COLUMNS, dtype), dtype)
    return gl.convert_layout(words.to(dtype, bitcast=True), LAYOUT, assert_trivial=True)
