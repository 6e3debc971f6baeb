"""A chosen candidate, ready to call, and the way to one for any problem."""

from __future__ import annotations

import functools
import traceback
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from faltung import compat, forks, recording
from faltung.algorithms.base import NO_EXTRAS, Extras, Unsupported
from faltung.errors import NoCandidateError
from faltung.integers import ceil_div
from faltung.policy import Policy
from faltung.problem import Device, Ints, Problem, TensorSpec, changed
from faltung.selection import shapes, usage
from faltung.selection.choice import Choice
from faltung.selection.deterministic import FixedSearch, cannot_replace
from faltung.selection.failures import failure_reason, is_capturing, is_out_of_memory, log, raise_device_fault
from faltung.selection.family import families, family_for
from faltung.selection.measure.trial import running_on
from faltung.selection.search import Search
from faltung.selection.store import folder, plan_files
from faltung.selection.text import describe_pass

_MOST_REPLACEMENTS = 12
_BELOW_UNBOUNDED = 2**28  # the limit for what replaces a candidate whose need is not known


@functools.cache
def must_switch_to(device: Device) -> bool:
    """Whether another device may be the current one."""
    return device.is_gpu and torch.cuda.device_count() > 1


def on_device(run: Callable[..., Any], device: Device) -> Callable[..., Any]:
    """The function, made to run with this device as the current one."""

    def switch_and_run(*arguments: Any) -> Any:
        with torch.cuda.device(device.index):
            return run(*arguments)

    return switch_and_run if must_switch_to(device) else run


class Plan:
    """Call it with autograd off, and with tensors that match the problem's specs.

    Its holder asks for a new one after `patience` calls, or once the `awaited` compilations have ended.
    """

    __slots__ = (
        *("_index", "_policy", "_run", "_tally"),
        *("anchor", "awaited", "candidate", "patience", "problem", "provisional", "source"),
    )

    def __init__(self, problem: Problem, policy: Policy, choice: Choice, provisional: bool) -> None:
        self.problem, self._policy = problem, policy
        self.provisional = provisional  # chosen under graph capture, with no timing and perhaps no check
        self.patience, self.awaited = 1 if provisional else choice.patience, choice.awaited
        self._index = problem.device.index if must_switch_to(problem.device) else None
        self._adopt(choice)

    def __call__(self, first: Tensor, second: Tensor, extras: Extras = NO_EXTRAS) -> Tensor:
        if tape := recording.thread.tape:
            tape.meters.append(self._tally.replays)
            return self._run(first, second, extras)
        if self._index is not None and compat.current_device() != self._index:
            with torch.cuda.device(self._index):
                return self(first, second, extras)
        try:
            if compat.any_autocast():
                with compat.no_autocast():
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

    def reaches(self, input_shape: Ints) -> bool:
        """Whether the layer would get the same choice with an input of this shape."""
        if self.anchor is None or 0 in input_shape:
            return False
        near = self.anchor.problem
        near_shape = (near.y if near.transposed else near.x).shape
        distance = shapes.size_distance(input_shape, near_shape)
        if distance <= shapes.NEARBY and self.anchor.unread:
            # Records go by x, which is a transposed layer's output and grows with its input.
            axes = zip(near.x.shape, input_shape, near_shape, strict=True)
            batch, _, *image = (ceil_div(size * new, old) for size, new, old in axes)
            sizes = (batch, *image)
            return all(shapes.size_distance(sizes, others) >= distance for others in self.anchor.unread)
        return distance <= shapes.NEARBY

    def count_nearby(self, layer_input: TensorSpec, layer_output: TensorSpec) -> None:
        """A call that it `reaches` has run."""
        assert self.anchor
        x, y = (layer_output, layer_input) if self.problem.transposed else (layer_input, layer_output)
        usage.tally_for(changed(self.problem, x=x, y=y), self.candidate, self.anchor.source).calls += 1

    def _adopt(self, choice: Choice) -> None:
        self.candidate, self.source, self.anchor = choice.candidate, choice.source, choice.anchor
        self._run = choice.runner.__call__
        self._tally = usage.tally_for(self.problem, choice.candidate, choice.source)

    def _move_on(self, error: Exception, first: Tensor, second: Tensor, extras: Extras) -> Tensor | None:
        """The result from another candidate, if any gives one. Otherwise the plan stays as it is."""
        problem, policy, candidate = self.problem, self._policy, self.candidate
        raise_device_fault(candidate.id, problem)
        starved = is_out_of_memory(error)
        # An unchecked candidate meets its compiler only now. Once it has served, suspect the call instead.
        if self._tally.total and not (starved or isinstance(error, Unsupported)):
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
                    choice = Search(problem, policy, True, {}, failed).choose()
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
            with exclusively():
                family_for(problem, self._policy).replacements[problem] = candidate.id, choice.source
            return result
        return None


_captured: dict[tuple[Problem, Policy], Plan] = {}  # for the rest of a capture
_kept: list[Plan] = []  # a CUDA graph replays their kernels, which must stay loaded
_forgetters: list[Callable[[], None]] = []
_lock = forks.Lock()


def exclusively() -> forks.Lock:
    """One choice at a time: two would spoil each other's times."""
    return _lock


def search_for(problem: Problem, policy: Policy, reuse: bool) -> Search | FixedSearch:
    return family_for(problem, policy).search(problem, reuse)


def plan_for(
    problem: Problem,
    policy: Policy,
    *,
    reuse: bool = True,
    earlier: int = 0,
    before_search: Callable[[], None] | None = None,
) -> Plan:
    """The plan for a problem that has had `earlier` calls.

    With `reuse=False` it is tuned and stored even if a nearby shape was. `before_search` is called if the
    choice takes more than what this process remembers.
    """
    capturing = is_capturing(problem.device)
    with exclusively():
        if capturing and (plan := _captured.get((problem, policy))):
            return plan
        choice = family_for(problem, policy).choose(
            problem, reuse, 0 if capturing else earlier, before_search
        )
        plan = Plan(problem, policy, choice, capturing)
        if capturing:
            _captured[problem, policy] = plan
            _kept.append(plan)
        elif _captured:
            _captured.pop((problem, policy), None)
        return plan


def prefetch(problem: Problem, policy: Policy) -> None:
    """Start compiling what `plan_for` will need, and return at once. Errors wait for `plan_for`."""
    if not problem.device.is_gpu:
        return
    try:
        with exclusively(), running_on(problem.device):
            search_for(problem, policy, reuse=True).prefetch()
    except Exception as error:
        log.debug("nothing is prefetched: %s", str(error))


def open_plan_file(policy: Policy) -> None:
    """Read it now, so that a bad file raises at once and a later change to it does no harm."""
    if policy.plans:
        with exclusively():
            if plan_files.open_file(policy):
                _forget_choices()


def on_forgetting(forget: Callable[[], None]) -> None:
    """For whoever holds plans."""
    _forgetters.append(forget)


def _forget_choices() -> None:
    families.clear()
    _captured.clear()
    for forget in _forgetters:
        forget()


def reset() -> None:
    """Forget the plans and statistics in memory. The store stays."""
    with exclusively():
        _forget_choices()
        usage.reset()
        folder.reset()
        plan_files.reset()
