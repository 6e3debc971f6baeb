"""A depthwise tile, and how it divides a problem among threads."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from faltung.algorithms.base import Unsupported
from faltung.integers import ceil_div
from faltung.launch.limits import cluster_sizes
from faltung.problem import Ints, Problem, TensorSpec

if TYPE_CHECKING:
    from faltung.kernels.depthwise.tables import Access, Axis, Slide, Triple, Walk

WIDEST_WORD = 8  # bytes
MOST_PRODUCTS = 2048  # unrolled in one step; more would take too long to compile
MOST_TOTALS = 256

_ID = re.compile(
    r"depthwise:c(\d+)-s(\d+)-r(\d+)-b(\d+)-w(\d+)(?:-l(\d+)-p(\d+))?(-packed)?(-staged)?(?:-cluster(\d+))?"
)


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
    cluster: int = 0  # wgrad, in place of `programs`: this many share each sum, with no workspace

    @property
    def id(self) -> str:
        name = f"depthwise:c{self.channels}-s{self.strip}-r{self.rows}-b{self.band}-w{self.warps}"
        name += f"-l{self.lanes}-p{self.programs}" if self.lanes else ""
        return (
            name
            + "-packed" * self.packed
            + "-staged" * self.staged
            + f"-cluster{self.cluster}" * bool(self.cluster)
        )

    @property
    def threads(self) -> int:
        return 32 * self.warps

    @classmethod
    @functools.lru_cache(maxsize=1024)
    def parse(cls, candidate_id: str) -> Tile:
        if match := _ID.fullmatch(candidate_id):
            *numbers, packed, staged, cluster = match.groups("")
            channels, strip, rows, band, warps, lanes, programs = (int(number or 0) for number in numbers)
            tile = cls(
                channels,
                strip,
                rows,
                band,
                warps,
                lanes,
                programs,
                bool(packed),
                bool(staged),
                int(cluster or 0),
            )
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
        self.problem = problem = problem.lifted() if problem.rank < 3 else problem
        self.tile = tile
        backward = problem.kind == "dgrad"
        self.source, self.output = (problem.y, problem.x) if backward else (problem.x, problem.y)
        self.sharing, self.summed = (1, problem.group_filters) if backward else (problem.group_filters, 1)
        self.reversed = problem.flip != backward
        self.depth, self.height, self.width = _axes(
            problem.kernel, problem.stride, problem.dilation, problem.padding, backward
        )
        self.slide, row_links = _slide(self.height, tile.rows)
        self.advance = tile.strip * self.width.stride // self.width.spread
        self.strips = ceil_div(self.output.shape[4], tile.strip)
        self.band_rows = ceil_div(tile.band, self.slide.outputs) * self.slide.outputs
        self.bands = ceil_div(self.output.shape[3], self.band_rows)
        self.channel_lanes = self.output.shape[1] // tile.channels
        self.passes = self.depth.taps * self.summed * self.height.taps // self.slide.taps
        self.row_products = len(row_links)
        self.column_products = tile.strip * self.width.taps // self.width.spread * tile.channels
        self._check()

    def _check(self) -> None:
        tile, wgrad = self.tile, self.problem.kind == "wgrad"
        if wgrad != bool(tile.lanes) or (wgrad and tile.packed):
            raise Unsupported(f"{tile.id} is for another pass")
        if tile.cluster and (
            tile.programs or not wgrad or tile.cluster not in cluster_sizes(self.problem.device)
        ):
            raise Unsupported(f"{tile.id} needs a weight gradient, clusters of that size, and no other split")
        if tile.cluster and (tile.warps == 1 or tile.lanes > 32):  # it would have no shared memory
            raise Unsupported(f"{tile.id} needs several warps on each sum")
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
        """wgrad: how many partial sums each weight has in the workspace."""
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

    @property
    def walk(self) -> WalkKey:
        tile, wgrad = self.tile, self.problem.kind == "wgrad"
        spare_threads = wgrad and self.problem.batch * self.strips % (tile.threads // tile.lanes) != 0
        ragged = spare_threads or self.overhangs
        source = self._strip_layout(self.source, self.advance, ragged)
        output = self._strip_layout(self.output, tile.strip, ragged)
        return WalkKey(tile, wgrad, self.depth, self.height, self.width, source, output)

    def _strip_layout(self, spec: TensorSpec, advance: int, ragged: bool) -> StripLayout:
        exact = not ragged and self.strips * advance <= spec.shape[4]
        sample, channel, plane, row, column = spec.live_strides
        if self.tile.channels == 1 and column == 1:
            along_row = _vector_width(spec, sample, channel, plane, row, advance, spec.shape[4])
            return StripLayout(1, None, 1, along_row, exact)
        is_vector = channel == 1 and self.tile.channels > 1
        along_channels = (
            _vector_width(spec, sample, self.tile.channels, plane, row, column) if is_vector else 1
        )
        return StripLayout(fixed_column_stride(spec), 1 if is_vector else None, along_channels, 1, exact)


class StripLayout(NamedTuple):
    """What is compiled in of a tensor's layout. A stride is None where it changes with the sizes."""

    column_stride: int | None
    channel_stride: int | None
    along_channels: int  # the elements of one access
    along_row: int
    exact: bool = False  # the strips tile a row, so only the columns beyond a strip's own need masks


class WalkKey(NamedTuple):
    """All that decides a `Walk`. Sizes enter only through the layouts, which take a few values."""

    tile: Tile
    wgrad: bool
    depth: Axis
    height: Axis
    width: Axis
    source: StripLayout
    output: StripLayout


def fixed_column_stride(spec: TensorSpec) -> int | None:
    """Where only channels lie between neighbouring columns, their stride is the same at every size."""
    sample, _, plane, row, column = spec.live_strides
    return None if 0 < sample < column or 0 < plane < column or 0 < row < column else column


def walk_table(key: WalkKey) -> Walk:
    from faltung.kernels.depthwise.tables import Terms, Walk

    tile, width, n = key.tile, key.width, key.tile.channels
    slide, row_links = _slide(key.height, tile.rows)
    advance, links = tile.strip * width.stride // width.spread, width.links(range(tile.strip))
    source, where = _strip_access(key.source, {i for _, _, i in links}, n, advance)
    output, _ = _strip_access(key.output, set(range(tile.strip)), n, tile.strip)
    columns = [(o * n + c, t * n + c, where[i] + c) for o, t, i in links for c in range(n)]
    if key.wgrad:
        row_terms = Terms.of(slide.taps, ((t, i, o) for o, t, i in row_links))
        column_terms = Terms.of(width.taps * n, ((t, i, o) for o, t, i in columns))
    else:
        row_terms = Terms.of(slide.window, ((o, i, t) for o, t, i in row_links))
        column_terms = Terms.of(tile.strip * n, ((o, i, t) for o, t, i in columns))
    return Walk(n, tile.strip, advance, key.depth, key.height, slide, source, output, row_terms, column_terms)


def _strip_access(
    layout: StripLayout, columns: set[int], channels: int, advance: int
) -> tuple[Access, dict[int, int]]:
    """How to move these columns of a strip, and where each then is in the thread's row."""
    along_row = layout.along_row
    starts = sorted({column // along_row * along_row for column in columns})
    where = {
        start + i: (n * along_row + i) * channels for n, start in enumerate(starts) for i in range(along_row)
    }
    return _access(layout, starts, channels, range(advance if layout.exact else 0)), where


def weights_layout(weight: TensorSpec, channels: int) -> StripLayout:
    per_filter, *others = weight.live_strides
    along_filters = _vector_width(weight, channels, *others) if per_filter == 1 else 1
    return StripLayout(others[-1], per_filter, along_filters, 1)


def weights_table(layout: StripLayout, taps: range, channels: int) -> Access:
    """The access to a thread's filters in one kernel row."""
    return _access(layout, taps, channels, taps)


def _access(layout: StripLayout, starts: Sequence[int], channels: int, unchecked: range) -> Access:
    from faltung.kernels.depthwise.tables import Access

    column_stride, channel_stride = layout.column_stride, layout.channel_stride
    moves = [(column, channel) for column in starts for channel in range(0, channels, layout.along_channels)]
    return Access(
        count=len(moves),
        width=layout.along_channels * layout.along_row,
        offsets=tuple(
            column * (column_stride or 0) + channel * (channel_stride or 0) for column, channel in moves
        ),
        column_steps=tuple(column if column_stride is None else 0 for column, _ in moves),
        channel_steps=tuple(channel if channel_stride is None else 0 for _, channel in moves),
        columns=tuple(column for column, _ in moves),
        checked=tuple(column not in unchecked for column, _ in moves),
    )


def _vector_width(spec: TensorSpec, *steps: int) -> int:
    return math.gcd(WIDEST_WORD // spec.dtype.itemsize, *steps) if spec.aligned else 1


@functools.lru_cache(maxsize=1024)
def _axes(kernel: Ints, stride: Ints, dilation: Ints, padding: Ints, backward: bool) -> tuple[Axis, ...]:
    from faltung.kernels.depthwise.tables import Axis

    return tuple(
        Axis(k, 1, d, (k - 1) * d - p, s) if backward else Axis(k, s, d, p, 1)
        for k, s, d, p in zip(kernel, stride, dilation, padding, strict=True)
    )


@functools.lru_cache(maxsize=1024)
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
