"""What a policy finds tuned ahead: in its plan file or, with `search="stored"`, in the store."""

from faltung.policy import Policy
from faltung.problem import Problem
from faltung.selection import ranking
from faltung.selection.store import plan_files
from faltung.selection.store.encoding import digest
from faltung.selection.store.folder import Store


def is_tuned_ahead(policy: Policy) -> bool:
    return bool(policy.plans) or policy.search == "stored"


def has_choice(problem: Problem, policy: Policy) -> bool:
    """At the problem's size, or a nearby one."""
    if plan_files.pinned(problem, policy, nearby=True):
        return True
    store = Store(policy)
    return policy.search == "stored" and any(
        map(ranking.served, [store.load(problem), *store.nearby(problem)])
    )


def fingerprint(policy: Policy) -> str:
    """It changes with the problems that are held."""
    files = Store(policy).files() if policy.search == "stored" else []
    return digest([plan_files.problems_in(policy), [file.parts[-3:] for file in files]])
