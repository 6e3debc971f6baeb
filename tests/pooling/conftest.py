import pytest

from faltung.launch.kernel import Launch
from faltung.pooling import passes


@pytest.fixture
def kernels(monkeypatch):
    """Pools use their kernels even on the CPU, in the interpreter. Gives the names of those that ran."""
    names, call = [], Launch.__call__

    def record(launch, *values):
        names.append(launch._kernel.fn.__name__)
        call(launch, *values)

    monkeypatch.setattr(passes, "has_kernels", lambda device: True)
    monkeypatch.setattr(Launch, "__call__", record)
    return names
