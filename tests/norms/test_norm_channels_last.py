"""The norms under `enable(channels_last=True)`."""

import contextlib
import copy

import pytest
import torch
from torch import nn

import faltung
from faltung.problem import TensorSpec
from norms.checks import BACKWARD, FORWARD, assert_rounded, exactly, laid_out, randn

BF16 = torch.bfloat16
# A module, its input's shape and layout, whether autocast is on, and the layout of y and dx.
CASES = {
    "group 1d": (lambda: nn.GroupNorm(2, 4), (2, 4, 6), "first", False, "last"),
    "group 3d": (lambda: nn.GroupNorm(2, 4), (1, 4, 2, 2, 2), "first", True, "last"),
    "instance under autocast": (
        lambda: nn.InstanceNorm2d(4, affine=True),
        (1, 4, 2, 3),
        "last",
        True,
        "last",
    ),
    "instance": (lambda: nn.InstanceNorm2d(4, affine=True), (2, 4, 2, 3), "first", False, "last"),
    "tracking instance": (
        lambda: nn.InstanceNorm2d(4, affine=True, track_running_stats=True),
        (2, 4, 2, 3),
        "first",
        False,
        "first",
    ),
    "batch in evaluation": (lambda: nn.BatchNorm1d(4).eval(), (2, 4, 6), "last", False, "last"),
    "batch": (lambda: nn.BatchNorm2d(4), (2, 4, 2, 3), "first", False, "first"),
}


def results(module, x):
    x = x.detach().requires_grad_()
    y = module(x)
    return y, *torch.autograd.grad(y, [x, module.weight], randn(*y.shape, seed=7).to(BF16).to(y))


@pytest.mark.parametrize("case", CASES)
def test_layouts_and_values(case, device, kernels):
    make, shape, layout, autocast, expected = CASES[case]
    module, x = make(), laid_out(randn(*shape).to(device, BF16), layout)
    twin, x = copy.deepcopy(module).double(), x if autocast or "batch" in case else x.float()
    context = torch.autocast(device, BF16) if autocast else contextlib.nullcontext()
    with faltung.enabled(channels_last=True), context:
        actual = results(module.to(device), x)
    for tensor, exact in zip(actual, results(twin, exactly(x)), strict=True):
        assert_rounded(tensor, exact.detach())
    assert kernels == (FORWARD if module.training else FORWARD[-1:]) + BACKWARD
    assert [TensorSpec.of(tensor).is_channels_last for tensor in actual[:2]] == [expected == "last"] * 2


def test_a_graphs_norm_keeps_pytorchs_strides(device, kernels):
    graph, x = (
        torch.fx.symbolic_trace(nn.Sequential(nn.GroupNorm(2, 4).to(device))),
        randn(2, 4, 6).to(device),
    )
    with faltung.enabled(channels_last=True):
        assert graph(x).is_contiguous() and not graph.get_submodule("0")(x).is_contiguous()
    assert kernels == 2 * FORWARD


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("module", [nn.GroupNorm(2, 8), nn.InstanceNorm2d(8)], ids=["group", "instance"])
def test_a_channels_last_input_is_not_copied(module, mode, device, kernels):
    x = laid_out(randn(2, 8, 4, 6).to(device, BF16), "last")
    module, exact = copy.deepcopy(module).to(x), copy.deepcopy(module).double()(exactly(x)).detach()
    with faltung.enabled(channels_last=True), mode():
        module(x)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            y = module(x)
    assert_rounded(y, exact)
    assert kernels == 2 * FORWARD and y.stride() == x.stride()
    assert not [event for event in profile.events() if event.name in ("aten::contiguous", "aten::clone")]


@pytest.mark.parametrize("module", [nn.GroupNorm(2, 8), nn.InstanceNorm2d(8)], ids=["group", "instance"])
def test_exports_and_other_devices_are_as_without_faltung(module, device, hooks, any_size):
    module, x = copy.deepcopy(module).to(device), randn(2, 8, 4, 6).to(device)

    def traced():
        exported = torch.export.export(module, (x,))
        graphs = exported.graph, exported.run_decompositions().graph
        with torch.inference_mode():
            on_meta = copy.deepcopy(module).to("meta")(x.to("meta"))
        return [[node.target for node in graph.nodes] for graph in graphs], on_meta.stride()

    expected = traced()
    hooks()
    with faltung.enabled(channels_last=True):
        assert traced() == expected
