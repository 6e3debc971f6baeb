import importlib
from pathlib import Path

import pytest
import torch

from norms.checks import randn

pytestmark = pytest.mark.host


@pytest.fixture
def benchmark(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    return importlib.import_module


def test_a_wrong_gradient_shows_and_noise_does_not(benchmark):
    stock = {"right": randn(99), "wrong": randn(99, seed=1), "nan": randn(99), "noise": 1e-9 * randn(99)}
    nudged = {name: values * 1.001 for name, values in stock.items()} | {"noise": 1e-9 * randn(99, seed=2)}
    ours = {"wrong": stock["wrong"] * 1.1, "nan": stock["nan"] * torch.nan, "noise": 1e-9 * randn(99, seed=3)}
    found = benchmark("whole_networks").differences(nudged | ours, stock, nudged, 2.0**-7)
    assert (found["tensors"], found["mismatched"]) == (4, ["wrong", "nan"])


def test_a_norms_traffic_is_counted_in_passes(benchmark):
    speed, x = benchmark("norm_speed"), randn(2, 8, 4, 4).requires_grad_()
    for training, passes in ((True, [3, 5]), (False, [2])):
        case = speed.Case("batch", tuple(x.shape), torch.float32, training=training)
        timed = speed._passes(case, speed._module(case), x).values()
        assert [moved / x.nbytes for _, moved in timed] == passes
