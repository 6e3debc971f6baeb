import pytest
import torch

from faltung.selection import timing

CPU = torch.device("cpu")


@pytest.fixture
def costing(monkeypatch):
    """Functions that advance a made-up clock by so many microseconds, and the order in which they ran."""
    calls = []
    monkeypatch.setattr(timing.time, "perf_counter", lambda: sum(calls) * 1e-6)
    return lambda *costs: ([lambda cost=cost: calls.append(cost) for cost in costs], calls)


def test_rivals_take_turns(costing):
    functions, calls = costing(1000, 3000)
    assert timing.time_interleaved(functions, CPU, rounds=3) == pytest.approx([1000, 3000])
    assert calls == [1000, 3000] * 5


def test_a_race_drops_the_hopeless_after_one_run(costing):
    functions, calls = costing(100, 103, 9000)
    assert [result.device for result in timing.race(functions, CPU)] == pytest.approx([100, 103, 9000])
    assert calls.count(9000) == 1 and calls.count(103) > 10


@pytest.mark.gpu
def test_every_rival_gets_a_device_time_and_a_host_time():
    x = torch.zeros(2**20, device="cuda")
    results = timing.race([x.neg_, x.sum, lambda: x.sum().item()], x.device)
    assert len(results) == 3 and all(0 < time < float("inf") for result in results for time in result)
