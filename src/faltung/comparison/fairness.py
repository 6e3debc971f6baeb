"""What the reader of a comparison must know before trusting it."""

import torch

from faltung.calls import state
from faltung.calls.stepping_aside import broken_demands
from faltung.comparison.profiling import Profile
from faltung.comparison.sides import FALTUNG, STOCK
from faltung.comparison.turns import Turns
from faltung.policy import Policy

_UNEVEN_WORK = 1.1
_UNEVEN_COMPILING = 0.25  # of the convolution calls


def lapse_warning(policy: Policy, on_gpu: bool) -> str | None:
    broken = broken_demands(policy, on_gpu)
    if policy.deterministic and not on_gpu:  # each side repeats its own bits, but not the other's
        broken.append("deterministic=True")
    if not broken:
        return None
    return f"Stock's turns run PyTorch's own kernels, so they don't keep to {', '.join(broken)}."


def _compiling_objection(stock: Profile, ours: Profile, policy: Policy) -> str | None:
    shares = [side.compiled_calls / max(side.calls, 1) for side in (stock, ours)]
    if abs(shares[0] - shares[1]) > _UNEVEN_COMPILING:
        return (
            f"Compiled graphs made {shares[0]:.0%} of stock's convolution calls, but {shares[1]:.0%} of"
            " Faltung's. Each side needs graphs of its own, which may have passed Dynamo's limit on"
            " recompiling. Time each side in a process of its own."
        )
    if policy.fuse and stock.graphs & ours.graphs:
        return (
            "Both sides ran a graph that was compiled for stock, so `fuse` had no effect on it. Call"
            " torch.compiler.reset() first, or compare before the model's first call."
        )
    return None


def objections(turns: Turns) -> list[str]:
    """Each is a reason why the ratio doesn't say what Faltung gains."""
    stock, ours, policy = turns.readings[STOCK], turns.readings[FALTUNG], turns.sides.policy
    found = []
    if stock.problems:
        found.append(
            "Convolutions reached Faltung in stock's turns. The step enables Faltung itself, calls"
            " faltung.conv, or runs a graph that was compiled for Faltung."
        )
    if ours.milliseconds and not ours.problems:
        found.append(
            "No convolution reached Faltung in its own turns. The step has none, disables Faltung, or replays"
            " a CUDA graph, which keeps the kernels of the side that captured it."
        )
    if (
        stock.profile
        and ours.profile
        and (reason := _compiling_objection(stock.profile, ours.profile, policy))
    ):
        found.append(reason)
    has_float32 = any(each.dtype == torch.float32 and each.device.is_gpu for each in ours.problems)
    if has_float32 and state.resolve(policy).tf32 != state.resolve(Policy()).tf32:
        found.append(f"Only {'Faltung' if policy.tf32 else 'stock'} may multiply float32 as TF32.")
    return found


def notices(turns: Turns) -> list[str]:
    ours, on_gpu = turns.readings[FALTUNG], turns.device.type == "cuda"
    found = [lapse_warning(turns.sides.policy, on_gpu)]
    if turns.sides.kept_overrides:
        found.append(
            "Other threads run convolutions too, so Faltung's overrides stayed in place in stock's turns."
            " That costs stock host time in each call."
        )
    if ours.flops and max(ours.flops) > _UNEVEN_WORK * min(ours.flops):
        found.append(
            "The steps differ in size, so the sides didn't get the same work. That widens the scatter, and"
            " the two profiled steps may not match."
        )
    if turns.steps_with_tuning:
        found.append(
            f"Steps of Faltung's that are left out, because it tuned in them: {turns.steps_with_tuning}."
        )
    if turns.why_no_profile:
        found.append(f"There is no profile: {turns.why_no_profile}")
    elif on_gpu and ours.profile and not ours.profile.total:
        found.append("The profiler saw no kernel of any operator, so there are no device times.")
    return list(filter(None, found))
