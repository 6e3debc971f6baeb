"""Inductor's graphs keep the policy, or the user is told."""

import pytest
import torch
import torch.nn.functional as F
from torch._inductor import codecache, compile_fx
from torch.testing import assert_close

import faltung
from faltung import compat
from faltung.hooks import inductor

pytestmark = pytest.mark.host
CPP_WRAPPER = {"cpp_wrapper": True}


@pytest.fixture
def device():
    return "cpu"


@pytest.fixture(autouse=True)
def nothing_compiled_or_said():
    torch.compiler.reset()
    compat.warn_once.cache_clear()


@pytest.fixture
def layer(randn):
    return randn(2, 4, 6, 6, grad=True), randn(4, 4, 3, 3, grad=True)


@pytest.fixture
def options_given(monkeypatch):
    """Inductor itself only notes its options, and runs the graph as it is."""
    given = []

    def note(graph, inputs, config_patches, **_):
        given.append(config_patches)
        return graph

    monkeypatch.setattr(compile_fx, "compile_fx", note)
    return given


def plain(x, w):
    return F.conv2d(x, w)


@pytest.mark.slow
@pytest.mark.parametrize("function", [F.conv2d, faltung.conv], ids=["enable", "conv"])
def test_gradients_reach_faltung_through_the_cpp_wrapper(function, layer, randn, ran, caplog):
    def network(convolve, x, first, bias, second):
        return convolve(convolve(x, first, bias), second)

    x, dy = layer[0].detach(), randn(2, 5, 2, 2)
    learned = layer[1], randn(4, grad=True), randn(5, 4, 3, 3, grad=True)
    expected = torch.autograd.grad(network(F.conv2d, x, *learned), learned, dy)
    torch._dynamo.mark_dynamic(x, 0)
    with faltung.enabled(force="gemm"):
        y = torch.compile(network, options=CPP_WRAPPER, fullgraph=True)(function, x, *learned)
        assert_close(torch.autograd.grad(y, learned, dy), expected, rtol=1e-4, atol=1e-4)
    assert [plan.problem.kind for plan in ran] == ["forward", "forward", "dgrad", "wgrad", "wgrad"]
    assert {plan.candidate.algorithm for plan in ran} == {"gemm"}
    assert "bypass" not in caplog.text


def test_the_cpp_wrapper_gets_no_shim_for_backward_and_no_graph_cached_without_faltung(layer, options_given):
    with faltung.enabled(fuse=False):
        for options in ({}, CPP_WRAPPER):
            torch.compile(plain, options=options)(*layer)
    assert "aten.convolution_backward.default" not in compat.c_shims
    assert options_given[0] == {}
    keys = []
    for options in (CPP_WRAPPER, options_given[1]):
        with compat.inductor_config.patch(options):
            keys.append(compat.inductor_config.save_config_portable())
    assert keys[0] != keys[1] and keys[1]["cpp_wrapper"]


@pytest.mark.parametrize("option", ["max_autotune", "conv_1x1_as_mm", "freezing"])
def test_only_a_policy_with_demands_hears_of_options_that_bypass_it(option, layer, options_given, caplog):
    for demands, function in (({}, plain), ({"deterministic": True}, lambda x, w: x.sin())):
        with faltung.enabled(**demands):
            torch.compile(function, options={option: True})(*layer)
    assert "bypass" not in caplog.text
    torch.compiler.reset()
    with faltung.enabled(deterministic=True):
        torch.compile(torch.nn.Conv2d(4, 4, 1), options={option: True})(layer[0])
    assert len(options_given) == 3
    assert f"{option} on" in caplog.text and "deterministic=True" in caplog.text


def test_a_graph_from_before_enable_is_reported(layer, monkeypatch, caplog):
    faltung.enable(workspace_limit="1MiB")
    monkeypatch.setattr(codecache.CppWrapperCodeCache, "cache", {"a graph": None})
    monkeypatch.setattr(compat.InductorBackend, "__call__", compat.InductorBackend.__call__)
    monkeypatch.setattr(inductor, "_why_unwatched", None)
    inductor.install.__wrapped__()
    # This is how the wrapper's forward pass reaches the dispatcher.
    torch._convolution(*layer, None, [1, 1], [0, 0], [1, 1], False, [0, 0], 1, False, False, True, True)
    assert "before faltung.enable()" in caplog.text and "workspace_limit=1048576" in caplog.text
