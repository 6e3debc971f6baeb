"""A depthwise tile, and how it divides a problem among threads."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING

from faltung.algorithms.base import Unsupported
from faltung.integers import ceil_div
from faltung.problem import Ints, Problem, TensorSpec

if TYPE_CHECKING:
    from faltung.kernels.depthwise.tables import Access, Axis, Slide, Triple, Walk

WIDEST_WORD = 8  # bytes
MOST_PRODUCTS = 2048  # unrolled in one step; more would take too long to compile
MOST_TOTALS = 256

_ID = re.compile(r"depthwise:c(\d+)-s(\d+)-r(\d+)-b(\d+)-w(\d+)(?:-l(\d+)-p(\d+))?(-packed)?(-staged)?")


@dataclass(frozen=True)
class Tile:
    channels: int  # of a thread
    strip: int  # output columns of a thread
    rows: int  # rows of a sliding step; with 0 a thread takes one output row and one kernel row at a time
    band: int  # output rows that a thread slides over
    warps: int
    lanes: int = 0  # wgrad: a program's threads along the channels
    programs: int = 0  # wgrad: the most for each multiprocessor; with 0 there are no partial sums
    packed: bool = False  # weights are first copied so that channels are adjacent
    staged: bool = False  # it runs on channels-last copies

    @property
    def id(self) -> str:
        name = f"depthwise:c{self.channels}-s{self.strip}-r{self.rows}-b{self.band}-w{self.warps}"
        name += f"-l{self.lanes}-p{self.programs}" if self.lanes else ""
        return name + "-packed" * self.packed + "-staged" * self.staged

    @property
    def threads(self) -> int:
        return 32 * self.warps

    @classmethod
    def parse(cls, candidate_id: str) -> Tile:
        if match := _ID.fullmatch(candidate_id):
            *numbers, packed, staged = match.groups("")
            channels, strip, rows, band, warps, lanes, programs = (int(number or 0) for number in numbers)
            tile = cls(channels, strip, rows, band, warps, lanes, programs, bool(packed), bool(staged))
            sized = channels in (1, 2, 4) and warps in (1, 2, 4, 8, 16) and 0 < band < 2**30
            unrolled = 0 < strip <= MOST_TOTALS and rows <= MOST_TOTALS
            if sized and unrolled and tile.threads % (lanes or 1) == 0 and tile.id == candidate_id:
                return tile
        raise Unsupported(f"{candidate_id!r} is not a depthwise candidate")


def tap_strides(spec: TensorSpec, reverse: bool) -> tuple[Ints, int]:
    """The strides of weights by filter, plane, row and column, and the offset of the first tap."""
    per_filter, _, *strides = spec.live_strides
    if not reverse:
        return (per_filter, *strides), 0
    last = sum((size - 1) * stride for size, stride in zip(spec.shape[2:], strides, strict=True))
    return (per_filter, *(-stride for stride in strides)), last


class Tiling:
    """A tile on a problem. Taps reach into `source`, and start from `output`."""

    def __init__(self, problem: Problem, tile: Tile) -> None:
        from faltung.kernels.depthwise.tables import Axis

        self.problem = problem = problem.lifted() if problem.rank < 3 else problem
        self.tile = tile
        backward = problem.kind == "dgrad"
        self.source, self.output = (problem.y, problem.x) if backward else (problem.x, problem.y)
        self.sharing, self.summed = (1, problem.group_filters) if backward else (problem.group_filters, 1)
        self.reversed = problem.flip != backward
        self.depth, self.height, self.width = (
            Axis(taps, 1, dilation, (taps - 1) * dilation - padding, stride)
            if backward
            else Axis(taps, stride, dilation, padding, 1)
            for taps, stride, dilation, padding in zip(
                problem.kernel, problem.stride, problem.dilation, problem.padding, strict=True
            )
        )
        self.slide, self._row_links = _slide(self.height, tile.rows)
        self.advance = tile.strip * self.width.stride // self.width.spread
        self.strips = ceil_div(self.output.shape[4], tile.strip)
        self.band_rows = ceil_div(tile.band, self.slide.outputs) * self.slide.outputs
        self.bands = ceil_div(self.output.shape[3], self.band_rows)
        self.channel_lanes = self.output.shape[1] // tile.channels
        self.passes = self.depth.taps * self.summed * self.height.taps // self.slide.taps
        self.row_products = len(self._row_links)
        self.column_products = tile.strip * self.width.taps // self.width.spread * tile.channels
        self._check()

    def _check(self) -> None:
        tile, wgrad = self.tile, self.problem.kind == "wgrad"
        if wgrad != bool(tile.lanes) or (wgrad and tile.packed):
            raise Unsupported(f"{tile.id} is for another pass")
        if self.output.shape[1] % tile.channels or (tile.channels > 1 and self.problem.group_filters > 1):
            raise Unsupported(
                f"{tile.id} needs one filter a channel, and a multiple of {tile.channels} channels"
            )
        if tile.strip % self.width.spread:
            raise Unsupported(f"{tile.id} needs a strip that is a multiple of the stride")
        if tile.rows > 1 and self.passes > 1 and not wgrad:
            raise Unsupported(f"{tile.id} would change the order of the sums")
        totals = self.slide.window * tile.strip * tile.channels
        if self.row_products * self.column_products > MOST_PRODUCTS or totals > MOST_TOTALS:
            raise Unsupported(f"{tile.id} would unroll too much of this kernel")

    @property
    def channels_inner(self) -> bool:
        """Whether neighbouring threads take neighbouring channels, rather than neighbouring strips."""
        return self.source.shape[1] > 1 and (
            self.source.shape[4] == 1 or self.source.strides[1] <= self.source.strides[4]
        )

    @property
    def overhangs(self) -> bool:
        return self.output.shape[4] % self.tile.strip != 0

    @property
    def channel_blocks(self) -> int:
        return ceil_div(self.channel_lanes, self.tile.lanes)

    @property
    def jobs(self) -> int:
        """wgrad: the bands that the programs of one block of channels share out."""
        blocks = ceil_div(self.problem.batch * self.strips, self.tile.threads // self.tile.lanes)
        return blocks * self.output.shape[2] * self.bands

    @property
    def splits(self) -> int:
        """wgrad: how many programs sum each weight."""
        room = self.tile.programs * self.problem.device.multiprocessors // (self.channel_blocks * self.passes)
        return ceil_div(self.jobs, ceil_div(self.jobs, max(room, 1)))

    @property
    def lane_count(self) -> int:
        """forward and dgrad: the threads that share a band."""
        return self.problem.batch * self.strips * self.channel_lanes

    @property
    def programs(self) -> int:
        if self.problem.kind == "wgrad":
            return self.splits * self.channel_blocks * self.passes
        return ceil_div(self.lane_count, self.tile.threads) * self.output.shape[2] * self.bands

    @cached_property
    def walk(self) -> Walk:
        from faltung.kernels.depthwise.tables import Terms, Walk

        tile, wgrad = self.tile, self.problem.kind == "wgrad"
        links = self.width.links(range(tile.strip))
        spare_threads = wgrad and self.problem.batch * self.strips % (tile.threads // tile.lanes) != 0
        ragged = spare_threads or self.overhangs
        source, where = self._strip_access(self.source, {i for _, _, i in links}, self.advance, ragged)
        output, _ = self._strip_access(self.output, set(range(tile.strip)), tile.strip, ragged)
        n = tile.channels
        columns = [(o * n + c, t * n + c, where[i] + c) for o, t, i in links for c in range(n)]
        if wgrad:
            row_terms = Terms.of(self.slide.taps, ((t, i, o) for o, t, i in self._row_links))
            column_terms = Terms.of(self.width.taps * n, ((t, i, o) for o, t, i in columns))
        else:
            row_terms = Terms.of(self.slide.window, ((o, i, t) for o, t, i in self._row_links))
            column_terms = Terms.of(tile.strip * n, ((o, i, t) for o, t, i in columns))
        return Walk(
            n,
            tile.strip,
            self.advance,
            self.depth,
            self.height,
            self.slide,
            source,
            output,
            row_terms,
            column_terms,
        )

    def _strip_access(
        self, spec: TensorSpec, columns: set[int], advance: int, ragged: bool
    ) -> tuple[Access, dict[int, int]]:
        """How to move these columns of a strip, and where each then is in the thread's row."""
        channels, strides = self.tile.channels, spec.live_strides
        if channels == 1 and strides[4] == 1:
            along_row = _vector_width(spec, (*strides[:4], advance, spec.shape[4]))
            starts = sorted({column // along_row * along_row for column in columns})
            access = replace(channel_access(spec, starts, 1, 1), width=along_row)
        else:
            along_row, starts = 1, sorted(columns)
            access = channel_access(spec, starts, channels, 1)
        # Where the strips tile the row exactly, only the columns beyond a strip's own need masks.
        exact = not ragged and self.strips * advance <= spec.shape[4]
        checked = tuple(not (exact and 0 <= column < advance) for column in access.columns)
        where = {
            start + i: (n * along_row + i) * channels
            for n, start in enumerate(starts)
            for i in range(along_row)
        }
        return replace(access, checked=checked), where


def channel_access(spec: TensorSpec, columns: list[int], channels: int, channel_axis: int) -> Access:
    """Unchecked access to a thread's channels in each of these columns."""
    from faltung.kernels.depthwise.tables import Access

    strides = list(spec.live_strides)
    column_stride = strides[4]
    channel_stride, strides[channel_axis] = strides[channel_axis], channels
    width = _vector_width(spec, tuple(strides)) if channel_stride == 1 else 1
    moves = [(column, channel) for column in columns for channel in range(0, channels, width)]
    offsets = tuple(column * column_stride + channel * channel_stride for column, channel in moves)
    return Access(len(moves), width, offsets, tuple(column for column, _ in moves), (False,) * len(moves))


def _vector_width(spec: TensorSpec, steps: Ints) -> int:
    width = WIDEST_WORD // spec.dtype.itemsize if spec.aligned else 1
    while any(step % width for step in steps):
        width //= 2
    return width


def _slide(axis: Axis, rows: int) -> tuple[Slide, list[Triple]]:
    """The slide, and (slot of the window, tap, input row) for each product of one step."""
    from faltung.kernels.depthwise.tables import Slide

    if rows == 0:
        return Slide(1, 1, 0, 0, window=1, taps=1, looped=True), [(0, 0, 0)]
    inputs, outputs = rows * axis.stride, rows * axis.spread
    first_input = ceil_div(-axis.padding, axis.spread)
    links = [
        (reached // axis.stride, tap, row)
        for row in range(inputs)
        for tap in range(axis.taps)
        if (reached := (first_input + row) * axis.spread + axis.padding - tap * axis.dilation) % axis.stride
        == 0
    ]
    first_output = min(0, *(output for output, _, _ in links))
    window = max(outputs, *(output - first_output + 1 for output, _, _ in links))
    slide = Slide(inputs, outputs, first_input, first_output, window, axis.taps, looped=False)
    return slide, [(output - first_output, tap, row) for output, tap, row in links]
