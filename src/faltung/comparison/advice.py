"""What to try next, from what a comparison saw."""

from collections.abc import Callable, Iterator

import torch

from faltung.comparison.result import Comparison
from faltung.comparison.turns import Readings
from faltung.policy import Policy
from faltung.problem import Problem
from faltung.selection import usage

_LARGE_SHARE = 0.15  # of the device time
_LONG_TUNING = 5.0  # seconds


def _is_mostly(readings: Readings, holds: Callable[[Problem], bool]) -> bool:
    """By the convolutions' arithmetic."""
    work = [(calls * problem.flops, holds(problem)) for problem, calls in readings.problems.items()]
    return 2 * sum(flops for flops, is_so in work if is_so) > sum(flops for flops, _ in work)


def _mostly_prefers_channels_last(readings: Readings) -> bool:
    """`halo` reads channels-first in place, so its layers have nothing to gain."""
    in_place = {row.problem for row in usage.stats() if row.algorithm == "halo"}
    return _is_mostly(readings, lambda problem: not (problem.first.is_channels_last or problem in in_place))


def _on_gpu(found: Comparison, ours: Readings, policy: Policy) -> Iterator[str]:
    profile = ours.profile
    is_compiled = bool(profile and profile.compiled_calls)

    def share(*kinds: str) -> float:
        return (
            sum(profile.kinds.get(kind, 0) for kind in kinds) / profile.total
            if profile and profile.total
            else 0
        )

    if found.faltung.host_is_limit:
        yield (
            "The GPU waits for the host, so faster kernels gain little. Try a larger batch, more DataLoader"
            " workers, fewer calls such as .item() that wait for the GPU, or CUDA graphs."
        )
    if not (policy.norms or is_compiled) and share("norms") > _LARGE_SHARE:
        yield f"Norms take {share('norms'):.0%} of the device time. Try norms=True (--norms)."
    if is_compiled and not policy.fuse:
        yield "Try fuse=True (--fuse), which makes compiled graphs channels-last and fuses into their layers."
    if not (is_compiled or policy.channels_last) and _mostly_prefers_channels_last(ours):
        yield (
            "Most convolutions get channels-first tensors, and run in kernels that prefer channels-last. Try"
            " channels_last=True (--channels-last)."
        )
    if not is_compiled and (rest := share("copies", "other")) > _LARGE_SHARE:
        yield f"Copies and small operators take {rest:.0%} of the device time. Try torch.compile."
    if _is_mostly(ours, lambda problem: problem.dtype == torch.float32):
        yield "Most convolutions are float32. Try torch.autocast with bfloat16, if the model allows it."
    if found.verdict == "faster" and not torch.backends.cudnn.benchmark and len(set(ours.flops)) == 1:
        yield "Stock ran without torch.backends.cudnn.benchmark. Turn that on to see stock at its best."


def suggestions(found: Comparison, ours: Readings, policy: Policy) -> list[str]:
    if found.unfair:
        return []
    if found.setup["type"] == "cuda":
        made = list(_on_gpu(found, ours, policy))
    else:
        made = ["Faltung's own kernels are for NVIDIA GPUs. Compare on the GPU that the job will use."]
    if found.verdict == "slower" and (policy.limit is not None or policy.deterministic):
        made.append("A limit or determinism can cost speed. Compare without it to see how much.")
    if found.verdict == "within the noise":
        made.append("To tell a smaller difference, time more steps (--compare-steps) on a quiet machine.")
    if found.tuning_seconds > _LONG_TUNING:
        made.append(
            "The next run here finds the choices stored. For other machines, use `faltung run --record` and"
            " `faltung tune --export`."
        )
    return made
