"""How programs share out a dense tensor, seen as (samples, channels, rows).

A statistic belongs to one sample and a group of channels. Batch norm has a single sample, whose rows are the
positions of the whole batch. A program takes one tile of channels and one part of the rows.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from faltung.kernels.shared.common import divide, divide_runs

# Where it sees no contiguous axis, this release lays threads along the first. They must lie along the rows.
_THREADS_ALONG_FIRST_AXIS = tl.constexpr(triton.__version__.startswith("3.6."))


class Walk(NamedTuple):
    channels: Any
    positions: Any
    rows: Any
    groups: Any
    # Divisors
    group_size: Any
    channel_tiles: Any
    parts: Any
    runs: Any  # of RUN positions in a sample
    steps: Any  # in a part, each of UNROLL tiles
    # Compiled in
    CHANNELS: Any
    ROWS: Any
    UNROLL: Any
    RUN: Any
    FOLDED: Any  # a row stands for a sample and a position
    ACROSS_BATCH: Any


@triton.jit
def locate(program, walk):
    """A program's sample, its channels, its part, and the rows at which that starts and ends."""
    rest, channel_tile = divide(program, walk.channel_tiles)
    sample, part = divide(rest, walk.parts)
    channel = channel_tile * walk.CHANNELS + tl.arange(0, walk.CHANNELS)
    part_rows = walk.steps * (walk.UNROLL * walk.ROWS)
    start = part * part_rows
    return sample, channel, part, start, tl.minimum(start + part_rows, walk.rows)


@triton.jit
def locate_backwards(walk):
    """For the second reading of a tensor, whose end is the likeliest to be still in the cache."""
    return locate(tl.num_programs(0) - 1 - tl.program_id(0), walk)


@triton.jit
def statistic_of(sample, channel, walk):
    """Where the channels' statistics lie, and whether each channel is the first of its group."""
    group, member = divide(channel, walk.group_size)
    return sample * walk.groups + group, member == 0


@triton.jit
def parameter_of(channel, statistic, walk):
    """Where the channels' weights, biases and running statistics lie."""
    return statistic if walk.ACROSS_BATCH else channel


@triton.jit
def partial_of(sample, channel, part, walk):
    """Partial results are pairs, in the order (sample, channel, part), so a group's lie together."""
    return 2 * ((sample * walk.channels + channel) * walk.parts[0] + part)


@triton.jit
def rows_of(first, tile: tl.constexpr, walk):
    return tl.arange(0, walk.ROWS) + tile * walk.ROWS + first


@triton.jit
def _pointers(tensor, sample, channel, row, walk, LAST: tl.constexpr):
    if walk.FOLDED:
        sample, row = divide_runs(row, walk.runs, walk.RUN)
    if LAST:
        of_row = (sample.to(tl.int64) * walk.positions + row) * walk.channels
        of_channel = channel
    else:
        of_row = sample.to(tl.int64) * walk.channels * walk.positions + row
        of_channel = channel.to(tl.int64) * walk.positions
    return tensor + of_channel[:, None] + of_row[None, :]


@triton.jit
def _mask(channel, row, walk):
    return (channel < walk.channels)[:, None] & (row < walk.rows)[None, :]


@triton.jit
def _turned(tile, walk):
    """Into the orientation for accessing memory, and back. It moves no data."""
    if _THREADS_ALONG_FIRST_AXIS and walk.FOLDED and walk.RUN == 1:
        tile = tl.trans(tile)
    return tile


@triton.jit
def load_step(tensor, sample, channel, first, walk, LAST: tl.constexpr):
    """A step's tiles, all in flight before the first is used. They hold 0 outside the tensor."""
    tiles = ()
    for tile in tl.static_range(walk.UNROLL):
        row = rows_of(first, tile, walk)
        pointers = _turned(_pointers(tensor, sample, channel, row, walk, LAST), walk)
        values = tl.load(pointers, mask=_turned(_mask(channel, row, walk), walk), other=0)
        tiles = tiles + (_turned(values, walk),)
    return tiles


@triton.jit
def store_tile(tensor, values, sample, channel, row, walk, LAST: tl.constexpr):
    pointers = _turned(_pointers(tensor, sample, channel, row, walk, LAST), walk)
    values = _turned(values.to(tensor.dtype.element_ty), walk)
    tl.store(pointers, values, mask=_turned(_mask(channel, row, walk), walk))


@triton.jit
def load_float(vector, index, mask):
    return tl.load(vector + index, mask=mask, other=0).to(tl.float32)


@triton.jit
def store_float(vector, index, values, mask):
    tl.store(vector + index, values.to(vector.dtype.element_ty), mask=mask)
