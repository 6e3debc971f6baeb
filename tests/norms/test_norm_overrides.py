"""PyTorch's own norms under `enable()`, among the rest of PyTorch."""

import contextlib
import copy
import logging
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.utils.checkpoint import checkpoint

import faltung
from faltung import compat
from faltung.calls import serving
from faltung.norms import planning
from norms.checks import BACKWARD, FORWARD, assert_rounded, exactly, laid_out, randn
from support.replaying import load_replayer

BF16 = torch.bfloat16
SHAPE = (2, 8, 4, 6)


class CudnnBatchNorm(nn.BatchNorm2d):
    """What `nn.BatchNorm2d` calls for float32 on a GPU."""

    def forward(self, x):
        values = (
            self.weight,
            self.bias,
            self.running_mean,
            self.running_var,
            self.training,
            self.momentum,
            self.eps,
        )
        return (
            torch.cudnn_batch_norm(x, *values)[0]
            if x.dtype == torch.float32
            else torch.native_batch_norm(x, *values)[0]
        )


MODULES = {
    "group": lambda: nn.GroupNorm(2, 8),
    "instance": lambda: nn.InstanceNorm2d(8, affine=True),
    "tracking instance": lambda: nn.InstanceNorm2d(8, track_running_stats=True),
    "batch": lambda: nn.BatchNorm2d(8, momentum=None),
    "cudnn": lambda: CudnnBatchNorm(8),
}


def made(name, device):
    """The module, and its float64 twin."""
    module = MODULES[name]()
    for seed, parameter in enumerate(module.parameters()):
        parameter.data = randn(8, seed=seed)
    twin = copy.deepcopy(module).double()
    return module.to(device), twin


def step(module, x, forward=contextlib.nullcontext, backward=contextlib.nullcontext, call=None):
    """The result, the gradients, and the running statistics."""
    x = x.detach().requires_grad_()
    with forward():
        y = (call or module)(x)
    with backward():
        dy = randn(*y.shape, seed=7).to(BF16).to(y)
        gradients = torch.autograd.grad(y, [x, *module.parameters()], dy)
    return [y, *gradients, *(each for each in module.buffers() if each.is_floating_point())]


def assert_like_twin(results, twin, x):
    for index, pair in enumerate(zip(results, step(twin, exactly(x)), strict=True)):
        assert_rounded(pair[0], pair[1].detach(), f"result {index}")


def enabled(**fields):
    return faltung.enabled(**fields)


def autocast(device):
    return torch.autocast(device, BF16)


@pytest.mark.parametrize("name", ["tracking instance", "batch"])
def test_modules_keep_their_running_statistics(name, device, kernels):
    module, twin = made(name, device)
    for seed in range(2):
        x = (randn(*SHAPE, seed=seed) + seed).to(device)
        assert_like_twin(step(module, x, enabled, enabled), twin, x)
    assert kernels == 2 * (FORWARD + BACKWARD)


@pytest.mark.parametrize("name", ["group", "batch", "cudnn"])
@pytest.mark.parametrize("served", ["forward", "backward"])
def test_switching_between_forward_and_backward(name, served, device, kernels):
    module, twin = made(name, device)
    x = randn(*SHAPE).to(device)
    assert_like_twin(step(module, x, **{served: enabled}), twin, x)
    is_cudnn = name == "cudnn" or (name, device) == ("batch", "cuda")
    assert kernels == (FORWARD if served == "forward" else [] if is_cudnn else BACKWARD)


@pytest.mark.parametrize(("name", "layout"), [("group", "first"), ("group", "last"), ("instance", "last")])
def test_autocast_reads_the_half_input_in_place(name, layout, device, kernels):
    module, twin = made(name, device)
    x, saved = laid_out(randn(*SHAPE).to(device, BF16), layout), []
    with (
        enabled(),
        autocast(device),
        torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t),
    ):
        y, dx, *_ = results = step(module, x)
    assert_like_twin(results, twin, x)
    assert kernels == FORWARD + BACKWARD
    assert [each.data_ptr() for each in saved if each.dim() == 4] == [x.data_ptr()]
    assert (y.dtype, dx.dtype) == (torch.float32 if name == "group" else BF16, BF16)
    assert y.is_contiguous() and y._base is None
    if device == "cuda":
        with autocast(device):
            stock = step(module, x)
        assert [(t.dtype, t.stride()) for t in results] == [(t.dtype, t.stride()) for t in stock]


@pytest.mark.parametrize("name", ["group", "instance"])
def test_a_channels_last_input_is_read_in_place_without_autocast(name, device, kernels):
    module, twin = made(name, device)
    x, saved = laid_out(randn(*SHAPE).to(device), "last"), []
    with enabled(), torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        results = step(module, x)
    assert_like_twin(results, twin, x)
    assert kernels == FORWARD + BACKWARD
    assert [each.data_ptr() for each in saved if each.dim() == 4] == [x.data_ptr()]
    if device == "cuda":
        assert [t.stride() for t in results] == [t.stride() for t in step(module, x)]


def test_gaps_between_samples_change_no_bit(device, kernels):
    """Alone, a sample has no gaps, and is read where it lies."""
    x = laid_out(randn(4, 16, 12, 12).to(device, BF16), "last")[::2]
    with enabled(batch_invariant=True), autocast(device):
        assert torch.equal(F.group_norm(x, 8)[:1], F.group_norm(x[:1], 8))
    assert kernels == 2 * FORWARD


def test_autocast_with_faltung_disabled_before_backward(device, kernels):
    module, twin = made("group", device)
    x = randn(*SHAPE).to(device, BF16)
    with autocast(device):
        assert_like_twin(step(module, x, forward=enabled), twin, x)
    assert kernels == FORWARD


def second_gradients(module, x):
    x = x.detach().requires_grad_()
    dy, direction = (randn(*SHAPE, seed=seed).to(BF16).to(x.device) for seed in (7, 8))
    y = module(x)
    (dx,) = torch.autograd.grad(y, x, dy.to(y), create_graph=True)
    return torch.autograd.grad(dx, [x, module.weight], direction.to(dx))


@pytest.mark.parametrize(
    ("name", "dtype"), [("group", BF16), ("group", torch.float32), ("cudnn", torch.float32)]
)
def test_double_backward(name, dtype, device, kernels):
    module, twin = made(name, device)
    x = randn(*SHAPE).to(device, dtype)
    with enabled(), autocast(device):
        results = second_gradients(module, x)
    assert kernels[:3] == FORWARD
    for actual, exact in zip(results, second_gradients(twin, exactly(x)), strict=True):
        assert_rounded(actual, exact)


def test_function_transforms(device, kernels):
    module, twin = made("group", device)
    x = randn(*SHAPE).to(device)

    def transformed(module, x):
        per_sample = torch.func.vmap(torch.func.grad(lambda one: module(one[None]).sin().sum()))(x)
        return per_sample, torch.func.jvp(module, (x,), (x.cos(),))[1]

    with enabled():
        results = transformed(module, x)
    assert kernels.count("normalize") == 2
    for actual, exact in zip(results, transformed(twin, exactly(x)), strict=True):
        assert_rounded(actual, exact.detach())


@pytest.mark.parametrize(("name", "dtype"), [("group", BF16), ("cudnn", torch.float32)])
def test_a_checkpoint_whose_kernels_get_ready_between_its_runs(name, dtype, device, kernels):
    module, twin = made(name, device)
    module.momentum = twin.momentum = 0.0  # a checkpoint updates the running statistics twice
    x = randn(*SHAPE).to(device, dtype)

    def not_ready():
        return mock.patch.object(planning, "_verdict", lambda *_: None)

    with enabled(), autocast(device):
        results = step(module, x, not_ready, call=lambda x: checkpoint(module, x, use_reentrant=False))
    assert_like_twin(results, twin, x)
    assert kernels == FORWARD + BACKWARD


@pytest.mark.filterwarnings("ignore:.*torch.jit.trace")
@pytest.mark.parametrize(
    "module", [nn.GroupNorm(2, 8, affine=False), nn.InstanceNorm2d(8)], ids=["group", "instance"]
)
def test_the_autocast_hooks_step_aside_for_tracing_and_transforms(module, device, hooks, any_size):
    x = randn(*SHAPE).to(device, BF16)

    def traced():
        with autocast(device):
            exported = torch.export.export(module, (x,)).run_decompositions().graph
            scripted = torch.jit.trace(module, x, check_trace=False).graph
            graphs = [node.target for node in exported.nodes], [node.kind() for node in scripted.nodes()]
            return graphs, torch.func.vmap(module)(x[None])

    expected = traced()
    hooks()
    with enabled():
        actual = traced()
    assert actual[0] == expected[0]
    assert actual[1].dtype == expected[1].dtype
    assert_rounded(actual[1][0], module(exactly(x)))


@pytest.mark.skipif(not torch.backends.cuda.is_built(), reason="it needs CUDA's autocast kernels")
def test_autocast_still_casts_what_the_hook_leaves(hooks):
    torch.set_autocast_enabled("cuda", True)
    try:
        with enabled(), FakeTensorMode():
            x = torch.empty(2**10, *SHAPE, dtype=BF16, device="cuda")
            dtypes = torch.group_norm(x, 2).dtype, F.group_norm(x, 2, eps=0.1).dtype, F.instance_norm(x).dtype
    finally:
        torch.set_autocast_enabled("cuda", False)
    assert dtypes == (torch.float32, torch.float32, BF16)


def test_small_and_unasked_norms_are_stocks(device, kernels, monkeypatch):
    module, x = made("group", device)[0], randn(*SHAPE).to(device)
    expected = step(module, x)
    with faltung.enabled(norms=False):
        assert all(map(torch.equal, step(module, x), expected))
    monkeypatch.setattr(planning, "FEWEST_ELEMENTS", x.numel() + 1)
    with enabled():
        assert all(map(torch.equal, step(module, x), expected))
    assert kernels == []


def test_a_lapse_of_batch_invariance_is_told(device, kernels, caplog):
    compat.warn_once.cache_clear()
    with enabled(batch_invariant=True), caplog.at_level(logging.WARNING, "faltung"):
        F.group_norm(randn(*SHAPE).to(device, torch.float64), 2)
    assert "may not be batch-invariant" in caplog.text and kernels == []


@pytest.mark.parametrize(
    "call",
    [
        lambda x, w: torch.native_group_norm(x, w, w, 2, 8, 24, 3, 1e-5),
        lambda x, w: torch.native_group_norm(x, w[:4], None, 2, 8, 24, 2, 1e-5),
        lambda x, w: torch.native_group_norm(x, w, w, 2, 8, 25, 2, 1e-5),
        lambda x, w: F.group_norm(x, 2, w.double(), w.double()),
        lambda x, w: F.batch_norm(x, w[:4], w[:4], training=True),
        lambda x, w: F.batch_norm(x, None, None, w.half(), w.half(), training=True),
        lambda x, w: F.batch_norm(x.int(), w, w),
        lambda x, w: F.instance_norm(x, weight=w[:4]),
    ],
)
def test_pytorch_rejects_what_it_would(call, device, kernels):
    x, w = randn(*SHAPE).to(device), randn(8).to(device)
    with pytest.raises(RuntimeError) as stock:
        call(x, w)
    with enabled(), pytest.raises(stock.type):
        call(x, w)
    assert kernels == []


@pytest.fixture
def replaying(device, monkeypatch, request):
    load_replayer(device, monkeypatch)
    request.getfixturevalue("hooks")()


@pytest.mark.parametrize(
    ("name", "dtype", "layout", "is_small"),
    [
        ("batch", torch.float32, "misaligned", False),
        ("cudnn", torch.float32, "first", False),
        ("group", BF16, "sliced", False),
        ("group", torch.float32, "first", True),
        ("batch", torch.float32, "first", True),
    ],
)
def test_repeated_calls_are_replayed(name, dtype, layout, is_small, device, replaying, any_size, monkeypatch):
    monkeypatch.setattr(planning, "FEWEST_ELEMENTS", 2**62 if is_small else 0)
    module, twin = made(name, device)
    no_python = mock.patch.object(serving, "Call", side_effect=AssertionError("the call reached Python"))
    module.momentum = twin.momentum = 0.5
    for seed, context in enumerate([contextlib.nullcontext(), no_python]):
        x = laid_out(randn(*SHAPE, seed=seed).to(device, dtype), layout)
        with enabled(), autocast(device), context:
            results = step(module, x)
        assert_like_twin(results, twin, x)
        module.eps = twin.eps = module.momentum = twin.momentum = 0.25


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["group", "batch"])
def test_cuda_graphs(name, kernels):
    module, twin = made(name, "cuda")
    module.momentum = twin.momentum = 1.0
    x, graph = randn(*SHAPE).cuda(), torch.cuda.CUDAGraph()
    with enabled(), torch.no_grad():
        module(x)
        with torch.cuda.graph(graph):
            y = module(x)
    x.copy_(randn(*SHAPE, seed=1))
    graph.replay()
    assert kernels == 2 * FORWARD
    for actual, exact in zip(
        [y, *module.buffers()][:3], [twin(exactly(x)), *twin.buffers()][:3], strict=True
    ):
        assert_rounded(actual, exact.detach())
