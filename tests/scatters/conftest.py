import warnings

import pytest
import torch

from faltung.calls import replay, table
from faltung.hooks import scatters, switch
from faltung.pooling import passes
from faltung.scatters import verification
from support.launches import served_kernels


@pytest.fixture
def hooks(device, monkeypatch):
    """Call it to have the overrides on the CPU too, where there is no GPU. There they skip the trials."""
    switch.remove_overrides()
    table.clear()
    with torch.library._scoped_library("aten", "IMPL") as library:

        def register():
            if device == "cpu":
                monkeypatch.setattr(passes, "has_kernels", lambda device: True)
                monkeypatch.setattr(verification, "verdicts", {})
                monkeypatch.setattr(verification, "judge", lambda *_: verification.Verdict((), None))
                with warnings.catch_warnings():
                    warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
                    scatters.register(library, "CPU")

        yield register
        for name in scatters.OPERATORS:
            replay.replayer.uncover(f"aten::{name}")
    switch.remove_overrides()
    table.clear()


@pytest.fixture
def kernels(hooks, monkeypatch):
    """Gives the names of the kernels that served calls. Nothing is replayed, which would hide them."""
    hooks()
    return served_kernels(monkeypatch, verification, lambda kernel: ".scatters." in kernel.__module__)
