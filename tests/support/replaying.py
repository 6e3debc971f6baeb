"""Replay on a CPU: native code launches through a driver that runs Triton's interpreter."""

import ctypes
import shutil
import struct

import pytest
import torch

from faltung.algorithms import stock
from faltung.algorithms.shared import bias_gradient, finish_pass
from faltung.calls import replay
from faltung.launch import driver
from faltung.launch.arguments import Pointer, Scalar, Shared
from faltung.launch.kernel import Launch
from faltung.recording import Placeholder
from faltung.selection import usage

_int, _pointer = ctypes.c_int, ctypes.c_void_p
# In the order of `replay.driver_functions`.
SIGNATURES = {
    "current_stream": ctypes.CFUNCTYPE(_int, _int, ctypes.POINTER(_pointer)),
    "get_context": ctypes.CFUNCTYPE(_int, ctypes.POINTER(_pointer)),
    "set_context": ctypes.CFUNCTYPE(_int, _pointer),
    "launch": ctypes.CFUNCTYPE(_int, _pointer, *[_int] * 7, *[_pointer] * 3),
    "encode_map": ctypes.CFUNCTYPE(_int, _pointer, _int, _int, *[_pointer] * 5, *[_int] * 4),
}
_CODES = {torch.float64: "d", torch.float32: "f", torch.int32: "i"}
_launches = [None]  # a kernel's "function" is its place here


def read(address, kind, count):
    return list((kind * count).from_address(ctypes.cast(address, _pointer).value))


def tensor_at(address, spec):
    memory = (ctypes.c_char * (spec.span * spec.dtype.itemsize)).from_address(address)
    return torch.frombuffer(memory, dtype=spec.dtype).as_strided(spec.shape, spec.strides)


def _supplied(value):
    value = value.value if isinstance(value, Shared) else value
    if isinstance(value, Pointer | Scalar):
        return ["Q" if isinstance(value, Pointer) else _CODES[value.dtype]]
    return [code for item in value for code in _supplied(item)] if isinstance(value, tuple) else []


def record_interpreted(launch, tape, values):
    codes = _supplied(tuple(launch._arguments[name] for name in launch._kernel.arg_names))
    _launches.append(
        (launch, codes, [value.spec if isinstance(value, Placeholder) else None for value in values])
    )
    tape.add(driver.Kernel(len(_launches) - 1, 0, (1, 1, 1), 32, 0, tuple(codes)), values)


def _interpret(function, *rest):
    if function is None:
        return 1
    launch, codes, specs = _launches[function]
    places = read(rest[-2], ctypes.c_uint64, len(codes))
    values = [
        struct.unpack_from(code, ctypes.string_at(at, 8))[0] for code, at in zip(codes, places, strict=True)
    ]
    try:
        launch(
            *(tensor_at(value, spec) if spec else value for value, spec in zip(values, specs, strict=True))
        )
    except Exception:
        return 1
    return 0


def fake_driver(**functions):
    """Those that are not given do nothing, and succeed."""
    return [signature(functions.get(name, lambda *_: 0)) for name, signature in SIGNATURES.items()]


_INTERPRETING = fake_driver(launch=_interpret)


def replay_on_the_cpu(monkeypatch, functions=_INTERPRETING):
    monkeypatch.setattr(replay, "replayer", replay.Replayer("CPU"))
    monkeypatch.setattr(replay, "driver_functions", lambda: functions)
    monkeypatch.setattr(Launch, "_record", record_interpreted)
    monkeypatch.setattr(stock, "_on_cache_line", lambda tensor: tensor)
    for module in (bias_gradient, finish_pass):
        monkeypatch.setattr(module, "runs_kernels", lambda device: True)


def replayed():
    """How many passes native code has served."""
    return sum(tally.replays.calls for _, tally in usage._rows.values())


def load_replayer(device, monkeypatch):
    if not shutil.which("c++"):
        pytest.skip("needs a C++ compiler")
    if device == "cpu":
        replay_on_the_cpu(monkeypatch)
    assert replay.replayer.load(wait=True), replay.replayer.why_unavailable
