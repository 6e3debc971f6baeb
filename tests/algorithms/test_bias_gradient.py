from dataclasses import replace

import pytest
import torch

from faltung.algorithms.shared import bias_gradient
from faltung.algorithms.shared.bias_gradient import BiasGradient, KernelSum, TorchSum, bias_gradient_workspace
from faltung.devices import describe
from faltung.problem import TensorSpec
from support.compiling import recorded_launches
from support.harness import assert_within, place, random_tensor
from support.problems import GPUS, spec

SPECS = {
    "whole vectors": spec((2, 72, 9, 16), torch.bfloat16, "last"),
    "45 channels": spec((4, 45, 20, 14), torch.float16, "last"),
    "one channel": spec((2, 1, 9000), torch.float32, "last"),
    "odd planes": spec((15, 11, 7, 7, 3), torch.float16, "first"),
    "view": spec((2, 3, 5, 6), torch.float64, "view"),
    "broadcast": TensorSpec((2, 5, 40, 40), (0, 0, 0, 0), torch.float32),
}


@pytest.fixture
def summing(request, device, monkeypatch):
    monkeypatch.setattr(bias_gradient, "SMALL_BYTES", 0)  # so that small tensors take two stages
    described = replace(describe(device), multiprocessors=132)
    if request.param == "torch":
        return lambda spec: TorchSum(spec, described)
    return lambda spec: KernelSum(spec, described, partial_sums=request.param == "two stages")


@pytest.mark.parametrize("summing", ["one stage", "two stages", "torch"], indirect=True)
@pytest.mark.parametrize("name", SPECS)
def test_sums_are_right(name, summing, device):
    gradient_spec = SPECS[name]
    gradient = random_tensor(gradient_spec, device, torch.Generator().manual_seed(0))
    out, buffer = place(TensorSpec(gradient.shape[1:2], (1,), gradient.dtype, aligned=False), device, 77)
    summing(gradient_spec)(gradient, out)
    by_channel = gradient.double().transpose(0, 1).flatten(1)
    sum_eps = torch.finfo(torch.promote_types(out.dtype, torch.float32)).eps
    bound = 2 * sum_eps * by_channel.abs().sum(1) + torch.finfo(out.dtype).eps * by_channel.sum(1).abs()
    assert_within(out, by_channel.sum(1), bound, name)
    out.fill_(77)
    assert (buffer == 77).all()


@pytest.mark.parametrize("summing", ["two stages", "torch"], indirect=True)
@pytest.mark.parametrize("layout", ["first", "last"])
def test_alignment_changes_no_bit(layout, summing, device):
    results = []
    for aligned in (True, False):
        gradient_spec = replace(spec((3, 8, 24, 24), torch.float32, layout), aligned=aligned)
        gradient = random_tensor(gradient_spec, device, torch.Generator().manual_seed(0))
        results.append(torch.empty(8, device=device))
        summing(gradient_spec)(gradient, results[-1])
    assert torch.equal(*results)


@pytest.mark.host
@pytest.mark.parametrize(("gpu", "layout"), [("sm_80", "first"), ("sm_90", "last"), ("sm_100", "last")])
def test_a_large_gradient_takes_two_launches_unless_workspace_is_refused(gpu, layout):
    large = spec((128, 45, 56, 56), torch.bfloat16, layout)
    assert bias_gradient_workspace(large, GPUS[gpu], partial_sums=False) == 0
    assert 0 < bias_gradient_workspace(large, GPUS[gpu], partial_sums=True) < 2**20
    with recorded_launches() as launches:
        BiasGradient(large, GPUS[gpu], partial_sums=True)
    assert [bool(launch.binary().cubin) for launch in launches] == [True, True]
