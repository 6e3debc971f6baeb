import pytest
import torch

from faltung.bench import pooling
from faltung.pooling import aten

SMALL = [pooling.Case("max", (2, 8, 12, 12), (3, 2, 1)), pooling.Case("avg", (2, 8, 6, 6), (2, 2, 0))]


@pytest.mark.parametrize("case", SMALL, ids=lambda case: case.name)
def test_a_race_checks_the_gradient(case, device, monkeypatch):
    arguments = case, torch.bfloat16, True, torch.device(device)
    assert pooling.race_case(*arguments).ok
    gradient = aten.gradient
    monkeypatch.setattr(aten, "gradient", lambda *values: gradient(*values) * 1.05)
    assert not pooling.race_case(*arguments).ok


@pytest.mark.parametrize("kind", ["max", "avg"])
def test_adaptive_cases_run_on_the_kernels(kind, device, kernels, monkeypatch):
    monkeypatch.setattr(pooling, "sample_interleaved", lambda functions, device: [(1.0, [1.0]), (2.0, [2.0])])
    row = pooling.race_case(
        pooling.Case(kind, (1, 2, 7, 7), output=3), torch.float32, False, torch.device(device)
    )
    assert row == (f"adaptive {kind} to 3, 1x2x7x7", 1.0, 2.0, True) and kernels == ["pool_gradient"]
