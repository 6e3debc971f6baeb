import itertools
import json
import random
import threading
from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

import faltung
from faltung.calls import serving
from faltung.calls.problems import layer_problems
from faltung.comparison import advice, fairness, judging
from faltung.comparison.profiling import Profile, profile_of
from faltung.comparison.turns import FEWEST_STEPS, MOST_STEPS, Readings
from faltung.hooks import switch
from faltung.problem import Device, TensorSpec
from faltung.selection import usage

X, W = torch.ones(2, 4, 8, 8), torch.ones(4, 4, 3, 3)


def convolve():
    return torch.conv2d(X, W)


def compared(clock, stock_ms, faltung_ms, work=convolve, **options):
    def step():
        work()
        clock.spend(stock_ms(), faltung_ms())

    return faltung.compare(step, **{"search": "heuristic"} | options)


def steady(ms):
    return lambda: ms


@pytest.mark.parametrize(("ours", "verdict"), [(8, "faster"), (12.5, "slower"), (10.05, "within the noise")])
def test_steady_steps_get_their_verdict_early(clock, ours, verdict):
    found = compared(clock, steady(10), steady(ours))
    assert (found.verdict, found.ratio) == (verdict, pytest.approx(10 / ours, abs=1e-4))
    assert found.stock.samples_ms == [10] * FEWEST_STEPS
    assert (found.steps_to_win_back is None) == (verdict != "faster")


def test_scatter_is_not_taken_for_a_gain_and_hides_no_large_one(clock):
    draw = random.Random(0).uniform
    found = compared(clock, lambda: draw(5, 20), lambda: draw(5, 19))
    assert (found.verdict, len(found.faltung.samples_ms)) == ("within the noise", MOST_STEPS)
    assert str(found).startswith("The difference is within the noise")
    found = compared(clock, lambda: draw(30, 40), lambda: draw(10, 20))
    assert found.verdict == "faster" and found.interval[0] < 35 / 15 < found.interval[1]


@pytest.mark.parametrize("cycle", [[10, 30], [10, 10, 30], [10] * 3 + [30] * 3, range(10, 100)])
def test_neither_a_cycle_nor_a_drift_favours_a_side(clock, cycle):
    times = itertools.cycle(cycle)

    def step():
        convolve()
        clock.spend(*[next(times)] * 2)

    assert faltung.compare(step, search="heuristic").verdict == "within the noise"


def test_stock_runs_without_the_overrides_and_the_former_policy_comes_back(clock):
    seen = set()

    def work():
        convolve()
        policy = faltung.enabled_policy()
        seen.add((policy and (policy.limit, policy.deny), bool(switch._libraries)))

    faltung.enable(deny="fft")
    before = faltung.enabled_policy()
    found = compared(clock, steady(1), steady(1), work, workspace_limit=2**20)
    assert seen == {(None, False), ((2**20, ("fft",)), True)}
    assert "don't keep to workspace_limit=1048576" in found.notices[0]
    calls = faltung.stats().calls
    convolve()
    assert (faltung.enabled_policy(), faltung.stats().calls) == (before, calls + 1)


@pytest.mark.parametrize("failing", [1, 4, 13])
def test_an_error_leaves_nothing_behind(failing):
    count = itertools.count(1)

    def step():
        convolve()
        if next(count) == failing:
            raise KeyError

    with pytest.raises(KeyError):
        faltung.compare(step, steps=4, search="heuristic")
    assert faltung.enabled_policy() is None and not torch.autograd._profiler_enabled()


def test_tuning_is_counted_apart_from_the_steps(clock, monkeypatch):
    monkeypatch.setattr(serving, "time", SimpleNamespace(perf_counter=lambda: 0.0))
    count = itertools.count(1)

    def work():
        convolve()
        if next(count) in (1, 6):
            usage.effort.timed += 1
            usage.effort.planning_seconds += 1.5
            clock.now += 1.5

    found = compared(clock, steady(10), steady(8), work, steps=6)
    assert (found.tuning_seconds, found.steps_to_win_back) == (3, 1500)
    assert found.faltung.samples_ms == [8] * 5 and "tuned in them: 1" in found.notices[0]


@pytest.mark.parametrize(
    ("work", "words"),
    [(lambda: faltung.conv(X, W), "reached Faltung in stock's turns"), (X.sum, "No convolution reached")],
)
def test_sides_that_run_the_same_kernels_are_not_compared(clock, work, words):
    found = compared(clock, steady(10), steady(5), work)
    assert (found.verdict, found.steps_to_win_back) == ("not comparable", None)
    assert words in found.unfair[0] and "2.00×" not in str(found)


@pytest.mark.parametrize(
    ("ours", "fuse", "words"),
    [
        (Profile(calls=4, compiled_calls=4, graphs={"0/0"}), True, "compiled for stock"),
        (Profile(calls=4, compiled_calls=1, graphs={"0/1"}), True, "but 25% of Faltung's"),
        (Profile(calls=4, compiled_calls=4, graphs={"0/1"}), True, None),
        (Profile(calls=4, compiled_calls=4, graphs={"0/0"}), False, None),
    ],
)
def test_a_graph_compiled_for_one_side_is_noticed(ours, fuse, words):
    stock = Profile(calls=4, compiled_calls=4, graphs={"0/0"})
    objection = fairness._compiling_objection(stock, ours, faltung.Policy(fuse=fuse))
    assert words in objection if words else objection is None


def test_the_overrides_stay_while_another_thread_may_be_in_one(clock):
    def work():
        thread = threading.Thread(target=convolve)
        thread.start()
        thread.join()
        assert switch._libraries

    assert "stayed in place" in compared(clock, steady(1), steady(1), work).notices[0]


def test_the_users_own_profiler_is_left_running(clock):
    with torch.profiler.profile(acc_events=True) as profile:
        found = compared(clock, steady(2), steady(1))
    assert (found.verdict, found.kinds) == ("faster", [])
    assert "another profiler is running" in found.notices[0] and profile.events()


def test_the_report_has_the_profile_and_names_stay_text(device):
    model = torch.nn.Sequential(torch.nn.Conv2d(4, 4, 3), torch.nn.GroupNorm(2, 4)).to(device)
    x = X.to(device)

    def step():
        model(x).square().sum().backward()

    step.__name__ = "<script>\x1b[2J"
    found = faltung.compare(step, steps=4, search="heuristic")
    kinds = {share.name: share for share in found.kinds}
    assert {"convolutions", "norms", "other"} <= kinds.keys()
    (layer,) = found.layers
    assert layer.name == "input 2x4x8x8, weight 4x4x3x3"
    assert 0 < layer.faltung_ms <= kinds["convolutions"].faltung_ms and layer.stock_ms > 0
    assert (found.stock.peak_bytes is None) == (found.faltung.host_is_limit is None) == (device == "cpu")
    assert json.loads(json.dumps(found.to_json()))["layers"][0]["name"] == layer.name
    assert "\x1b" not in str(found) and layer.name in str(found)
    assert "<script>" not in found.to_html() and layer.name in found.to_html()


def test_a_kernel_counts_once_and_for_the_operator_round_it():
    def event(id_, name, parent=None, us=0, shapes=()):
        kernels = [SimpleNamespace(duration=us)] * bool(us)
        return SimpleNamespace(
            id=id_, name=name, cpu_parent=parent, kernels=kernels, input_shapes=list(shapes)
        )

    call = event(1, "aten::convolution_backward", None, 3000, [[1, 2, 7], [1, 4, 9], [2, 4, 3]])
    events = [call, event(1, "Command Buffer Full", call, 3000), event(2, "aten::copy_", call, 1000)]
    events += [event(3, "aten::copy_", None, 500), event(4, "triton_poi_fused_convolution_0", None, 250)]
    events += [event(5, "faltung::packed_conv_backward", None, 1000, [[1, 2, 7], [1, 4, 9], []])]
    profile = profile_of(events, on_gpu=True)
    assert profile.kinds == {"convolutions": 5, "copies": 0.5, "generated": 0.25}
    assert profile.layers == {"input 1x4x9, weight 2x4x3": 5}


def test_advice_on_a_gpu_follows_the_readings(clock, monkeypatch):
    found = compared(clock, steady(10), steady(10))

    def advised(dtype, last, kinds, compiled=0, winner="cudnn:eng0", **fields):
        x, w = (TensorSpec.dense(tuple(each.shape), dtype, last) for each in (X, W))
        problems = Counter([layer_problems(x, w, Device("cuda", 0))["forward"]])
        monkeypatch.setattr(
            advice.usage, "stats", lambda: [advice.usage.Usage(*problems, winner, 0, "rules")]
        )
        ours = Readings([10.0], problems=problems, profile=Profile(kinds, compiled_calls=compiled))
        on_gpu = replace(found, verdict="slower", setup={"type": "cuda"}, faltung=judging._steps(ours, True))
        text = " ".join(advice.suggestions(replace(on_gpu, tuning_seconds=0), ours, faltung.Policy(**fields)))
        return {
            word
            for word in ("host", "--norms", "--fuse", "--channels-last", "torch.compile", "autocast")
            if word in text
        }

    assert advised(torch.bfloat16, True, {"convolutions": 9.5}) == set()
    assert advised(torch.bfloat16, False, {"convolutions": 9.5}) == {"--channels-last"}
    assert advised(torch.bfloat16, False, {"convolutions": 9.5}, winner="halo:16x16-p1") == set()
    assert advised(torch.float32, False, {"norms": 2, "other": 2}, norms=False) == {
        *("host", "--norms", "--channels-last", "torch.compile", "autocast")
    }
    assert advised(torch.bfloat16, False, {"other": 9.5}, compiled=1, fuse=False) == {"--fuse"}


@pytest.mark.parametrize(
    ("step", "options", "error"),
    [(X, {}, TypeError), (convolve, {"steps": 3}, ValueError), (convolve, {"serch": "x"}, TypeError)],
)
def test_bad_arguments_are_refused_before_a_step_runs(step, options, error):
    with pytest.raises(error):
        faltung.compare(step, **options)
    assert (faltung.stats().calls, faltung.enabled_policy()) == (0, None)
