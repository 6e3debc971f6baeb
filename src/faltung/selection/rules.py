"""Fixed rules: which algorithms to prefer for a kind of layer, and how many candidates of each to time."""

from typing import NamedTuple

from faltung.problem import Problem


class Preference(NamedTuple):
    algorithm: str
    timed: int  # how many of its eligible candidates `search="measure"` times; with 0 it is a fall-back


def preferences(problem: Problem) -> list[Preference]:
    """The algorithms that compete without being forced, the best guess first."""
    order = _on_gpu(problem) if problem.device.is_gpu else _on_cpu(problem)
    return [Preference(name, timed) for name, timed in order.items()]


def _on_cpu(problem: Problem) -> dict[str, int]:
    return {"torch": 1, "gemm": 1, "fft": int(problem.taps >= 64), "winograd": 0, "per_group": 0, "split": 0}


def _on_gpu(problem: Problem) -> dict[str, int]:
    fall_backs = {"gemm": 0, "split": 0, "per_group": 0, "fft": 0, "winograd": 0}
    if problem.groups > 1 and problem.group_channels == 1:
        return {"depthwise": 4, "torch": 1, "implicit_gemm": 0, "cudnn": 0, **fall_backs}
    return {"cudnn": 6, "implicit_gemm": 4, "torch": 1, **fall_backs}
