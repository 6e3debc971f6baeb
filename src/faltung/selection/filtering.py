"""Whether a policy lets a candidate serve. Each function gives the reason why not, or None."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from faltung import compat
from faltung.algorithms.base import Candidate
from faltung.devices import cudnn_graphs_are_off
from faltung.policy import ALGORITHMS, ATTRIBUTES, Policy
from faltung.problem import Problem
from faltung.selection.text import format_bytes

STOCK = "torch"
WRAPPERS = ("split", "per_group")


def refusal(candidate: Candidate, problem: Problem, policy: Policy) -> str | None:
    return demand_refusal(candidate, problem, policy) or limit_refusal(candidate, policy)


def algorithm_refusal(name: str, problem: Problem, policy: Policy) -> str | None:
    """What can be said without listing an algorithm's candidates."""
    forced = policy.forced(problem.layer_pass)
    if forced and name != algorithm_of(forced):
        return f"force={forced}"
    if name in policy.deny:
        return (name == "cudnn" and _cudnn_switch()) or f"deny has {name}"
    if policy.allow and not any(entry in ATTRIBUTES or algorithm_of(entry) == name for entry in policy.allow):
        return "not in allow"
    return None


def demand_refusal(candidate: Candidate, problem: Problem, policy: Policy) -> str | None:
    """Every part of the policy but the workspace limit."""
    forced = policy.forced(problem.layer_pass)
    if forced and forced not in (candidate.algorithm, candidate.id):
        return f"force={forced}"
    for part in _parts(candidate):
        for entry in policy.deny:
            if _matches(part, entry):
                return f"deny has {entry}"
            if entry in part.unknown:
                return f"deny has {entry}, which it may be"
        if policy.deterministic and problem.device.is_gpu and part.algorithm == STOCK:
            return "PyTorch's own choice on a GPU can change from run to run"
    if policy.allow and not _allowed(candidate, policy.allow):
        return "not in allow"
    for attribute in _required(problem, policy):
        if attribute not in candidate.attributes:
            return f"not known to be {attribute}" if attribute in candidate.unknown else f"not {attribute}"
    return None


def limit_refusal(candidate: Candidate, policy: Policy) -> str | None:
    if policy.limit is None:
        return None
    if candidate.workspace is None:
        return "its workspace has no known bound"
    if candidate.workspace > policy.limit:
        return f"needs {format_bytes(candidate.workspace)}, over the limit of {format_bytes(policy.limit)}"
    return None


def algorithm_of(name_or_id: str) -> str:
    return name_or_id.partition(":")[0]


def needs_batch_invariance(problem: Problem, policy: Policy) -> bool:
    return policy.batch_invariant and problem.kind != "wgrad"


def _cudnn_switch() -> str | None:
    """PyTorch's switches for cuDNN reach selection as an entry in `deny`, which the user never wrote."""
    if not compat.cudnn_enabled():
        return "torch.backends.cudnn.enabled is False"
    return "TORCH_CUDNN_V8_API_DISABLED is 1" if cudnn_graphs_are_off() else None


def _required(problem: Problem, policy: Policy) -> Iterator[str]:
    if policy.deterministic:
        yield "deterministic"
    if needs_batch_invariance(problem, policy):
        yield "batch_invariant"
    yield from policy.require


def _parts(candidate: Candidate | None) -> Iterator[Candidate]:
    while candidate:
        yield candidate
        candidate = candidate.inner


def _matches(candidate: Candidate, entry: str) -> bool:
    return entry in (candidate.algorithm, candidate.id) or entry in candidate.attributes


def _allowed(candidate: Candidate, allow: Sequence[str]) -> bool:
    """Allowing `split` and `gemm` means split GEMMs; allowing `split` alone leaves its parts free."""
    if candidate.id in allow:
        return True
    if not any(_matches(candidate, entry) for entry in allow):
        return False
    names_parts = any(
        algorithm_of(entry) in ALGORITHMS and algorithm_of(entry) not in WRAPPERS for entry in allow
    )
    return candidate.inner is None or not names_parts or _allowed(candidate.inner, allow)
