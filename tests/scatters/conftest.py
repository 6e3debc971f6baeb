import warnings

import pytest
import torch

from faltung.calls import replay, table
from faltung.hooks import scatters, switch
from faltung.launch.kernel import Launch
from faltung.pooling import passes
from faltung.scatters import verification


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
    names, call, judge = [], Launch.__call__, verification.judge

    def record(launch, *values):
        if ".scatters." in launch._kernel.fn.__module__:
            names.append(launch._kernel.fn.__name__)
        call(launch, *values)

    def judge_unrecorded(*trial):
        count, verdict = len(names), judge(*trial)
        del names[count:]
        return verdict

    monkeypatch.setattr(Launch, "__call__", record)
    monkeypatch.setattr(verification, "judge", judge_unrecorded)
    monkeypatch.setattr(replay.replayer, "takes", lambda call: False)
    return names
