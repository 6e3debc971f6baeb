import contextlib
import functools
from itertools import chain, cycle, repeat
from types import SimpleNamespace

import pytest
import torch

from faltung import compat
from faltung.selection.measure import timing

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
    functions, calls = costing(100, 103, 90_000)
    assert [result.device for result in timing.race(functions, CPU)] == pytest.approx([100, 103, 90_000])
    assert calls.count(90_000) == 1 and calls.count(103) > 10


def test_one_lost_time_slice_does_not_drop_a_cpu_rival(costing):
    (rival,), calls = costing(400)
    results = timing.race([lambda: calls.append(100 if calls else 13_000), rival], CPU)
    assert [result.device for result in results] == pytest.approx([100, 400])


class ModelGpu:
    """A stream that runs behind the host, and idles when it catches up. Times are in microseconds."""

    def __init__(self):
        self.host = self.free_at = 0.0

    def launch(self, device_time, host_time=5):
        self.host += host_time
        self.free_at = max(self.free_at, self.host) + device_time

    def synchronize(self):
        self.host = max(self.host, self.free_at)

    def event(self, enable_timing):
        def record(stream):
            self.launch(1)
            event.at = self.free_at

        event = SimpleNamespace(
            record=record,
            query=lambda: event.at <= self.host,
            elapsed_time=lambda end: (end.at - event.at) / 1e3,
        )
        return event


@pytest.fixture
def gpu(monkeypatch):
    gpu = ModelGpu()
    monkeypatch.setattr(timing.time, "perf_counter", lambda: gpu.host * 1e-6)
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda: gpu)
    monkeypatch.setattr(torch.cuda, "Event", gpu.event)
    monkeypatch.setattr(compat, "spin_gpu", lambda cycles: gpu.launch(cycles / 1980))
    return gpu


def test_gpu_times_leave_out_the_host_however_slow_it_is(gpu):
    costs = [(4, 10), (4.5, 30), (5, 400), (300, 10)]
    results = timing.race([functools.partial(gpu.launch, *cost) for cost in costs], torch.device("cuda"))
    for result, (device_time, host_time) in zip(results, costs, strict=True):
        assert result == pytest.approx((device_time, host_time), rel=0.01, abs=0.3)


def race_on(gpu, *device_times):
    """Each rival's calls take the times of its iterator. Returns the results, and each one's calls."""
    calls = [0] * len(device_times)

    def launch(number):
        calls[number] += 1
        gpu.launch(next(device_times[number]))

    functions = [functools.partial(launch, number) for number in range(len(calls))]
    return [result.device for result in timing.race(functions, torch.device("cuda"))], calls


@pytest.mark.parametrize(("lucky", "usual", "steady"), [(180, 204, 179), (40, 47, 42), (38, 47, 45)])
def test_a_lucky_start_does_not_win_on_a_gpu(gpu, lucky, usual, steady):
    four_samples = 1 + 3 * round(700 / lucky)
    results, _ = race_on(gpu, chain(repeat(lucky, four_samples), repeat(usual)), repeat(steady))
    assert results[1] == pytest.approx(steady, rel=0.01) and 1.03 * steady < results[0] < 1.01 * usual


def test_a_kernel_that_jumps_between_two_times_is_rated_by_the_slower(gpu):
    batch = 7
    results, _ = race_on(gpu, chain([95], cycle([95] * batch + [112] * batch)), repeat(100))
    assert results[0] > 1.03 * results[1]


def test_one_interruption_does_not_lose_a_race_on_a_gpu(gpu):
    results, _ = race_on(gpu, chain(repeat(100, 30), [900], repeat(100)), repeat(104))
    assert results == pytest.approx([100, 104], rel=0.01)


def test_only_a_close_race_of_short_calls_has_a_final(gpu):
    assert race_on(gpu, repeat(100), repeat(101), repeat(130))[1] == [1 + 8 * 7, 1 + 8 * 7, 1 + 5]
    assert race_on(gpu, repeat(100), repeat(130))[1] == [1 + 7, 1 + 5]
    assert race_on(gpu, repeat(5000), repeat(5001))[1] == [2, 2]


@pytest.mark.gpu
def test_every_rival_gets_a_device_time_and_a_host_time():
    x = torch.zeros(2**20, device="cuda")
    results = timing.race([x.neg_, x.sum, lambda: x.sum().item()], x.device)
    assert len(results) == 3 and all(0 < time < float("inf") for result in results for time in result)
