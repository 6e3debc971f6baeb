"""`faltung.compare`."""

import contextlib
from collections.abc import Callable
from typing import Any

from faltung.calls import state
from faltung.comparison.fairness import lapse_warning
from faltung.comparison.judging import judge
from faltung.comparison.result import Comparison
from faltung.comparison.sides import Callers, Sides
from faltung.comparison.turns import Turns, check_steps
from faltung.errors import FaltungError
from faltung.hooks import switch
from faltung.selection import usage
from faltung.selection.failures import log


def compare(step: Callable[[], object], *, steps: int | None = None, **fields: Any) -> Comparison:
    """Call `step` many times, with stock PyTorch and Faltung taking turns, and report what Faltung gains.

    Args:
        step: One whole step of the job, with its backward pass if it has one.
        steps: How many of each side's to time. None goes on until the ratio is clear, up to 24.
        fields: `Policy`'s fields, over those of the enabled policy if there is one.
    """
    if not callable(step):
        raise TypeError(f"step must be a function that runs one step, not {type(step).__name__}")
    check_steps(steps)
    former, callers = state.enabled_policy(), Callers()
    counts, planning_seconds = usage.counts(), usage.effort.planning_seconds
    with contextlib.ExitStack() as stack:
        if former:
            stack.callback(switch.enable, **vars(former))  # it may need overrides that this policy doesn't
        stack.enter_context(switch.enabled(**((vars(former) if former else {}) | fields)))
        if (policy := state.enabled_policy()) is None:
            raise FaltungError(
                "Faltung can't run with this release of PyTorch, so there is nothing to compare"
            )
        stack.enter_context(usage.listening(callers.note))
        step()
        turns = Turns(Sides(policy, callers), usage.calls_since(counts), steps)
        stack.callback(turns.close)
        if warning := lapse_warning(policy, turns.device.type == "cuda"):
            log.warning("%s", warning)
        while not turns.is_done:
            turns.begin()
            step()
            turns.end()
    name = getattr(step, "__name__", type(step).__name__)
    return judge(turns, f"a call of {name}", usage.effort.planning_seconds - planning_seconds, [])
