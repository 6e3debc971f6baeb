"""Fixed rules: which algorithms to prefer for a kind of layer, and how many candidates of each to time."""

import math
from typing import NamedTuple

import torch

from faltung.algorithms.base import Candidate
from faltung.algorithms.halo.config import LONGEST_STRIDE
from faltung.algorithms.implicit_gemm.layout import collapsed
from faltung.dtypes import HALVES
from faltung.integers import round_up
from faltung.problem import Problem, TensorSpec

_DEEPEST_SLIDE = 4096  # bytes of weights for one channel of the result
_LONGEST_HALO = 128
_FEW_POSITIONS, _MANY_POSITIONS = 2**12, 2**15
# Microseconds to build a cuDNN plan that is known by name, for PyTorch to find one, and to search or compile.
_PLAN_TIME, _STOCK_PLAN_TIME, _SEARCH_TIME = 1000.0, 2000.0, 100_000.0


class Preference(NamedTuple):
    algorithm: str
    timed: int  # how many of its eligible candidates `search="measure"` times; with 0 it is a fall-back


def preferences(problem: Problem) -> list[Preference]:
    """The algorithms that compete without being forced, the best guess first."""
    order = _on_gpu(problem) if problem.device.is_gpu else _on_cpu(problem)
    return [Preference(name, timed) for name, timed in order.items()]


def setup_time(candidate: Candidate, problem: Problem) -> float:
    """About how many microseconds a new size costs a candidate, over what it costs an own kernel."""
    algorithm = (candidate.inner or candidate).algorithm
    if not problem.device.is_gpu or algorithm not in ("cudnn", "torch"):
        return 0.0
    if algorithm == "torch":
        return _SEARCH_TIME if torch.backends.cudnn.benchmark else _STOCK_PLAN_TIME
    return _PLAN_TIME if problem.epilogue.at_most_bias and not problem.is_integer else _SEARCH_TIME


def _on_cpu(problem: Problem) -> dict[str, int]:
    return {"torch": 1, "gemm": 1, "fft": int(problem.taps >= 64), "winograd": 0, "per_group": 0, "split": 0}


def _on_gpu(problem: Problem) -> dict[str, int]:
    if problem.groups > 1 and problem.group_channels == 1:
        leaders = {"depthwise": 4, "implicit_gemm": 0, "cudnn": 0}
    elif problem.is_integer:  # cuDNN compiles each integer plan, for a second or more
        leaders = {"implicit_gemm": 6, "cudnn": 0}
    elif _suits_own_kernel(problem):
        leaders = {"implicit_gemm": 6, "cudnn": 5}
    else:  # cuDNN's own order is least reliable for weight gradients
        leaders = {"cudnn": 12 if problem.kind == "wgrad" else 8, "implicit_gemm": 2}
    if "depthwise" not in leaders and _may_slide(problem):
        if _slides_well(problem):
            leaders = {"sliding": 3} | leaders
        elif max(problem.stride) == 1 and _positions(problem) >= _MANY_POSITIONS:
            leaders["sliding"] = 2
    if "depthwise" not in leaders and _may_gather(problem):
        if _gathers_well(problem):  # the others stay for tight limits, and for sizes that it must copy
            leaders = {"halo": 3} | {name: 2 for name in leaders if name != "sliding"}
        else:
            leaders["halo"] = 2
    others = {"torch": 1, "gemm": 2 * _is_patch_embedding(problem), "fft": 2 * _has_long_kernel(problem)}
    return leaders | others | {"split": 0, "per_group": 0, "winograd": 0}


def _is_patch_embedding(problem: Problem) -> bool:
    return problem.kernel == problem.stride and problem.taps >= 16


def _has_long_kernel(problem: Problem) -> bool:
    return problem.taps >= 256 * math.prod(problem.stride)


def _narrowest(problem: Problem) -> int:
    return min(problem.group_channels, problem.group_filters)


def _ragged(problem: Problem) -> list[TensorSpec]:
    """Those of x and y whose channels are not whole vectors."""
    return [spec for spec in (problem.x, problem.y) if spec.shape[1] % spec.vector_length]


def _has_half_vectors(problem: Problem) -> bool:
    """cuDNN reads such a channels-first matrix product with its oldest kernels."""
    x = problem.x
    is_product = problem.taps == 1 and x.shape[2:] == problem.y.shape[2:] and x.is_channels_first
    return (
        is_product
        and _narrowest(problem) <= 256
        and math.prod(x.shape[2:]) % x.vector_length * 2 == x.vector_length
    )


def _suits_own_kernel(problem: Problem) -> bool:
    """cuDNN is made for wide 2D and 3D layers with whole vectors of channels, and sums no bias gradient."""
    if problem.dtype.itemsize > 2 and (not problem.tf32 or problem.kind == "wgrad"):
        return False
    narrowest, ragged = _narrowest(problem), _ragged(problem)
    return (
        narrowest <= 32
        or (problem.rank == 1 and narrowest <= 256)
        or (problem.bias_grad and (narrowest <= 64 or (problem.taps == 1 and narrowest <= 512)))
        or _has_half_vectors(problem)
        or (bool(ragged) and (narrowest <= 64 or ragged == [problem.result]))
    )


def _positions(problem: Problem) -> int:
    return problem.y.numel // problem.y.shape[1]


def _may_slide(problem: Problem) -> bool:
    """A box needs a second axis to spread over. All but the weight gradient keep weights in shared memory."""
    if problem.device.capability[0] != 9 or sum(size > 1 for size in problem.y.shape[2:]) < 2:
        return False
    depth = problem.taps * problem.first.shape[1] // problem.groups * problem.dtype.itemsize
    shares_inputs = any(size > stride for size, stride in zip(problem.kernel, problem.stride, strict=True))
    fits = problem.kind == "wgrad" or depth <= _DEEPEST_SLIDE
    return shares_inputs and fits and _positions(problem) >= _FEW_POSITIONS


def _slides_well(problem: Problem) -> bool:
    narrowest, ragged = _narrowest(problem), _ragged(problem)
    if problem.x.shape[1] <= problem.x.vector_length:  # an image pays for its copy only under a large kernel
        return problem.taps >= 32 and (
            problem.kind == "wgrad" or (problem.kind == "forward" and problem.y not in ragged)
        )
    if ragged:
        return False
    slow_in_cudnn = problem.kind == "wgrad" and (problem.bias_grad or max(problem.dilation) > 1)
    return narrowest <= 32 or (max(problem.stride) == 1 and (narrowest <= 64 or slow_in_cudnn))


def _has_whole_rows(spec: TensorSpec) -> bool:
    return spec.is_channels_first and spec.aligned and spec.shape[-1] % spec.vector_length == 0


def _fills_boxes(problem: Problem) -> bool:
    width = problem.y.shape[-1]
    return width >= 0.8 * round_up(width, 32)


def _may_gather(problem: Problem) -> bool:
    """`halo` gains where it spares the others' copies, and in weight gradients."""
    has_dtype = problem.tf32 or problem.dtype in HALVES
    if problem.device.capability[0] != 9 or not has_dtype or _positions(problem) < _FEW_POSITIONS:
        return False
    if max(problem.stride) > LONGEST_STRIDE or problem.kernel[-1] * problem.dilation[-1] > _LONGEST_HALO:
        return False
    if problem.kind == "wgrad" and problem.tf32:
        return True
    merged = collapsed(problem)
    if problem.taps == max(problem.stride) == 1 or problem.first.shape[1] < 8:
        return False
    if _has_whole_rows(merged.first):
        return True
    has_taps_to_share = problem.kind == "wgrad" and merged.kernel[-1] > 1 == max(problem.stride)
    return has_taps_to_share and problem.x.is_channels_last and _fills_boxes(merged) and not _ragged(problem)


def _gathers_well(problem: Problem) -> bool:
    if problem.taps == 1:
        return False
    merged = collapsed(problem)
    if problem.kind == "wgrad":
        in_place = _has_whole_rows(merged.x) and _has_whole_rows(merged.y)
        return problem.tf32 or (in_place and _fills_boxes(merged) and _has_long_legs(merged))
    return _has_long_legs(merged) and (problem.kind == "forward" or merged.stride[-1] in (1, 2, 4, 8))


def _has_long_legs(problem: Problem) -> bool:
    """With a dilation, a box slides through only every so many planes."""
    outer = zip(problem.y.shape[2:-1], problem.dilation, strict=False)
    return all(dilation == 1 or size >= 8 * dilation for size, dilation in outer)
