"""Records as JSON, format 1. Reading checks every type, as the files come from anywhere."""

from __future__ import annotations

import dataclasses
import hashlib
import json
import math
from typing import Any

import torch

from faltung.algorithms.base import Candidate
from faltung.problem import PASSES, ActivationStep, Device, Epilogue, Ints, Problem, SumStep, TensorSpec
from faltung.selection.store.records import Entry, Record, Scope
from faltung.selection.text import dtype_name

FORMAT = 1
# What reading malformed data can raise.
MALFORMED = (ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError)


def plain(value: Any) -> Any:
    """A description as JSON's types. A problem's device is left to the environment."""
    if dataclasses.is_dataclass(value):
        names = (field.name for field in dataclasses.fields(value) if field.name != "device")
        return {name: plain(getattr(value, name)) for name in names}
    if isinstance(value, tuple | list):
        return [plain(item) for item in value]
    if isinstance(value, frozenset):
        return sorted(value)
    return dtype_name(value) if isinstance(value, torch.dtype) else value


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(plain(value), sort_keys=True).encode()).hexdigest()[:20]


def encode_record(record: Record) -> dict[str, Any]:
    return {
        "environment": record.environment,
        "problem": plain(record.problem),
        "entries": [plain(entry) for entry in record.entries.values()],
        "searches": [{**plain(scope), "ids": list(ids)} for scope, ids in record.searches.items()],
    }


def decode_record(data: Any) -> Record:
    environment = {name: typed(value, str) for name, value in data["environment"].items()}
    device = Device(environment["type"], name=environment["device"])
    if device.type not in ("cpu", "cuda"):
        raise ValueError(f"unknown device type {device.type!r}")
    record = Record(_problem(data["problem"], device), environment)
    for entry in map(_entry, data["entries"]):
        record.entries[entry.candidate.id] = entry
    for search in data["searches"]:
        scope = Scope(
            typed(search["rules"], str),
            typed(search["filters"], str),
            _amount(search["limit"], int),
            typed(search["exhaustive"], bool),
        )
        record.searches[scope] = _texts(search["ids"])
    return record


def typed(value: Any, *types: type | None) -> Any:
    if (None if value is None else type(value)) not in types:
        raise TypeError(f"unexpected value {value!r:.40}")
    return value


def _amount(value: Any, *types: type) -> Any:
    if typed(value, None, *types) is not None and not 0 <= float(value) < math.inf:
        raise ValueError(f"unexpected amount {value!r:.40}")
    return value


def _texts(values: Any) -> tuple[str, ...]:
    return tuple(typed(value, str) for value in typed(values, list))


def _ints(values: Any, count: int) -> Ints:
    if len(values) != count:
        raise ValueError(f"expected {count} numbers, not {values!r:.40}")
    return tuple(typed(value, int) for value in values)


def _dtype(name: Any) -> torch.dtype:
    return typed(vars(torch).get(name, name), torch.dtype)


def _spec(data: Any, rank: int) -> TensorSpec:
    shape, strides = _ints(data["shape"], rank + 2), _ints(data["strides"], rank + 2)
    if min(shape) < 1:
        raise ValueError(f"unexpected shape {shape}")
    return TensorSpec(shape, strides, _dtype(data["dtype"]), typed(data["aligned"], bool))


def _epilogue(data: Any, rank: int) -> Epilogue:
    steps = tuple(
        SumStep(_spec(step["tensor"], rank), typed(step["scaled"], bool))
        if "tensor" in step
        else ActivationStep(typed(step["name"], str), typed(step["alpha"], float, int))
        for step in data["steps"]
    )
    return Epilogue(
        None if data["bias"] is None else _dtype(data["bias"]),
        typed(data["scale"], str, None),
        steps,
        typed(data["input_zero_point"], bool),
        typed(data["weight_zero_point"], str, None),
        typed(data["output_zero_point"], bool),
    )


def _problem(data: Any, device: Device) -> Problem:
    rank = len(data["stride"])
    if data["kind"] not in PASSES:
        raise ValueError(f"unknown pass {data['kind']!r:.40}")
    fields: dict[str, Any] = {role: _spec(data[role], rank) for role in "xwy"}
    fields |= {name: _ints(data[name], rank) for name in ("stride", "padding", "dilation")}
    fields |= {name: typed(data[name], bool) for name in ("flip", "transposed", "tf32", "bias_grad")}
    epilogue = _epilogue(data["epilogue"], rank)
    return Problem(
        data["kind"], groups=typed(data["groups"], int), device=device, epilogue=epilogue, **fields
    )


def _candidate(data: Any) -> Candidate:
    return Candidate(
        typed(data["id"], str),
        _amount(data["workspace"], int),
        frozenset(_texts(data["attributes"])),
        frozenset(_texts(data["unknown"])),
        typed(data["any_alignment"], bool),
        None if data["inner"] is None else _candidate(data["inner"]),
    )


def _entry(data: Any) -> Entry:
    return Entry(
        _candidate(data["candidate"]),
        _amount(data["time"], float, int),
        _amount(data["host_time"], float, int),
        typed(data["right"], bool, None),
        _amount(data["error"], float, int),
        typed(data.get("faulted", False), bool),
    )
