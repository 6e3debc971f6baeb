import pytest
import torch

import faltung
from faltung import selection
from faltung.calls import replay, serving


@pytest.fixture(autouse=True)
def fresh_faltung(monkeypatch):
    """No timing and no TF32: these tests are about meaning. Nothing planned carries over."""
    monkeypatch.setenv("FALTUNG_SEARCH", "heuristic")
    precision = torch.backends.cudnn.conv.fp32_precision
    torch.backends.cudnn.conv.fp32_precision = "ieee"
    torch.manual_seed(0)
    selection.reset()
    yield
    faltung.disable()
    torch.backends.cudnn.conv.fp32_precision = precision


@pytest.fixture
def ran(monkeypatch):
    """The plan of each call that reached Faltung, in order. None is replayed, which Python wouldn't see."""
    monkeypatch.setattr(replay.replayer, "takes", lambda call: False)
    monkeypatch.setattr(serving, "_has_nearby", lambda call: False)
    plans, call = [], selection.Plan.__call__

    def recording(plan, *arguments):
        plans.append(plan)
        return call(plan, *arguments)

    monkeypatch.setattr(selection.Plan, "__call__", recording)
    return plans


@pytest.fixture
def passes(ran):
    return lambda: [plan.problem.layer_pass for plan in ran]


@pytest.fixture
def randn(device):
    def make(*shape, dtype=torch.float32, grad=False):
        return torch.randn(shape, dtype=torch.float64).to(device, dtype).requires_grad_(grad)

    return make
