"""Whether PyTorch's own kernel may serve a call that Faltung can't."""

from faltung import compat
from faltung.errors import NoCandidateError
from faltung.policy import ALGORITHMS, Policy
from faltung.problem import PASSES


def broken_demands(policy: Policy, on_gpu: bool) -> list[str]:
    """The fields of a policy that PyTorch's own kernel isn't known to keep."""
    kept = {
        "workspace_limit": policy.limit is None,
        "deterministic": not (policy.deterministic and on_gpu),
        "batch_invariant": not policy.batch_invariant,
        "allow": policy.allow is None or "torch" in policy.allow,
        "deny": all(entry.partition(":")[0] in set(ALGORITHMS) - {"torch"} for entry in policy.deny),
        "require": set(policy.require) <= (set() if on_gpu else {"deterministic"}),
        "force": all(policy.forced(name) in (None, "torch") for name in PASSES),
    }
    return [f"{name}={getattr(policy, name)!r}" for name, is_kept in kept.items() if not is_kept]


def refusal(reason: str, broken: list[str]) -> NoCandidateError:
    return NoCandidateError(
        f"{reason}, and PyTorch's own convolution may break the policy's {', '.join(broken)}"
    )


def leave_all_to_stock(policy: Policy, on_gpu: bool) -> None:
    """For a PyTorch that lacks what Faltung needs. Its own kernel follows its own switches."""
    reason = str(compat.lacking("torch"))
    if broken := broken_demands(policy, on_gpu):
        raise refusal(reason, broken)
    compat.warn_once(reason, "PyTorch's own kernels serve")
