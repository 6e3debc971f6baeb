"""What a measurement depends on beside its problem: the device model and the code that ran."""

from __future__ import annotations

import functools
import hashlib
from importlib import metadata
from pathlib import Path

import torch

from faltung import algorithms, kernels, launch
from faltung.devices import cudnn_version
from faltung.problem import Device

Environment = dict[str, str]
THREADS, SOURCE = "threads", "faltung"


@functools.cache
def source_hash() -> str:
    digest = hashlib.sha256()
    for package in (algorithms, kernels, launch):
        for path in sorted(Path(package.__path__[0]).rglob("*.py")):
            digest.update(path.read_bytes())
    return digest.hexdigest()[:16]


@functools.cache
def _installed(*distributions: str) -> str:
    """From the package's metadata, which is much quicker than importing it."""
    found = (package.version for name in distributions for package in metadata.distributions(name=name))
    return next(found, "none")


def environment_of(device: Device) -> Environment:
    common = {"type": device.type, SOURCE: source_hash(), "torch": str(torch.__version__)}
    if not device.is_gpu:
        return {**common, "device": device.name, THREADS: str(torch.get_num_threads())}
    return {
        **common,
        "device": f"{device.name} with {device.multiprocessors} multiprocessors",
        "triton": _installed("triton", "pytorch-triton"),
        "cudnn": str(cudnn_version()),
    }


def differences(recorded: Environment, present: Environment) -> list[str]:
    """What makes a plan file foreign.

    Not the thread count, which launchers and DataLoader workers change, nor Faltung's own source: a plan
    file outlives the release that wrote it, and its choices are checked again.
    """
    names = (
        ["device"] if recorded.get("type") != present["type"] else sorted(present.keys() - {THREADS, SOURCE})
    )
    return [
        f"{name} {recorded.get(name)!r} (here {present[name]!r})"
        for name in names
        if recorded.get(name) != present[name]
    ]
