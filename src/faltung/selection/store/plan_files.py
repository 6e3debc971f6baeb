"""List, export, import and clear the store, and read the plan file that a policy names."""

from __future__ import annotations

import functools
import json
import math
import os
import shutil
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch

from faltung import compat
from faltung.devices import describe
from faltung.errors import PlanFileError
from faltung.policy import Policy
from faltung.problem import Device, Problem
from faltung.selection import ranking, shapes
from faltung.selection.failures import log
from faltung.selection.listing import Listing
from faltung.selection.store import folder, misses
from faltung.selection.store.encoding import FORMAT, MALFORMED, decode_record, digest, encode_record, typed
from faltung.selection.store.environment import (
    SOURCE,
    THREADS,
    Environment,
    differences,
    environment_of,
    source_hash,
)
from faltung.selection.store.folder import Store
from faltung.selection.store.records import Entry, Record
from faltung.selection.text import describe_pass, describe_problem

_MARK = "faltung_plans"
_LARGEST_FILE = 2**28


@dataclass(frozen=True)
class StoredPlan:
    record: Record
    choice: str | None  # None if the policy refuses every candidate on record

    @property
    def problem(self) -> Problem:
        return self.record.problem

    @property
    def entry(self) -> Entry | None:
        return self.record.entries.get(self.choice or "")

    @property
    def is_current(self) -> bool:
        """Whether it was made on a device like one here, with the versions that are installed."""
        environment = self.record.environment
        return environment.get(SOURCE) == source_hash() and not _foreign(environment)

    def to_json(self) -> dict[str, Any]:
        return {
            "problem": describe_problem(self.problem),
            "pass": self.problem.layer_pass,
            "device": self.record.environment["device"],
            "choice": self.choice,
            "time_us": self.entry.time if self.entry else None,
            "workspace": self.entry.candidate.workspace if self.entry else None,
            "candidates": len(self.record.entries),
            "current": self.is_current,
        }


class Pin(NamedTuple):
    problem: Problem
    choice: str


_opened: dict[str, list[StoredPlan]] = {}
_missed: set[str] = set()


def list_plans(policy: Policy) -> list[StoredPlan]:
    """Every record in the policy's store, with the best of its candidates that the policy admits."""
    return [_stored_plan(record, policy) for record in Store(policy).records()]


def export_plans(
    path: str | os.PathLike[str], policy: Policy, problems: Iterable[Problem] | None = None
) -> int:
    """Write this machine's stored choices, or only those for `problems`. Returns how many."""
    if problems is None:
        # Of one problem's records under several thread counts, the present count's comes first and wins.
        threads = str(torch.get_num_threads())
        found = [plan for plan in list_plans(policy) if plan.is_current]
        found.sort(key=lambda plan: plan.record.environment.get(THREADS, threads) != threads)
    else:
        found = [_stored_plan(Store(policy).load(problem), policy) for problem in dict.fromkeys(problems)]
    listed = [{"choice": plan.choice, **encode_record(plan.record)} for plan in found if plan.choice]
    lines = ",\n".join(map(json.dumps, listed))
    try:
        folder.publish(Path(path), f'{{"{_MARK}": {FORMAT}, "plans": [\n{lines}\n]}}\n')
    except (OSError, ValueError) as error:
        raise PlanFileError(f"{path}: can't be written: {getattr(error, 'strerror', error)}") from error
    return len(listed)


def import_plans(path: str | os.PathLike[str], policy: Policy) -> int:
    """Merge a plan file into the store, where earlier measurements stay. Returns how many plans it has."""
    found, target = read_plans(path), Store(policy)
    _refuse_foreign(path, found)
    for plan in found:
        environment = dict(plan.record.environment)
        if THREADS in environment:
            environment[THREADS] = str(torch.get_num_threads())
        if environment.get(SOURCE) != source_hash():  # another release's kernels are checked again
            environment[SOURCE] = source_hash()
            for entry in plan.record.entries.values():
                entry.right, entry.error, entry.faulted = None, None, False
        record = target.load(plan.problem, environment)
        record.absorb(plan.record)
        if not target.save(record):
            raise PlanFileError(f"{path}: can't be imported, as {target.root.parent} can't be written")
    return len(found)


def clear_plans(policy: Policy) -> int:
    """Remove every record, and nothing else in the folder. Returns how many there were."""
    target = Store(policy)
    count = len(target.files())
    folder.reset()
    try:
        if target.root.exists():
            shutil.rmtree(target.root)
    except OSError as error:
        raise PlanFileError(f"{target.root}: can't be cleared: {error}") from error
    return count


def read_plans(path: str | os.PathLike[str]) -> list[StoredPlan]:
    """The plans in a file, whichever machine it is for."""
    try:
        with open(path, "rb") as file:
            text = file.read(_LARGEST_FILE + 1)
        if len(text) > _LARGEST_FILE:
            raise PlanFileError(f"{path}: a plan file has at most {_LARGEST_FILE >> 20} MiB")
        data = json.loads(text)
        if data[_MARK] != FORMAT:
            raise PlanFileError(
                f"{path}: has format {data[_MARK]!r:.20}, and this Faltung reads format {FORMAT}"
            )
        found = [
            StoredPlan(decode_record(plan), typed(plan["choice"], str)) for plan in typed(data["plans"], list)
        ]
        if not all(plan.choice for plan in found):
            raise ValueError("a plan's choice is empty")
        return found
    except OSError as error:
        raise PlanFileError(f"{path}: can't be read: {error.strerror}") from error
    except MALFORMED as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else error
        raise PlanFileError(f"{path}: is not a plan file, or is damaged: {cause}") from error


def open_file(policy: Policy) -> bool:
    """Read the policy's plan file, once for all problems. Returns whether it has changed."""
    path = str(policy.plans)
    found = read_plans(path)
    # Asking about a GPU would start CUDA ahead of the program, so then the first convolution does.
    _refuse_foreign(path, [p for p in found if torch.cuda.is_initialized() or not p.problem.device.is_gpu])
    former, _opened[path] = _opened.get(path), found
    if former is None or former == _opened[path]:
        return False
    _pins.cache_clear()
    return True


def reset() -> None:
    _opened.clear()
    _missed.clear()
    _pins.cache_clear()


def pinned(problem: Problem, policy: Policy, *, nearby: bool = False, any_batch: bool = False) -> Pin | None:
    """The plan file's choice for a problem, if there is one."""
    if not policy.plans:
        return None
    if any_batch:
        problem = shapes.batch_free(problem)
    relatives = _pins(str(policy.plans), problem.device, any_batch).get(shapes.family_of(problem), ())
    distances = [shapes.distance(problem, pin.problem) for pin in relatives]
    least = min(distances, default=math.inf)
    nearest = [pin for pin, distance in zip(relatives, distances, strict=True) if distance == least]
    if least == 1:
        exact = shapes.canonical(problem)
        if pin := next((pin for pin in nearest if shapes.canonical(pin.problem) == exact), None):
            return pin
    return nearest[0] if nearby and least <= shapes.NEARBY else None


def problems_in(policy: Policy) -> list[Problem]:
    """Those of its plan file, once that is open."""
    return [plan.problem for plan in _opened.get(str(policy.plans), ())]


def explain_miss(problem: Problem, policy: Policy) -> str:
    """The nearest entry of the policy's plan file or, without one, of its store, and how it differs."""
    if policy.plans:
        return misses.nearest_entry(problem, problems_in(policy), "the plan file")
    here = environment_of(problem.device)
    known = [record.problem for record in Store(policy).records() if record.environment == here]
    return misses.nearest_entry(problem, known, "this machine's store")


def report_miss(problem: Problem, policy: Policy) -> None:
    """Only a file's first, as one that was made for another layout misses every layer."""
    if policy.plans and str(policy.plans) not in _missed:
        _missed.add(str(policy.plans))
        log.warning(
            "the plan file doesn't serve %s: %s", describe_pass(problem), explain_miss(problem, policy)
        )


def report_unused(candidate_id: str, problem: Problem, reason: str) -> None:
    log.warning("the plan file's %s is not used for %s: %s", candidate_id, describe_pass(problem), reason)


@functools.lru_cache(maxsize=16)
def _pins(path: str, device: Device, any_batch: bool) -> dict[Hashable, list[Pin]]:
    """A file's choices for one device, by family."""
    if path not in _opened:
        _opened[path] = read_plans(path)
    found, here = _opened[path], environment_of(device)
    _refuse_foreign(path, found)
    ours = [plan for plan in found if not differences(plan.record.environment, here)]
    # A job on a GPU may run the odd convolution on the CPU, but the reverse is the wrong file.
    if found and not ours and device.is_gpu:
        raise _refusal(path, differences(found[0].record.environment, here))
    families: dict[Hashable, list[Pin]] = {}
    for plan in ours:
        assert plan.choice
        problem = replace(plan.problem, device=device)
        problem = shapes.batch_free(problem) if any_batch and problem.kind != "wgrad" else problem
        families.setdefault(shapes.family_of(problem), []).append(Pin(problem, plan.choice))
    return families


def _refuse_foreign(path: object, found: list[StoredPlan]) -> None:
    for environment in {digest(plan.record.environment): plan.record.environment for plan in found}.values():
        if mismatches := _foreign(environment):
            raise _refusal(path, mismatches)


def _refusal(path: object, mismatches: list[str]) -> PlanFileError:
    return PlanFileError(f"{path}: was made with {', '.join(mismatches)}; tune and export it again here")


def _foreign(environment: Environment) -> list[str]:
    """How an environment differs from the most similar one here."""
    devices = [describe("cpu")]
    if environment["type"] == "cuda":
        if compat.in_bad_fork():
            return []  # a forked worker can neither ask about a GPU nor use one
        devices = [describe(f"cuda:{index}") for index in range(torch.cuda.device_count())] or devices
    return min((differences(environment, environment_of(device)) for device in devices), key=len)


def _stored_plan(record: Record, policy: Policy) -> StoredPlan:
    entries = ranking.contenders(record, Listing(record.problem, policy), ranking.served(record))
    return StoredPlan(record, ranking.ranked(entries, record.problem)[0].candidate.id if entries else None)
