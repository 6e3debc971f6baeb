"""Choose a candidate for each problem: by rules, from the store, or by verified timing."""

from faltung.selection.explain import explain_problem
from faltung.selection.plan import (
    Plan,
    must_switch_to,
    on_forgetting,
    open_plan_file,
    plan_for,
    prefetch,
    reset,
)
from faltung.selection.report import Explanation
from faltung.selection.usage import Stats, stats

__all__ = [
    "Explanation",
    "Plan",
    "Stats",
    "explain_problem",
    "must_switch_to",
    "on_forgetting",
    "open_plan_file",
    "plan_for",
    "prefetch",
    "reset",
    "stats",
]
