"""Repeated calls under `enable`, served by native code from a recording."""

import copy
import ctypes
import logging
import random
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace
from warnings import catch_warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import faltung
from faltung import recording, selection
from faltung.algorithms.cudnn.runner import PlanRunner
from faltung.calls import convolution, extension, programs, replay, state
from faltung.launch import driver, tensor_maps
from faltung.launch.arguments import TensorMap
from faltung.launch.kernel import Launch
from faltung.problem import TensorSpec
from support.memory import peak_bytes
from support.replaying import replay_on_the_cpu, replayed

pytestmark = pytest.mark.skipif(not shutil.which("c++"), reason="needs a C++ compiler")
on_gpu = pytest.mark.gpu


@pytest.fixture(autouse=True)
def module(device, monkeypatch):
    if device == "cpu":
        replay_on_the_cpu(monkeypatch)
    replayer = replay.replayer
    faltung.enable(force="implicit_gemm")
    module = replayer.attach(wait=True)
    assert module, replayer.why_unavailable
    yield module
    replayer.detach()


@pytest.fixture
def operands(randn):
    def make(x=(2, 8, 5, 4), w=(8, 8, 3, 3), bias=8, dtype=torch.float32, last=True):
        layout = {4: torch.channels_last, 5: torch.channels_last_3d}.get(len(x)) if last else None
        tensors = [randn(*shape, dtype=dtype).to(memory_format=layout) for shape in (x, w)]
        return [*tensors, randn(bias, dtype=dtype) if bias else None]

    return make


def passes(x, w, bias, stride=1, padding=1, dilation=1, transposed=False, extra=0, groups=1, wanted=None):
    """The results of both operators. dy is y."""
    stride, padding, dilation, extra = (
        [value] * (x.dim() - 2) for value in (stride, padding, dilation, extra)
    )
    geometry = (stride, padding, dilation, transposed, extra, groups)
    y = torch.ops.aten.convolution(x, w, bias, *geometry)
    wanted = wanted or [True, True, bias is not None]
    gradients = torch.ops.aten.convolution_backward(y, x, w, [y.shape[1]], *geometry, wanted)
    return [
        y,
        *(gradient if is_wanted else None for gradient, is_wanted in zip(gradients, wanted, strict=True)),
    ]


def assert_right(results, tensors, **geometry):
    with faltung.enabled():
        faltung.disable()
        expected = passes(*(None if t is None else t.cpu().double() for t in tensors), **geometry)
    for result, exact in zip(results, expected, strict=True):
        assert (result is None) == (exact is None)
        if exact is not None:
            error = (result.cpu().double() - exact).abs().max() / exact.abs().max()
            assert error < (2e-2 if result.dtype.itemsize == 2 else 1e-5)


def recorded(tensors, **geometry):
    for _ in range(2):
        results = passes(*tensors, **geometry)
    return results


HALF = {"dtype": torch.bfloat16}
WIDE = {"x": (4, 64, 20, 20), "w": (64, 64, 3, 3), "bias": 64, **HALF}
LAYERS = [
    pytest.param("implicit_gemm", {}, {}, id="dense"),
    pytest.param("implicit_gemm", {"last": False, "bias": 0}, {"stride": 2}, id="channels-first"),
    pytest.param("implicit_gemm", {}, {"transposed": True, "stride": 2, "extra": 1}, id="transposed"),
    pytest.param("implicit_gemm", {}, {"wanted": [False, False, True]}, id="the bias gradient alone"),
    pytest.param("depthwise", {"x": (2, 8, 12), "w": (8, 1, 3)}, {"groups": 8}, id="depthwise"),
    pytest.param("implicit_gemm", WIDE, {}, id="partial sums", marks=on_gpu),
    pytest.param("cudnn", WIDE, {}, id="cudnn", marks=on_gpu),
    pytest.param("cudnn", WIDE | {"last": False}, {}, id="cudnn on shared copies", marks=on_gpu),
    pytest.param("sliding", WIDE, {}, id="tensor maps", marks=on_gpu),
    pytest.param("sliding", HALF | {"x": (2, 8, 6, 6), "bias": 0}, {}, id="small tensor maps", marks=on_gpu),
]


@pytest.mark.parametrize(("algorithm", "shapes", "geometry"), LAYERS)
def test_a_replay_gives_pythons_bits_and_follows_its_operands(algorithm, shapes, geometry, operands, device):
    if algorithm == "sliding" and torch.cuda.get_device_capability()[0] != 9:
        pytest.skip("needs a Hopper GPU")
    faltung.enable(force=algorithm, deterministic=True)
    tensors, others = operands(**shapes), operands(**shapes)
    in_python = passes(*tensors, **geometry)
    plans = faltung.stats().calls
    passes(*tensors, **geometry)
    assert replayed() == 0
    assert_right(passes(*others, **geometry), others, **geometry)
    assert_close(passes(*tensors, **geometry), in_python, rtol=0, atol=0, check_stride=True)
    assert (replayed(), faltung.stats().calls) == (2 * plans, 4 * plans)
    assert {row.algorithm for row in faltung.stats()} == {algorithm}


def shifted(tensor):
    memory = tensor.new_empty(tensor.numel() + 1)
    return memory.as_strided(tensor.shape, tensor.stride(), 1).copy_(tensor)


OTHER_CALLS = {
    "batch": lambda x, w, bias: ((x[:1], w, bias), {}),
    "strides of x": lambda x, w, bias: ((x.contiguous(), w, bias), {}),
    "strides of w": lambda x, w, bias: ((x, w.transpose(2, 3), bias), {}),
    "alignment of x": lambda x, w, bias: ((shifted(x), w, bias), {}),
    "alignment of w": lambda x, w, bias: ((x, shifted(w), bias), {}),
    "dtype": lambda *tensors: ([t.half() for t in tensors], {}),
    "no bias": lambda x, w, bias: ((x, w, None), {}),
    "padding": lambda *tensors: (tensors, {"padding": 0}),
    "stride": lambda *tensors: (tensors, {"stride": 2}),
    "dilation": lambda *tensors: (tensors, {"dilation": 2}),
    "transposed": lambda *tensors: (tensors, {"transposed": True}),
}


@pytest.mark.parametrize("change", OTHER_CALLS)
def test_a_recording_serves_no_other_call(change, operands):
    tensors = operands()
    recorded(tensors)
    others, geometry = OTHER_CALLS[change](*tensors)
    assert_right(passes(*others, **geometry), others, **geometry)
    assert replayed() == 0
    passes(*tensors)
    assert replayed() == 3


def test_invalid_calls_still_raise(operands):
    x, w, bias = operands()
    recorded((x, w, bias))
    for tensors, geometry in [
        ((x, w, bias), {"groups": 2}),
        ((x, w.half(), bias), {}),
        ((x, w, bias[:4]), {}),
    ]:
        with pytest.raises(RuntimeError):
            passes(*tensors, **geometry)


def test_the_policy_and_pytorchs_flags_are_followed(operands):
    x, w, _ = operands()

    def is_replayed():
        before = replayed()
        F.conv2d(x, w)
        return replayed() > before

    assert [is_replayed() for _ in range(3)] == [False, False, True]
    with faltung.enabled(force="implicit_gemm", workspace_limit="1MiB"):
        assert [is_replayed() for _ in range(3)] == [False, False, True]
        faltung.disable()
        assert not is_replayed()
    cudnn = torch.backends.cudnn
    flags = [(cudnn, "deterministic", True), (cudnn.conv, "fp32_precision", "tf32")]
    for owner, name, value in flags + [(cudnn, "enabled", False)] * x.is_cuda:
        former = getattr(owner, name)
        setattr(owner, name, value)
        try:
            assert [is_replayed() for _ in range(3)] == [False, False, True]
        finally:
            setattr(owner, name, former)
    assert is_replayed()
    selection.reset()
    assert [is_replayed() for _ in range(3)] == [False, False, True]


def test_tracing_still_records_the_operator(operands):
    x, w, _ = operands()
    for _ in range(3):
        F.conv2d(x, w)
    with catch_warnings(action="ignore"):
        traced = torch.jit.trace(lambda x, w: F.conv2d(x, w), (x, w), check_trace=False)
    assert [node.kind() for node in traced.graph.nodes() if "aten" in node.kind()] == ["aten::_convolution"]


@pytest.mark.parametrize("algorithm", ["torch", "gemm", "fft", "winograd"])
def test_what_is_made_of_pytorch_operations_stays_in_python(algorithm, operands):
    faltung.enable(force={"forward": algorithm, "dgrad": algorithm, "wgrad": "implicit_gemm"})
    recorded(operands())
    assert_right(passes(*(tensors := operands())), tensors)
    assert (replayed(), faltung.stats().calls) == (0, 9)


def test_operands_that_need_a_copy_stay_in_python(operands, randn):
    x, w, bias = operands()
    recorded((x, w, bias))
    for _ in range(3):
        spaced = randn(16)[::2]
        assert_close(F.conv2d(x, w, spaced, padding=1), F.conv2d(x, w, spaced.clone(), padding=1))
    assert replayed() == 3
    dy, geometry = randn().expand(2, 8, 5, 4), ([1, 1], [1, 1], [1, 1], False, [0, 0], 1, [True] * 3)
    first, _, third = (torch.ops.aten.convolution_backward(dy, x, w, [8], *geometry) for _ in range(3))
    assert_close(third, first)
    assert replayed() == 3


def test_a_replay_holds_no_more_memory_than_python(operands, device, monkeypatch):
    tensors = operands(last=False)
    faltung.enable(force={"dgrad": "implicit_gemm:16x16x16-w4-s1-copy.wy", "forward": "implicit_gemm"})
    with monkeypatch.context() as patch:
        patch.setattr(replay, "record", lambda *_: None)
        recorded(tensors, wanted=[True, False, False])
        in_python = peak_bytes(lambda: passes(*tensors, wanted=[True, False, False]), device)
    recorded(tensors, wanted=[True, False, False])
    before = replayed()
    assert peak_bytes(lambda: passes(*tensors, wanted=[True, False, False]), device) <= in_python
    assert replayed() > before


def test_recordings_are_bounded_with_the_planned_calls(operands, monkeypatch):
    x, w, _ = operands()
    for _ in range(3):
        F.conv2d(x, w)
    monkeypatch.setattr(convolution, "MOST_CALLS", len(convolution.calls))
    F.conv2d(x[:1], w)
    F.conv2d(x, w)
    assert replayed() == 1


@pytest.mark.parametrize("error", [torch.OutOfMemoryError, KeyboardInterrupt])
def test_python_serves_a_call_whose_replay_fails(error, operands, monkeypatch):
    def fail(*addresses):
        raise error

    monkeypatch.setattr(Launch, "_record", lambda launch, tape, values: tape.add(fail, values))
    recorded(tensors := operands())
    if error is KeyboardInterrupt:
        with pytest.raises(KeyboardInterrupt):
            passes(*tensors)
    else:
        assert_right(passes(*tensors), tensors)
        assert (replayed(), faltung.stats().calls) == (0, 9)


@pytest.mark.parametrize(("variable", "value", "warnings"), [("CXX", "false", 1), ("FALTUNG_REPLAY", "0", 0)])
def test_python_serves_without_the_module(variable, value, warnings, operands, monkeypatch, tmp_path, caplog):
    replay.replayer.detach()
    monkeypatch.setattr(replay, "replayer", replay.Replayer(replay.replayer.device_type))
    monkeypatch.setattr(extension, "_binary_path", lambda: tmp_path / "it's new" / "module.so")
    monkeypatch.setenv(variable, value)
    assert replay.replayer.load(wait=True) is None
    recorded(tensors := operands())
    assert_right(passes(*tensors), tensors)
    assert replayed() == 0 and not list(tmp_path.rglob("*.so*"))
    assert [record.levelno for record in caplog.records] == [logging.WARNING] * warnings


def test_a_call_is_recorded_once_the_build_has_ended(operands, module, monkeypatch):
    replay.replayer.detach()
    build = SimpleNamespace(is_running=True, load=lambda: module)
    monkeypatch.setattr(extension, "Build", lambda: build)
    monkeypatch.setattr(replay, "replayer", replay.Replayer(replay.replayer.device_type))
    x, w, _ = operands()
    counts = []
    for build.is_running in (True, True, True, False, False):
        F.conv2d(x, w)
        counts.append(replayed())
    replay.replayer.detach()
    assert counts == [0, 0, 0, 0, 1]


@pytest.mark.skipif(torch.cuda.is_available(), reason="it replaces the driver")
def test_a_replay_tells_the_driver_what_pythons_launcher_does(module, operands, monkeypatch):
    told, word, pointer = [], ctypes.c_uint64, ctypes.c_void_p

    def read(address, kind, count):
        return list((kind * count).from_address(ctypes.cast(address, pointer).value))

    def encode(map_, data_type, rank, address, sizes, strides, box, steps, *modes):
        arrays = read(sizes, word, rank), read(strides, word, rank - 1)
        arrays += read(box, ctypes.c_uint32, rank), read(steps, ctypes.c_uint32, rank)
        told.append((data_type, ctypes.cast(address, pointer).value, arrays, modes))
        ctypes.memset(map_, 255, 128)
        return ctypes.cast(map_, pointer).value % 64

    def launch(function, x, y, z, threads, one, another, shared, stream, parameters, extra):
        # Of a tensor map, the word with the faulty bit.
        values = [read(at, word, 1 + (i == 1))[-1] for i, at in enumerate(read(parameters, word, 5))]
        told.append((function, x, y, z, threads, one, another, shared, stream, values, extra))
        return 0

    def launch_ex(config, function, parameters, extra):
        c = config._obj
        return launch(function.value, *c.grid, *c.block, c.shared_memory, c.stream, parameters, extra)

    def current_stream(index, stream):
        stream[0] = 77
        return 0

    cuda = SimpleNamespace(
        cuLaunchKernelEx=launch_ex, cuTensorMapEncodeTiled=encode, cuDriverGetVersion=lambda version: 0
    )
    for user in (driver, tensor_maps):
        monkeypatch.setattr(user, "library", lambda: cuda)
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda index: 77, raising=False)
    number = ctypes.c_int
    functions = (
        ctypes.CFUNCTYPE(number, number, ctypes.POINTER(pointer))(current_stream),
        ctypes.CFUNCTYPE(number, pointer, *[number] * 7, *[pointer] * 3)(launch),
        ctypes.CFUNCTYPE(number, pointer, number, number, *[pointer] * 5, *[number] * 4)(encode),
    )
    module.use_driver(*(ctypes.cast(function, pointer).value for function in functions))

    x, w, _ = operands()
    tensor_map = TensorMap(torch.float32, (2, 36, 8), (288, 8, 1), (1, 16, 8), (1, 2, 1))
    kernel = driver.Kernel(1234, 0, (5, 3, 2), 128, 4096, (-7, tensor_map, "Q", 2**40, "Q"))

    def call(x, w, _):
        tape = recording.thread.tape
        tape.add(kernel, [w, y := tape.placeholder(x.spec), x])
        return [y]

    key = (recording.epoch.value, state.active, (False, False), True)
    replay.record(key, call, (x, w, None), ([1, 1], [1, 1], [1, 1], False, [0, 0], 1))
    y = F.conv2d(x, w, padding=1)
    driver.launcher(kernel)(w, y, x)
    assert len(told) == 4 and told[:2] == told[2:]
    assert told[1][-2] == [2**64 - 7, 2**64 - 1 - 2**21, y.data_ptr(), 2**40, x.data_ptr()]


@pytest.mark.host
def test_a_result_that_no_step_writes_is_refused(module):
    with recording.taping() as tape:
        *_, result = (tape.placeholder(TensorSpec.dense((4,), torch.float32)) for _ in range(4))
    with pytest.raises(recording.NotReplayable):
        programs.program_of(module, tape, [result])


def test_convolutions_still_run_while_the_process_ends(device):
    script = f"""
import atexit, sys
sys.path[:0] = {[str(Path(faltung.__file__).parents[1]), str(Path(__file__).parents[1])]!r}
def convolve():
    x = torch.ones(1, 1, 4, device={device!r}, requires_grad=True)
    y = torch.conv1d(x, x)
    print(y.item(), torch.autograd.grad(y, x)[0].sum().item(), replayed())
atexit.register(convolve)
import pytest, torch, faltung
from support.replaying import replay_on_the_cpu, replayed, replay
if {device == "cpu"}:
    replay_on_the_cpu(pytest.MonkeyPatch())
torch.autograd.set_multithreading_enabled(False)  # PyTorch's own threads can abort an ending process
faltung.enable(force="implicit_gemm")
replay.replayer.attach(wait=True)
convolve(), convolve(), convolve()
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (result.returncode, result.stdout.splitlines()) == (0, ["4.0 8.0 0"] * 2 + ["4.0 8.0 3"] * 2)


GPU_ALGORITHMS = pytest.mark.parametrize("algorithm", ["implicit_gemm", "cudnn"])


@on_gpu
@GPU_ALGORITHMS
def test_threads_replay_on_their_own_streams(algorithm, operands):
    faltung.enable(force=algorithm, deterministic=True)
    x, w, bias = operands(**WIDE)
    expected = recorded((x, w, bias))
    passes(x, w, bias)  # on another stream than the calls below
    torch.cuda.synchronize()

    def on_a_late_copy(_):
        with torch.cuda.stream(stream := torch.cuda.Stream()):
            late = torch.zeros_like(x)
            torch.cuda._sleep(10_000_000)
            results = [passes(late.copy_(x), w, bias) for _ in range(4)]
        stream.synchronize()
        return results

    with ThreadPoolExecutor(3) as pool:
        results = [on_a_late_copy(0), *pool.map(on_a_late_copy, range(6))]
    assert_close(results, [[expected] * 4] * 7, rtol=0, atol=0)
    assert replayed() == 3 * (1 + 4 * 7)


@on_gpu
@GPU_ALGORITHMS
@pytest.mark.parametrize("warm_ups", [1, 2, 4], ids=["recorded", "first replayed", "replayed again"])
def test_cuda_graphs(algorithm, warm_ups, operands):
    faltung.enable(force=algorithm)
    tensors, graph = operands(**WIDE), torch.cuda.CUDAGraph()
    stream = torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        for _ in range(warm_ups):
            passes(*tensors)
    with torch.cuda.graph(graph, stream=stream):
        results = passes(*tensors)
    tensors[0].normal_()
    graph.replay()
    assert_right(results, tensors)
    assert replayed() == 3 * (warm_ups - 1)


@on_gpu
@pytest.mark.parametrize("seed", range(12))
def test_native_code_runs_plain_cudnn_plans_by_itself_with_the_same_bits(seed, operands, monkeypatch):
    rng = random.Random(seed)
    rank, dtype = 1 + seed % 3, [torch.bfloat16, torch.float16, torch.float32][seed // 3 % 3]
    geometry = {name: rng.choice([1, 2]) for name in ("stride", "padding", "dilation", "groups")}
    geometry |= {"transposed": True, "extra": geometry["stride"] - 1} if seed % 2 else {}
    x = (3, 32, *(rng.randint(7, 12) for _ in range(rank)))
    w = (32, 32 // geometry["groups"], *(rng.randint(1, 3) for _ in range(rank)))
    tensors, others = (operands(x, w, 0, dtype, last=seed < 9) for _ in range(2))
    faltung.enable(force="cudnn", deterministic=True)
    in_python = recorded(tensors, **geometry)
    assert_right(passes(*others, **geometry), others, **geometry)
    monkeypatch.delattr(PlanRunner, "_run")
    assert_close(passes(*tensors, **geometry), in_python, rtol=0, atol=0)
    assert replayed() == 6


@on_gpu
def test_dynamo_stays_out_of_a_replayed_cudnn_plan(operands):
    faltung.enable(force="cudnn")
    (x, w, _), graphs = operands(**WIDE), []

    def broken():
        for _ in range(4):
            torch._dynamo.graph_break()
            y = F.conv2d(x, w)
        return y

    y = torch.compile(broken, backend=lambda graph, _: graphs.append(graph) or graph)()
    assert (replayed(), graphs) == (2, [])
    assert_close(y, broken())


@on_gpu
def test_a_replay_that_runs_out_of_memory_gets_a_leaner_candidate(operands):
    faltung.enable(allow=["cudnn", "implicit_gemm"])
    torch.cuda.empty_cache()
    x, w, _ = operands((64, 128, 64, 64), (128, 128, 3, 3), last=False, **HALF)
    for _ in range(3):
        expected = F.conv2d(x, w, padding=1).cpu()
    (greedy,) = faltung.stats()
    assert greedy.workspace >= x.nbytes and replayed() == 1
    torch.cuda.empty_cache()
    room = torch.cuda.memory_reserved() + 1.5 * expected.nbytes
    torch.cuda.set_per_process_memory_fraction(room / torch.cuda.mem_get_info()[1])
    try:
        for _ in range(4):
            y = None
            y = F.conv2d(x, w, padding=1)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert_close(y.cpu(), expected, rtol=2e-2, atol=0.5)
    assert faltung.stats().rows[-1].workspace < greedy.workspace and replayed() == 2


@on_gpu
def test_a_small_model_trains_alike(randn):
    model = nn.Sequential(
        nn.Conv2d(3, 64, 3, stride=2, padding=1, bias=False),
        nn.BatchNorm2d(64),
        nn.Conv2d(64, 64, 3, padding=1),
        nn.Conv2d(64, 64, 5, padding=2, groups=64),
        nn.SiLU(inplace=True),
        nn.ConvTranspose2d(64, 3, 2, stride=2),
    ).to("cuda", memory_format=torch.channels_last)
    images = randn(4, 3, 16, 16).contiguous(memory_format=torch.channels_last)

    def train(model):
        optimiser = torch.optim.SGD(model.parameters(), lr=0.2, momentum=0.9)
        for _ in range(8):
            optimiser.zero_grad()
            with torch.autocast("cuda", torch.bfloat16):
                F.mse_loss(model(images), images).backward()
            optimiser.step()
        return list(model.parameters())

    faltung.enable(deterministic=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(replay, "record", lambda *_: None)
        in_python = train(copy.deepcopy(model))
    assert_close(train(model), in_python, rtol=0, atol=0)
    assert replayed() == 7 * 11
