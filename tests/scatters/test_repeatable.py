"""`faltung.repeatable`, and its variables."""

import os
import random
import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace

import numpy
import pytest
import torch

import faltung
from faltung import autoload
from faltung.hooks import inductor

pytestmark = pytest.mark.host


@pytest.fixture(autouse=True)
def restored(monkeypatch):
    monkeypatch.setattr(
        os, "environ", {k: v for k, v in os.environ.items() if k != "CUBLAS_WORKSPACE_CONFIG"}
    )
    monkeypatch.setattr(torch.utils.deterministic, "fill_uninitialized_memory", True)
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    yield
    faltung.disable()
    torch.use_deterministic_algorithms(False)


def draws():
    return random.random(), numpy.random.rand(), torch.rand(1).item()


def test_it_sets_all_that_a_run_needs_and_keeps_the_policy():
    faltung.enable(workspace_limit="1MiB", deterministic=False, force={"wgrad": "gemm"})
    expected = replace(faltung.enabled_policy(), deterministic=True)
    torch.use_deterministic_algorithms(True, warn_only=True)
    faltung.repeatable()
    assert faltung.enabled_policy() == expected
    assert torch.get_deterministic_debug_mode() == 2 and torch._inductor.config.deterministic
    assert not torch.utils.deterministic.fill_uninitialized_memory and not torch.backends.cudnn.benchmark
    assert os.environ["CUBLAS_WORKSPACE_CONFIG"] == ":4096:8"


def test_inductor_is_told_in_whatever_thread_it_compiles():
    backend, graph = SimpleNamespace(config={}), torch.fx.symbolic_trace(torch.nn.ReLU())
    faltung.enable()
    assert inductor._options_for(backend, graph, []) == {}
    faltung.repeatable()
    assert inductor._options_for(backend, graph, []) == {"deterministic": True}


def test_only_a_seed_touches_the_generators():
    faltung.repeatable(seed=0)
    first, second = draws(), draws()
    faltung.repeatable(seed=numpy.int64(0))
    assert draws() == first
    faltung.repeatable()
    assert draws() == second


def test_what_cannot_repeat_raises_by_name():
    faltung.repeatable()
    with pytest.raises(RuntimeError, match="put_"):
        torch.zeros(2).put_(torch.tensor([0, 0]), torch.ones(2))


@pytest.mark.parametrize(
    ("seed", "error"),
    [("1", TypeError), (1.0, TypeError), (True, TypeError), (-1, ValueError), (2**32, ValueError)],
)
def test_a_bad_seed_changes_nothing(seed, error):
    with pytest.raises(error, match="seed"):
        faltung.repeatable(seed)
    assert faltung.enabled_policy() is None and not torch.are_deterministic_algorithms_enabled()


def test_a_child_process_follows_the_variables():
    faltung.repeatable(seed=7)
    script = (
        "import random, torch, numpy; print(torch.are_deterministic_algorithms_enabled(), "
        "(random.random(), numpy.random.rand(), torch.rand(1).item()))"
    )
    os.environ.update(PYTHONPATH=os.pathsep.join(sys.path), FALTUNG_REPEATABLE="1", FALTUNG_SEED="7")
    variables = os.environ | autoload.variables_for_children()
    done = subprocess.run([sys.executable, "-c", script], env=variables, capture_output=True, text=True)
    assert done.stdout == f"True {draws()}\n", done.stderr


@pytest.mark.parametrize(
    ("switch", "seed", "named"),
    [("maybe", "", "FALTUNG_REPEATABLE"), ("1", "x", "FALTUNG_SEED"), ("1", "-1", "FALTUNG_SEED")],
)
def test_a_bad_variable_stops_the_process(switch, seed, named, monkeypatch, capsys):
    monkeypatch.setattr(autoload, "_pending", True)
    os.environ.update(FALTUNG_ENABLE="1", FALTUNG_REPEATABLE=switch, FALTUNG_SEED=seed)
    with pytest.raises(SystemExit):
        autoload.install()
    assert f"can't start: {named}:" in capsys.readouterr().err
