"""Choose the tiles of a pass, and how many programs share its rows. Nothing is timed."""

from __future__ import annotations

import itertools
import math
from typing import NamedTuple

from faltung.integers import ceil_div, power_of_two_from, round_up
from faltung.launch.arguments import INT32_MAX
from faltung.norms.forms import Dense, Form, Sizes
from faltung.problem import ALIGNMENT, Device

WARPS, MERGING_WARPS = 4, 8
LOADS_IN_FLIGHT = 4  # for each thread
# Without an allowance ptxas saves registers by issuing the loads one by one. Transposing, or loading in
# pieces, takes twice as many.
REGISTERS = 64
# A lane's running sum stays short, which keeps it accurate.
MOST_REDUCING_STEPS = 64
# Short programs end together. Longer ones pay for an activation, or for loading many channels' statistics.
LONG_MAPPING_STEPS = 4
_REGISTER_FILE = 2**16
_FULL_WAVE = 0.7
INVARIANT_STEPS = 16
MERGE_TILE, MERGE_LANES = 1024, (8, 128, 1024)
_THREADS = 32 * WARPS
_VECTORS_IN_CACHE_LINE = 8
_TRANSPOSING_CHANNELS = 32
_CHANNELS_FIRST_TILES = (1, 8, 64)
_MOST_ROWS = INT32_MAX - 2**24  # with room for a part's overhang
_MOST_PARTIALS = 2**28


class Tile(NamedTuple):
    """All but `steps` is compiled in."""

    channels: int
    rows: int
    unroll: int  # tiles in a step
    steps: int  # in a part
    # What the sizes are known to be multiples of, so that threads can move vectors along them
    channel_run: int
    position_run: int
    folded: bool  # the rows of a channel lie in a separate stretch for each item of the batch
    registers: int

    @property
    def part_rows(self) -> int:
        return self.steps * self.unroll * self.rows

    def with_steps(self, steps: int) -> Tile:
        return Tile._make((*self[:3], steps, *self[4:]))

    def parts(self, sizes: Sizes) -> int:
        return ceil_div(sizes.rows, self.part_rows)

    def columns(self, sizes: Sizes) -> int:
        """How many programs work on each part."""
        return sizes.samples * ceil_div(sizes.channels, self.channels)

    def programs(self, sizes: Sizes) -> int:
        return self.columns(sizes) * self.parts(sizes)


class Tiling(NamedTuple):
    reducing: Tile
    mapping: Tile
    # How many partial results are merged side by side: of one group, and of one channel
    group_lanes: int
    channel_lanes: int


def _tile(tensors: tuple[Dense, ...], loaded: int, sizes: Sizes) -> Tile:
    """With one step. The widest dtype sets the vector, so a thread has the same elements of each tensor."""
    dtypes, are_last = zip(*tensors, strict=True)
    vector = ALIGNMENT // max([dtype.itemsize for dtype in dtypes])
    elements, unroll = _THREADS * vector, LOADS_IN_FLIGHT // loaded
    any_last, any_first = any(are_last), not all(are_last)
    channel_run = math.gcd(sizes.channels, vector) if any_last else 1
    position_run = math.gcd(sizes.positions, vector) if any_first else 1
    folded = any_first and sizes.rows != sizes.positions
    if any_last:
        widest = _TRANSPOSING_CHANNELS if any_first else _VECTORS_IN_CACHE_LINE * vector
        channels = min(widest, power_of_two_from(sizes.channels))
    else:
        # Where rows load in pieces, several channels share the work of finding each.
        choices = _CHANNELS_FIRST_TILES[folded and position_run < vector :]
        channels = next((each for each in choices if sizes.rows * each >= 2 * unroll * elements), choices[-1])
    is_plain = any_first != any_last and max(channel_run, position_run) == vector
    registers = REGISTERS if is_plain else 2 * REGISTERS
    return Tile(channels, elements // channels, unroll, 1, channel_run, position_run, folded, registers)


def _wave(tile: Tile, device: Device) -> int:
    """How many programs run at once."""
    return _REGISTER_FILE // (tile.registers * _THREADS) * device.multiprocessors


def _in_whole_waves(tile: Tile, sizes: Sizes, device: Device) -> Tile:
    """A reducing program ends in a slow merge of its lanes, so there are few, and few wait for the last."""
    steps, columns, wave = tile.parts(sizes), tile.columns(sizes), _wave(tile, device)
    for waves in itertools.count(ceil_div(columns * ceil_div(steps, MOST_REDUCING_STEPS), wave)):
        in_part = ceil_div(steps, waves * wave // columns)
        programs = columns * ceil_div(steps, in_part)
        if in_part == 1 or programs >= _FULL_WAVE * round_up(programs, wave):
            break
    return tile.with_steps(in_part)


def _mapping_tile(form: Form, sizes: Sizes, device: Device) -> Tile:
    tile = _tile(form.mapped, len(form.mapped) - 1, sizes)
    is_long = form.activation or (tile.channels > 1 and len(form.mapped) > 2)
    if not is_long:
        return tile
    steps = tile.parts(sizes)
    most = min(LONG_MAPPING_STEPS, ceil_div(tile.columns(sizes) * steps, 2 * _wave(tile, device)))
    return tile.with_steps(ceil_div(steps, ceil_div(steps, most)))


def _lanes(terms: int) -> int:
    return next((lanes for lanes in MERGE_LANES if terms <= 2 * lanes), MERGE_LANES[-1])


def tiling_for(form: Form, sizes: Sizes, device: Device, batch_invariant: bool) -> Tiling | None:
    """None where a row's or a partial result's index would pass int32. The tensors' own offsets may."""
    reducing = _tile(form.reduced, len(form.reduced), sizes)
    if batch_invariant:
        # Instance norm may come as batch norm, with its batch among the channels. So neither size counts.
        reducing = reducing.with_steps(INVARIANT_STEPS)
    else:
        reducing = _in_whole_waves(reducing, sizes, device)
    mapping = _mapping_tile(form, sizes, device)
    parts = reducing.parts(sizes)
    if sizes.rows * sizes.sharing > _MOST_ROWS or sizes.samples * sizes.channels * parts > _MOST_PARTIALS:
        return None
    if batch_invariant:
        return Tiling(reducing, mapping, _lanes(sizes.group_size * parts), MERGE_LANES[1])
    # The parts of one wave. Unlike the real number, it is the same at any image size, and so is the binary.
    usual = ceil_div(_wave(reducing, device), reducing.columns(sizes))
    return Tiling(
        reducing, mapping, _lanes(sizes.group_size * usual), _lanes(sizes.samples * sizes.sharing * usual)
    )
