"""`enable` among PyTorch's other features."""

import copy
import gc
import subprocess
import sys
import threading
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import faltung
from faltung import selection
from faltung.calls import state, table
from faltung.calls.problems import layer_problems
from faltung.problem import TensorSpec

THREE_PASSES = ["forward", "dgrad", "wgrad"]


@pytest.fixture
def layer(randn):
    """Most tests share this layer, so that a GPU compiles its kernels once."""
    return randn(2, 8, 9, 9, grad=True), randn(8, 8, 3, 3, grad=True), randn(8, grad=True)


def forward(x, w, bias):
    return F.conv2d(x, w, bias, padding=1)


def step(function, tensors):
    y = function(*tensors)
    return y, *torch.autograd.grad(y.square().mean(), tensors)


def assert_near(actual, expected):
    assert_close(actual, expected, rtol=1e-4, atol=1e-4)


def test_enable_and_disable(layer, passes):
    expected = step(forward, layer)
    faltung.enable()
    assert_near(step(forward, layer), expected)
    faltung.disable()
    assert_near(step(forward, layer), expected)
    assert passes() == THREE_PASSES


@pytest.mark.host
def test_enabled_restores_the_former_policy_after_an_error():
    with faltung.enabled(workspace_limit="1MiB"):
        with pytest.raises(KeyError), faltung.enabled(deterministic=True):
            assert state.enabled_policy().limit is None
            raise KeyError
        with pytest.raises(TypeError, match="serch"):
            faltung.enable(serch="measure")
        assert state.enabled_policy().limit == 2**20
    assert state.enabled_policy() is None


@pytest.mark.host
def test_of_two_threads_overlapping_blocks_the_latest_open_one_rules():
    first, second = faltung.enabled(workspace_limit=1), faltung.enabled(workspace_limit=2)
    limits = []
    with ThreadPoolExecutor(1) as one, ThreadPoolExecutor(1) as other:
        for thread, *call in (
            (one, first.__enter__),
            (other, second.__enter__),
            (one, first.__exit__, None, None, None),
            (other, second.__exit__, None, None, None),
        ):
            thread.submit(*call).result()
            limits.append((policy := faltung.enabled_policy()) and policy.limit)
    assert limits == [1, 2, 2, None]


@pytest.mark.host
def test_a_fresh_process_loads_torch_late_and_enables_quietly():
    script = f"""
import sys
sys.path.insert(0, {str(Path(faltung.__file__).parents[1])!r})
import faltung
faltung.Policy(), faltung.FaltungError
assert "torch" not in sys.modules and not hasattr(faltung, "convolve")
assert all(getattr(faltung, name) and name in dir(faltung) for name in faltung.__all__)
faltung.enable()
assert not sys.modules["torch"].cuda.is_initialized()
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")


def test_a_repeated_call_is_not_planned_again(layer, passes, monkeypatch):
    with faltung.enabled():
        step(forward, layer)
    monkeypatch.delattr(selection, "plan_for")
    with faltung.enabled():
        step(forward, layer)
    assert passes() == THREE_PASSES * 2


@pytest.mark.host
def test_planned_calls_are_bounded(monkeypatch):
    monkeypatch.setattr(table, "CAPACITY", 4 * table.HEAVY)
    with faltung.enabled():
        for size in range(1, 12):
            assert F.conv1d(torch.ones(1, 1, size), torch.ones(1, 1, 1)).sum() == size
            assert len(table.entries) <= 4


def test_the_gradients_are_prefetched_and_match_layer_problems(layer, ran, monkeypatch):
    prefetched = []
    monkeypatch.setattr(selection, "prefetch", lambda problem, policy: prefetched.append(problem))
    with faltung.enabled():
        step(forward, layer)
    x, w = (TensorSpec.of(tensor) for tensor in layer[:2])
    problems = list(layer_problems(x, w, ran[0].problem.device, bias=True, padding=1, as_stock=True).values())
    assert [plan.problem for plan in ran] == problems
    assert prefetched == problems[1:]


@pytest.mark.host
def test_pytorchs_flags_are_followed_from_call_to_call(monkeypatch):
    layer = torch.ones(1, 1, 3, 3), torch.ones(1, 1, 3, 3), None
    policies, plan_for = [], selection.plan_for

    def recording(problem, policy, **_):
        policies.append((policy.deterministic, policy.tf32))
        return plan_for(problem, policy)

    monkeypatch.setattr(selection, "plan_for", recording)
    with faltung.enabled(force="gemm"), torch.no_grad():
        forward(*layer)
        monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
        forward(*layer)
    with faltung.enabled(force="torch", deterministic=False), torch.no_grad():
        forward(*layer)
        torch.backends.cudnn.conv.fp32_precision = "tf32"
        forward(*layer)
    assert policies == [(False, False), (True, False), (False, False), (False, True)]


def test_deterministic_mode_leaves_no_nan_fill_behind(layer, ran):
    expected = step(forward, layer)
    torch.use_deterministic_algorithms(True)
    try:
        with faltung.enabled():
            assert_near(step(forward, layer), expected)
    finally:
        torch.use_deterministic_algorithms(False)
    assert ["deterministic" in plan.candidate.attributes for plan in ran] == [True] * 3


def test_autocast(layer, device, ran):
    def mixed(*tensors):
        with torch.autocast(device, torch.bfloat16):
            return forward(*tensors)

    expected = step(mixed, layer)
    with faltung.enabled():
        assert_close(step(mixed, layer), expected, rtol=2e-2, atol=0.1)
    assert [plan.problem.dtype for plan in ran] == [torch.bfloat16] * 3


def test_backward_inside_autocast_stays_float32(layer, device):
    expected = torch.autograd.grad(forward(*layer).square().mean(), layer)
    with faltung.enabled(force="gemm"):
        loss = forward(*layer).square().mean()
        with torch.autocast(device, torch.bfloat16):
            assert_near(torch.autograd.grad(loss, layer), expected)


def test_inference_mode(layer, passes):
    with faltung.enabled(), torch.inference_mode():
        y = forward(*layer)
    assert_near(y, forward(*layer))
    assert passes() == ["forward"]


def test_double_backward_and_forward_mode(randn, ran):
    tensors = [randn(*shape, dtype=torch.float64, grad=True) for shape in ((1, 2, 5), (2, 1, 2), (2,))]

    def strided(x, w, bias):
        return F.conv1d(x, w, bias, stride=2, padding=1, groups=2)

    with faltung.enabled(force="gemm"):
        assert torch.autograd.gradcheck(strided, tensors, check_forward_ad=True, fast_mode=True)
        assert torch.autograd.gradgradcheck(strided, tensors, fast_mode=True)
    assert ran


def test_vmap_gives_per_sample_gradients(randn, passes):
    x, w = randn(3, 1, 2, 6, dtype=torch.float64), randn(4, 2, 3, dtype=torch.float64)
    per_sample = torch.vmap(torch.func.grad(lambda w, x: F.conv1d(x, w).square().sum()), (None, 0))
    expected = per_sample(w, x)
    with faltung.enabled():
        assert_close(per_sample(w, x), expected)
    assert passes() == ["forward", "wgrad"]


def test_compile_without_graph_breaks(layer, passes):
    expected = step(forward, layer)
    with faltung.enabled():
        assert_near(step(torch.compile(forward, backend="aot_eager", fullgraph=True), layer), expected)
    assert passes() == THREE_PASSES


def test_dynamo_stays_out_after_a_graph_break(layer, passes):
    def broken(x, w, bias):
        for _ in range(2):
            torch._dynamo.graph_break()  # in a loop, so that the whole frame runs eagerly
            x = F.conv2d(x, w, bias, padding=1) / 8
        return torch.autograd.grad(x.square().mean(), w)

    expected, graphs = broken(*layer), []
    with faltung.enabled(force="gemm"):
        assert_near(
            torch.compile(broken, backend=lambda graph, _: graphs.append(graph) or graph)(*layer), expected
        )
    assert passes() == ["forward", "forward", "dgrad", "wgrad", "wgrad"]
    assert not graphs


def test_inductor_accepts_the_strides(layer, passes):
    """Convolutions alone, so that Inductor has no kernel of its own to compile."""
    x, w = (tensor.detach().contiguous(memory_format=torch.channels_last) for tensor in layer[:2])
    expected = F.conv2d(x, w)
    with faltung.enabled():
        assert_near(torch.compile(lambda x, w: F.conv2d(x, w), fullgraph=True)(x, w), expected)
    assert passes() == ["forward"]


@pytest.mark.parametrize("early", [False, True], ids=["enabled after tracing", "enabled before"])
def test_traced_torchscript(early, layer, passes):
    expected = step(forward, layer)
    if early:
        faltung.enable()
    with warnings.catch_warnings(action="ignore"):
        traced = torch.jit.trace(forward, layer, check_trace=False)
        with pytest.raises(NotImplementedError, match=r"torch\.export"):
            torch.jit.trace(lambda x, w: faltung.conv(x, w), layer[:2])
    assert [node.kind() for node in traced.graph.nodes() if "aten" in node.kind()] == ["aten::_convolution"]
    faltung.enable()
    assert_near(step(traced, layer), expected)
    assert passes() == ["forward"] * early + THREE_PASSES


@pytest.mark.gpu
@pytest.mark.parametrize("warm", [True, False], ids=["planned before", "planned during capture"])
def test_cuda_graphs(warm, layer, passes):
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step(forward, layer)  # PyTorch's libraries can't start up during capture
        with faltung.enabled():
            if warm:
                step(forward, layer)
            with torch.cuda.graph(graph, stream=stream):
                results = step(forward, layer)
        layer[0].detach().normal_()
        graph.replay()
        assert_near(results, step(forward, layer))
    assert passes() == THREE_PASSES * (1 + warm)


@pytest.mark.gpu
def test_work_goes_to_the_current_stream(layer):
    x, w, bias = (tensor.detach() for tensor in layer)
    expected, late, stream = forward(x, w, bias), torch.zeros_like(x), torch.cuda.Stream()
    with faltung.enabled():
        forward(x, w, bias)
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            torch.cuda._sleep(50_000_000)
            y = forward(late.copy_(x), w, bias)
    stream.synchronize()
    assert_near(y, expected)


@pytest.mark.gpu
def test_a_limit_of_zero_holds_for_whole_operators(randn):
    """PyTorch would copy this input to choose a backend, and without a limit Faltung would copy dy."""
    x, w, bias = randn(2, 64, 8).transpose(1, 2), randn(8, 8, 3), randn(8)
    dy, geometry = randn().expand(2, 8, 62), ([1], [0], [1], False, [0], 1)
    for call in (
        lambda: [torch.ops.aten.convolution(x, w, bias, *geometry)],
        lambda: torch.ops.aten.convolution_backward(dy, x, w, [8], *geometry, [True] * 3),
    ):
        with faltung.enabled(workspace_limit=0):
            call()
            torch.cuda.reset_peak_memory_stats()
            before = torch.cuda.memory_stats()["requested_bytes.all.current"]
            results = call()
            peak = torch.cuda.memory_stats()["requested_bytes.all.peak"]
        assert peak - before <= sum(result.nbytes for result in results)
        assert_near(results, call())
        del results


def test_threads_while_another_switches(layer, ran):
    expected, start = step(forward, layer), threading.Barrier(4)

    def train():
        start.wait()
        return [step(forward, layer) for _ in range(8)]

    faltung.enable()
    with ThreadPoolExecutor(3) as pool:
        futures = [pool.submit(train) for _ in range(3)]
        start.wait()
        futures[0].result()
        for future in futures[1:] * 4:
            faltung.disable()
            threading.Event().wait(0 if future.done() else 0.001)
            faltung.enable()
    for future in futures:
        assert_near(future.result(), [expected] * 8)
    assert len(ran) >= 24


class Blurred(torch.utils.data.Dataset):
    def __len__(self):
        return 2

    def __getitem__(self, index):
        faltung.enable(force="gemm")
        return F.conv1d(torch.ones(1, 1, 5 + index), torch.ones(1, 1, 3)).sum()


@pytest.mark.host
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_lock_held_at_fork_does_not_hang_a_worker():
    from faltung.hooks import switch

    faltung.enable()
    loader = torch.utils.data.DataLoader(Blurred(), num_workers=1, multiprocessing_context="fork", timeout=60)
    with switch._lock:
        batches = iter(loader)
    assert [batch.item() for batch in batches] == [9, 12]


def test_a_small_model_trains_alike(randn, device, ran):
    model = nn.Sequential(
        nn.Conv2d(3, 8, 3, stride=2, padding=1, bias=False),
        nn.BatchNorm2d(8),
        nn.GELU(),
        nn.Conv2d(8, 8, 5, padding=2, groups=8),
        nn.SiLU(inplace=True),
        nn.ConvTranspose2d(8, 3, 2, stride=2),
    ).to(device, memory_format=torch.channels_last)
    images = randn(4, 3, 16, 16).contiguous(memory_format=torch.channels_last)

    def train(model):
        optimiser, losses = torch.optim.SGD(model.parameters(), lr=0.2, momentum=0.9), []
        for _ in range(12):
            optimiser.zero_grad()
            loss = F.mse_loss(model(images), images)
            loss.backward()
            optimiser.step()
            losses.append(loss.detach())
        return torch.stack(losses), list(model.parameters())

    expected = train(copy.deepcopy(model))
    with faltung.enabled(deny=["torch"]):
        assert_near(train(model), expected)
    assert expected[0][-1] < expected[0][0]
    assert len(ran) == 12 * 8


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.int8], ids=str)
@pytest.mark.parametrize("search", ["heuristic", "measure"])
def test_a_first_call_leaves_no_tensor_to_the_garbage_collector(search, dtype, device):
    """It would hold memory, and upset the bookkeeping of `mode="reduce-overhead"`."""

    def first_call(channels):
        shapes = (2, channels, 9, 9), (16, channels, 3, 3)
        x, w = (torch.randint(5, shape, device=device).to(dtype) for shape in shapes)
        y = faltung.conv(x.requires_grad_(dtype.is_floating_point), w, post_ops=[faltung.Activation("relu")])
        if y.requires_grad:
            y.sum().backward()
        return weakref.ref(x), weakref.ref(w)

    faltung.enable(search=search)
    first_call(16)  # it imports modules, whose own cycles hold the calling frames
    gc.disable()
    try:
        assert [tensor() for tensor in first_call(32)] == [None, None]
    finally:
        gc.enable()
