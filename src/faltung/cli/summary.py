"""What `faltung run` says when a process ends."""

from collections import Counter
from dataclasses import replace
from typing import TYPE_CHECKING

from faltung.policy import Policy, changed_fields
from faltung.workloads import Layer
from faltung.workloads.recorded import layer_of

if TYPE_CHECKING:
    from faltung.problem import Problem
    from faltung.selection import Stats

MOST_MISSES = 3


def policy_text(policy: Policy | None) -> str:
    from faltung.selection.text import format_bytes

    if policy is None:
        return "none, as the script disabled Faltung"
    changed = changed_fields(policy)
    if policy.limit is not None:
        changed["workspace_limit"] = format_bytes(policy.limit)
    return ", ".join(f"{name}={value}" for name, value in changed.items()) or "the defaults"


def summary(stats: "Stats") -> str:
    if not stats.calls:
        return "no convolution of this process reached Faltung"
    calls: Counter[str] = Counter()
    problems: Counter[str] = Counter()
    for row in stats:
        calls[row.algorithm] += row.calls
        problems[row.algorithm] += 1
    sources = ", ".join(f"{count} {source}" for source, count in Counter(row.source for row in stats).items())
    lines = [f"  {'algorithm':<14}{'passes':>7}{'calls':>10}"]
    lines += [f"  {name:<14}{problems[name]:>7}{count:>10}" for name, count in calls.most_common()]
    headline = f"convolution calls: {stats.calls}; choices: {sources}; tuning: {stats.tuning_seconds:.1f} s"
    return "\n".join([headline, *lines])


def plan_file_summary(stats: "Stats", policy: Policy) -> str:
    """A layer counts once at each size, and as served only if all its passes were."""
    from faltung.selection.store.plan_files import explain_miss
    from faltung.selection.text import describe_pass

    missed: dict[Layer, list[Problem]] = {}
    for row in stats:
        passes = missed.setdefault(replace(layer_of(row.problem), bias=False), [])
        passes += [row.problem] * (row.source != "plan file")
    firsts = [passes[0] for passes in missed.values() if passes]
    served = sum(row.source == "plan file" for row in stats)
    lines = [
        f"the plan file served {len(missed) - len(firsts)} of {len(missed)} layers"
        f" ({served} of {len(stats)} passes)"
    ]
    lines += [
        f"  not {describe_pass(each)}:\n    {explain_miss(each, policy)}" for each in firsts[:MOST_MISSES]
    ]
    if len(firsts) > MOST_MISSES:
        lines.append(f"  and {len(firsts) - MOST_MISSES} more")
    return "\n".join(lines)
