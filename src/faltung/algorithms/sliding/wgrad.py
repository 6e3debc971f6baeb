"""The host's side of `kernels.sliding.wgrad`."""

from __future__ import annotations

from torch import Tensor

from faltung.algorithms.base import Extras, Runner
from faltung.algorithms.implicit_gemm.layout import collapsed, weight_walk
from faltung.algorithms.shared.partial_sums import (
    LONGEST_SUM,
    SplitSums,
    partial_weights,
    split_floats,
)
from faltung.algorithms.sliding.config import Config
from faltung.algorithms.sliding.folding import FoldedCopy, folds
from faltung.algorithms.sliding.walk import BOX, Walk
from faltung.integers import ceil_div, round_up
from faltung.launch.arguments import Const, Multiple, Pointer, divisor, hinted
from faltung.launch.kernel import Launch
from faltung.problem import Problem

ROWS = 64


class Tiling(Walk):
    def __init__(self, problem: Problem, config: Config) -> None:
        super().__init__(problem, config)
        rows = config.teams * config.tiles * ROWS
        self.row_tiles = ceil_div(self.loads * config.channels, rows)
        weight_tiles = self.row_tiles * self.column_tiles * self.packs
        at_once = max(1, problem.device.multiprocessors // weight_tiles)
        self.most_splits = round_up(ceil_div(self.steps * BOX, LONGEST_SUM), at_once)
        self.share = ceil_div(self.steps, self.most_splits)
        self.splits = ceil_div(self.steps, self.share)
        self.programs = weight_tiles * self.splits
        self.workspace = 4 * self.splits * split_floats(problem)
        self.registers = config.tiles * self.window * config.columns // 2 + 16
        buffered = config.stages * rows + (config.stages + self.window - 1) * config.columns
        self.shared_bytes = buffered * BOX * problem.dtype.itemsize


def _multiply(problem: Problem, config: Config, tiling: Tiling) -> Launch:
    from faltung.kernels.sliding.wgrad import Form, weight_gradient

    partial = partial_weights(problem)
    origin, tap_strides = weight_walk(problem, partial.live_strides[2:])
    form = Form(
        axes=1 + problem.rank,
        slide=tiling.slide,
        kernel=tiling.kernel,
        window=tiling.window,
        loads=tiling.loads,
        chunks=tiling.chunks,
        columns=config.columns,
        width=config.channels,
        stack=ROWS // config.channels,
        tiles=config.tiles,
        teams=config.teams,
        stages=config.stages,
        bias=int(problem.bias_grad),
        wide=tiling.workspace >= 2**32,
    )
    arguments = {
        "x": tiling.tensor_map(tiling.source, config.channels),
        "y": tiling.tensor_map(problem.y, config.columns, stepped=False),
        "partials": Pointer.to(partial),
        "partial_origin": hinted(origin, partial.dtype),
        "bias_origin": partial.numel,
        "pack_stride": hinted(partial.numel // tiling.packs, partial.dtype),
        "split_stride": Multiple(split_floats(problem), 16),
        "row_tiles": divisor(tiling.row_tiles),
        "form": Form(*map(Const, form)),
        **tiling.arguments(tiling.share, partial, tap_strides, 1),
    }
    return Launch(weight_gradient, (tiling.programs,), problem.device, arguments, num_warps=4)


class WeightGradient(Runner):
    """Its bias gradient is the sum of y, so a transposed layer's is not its job."""

    def __init__(self, problem: Problem, config: Config) -> None:
        super().__init__(problem)
        problem = collapsed(problem)
        tiling = Tiling(problem, config)
        self._fold = FoldedCopy(problem) if folds(problem) else None
        self._multiply = _multiply(problem, config, tiling)
        self._sums = SplitSums(problem, tiling.splits, tiling.most_splits)

    def write(self, first: Tensor, second: Tensor, result: Tensor, extras: Extras) -> None:
        x, partials = self._fold(first) if self._fold else first, self._sums.allocate()
        self._multiply(x, second, partials)
        self._sums.add_up(partials, result, extras)
