"""The host's side of `kernels.sliding.convolve`: the forward pass and the input gradient."""

from __future__ import annotations

from torch import Tensor

from faltung.algorithms.base import Extras, Runner
from faltung.algorithms.implicit_gemm.layout import collapsed, weight_walk
from faltung.algorithms.shared.epilogue import epilogue_argument, epilogue_values
from faltung.algorithms.sliding.config import Config
from faltung.algorithms.sliding.folding import FoldedCopy, folds
from faltung.algorithms.sliding.walk import BOX, Walk
from faltung.integers import ceil_div
from faltung.launch.arguments import Pointer, compiled_in, hinted, needs_wide_offsets, vector_strides
from faltung.launch.kernel import Launch
from faltung.problem import Problem


class Tiling(Walk):
    def __init__(self, problem: Problem, config: Config) -> None:
        super().__init__(problem, config)
        weight_tiles = self.column_tiles * self.packs
        walkers = config.teams * max(1, problem.device.multiprocessors // weight_tiles)
        self.share = ceil_div(self.steps, walkers)
        self.programs = weight_tiles * ceil_div(self.steps, self.share * config.teams)
        row_bytes = config.channels * problem.dtype.itemsize
        # Moving the sums up takes room for one more.
        self.registers = (self.window + 1) * config.columns // 2 + config.tiles * row_bytes // 16
        turning = 4 * BOX * config.columns * self.stores_positions
        self.shared_bytes = self.loads * self.window * config.columns * row_bytes + config.teams * (
            config.stages * config.tiles * BOX * row_bytes + turning
        )


def _launch(problem: Problem, config: Config) -> Launch:
    from faltung.kernels.sliding.convolve import Form, convolve

    w, target = problem.w, problem.result
    tiling, is_forward = Tiling(problem, config), problem.kind == "forward"
    weight_origin, tap_strides = weight_walk(problem, w.live_strides[2:])
    if not is_forward:
        weight_origin += sum(
            (size - 1) * stride for size, stride in zip(problem.kernel, tap_strides, strict=True)
        )
        tap_strides = tuple(-stride for stride in tap_strides)
    depth_axis = int(is_forward)
    form = Form(
        axes=1 + problem.rank,
        slide=tiling.slide,
        kernel=tiling.kernel,
        window=tiling.window,
        loads=tiling.loads,
        chunks=tiling.chunks,
        columns=config.columns,
        depth=config.channels,
        walkers=config.teams,
        stages=config.stages,
        burst=config.tiles,
        run=min(config.columns // 4, target.vector_length),
        positions_adjacent=tiling.stores_positions,
        depth_adjacent=w.live_strides[depth_axis] == 1 or bool(tiling.folding),
        columns_are_filters=is_forward,
        wide=needs_wide_offsets(target, *(step.tensor for step in problem.epilogue.sums))
        or max(target.live_strides) * BOX >= 2**30,
    )
    pack_stride = config.pack * problem.group_filters * w.live_strides[0] if tiling.packs > 1 else 0
    arguments = {
        "source": tiling.tensor_map(tiling.source, config.channels),
        "weight": Pointer.to(w),
        "target": Pointer.to(target),
        "epilogue": epilogue_argument(
            problem.epilogue, lambda spec: vector_strides(spec, tiling.position_run)
        ),
        "strides": vector_strides(target, tiling.position_run),
        "weight_origin": hinted(weight_origin, w.dtype),
        "pack_stride": hinted(pack_stride, w.dtype),
        "form": compiled_in(form),
        **tiling.arguments(tiling.share, w, tap_strides, depth_axis),
    }
    return Launch(convolve, (tiling.programs,), problem.device, arguments, num_warps=4)


class Convolve(Runner):
    def __init__(self, problem: Problem, config: Config) -> None:
        super().__init__(problem)
        problem = collapsed(problem)
        self._fold = FoldedCopy(problem) if folds(problem) else None
        self._launch = _launch(problem, config)
        self._epilogue_values = epilogue_values(problem.epilogue)

    def write(self, first: Tensor, second: Tensor, result: Tensor, extras: Extras) -> None:
        source = self._fold(first) if self._fold else first
        self._launch(source, second, result, *self._epilogue_values(extras))
