"""Finding the steps of a script."""

import pickle

import pytest
import torch
from torch import nn

import faltung
from faltung.comparison.script import ScriptComparison

pytestmark = pytest.mark.host

X = torch.ones(1, 2, 8)


class Net(nn.Module):
    def __init__(self, layers, work=int):
        super().__init__()
        self.layers, self.work = (
            nn.Sequential(*(nn.Conv1d(2, 2, 1 + 2 * i, padding=i) for i in range(layers))),
            work,
        )

    def forward(self, x):
        self.work()
        return self.layers(x)


@pytest.fixture
def run():
    def run(script, **fields):
        reports, warnings = [], []
        faltung.enable(search="heuristic", **fields)
        comparison = ScriptComparison(4, warnings.append, reports.append)
        comparison.start()
        try:
            script()
        finally:
            comparison.finish()
        assert faltung.enabled_policy().search == "heuristic" and "__call__" not in vars(Net)
        assert comparison.result is (reports[-1] if reports else None)
        return comparison.result, warnings

    return run


def test_training_takes_turns_at_whole_steps_with_validation_and_accumulation(run, clock):
    model = Net(1, lambda: clock.spend(3, 2))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.0)

    def script():
        with torch.no_grad():
            for _ in range(5):
                model(X)
        for _ in range(20):
            for _ in range(2):
                model(X).sum().backward()
            optimizer.step()

    found, warnings = run(script, deterministic=True)
    assert (found.stock.samples_ms, found.faltung.samples_ms) == ([6] * 4, [4] * 4)
    assert "SGD.step()" in found.setup["step"] and found.layers
    assert ["deterministic=True" in warning for warning in warnings] == [True]


def test_a_gans_backward_pass_stays_on_the_side_of_its_forward_pass(run, clock):
    generator, critic = Net(1, lambda: clock.spend(3, 2)), Net(2)
    first, last = torch.optim.SGD(critic.parameters(), lr=0.0), torch.optim.Adam(generator.parameters())

    def script():
        for _ in range(20):
            side, fake = faltung.enabled_policy(), generator(X)
            critic(fake.detach()).sum().backward()
            first.step()
            assert faltung.enabled_policy() == side
            critic(fake).sum().backward()
            last.step()

    found, _ = run(script)
    assert found.ratio == 1.5 and "Adam" in found.setup["step"]


@pytest.mark.parametrize("large_one_repeats", [True, False])
def test_inference_times_only_the_main_modules_calls(run, clock, large_one_repeats):
    small, large = Net(1, lambda: clock.spend(3, 2)).eval(), Net(2, lambda: clock.spend(8, 2)).eval()

    def script():
        for step in range(20):
            small(X)
            if large_one_repeats or step == 0:
                large(X)
            clock.spend(100, 100)
            assert faltung.enabled_policy()

    found, _ = run(script)
    assert (found.ratio, found.setup["step"]) == (4 if large_one_repeats else 1.5, "a call of Net")
    assert found.notices == []


@pytest.mark.parametrize(("calls", "verdict"), [(7, "too few steps"), (13, "faster")])
def test_a_short_script_says_what_is_missing(run, clock, calls, verdict):
    model = Net(1, lambda: clock.spend(3, 2)).eval()
    found, _ = run(lambda: [model(X) for _ in range(calls)])
    assert (found.verdict, found.kinds) == (verdict, [])
    assert "ended before the profile" in found.notices[0] and found.notices[0] in found.to_html()
    assert not torch.autograd._profiler_enabled()


def test_training_without_an_optimiser_has_no_steps(run):
    model = Net(1)
    assert run(lambda: [model(X).sum().backward() for _ in range(20)]) == (None, [])


def test_a_module_can_be_saved_and_can_fail_while_it_is_compared(run):
    model = Net(1).eval()
    saved = pickle.dumps(model)

    def script():
        for _ in range(20):
            model(X)
            with pytest.raises(RuntimeError):
                model(X[:, :1])
            assert b"faltung" not in pickle.dumps(model) and len(pickle.dumps(model)) <= len(saved) + 16

    assert len(run(script)[0].stock.samples_ms) == 4


def test_the_turns_end_before_a_module_is_captured_in_a_cuda_graph(run, monkeypatch):
    sides = []
    model = Net(1, lambda: sides.append(faltung.enabled_policy())).eval()

    def script():
        while None not in sides:
            model(X)
        monkeypatch.setattr("faltung.comparison.script._is_capturing", lambda: True)
        model(X)

    assert run(script) == (None, []) and sides[-1] is not None
