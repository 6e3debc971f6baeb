"""Order measured candidates, and decide whether a record answers a policy without more timing."""

from __future__ import annotations

import math
from collections.abc import Collection

from faltung.policy import Policy
from faltung.problem import Problem
from faltung.selection import rules
from faltung.selection.filtering import STOCK
from faltung.selection.listing import Listing
from faltung.selection.store.records import Entry, Record, Scope

_TIE = 1.02
_CPU_TIE = 1.1  # a CPU's times are noisy, and leaving the stock kernel must never be a loss
_DEVICE_TIE_MICROSECONDS = 1.5
_CLEARLY_LESS_HOST_TIME = 0.8
_GOOD_ENOUGH = 1.1


def scope_of(problem: Problem, policy: Policy) -> Scope:
    forced = policy.forced(problem.layer_pass)
    filters = {
        "allow": policy.allow,
        "deny": policy.deny,
        "require": policy.require,
        "force": forced and [forced],
    }
    return Scope(
        " ".join(f"{name}={places}" for name, places in rules.preferences(problem)),
        " ".join(f"{name}={','.join(entries)}" for name, entries in filters.items() if entries),
        policy.limit,
        policy.search == "exhaustive",
    )


def contenders(record: Record, listing: Listing, short_list: Collection[str]) -> list[Entry]:
    """The eligible entries that were timed, by any search, or are on the short list."""
    return [
        entry
        for id_, entry in record.entries.items()
        if (entry.time is not None or id_ in short_list)
        and entry.right is not False
        and listing.admits(entry.candidate)
    ]


def served(record: Record) -> list[str]:
    """The candidates that passed their check, which may have had no rival to be timed against."""
    return [id_ for id_, entry in record.entries.items() if entry.right]


def answering_list(record: Record, listing: Listing) -> Collection[str] | None:
    """The short list of an earlier search that makes a new one needless."""
    wanted = scope_of(listing.problem, listing.policy)
    for scope, ids in record.searches.items():
        if not scope.covers(wanted):
            continue
        if (scope.filters, scope.limit) == (wanted.filters, wanted.limit):
            return ids
        # A freer search answers as long as the stricter policy leaves something about as fast as its best.
        entries = [record.entries[id_] for id_ in ids if id_ in record.entries]
        best = min(
            (
                _time(e)
                for e in entries
                if e.right is not False and (wanted.limit is None or _bytes(e) < math.inf)
            ),
            default=math.inf,
        )
        settled = set(ids) & set(served(record))
        if any(_time(entry) <= _GOOD_ENOUGH * best for entry in contenders(record, listing, settled)):
            return settled
    return None


def ranked(entries: list[Entry], problem: Problem) -> list[Entry]:
    """The best first. Entries without a time come last, in their own order."""
    timed = [entry for entry in entries if entry.time is not None]
    order = []
    while timed:
        order.append(_best(timed, problem.device.is_gpu))
        timed.remove(order[-1])
    return order + [entry for entry in entries if entry.time is None]


def _best(entries: list[Entry], is_gpu: bool) -> Entry:
    fastest = min(map(_time, entries))
    best = min((e for e in entries if _time(e) <= _TIE * fastest), key=lambda e: (_bytes(e), _time(e)))
    if not is_gpu:
        return next(
            (e for e in entries if e.candidate.algorithm == STOCK and _time(e) <= _CPU_TIE * fastest), best
        )
    lightest = min((e for e in entries if _time(e) <= fastest + _DEVICE_TIE_MICROSECONDS), key=_host_time)
    return lightest if _host_time(lightest) < _CLEARLY_LESS_HOST_TIME * _host_time(best) else best


def _time(entry: Entry) -> float:
    return math.inf if entry.time is None else entry.time


def _host_time(entry: Entry) -> float:
    return math.inf if entry.host_time is None else entry.host_time


def _bytes(entry: Entry) -> float:
    return math.inf if entry.candidate.workspace is None else entry.candidate.workspace
