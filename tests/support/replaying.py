"""Replay on a CPU: a launch runs Triton's interpreter on the addresses that native code passes."""

import ctypes

import torch

from faltung.algorithms.shared import bias_gradient, finish_pass
from faltung.calls import programs, replay
from faltung.launch.kernel import Launch
from faltung.selection import usage


def tensor_at(address, spec):
    memory = (ctypes.c_char * (spec.span * spec.dtype.itemsize)).from_address(address)
    return torch.frombuffer(memory, dtype=spec.dtype).as_strided(spec.shape, spec.strides)


def record_interpreted(launch, tape, values):
    specs = [value.spec for value in values]
    tape.add(lambda *addresses: launch(*map(tensor_at, addresses, specs)), values)


def replay_on_the_cpu(monkeypatch):
    monkeypatch.setattr(replay, "replayer", replay.Replayer("cpu"))
    monkeypatch.setattr(programs, "connect_driver", lambda module: None)
    monkeypatch.setattr(Launch, "_record", record_interpreted)
    for module in (bias_gradient, finish_pass):
        monkeypatch.setattr(module, "runs_kernels", lambda device: True)


def replayed():
    """How many passes native code has served."""
    return sum(tally.replays.value for _, tally in usage._rows.values())
