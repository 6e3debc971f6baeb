"""Fixed rules: which algorithms to prefer for a kind of layer, and how many candidates of each to time."""

import math
from typing import NamedTuple

import torch

from faltung.algorithms.base import Candidate
from faltung.problem import Problem, TensorSpec

_DEEPEST_SLIDE = 4096  # bytes of weights for one channel of the result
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


def _suits_own_kernel(problem: Problem) -> bool:
    """cuDNN is made for wide 2D and 3D layers with whole vectors of channels, and sums no bias gradient."""
    if problem.dtype.itemsize > 2 and (not problem.tf32 or problem.kind == "wgrad"):
        return False
    narrowest, ragged = _narrowest(problem), _ragged(problem)
    return (
        narrowest <= 32
        or (problem.rank == 1 and narrowest <= 256)
        or (problem.bias_grad and (narrowest <= 64 or (problem.taps == 1 and narrowest <= 512)))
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
