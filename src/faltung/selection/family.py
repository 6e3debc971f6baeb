"""What this process knows of one layer under one policy, over all its sizes."""

from __future__ import annotations

import functools
import gc
import logging
from collections.abc import Callable, Hashable

from faltung.policy import Policy
from faltung.problem import Ints, Problem
from faltung.recording import NEVER
from faltung.selection import background, shapes, usage
from faltung.selection.anchors import Anchor, first_ready
from faltung.selection.background import BackgroundSearch
from faltung.selection.choice import Basis, Choice
from faltung.selection.deterministic import FixedSearch, Ranges
from faltung.selection.failures import is_capturing, log
from faltung.selection.measure.evidence import Verdicts
from faltung.selection.measure.trial import running_on
from faltung.selection.report import explanation
from faltung.selection.search import Search
from faltung.selection.store import plan_files
from faltung.selection.store.folder import Store
from faltung.selection.text import format_bytes

MOST_FAMILIES = 4096
_MOST_ANCHORS = 64
_SECONDS_A_COLLECTION = 8.0  # of tuning

families: dict[Hashable, Family] = {}


class _Collector:
    """Searching makes many objects, which would bring on a full collection in some later, quick call."""

    def __init__(self) -> None:
        self._collected_at = 0.0

    def after_search(self) -> None:
        spent = usage.effort.tuning_seconds
        if gc.isenabled() and abs(spent - self._collected_at) > _SECONDS_A_COLLECTION:
            self._collected_at = spent
            gc.collect()


_collector = _Collector()


def family_for(problem: Problem, policy: Policy) -> Family:
    key = (shapes.family_of(problem), problem.device, policy)
    if (family := families.get(key)) is None:
        family = families[key] = Family(problem, policy)
        if len(families) > MOST_FAMILIES:
            del families[next(iter(families))]
    return family


class Family:
    def __init__(self, member: Problem, policy: Policy) -> None:
        self._member, self._policy = member, policy
        self._verdicts: Verdicts = {}
        self._ranges: Ranges = {}
        self._anchors: dict[Problem, Anchor] = {}  # by the problem that others must be near
        self._pending: dict[Anchor, BackgroundSearch] = {}  # of the anchors that hold an interim choice
        self.replacements: dict[Problem, tuple[str, str]] = {}  # the id and source, where a call has failed

    @functools.cached_property
    def _unread(self) -> set[Ints]:
        """The sizes that have a record in the store, which has not been read yet."""
        return set() if self._policy.search == "heuristic" else Store(self._policy).sizes(self._member)

    @property
    def is_tuning(self) -> bool:
        return bool(self._pending)

    def search(self, problem: Problem, reuse: bool) -> Search | FixedSearch:
        if self._policy.deterministic:
            return FixedSearch(problem, self._policy, reuse, self._verdicts, self._ranges)
        return Search(problem, self._policy, reuse, self._verdicts)

    def choose(
        self, problem: Problem, reuse: bool, earlier: int, before_search: Callable[[], None] | None
    ) -> Choice:
        policy = self._policy
        if reuse and not policy.deterministic:
            if self.replacements and problem in self.replacements:
                id_, source = self.replacements[problem]
                if choice := first_ready([id_], problem, policy, source, self._verdicts):
                    return choice
            anchor = self._anchor_for(problem)
            if anchor in self._pending:
                anchor = self._advanced(anchor, problem, earlier)
            if anchor and (choice := self._served_by(anchor, problem, earlier)):
                return choice
        search = self.search(problem, reuse)
        if isinstance(search, FixedSearch) and search.is_ranked:
            return self._decided(search, search.choose())
        if before_search and (policy.deterministic or policy.search != "background"):
            before_search()
        with running_on(problem.device):
            if reuse and policy.search == "background" and isinstance(search, Search):
                return self._start_in_background(search)
            choice = self._decided(search, search.choose())
        _collector.after_search()
        return choice

    def _anchor_for(self, problem: Problem) -> Anchor | None:
        """The nearest, unless the plan file or the store has something nearer."""
        if pin := plan_files.pinned(problem, self._policy, nearby=True):
            return self._anchors.get(pin.problem)
        least, nearest = shapes.NEARBY, None
        for near, anchor in self._anchors.items():
            distance = shapes.distance(problem, near)
            if distance < least or (distance == least and (nearest is None or near == problem)):
                least, nearest = distance, anchor
        if nearest and self._unread:
            sizes = shapes.sizes_of(problem)
            if any(shapes.size_distance(sizes, others) < least for others in self._unread):
                return None
        return nearest

    def _served_by(self, anchor: Anchor, problem: Problem, earlier: int) -> Choice | None:
        choice = anchor.serve(problem, self._policy, earlier, self._verdicts)
        if choice and (pending := self._pending.get(anchor)):
            awaited = pending.awaited
            return choice._replace(patience=NEVER if awaited else background.PATIENCE, awaited=awaited)
        if choice and not (problem.device.is_gpu or self._policy.plans):
            return choice._replace(anchor=anchor.nearby._replace(unread=tuple(self._unread)))
        return choice

    def _start_in_background(self, search: Search) -> Choice:
        pending, problem = BackgroundSearch(search), search.problem
        if search.evidence.capturing:
            with search.evidence:
                interim = pending.interim()
            return (
                Choice(interim, search.evidence.trial.build(interim), "interim")
                if interim
                else search.choose()
            )
        if search.has_answer() and (choice := pending.advance(at_once=True)):
            return self._decided(search, choice)
        with search.evidence:
            interim = pending.interim()
        if interim is None:
            return self._decided(search, search.choose())
        anchor = Anchor(interim, Basis(problem, "interim"))
        self._keep(anchor, problem)
        self._pending[anchor] = pending
        return self._served_by(anchor, problem, 0) or self._decided(search, search.choose())

    def _advanced(self, anchor: Anchor, problem: Problem, earlier: int) -> Anchor | None:
        """The search goes on at the layer's first size, so it also ends where no size comes twice."""
        pending = self._pending[anchor]
        pending.calls += 1
        if max(earlier, pending.calls) < background.PATIENCE or is_capturing(problem.device):
            return anchor
        with running_on(problem.device):
            try:
                choice = pending.advance()
            except Exception:
                self._drop(anchor)
                raise
        if choice is None:
            return anchor
        self._drop(anchor)
        self._decided(pending.search, choice)
        return self._anchor_for(problem)

    def _decided(self, search: Search | FixedSearch, choice: Choice) -> Choice:
        if choice.source != "plan file":
            plan_files.report_miss(search.problem, self._policy)
        if log.isEnabledFor(logging.INFO):
            table = explanation(search.listing, search.evidence.record, choice.candidate.id, choice.source)
            log.info("%s, workspace %s", table.title, format_bytes(choice.candidate.workspace))
            log.debug("%s", table)
        if isinstance(search, Search) and not search.evidence.capturing:
            self._keep(Anchor(choice.candidate, search.basis), search.problem)
        return choice

    def _keep(self, anchor: Anchor, searched: Problem) -> None:
        pin = plan_files.pinned(searched, self._policy, nearby=True)
        self._anchors[pin.problem if pin else anchor.problem] = anchor
        if len(self._anchors) > _MOST_ANCHORS:
            self._drop(next(iter(self._anchors.values())))
        # The search has passed over the records that are nearer than its basis.
        sizes, reach = shapes.sizes_of(searched), shapes.distance(searched, anchor.problem)
        self._unread -= {others for others in self._unread if shapes.size_distance(sizes, others) <= reach}

    def _drop(self, anchor: Anchor) -> None:
        self._anchors = {near: each for near, each in self._anchors.items() if each is not anchor}
        self._pending.pop(anchor, None)
