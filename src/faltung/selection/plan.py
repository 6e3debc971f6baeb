"""A chosen candidate, ready to call, and the bounded cache of them."""

from __future__ import annotations

import logging
import os
import threading
import traceback
from dataclasses import replace

import torch
from torch import Tensor

from faltung import recording
from faltung.algorithms.base import NO_EXTRAS, Extras, Runner, Unsupported
from faltung.errors import NoCandidateError
from faltung.policy import Policy
from faltung.problem import Problem
from faltung.selection import usage
from faltung.selection.deterministic import FixedSearch, cannot_replace
from faltung.selection.failures import failure_reason, is_capturing, is_out_of_memory, log, raise_device_fault
from faltung.selection.measure.trial import running_on
from faltung.selection.report import explanation
from faltung.selection.search import Choice, Search
from faltung.selection.store import folder
from faltung.selection.text import describe_pass, format_bytes

MOST_PLANS = 2048
_MOST_REPLACEMENTS = 12
_BELOW_UNBOUNDED = 2**28  # the limit for what replaces a candidate whose need is not known

_any_autocast = torch._C._is_any_autocast_enabled
_no_autocast = torch._C._DisableAutocast


class Plan:
    """Call it with autograd off, and with tensors that match the problem's specs."""

    __slots__ = ("_index", "_policy", "_run", "_tally", "candidate", "problem", "provisional", "source")

    def __init__(self, problem: Problem, policy: Policy, choice: Choice, provisional: bool) -> None:
        self.problem, self._policy = problem, policy
        self.provisional = provisional  # chosen under graph capture, with no timing and perhaps no check
        self._index = (
            problem.device.index if problem.device.is_gpu and torch.cuda.device_count() > 1 else None
        )
        self._adopt(choice)

    def __call__(self, first: Tensor, second: Tensor, extras: Extras = NO_EXTRAS) -> Tensor:
        if tape := recording.thread.tape:
            tape.counters.append(self._tally.replays)
            return self._run(first, second, extras)
        if self._index is not None and torch._C._cuda_getDevice() != self._index:
            with torch.cuda.device(self._index):
                return self(first, second, extras)
        try:
            if _any_autocast():
                with _no_autocast():
                    result = self._run(first, second, extras)
            else:
                result = self._run(first, second, extras)
        except Exception as error:
            replacement = self._move_on(error, first, second, extras)
            if replacement is None:
                raise
            result = replacement
        self._tally.calls += 1
        return result

    def _adopt(self, choice: Choice) -> None:
        self.candidate, self.source = choice.candidate, choice.source
        self._run = choice.runner.__call__
        self._tally = usage.tally_for(self.problem, choice.candidate, choice.source)

    def _move_on(self, error: Exception, first: Tensor, second: Tensor, extras: Extras) -> Tensor | None:
        """The result from another candidate, if any gives one. Otherwise the plan stays as it is."""
        problem, policy, candidate = self.problem, self._policy, self.candidate
        raise_device_fault(candidate.id, problem)
        starved = is_out_of_memory(error)
        # An unchecked candidate meets its compiler only now. Once it has served, suspect the call instead.
        if self._tally.calls and not (starved or isinstance(error, Unsupported)):
            return None
        if policy.deterministic:
            if starved:
                return None
            raise cannot_replace(candidate.id, problem, error) from error
        traceback.clear_frames(error.__traceback__)  # they hold the failed call's scratch memory
        failed = {candidate.id: failure_reason(candidate.id, problem, error)}
        while len(failed) <= _MOST_REPLACEMENTS and not (starved and candidate.workspace == 0):
            if starved:
                # First any smaller need will do. After that, small steps would only fail again.
                need = candidate.workspace or _BELOW_UNBOUNDED
                policy = replace(policy, workspace_limit=need - 1 if len(failed) == 1 else need // 4)
            with exclusively(), running_on(problem.device):
                try:
                    choice = Search(problem, policy, True, failed).choose()
                except NoCandidateError:
                    return None
                candidate = choice.candidate
                try:
                    result = choice.runner(first, second, extras)
                except Exception as next_error:
                    raise_device_fault(candidate.id, problem)
                    starved = is_out_of_memory(next_error)
                    failed[candidate.id] = failure_reason(candidate.id, problem, next_error)
                    continue
            old = self.candidate.id
            log.warning("%s: %s replaces %s (%s)", describe_pass(problem), candidate.id, old, failed[old])
            self._adopt(choice)
            recording.outdate()
            return result
        return None


_plans: dict[tuple[Problem, Policy, bool], Plan] = {}
_captured: list[Runner] = []  # a CUDA graph replays their kernels, which must stay loaded
_lock = threading.RLock()


def exclusively() -> threading.RLock:
    """One choice at a time: two would spoil each other's times."""
    return _lock


def _renew_lock() -> None:
    global _lock
    _lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_lock)


def search_for(problem: Problem, policy: Policy, reuse: bool) -> Search | FixedSearch:
    return (FixedSearch if policy.deterministic else Search)(problem, policy, reuse)


def plan_for(problem: Problem, policy: Policy, *, reuse: bool = True) -> Plan:
    """The plan for a problem. With `reuse=False` it is tuned and stored even if a nearby shape was."""
    key = (problem, policy, reuse)
    if plan := _cached(key):
        return plan
    with exclusively():
        if plan := _cached(key):
            return plan
        with running_on(problem.device):
            search = search_for(problem, policy, reuse)
            choice = search.choose()
        _log_decision(search, choice)
        plan = _plans[key] = Plan(problem, policy, choice, search.evidence.capturing)
        if plan.provisional:
            _captured.append(choice.runner)
        if len(_plans) > MOST_PLANS:
            del _plans[next(iter(_plans))]
        return plan


def prefetch(problem: Problem, policy: Policy) -> None:
    """Start compiling what `plan_for` will need, and return at once. Errors wait for `plan_for`."""
    if not problem.device.is_gpu or _cached((problem, policy, True)):
        return
    try:
        with exclusively(), running_on(problem.device):
            search_for(problem, policy, reuse=True).prefetch()
    except Exception as error:
        log.debug("nothing is prefetched: %s", str(error))


def reset() -> None:
    """Forget the plans and statistics in memory. The store stays."""
    with exclusively():
        for plan in _plans.values():
            plan.provisional = True  # whoever still holds it plans again
        _plans.clear()
        recording.outdate()
        usage.reset()
        folder.reset()


def _cached(key: tuple[Problem, Policy, bool]) -> Plan | None:
    plan = _plans.get(key)
    return None if plan and plan.provisional and not is_capturing(plan.problem.device) else plan


def _log_decision(search: Search | FixedSearch, choice: Choice) -> None:
    if not log.isEnabledFor(logging.INFO):
        return
    table = explanation(search.listing, search.evidence.record, choice.candidate.id, choice.source)
    log.info("%s, workspace %s", table.title, format_bytes(choice.candidate.workspace))
    log.debug("%s", table)
