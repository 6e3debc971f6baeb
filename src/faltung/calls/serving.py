"""The path of every call: replay it, or find it in the table, or plan it."""

import time
from collections.abc import Hashable, Sequence
from concurrent.futures import Future
from typing import Any

from faltung.calls import replay, table
from faltung.calls.call import Call, Operator, Unkeyable
from faltung.calls.table import Entry
from faltung.compat import hidden_from_dynamo
from faltung.launch import compiler
from faltung.recording import NEVER, Meter, NotReplayable
from faltung.selection import usage
from faltung.selection.failures import log

_MOST_FAILURES = 4  # after which a key stays in Python


@hidden_from_dynamo
def serve(operator: Operator, values: tuple[Any, ...]) -> Any:
    """The values are the operator's arguments, with tensors whose memory holds their values."""
    replayer = replay.replayer
    if (results := replayer.replay(operator.native, values)) is not None:
        return results
    call = Call(operator, values)
    try:
        key = call.key()
    except Unkeyable:
        return operator.otherwise(call)
    entry = table.entries.get(key)
    if entry is None and _has_nearby(call):
        nearby = table.entries.get(call.sizeless_key())
        if nearby and nearby.run and (results := nearby.run(call.arguments)) is not None:
            return results
    is_due = entry is None or entry.meter.calls >= entry.meter.limit
    has_failed = entry is not None and entry.run is None and not is_due
    if has_failed and (results := replayer.replay(operator.native, values)) is not None:
        return results  # another thread has only just recorded it
    if is_due or has_failed:
        entry = _plan(call, entry, has_failed)
        if entry is None:
            return operator.otherwise(call)
    assert entry and entry.run
    if not has_failed and (results := _record_and_replay(call, key, entry)) is not None:
        return results
    if is_due or has_failed:
        table.put(key, entry)
    results = entry.run(call.arguments)
    entry.meter.calls += 1
    return results


def _has_nearby(call: Call) -> bool:
    """A GPU's call gets a recording for each size instead."""
    return call.operator.activations > 0 and not call.arguments[0].is_cuda


def _plan(call: Call, former: Entry | None, has_failed: bool) -> Entry | None:
    call.earlier = former.meter.calls if former else 0
    began = time.perf_counter()
    try:
        planned = call.operator.plan(call)
    finally:
        usage.note_planning(time.perf_counter() - began)
    if planned is None:
        return None
    if planned.nearby:
        table.put(call.sizeless_key(), Entry(Meter(0, NEVER), planned.nearby, 0))
    elif _has_nearby(call):
        table.drop(call.sizeless_key())  # the layer has another winner now, perhaps at a nearer size
    meter = Meter(call.earlier, NEVER)
    for plan in planned.plans:
        meter.limit = min(meter.limit, call.earlier + plan.patience)
        if plan.awaited:
            _expire_after(plan.awaited, meter)
    return Entry(meter, planned.run, (former.failures if former else 0) + has_failed)


def _expire_after(compilations: Sequence[Future[Any]], meter: Meter) -> None:
    def expire(_: object) -> None:
        if compiler.have_ended(compilations):
            meter.limit = 0

    for compilation in compilations:
        compilation.add_done_callback(expire)


def _record_and_replay(call: Call, key: Hashable, entry: Entry) -> Any:
    """None where Python must serve the call. Even a first call is replayed: that is quicker."""
    replayer, meter = replay.replayer, entry.meter
    if entry.failures >= _MOST_FAILURES or meter.limit - meter.calls < 2 or not replayer.takes(call):
        return None
    assert entry.run
    try:
        recording, is_heavy = replayer.record(call, entry.run, meter)
    except NotReplayable as reason:
        log.debug("a call on %s stays in Python: %s", tuple(call.arguments[0].shape), str(reason))
        entry.failures = _MOST_FAILURES
        return None
    recorded = Entry(meter, None, entry.failures, recording, table.HEAVY if is_heavy else 1)
    if (results := replayer.replay(call.operator.native, call.arguments)) is None:
        entry.failures += 1
    else:
        table.put(key, recorded)
    return results
