"""Calls that native code serves from a recording."""

import contextlib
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
from typing import NamedTuple
from unittest import mock
from warnings import catch_warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import faltung
from faltung import compat, recording, selection
from faltung.api import packed
from faltung.calls import extension, replay, serving, table
from faltung.calls.call import Operator, Planned
from faltung.hooks import switch
from faltung.launch import driver, tensor_maps
from faltung.launch.arguments import TensorMap
from faltung.launch.kernel import Launch
from faltung.problem import TensorSpec
from support.memory import peak_bytes
from support.replaying import fake_driver, read, replay_on_the_cpu, replayed

pytestmark = pytest.mark.skipif(not shutil.which("c++"), reason="needs a C++ compiler")
on_gpu = pytest.mark.gpu
on_cpu = pytest.mark.skipif(torch.cuda.is_available(), reason="it replaces the driver")


@pytest.fixture(autouse=True)
def module(device, monkeypatch):
    switch.remove_overrides()
    if device == "cpu":
        replay_on_the_cpu(monkeypatch)
    module = replay.replayer.load(wait=True)
    assert module, replay.replayer.why_unavailable
    faltung.enable(force="implicit_gemm")
    yield module
    switch.remove_overrides()


@contextlib.contextmanager
def in_python():
    table.clear()
    with mock.patch.object(replay.replayer, "takes", lambda call: False):
        yield
    table.clear()


def no_python():
    """A call that leaves native code raises."""
    return mock.patch.object(serving, "Call", side_effect=AssertionError("the call reached Python"))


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


HALF = {"dtype": torch.bfloat16}
WIDE = {"x": (4, 64, 20, 20), "w": (64, 64, 3, 3), "bias": 64, **HALF}
LAYERS = [
    pytest.param("implicit_gemm", {}, {}, id="dense"),
    pytest.param("implicit_gemm", {"last": False, "bias": 0}, {"stride": 2}, id="channels-first"),
    pytest.param("implicit_gemm", {}, {"transposed": True, "stride": 2, "extra": 1}, id="transposed"),
    pytest.param("implicit_gemm", {}, {"wanted": [False, False, True]}, id="the bias gradient alone"),
    pytest.param("depthwise", {"x": (2, 8, 12), "w": (8, 1, 3)}, {"groups": 8}, id="depthwise"),
    pytest.param("torch", {}, {}, id="stock"),
    pytest.param("torch", {"last": False}, {"transposed": True, "stride": 2}, id="stock, transposed"),
    pytest.param("implicit_gemm", WIDE, {}, id="partial sums", marks=on_gpu),
    pytest.param("cudnn", WIDE, {}, id="cudnn", marks=on_gpu),
    pytest.param("cudnn", WIDE | {"last": False}, {}, id="cudnn on shared copies", marks=on_gpu),
    pytest.param("sliding", WIDE, {}, id="tensor maps", marks=on_gpu),
    pytest.param("sliding", HALF | {"x": (2, 8, 6, 6), "bias": 0}, {}, id="small tensor maps", marks=on_gpu),
    pytest.param(
        "halo",
        HALF | {"x": (2, 32, 9, 16), "w": (32, 32, 3, 3), "bias": 32, "last": False},
        {},
        id="patches",
        marks=on_gpu,
    ),
]


@pytest.mark.parametrize(("algorithm", "shapes", "geometry"), LAYERS)
def test_a_replay_gives_pythons_bits_and_follows_its_operands(
    algorithm, shapes, geometry, operands, monkeypatch
):
    if algorithm in ("sliding", "halo") and torch.cuda.get_device_capability()[0] != 9:
        pytest.skip("needs a Hopper GPU")
    faltung.enable(force=algorithm, deterministic=algorithm != "torch")
    tensors, others = operands(**shapes), operands(**shapes)
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    with in_python():
        expected = passes(*tensors, **geometry)
    plans = faltung.stats().calls
    assert_right(passes(*others, **geometry), others, **geometry)
    with no_python():
        assert_close(passes(*tensors, **geometry), expected, rtol=0, atol=0, check_stride=True)
    assert (replayed(), faltung.stats().calls) == (2 * plans, 3 * plans)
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
    passes(*tensors)
    others, geometry = OTHER_CALLS[change](*tensors)
    assert_right(passes(*others, **geometry), others, **geometry)
    assert len(table.entries) == 4
    with no_python():
        passes(*tensors)


def test_invalid_calls_still_raise(operands):
    x, w, bias = operands()
    passes(x, w, bias)
    for tensors, geometry in [
        ((x, w, bias), {"groups": 2}),
        ((x, w.half(), bias), {}),
        ((x, w, bias[:4]), {}),
    ]:
        with pytest.raises(RuntimeError):
            passes(*tensors, **geometry)


def test_the_policy_and_pytorchs_flags_are_followed(operands):
    x, w, _ = operands()

    def is_planned():
        with mock.patch.object(selection, "plan_for", wraps=selection.plan_for) as plan_for:
            F.conv2d(x, w)
        return plan_for.called

    assert [is_planned(), is_planned()] == [True, False]
    with faltung.enabled(force="implicit_gemm", workspace_limit="1MiB"):
        assert [is_planned(), is_planned()] == [True, False]
        faltung.disable()
        assert not is_planned() and replayed() == 4
    cudnn, library = torch.backends.cudnn, torch.backends.cudnn if x.is_cuda else torch.backends.mkldnn
    flags = [
        (cudnn, "deterministic", True),
        (cudnn.conv, "fp32_precision", "tf32"),
        (library, "enabled", False),
    ]
    for owner, name, value in flags + [(cudnn, "benchmark", True)] * x.is_cuda:
        former = getattr(owner, name)
        setattr(owner, name, value)
        try:
            assert is_planned()
            with no_python():
                F.conv2d(x, w)
        finally:
            setattr(owner, name, former)
    assert not is_planned()
    selection.reset()
    assert is_planned()


def test_a_repeated_call_enters_no_python_but_the_fake_driver(operands):
    faltung.enable(force="torch")
    x, w, bias = operands()
    expected, entered = F.conv2d(x, w, bias), []
    sys.setprofile(lambda frame, event, _: event == "call" and entered.append(frame.f_code.co_filename))
    y = F.conv2d(x, w, bias)
    sys.setprofile(None)
    assert [name for name in entered if not name.endswith("replaying.py")] == []
    assert torch.equal(y, expected)


def fused(x, w, bias, addend, scale=1.0, **options):
    post_ops = [faltung.Sum(addend, 0.5), faltung.Activation("leaky_relu", 0.25)]
    return faltung.conv(x, w, bias, padding=[1, (1, 1)], scale=scale, post_ops=post_ops, **options)


def fused_exactly(x, w, bias, addend, scale=1.0):
    with faltung.enabled():
        faltung.disable()
        y = F.conv2d(*(tensor.double() for tensor in (x, w, bias)), padding=1)
    return F.leaky_relu(scale * y + 0.5 * addend, 0.25).to(x.dtype)


@pytest.mark.parametrize("algorithm", ["implicit_gemm", "torch", pytest.param("cudnn", marks=on_gpu)])
def test_conv_is_replayed_with_each_calls_tensors_and_scale(algorithm, operands):
    policy = faltung.Policy(force=algorithm, search="heuristic")
    x, w, bias = operands()
    fused(x, w, bias, x, 3.0, policy=policy)
    for scale in (-2.0, 0.5):
        (x, w, bias), addend = operands(), operands()[0]
        with no_python():
            y = fused(x, w, bias, addend, scale, policy=policy)
        assert_close(y, fused_exactly(x, w, bias, addend, scale), rtol=1e-4, atol=1e-4)
    assert_close(
        fused(x, w, bias, addend, policy=policy), fused_exactly(x, w, bias, addend), rtol=1e-4, atol=1e-4
    )
    assert replayed() == 4 and {row.algorithm for row in faltung.stats()} == {algorithm}


def test_a_replayed_conv_still_meets_autograd_autocast_modes_and_checks(operands, device):
    x, w, bias = operands()
    expected = fused(x, w, bias, x)
    assert fused(x, w.clone().requires_grad_(), bias, x).requires_grad
    assert_close(fused(x, w, bias, torch._neg_view(-x)), expected)
    with torch.autocast(device, torch.float16):
        assert fused(x, w, bias, x).dtype == torch.float16
    with (
        FlopCounterMode(display=False),
        mock.patch.object(replay.replayer, "record"),
    ):
        with no_python(), mock.patch.object(torch.ops.faltung.conv, "default") as operator:
            fused(x, w, bias, x)
        assert operator.called
    with torch.autograd.forward_ad.dual_level(), pytest.raises(NotImplementedError):
        fused(torch.autograd.forward_ad.make_dual(x, x), w, bias, x)
    with pytest.raises(TypeError):
        fused(x, w, bias, x, stride=1.0)


def test_the_operators_are_replayed_from_above_autograd_with_their_scalars(device):
    x = torch.randint(0, 9, (1, 32, 6), dtype=torch.uint8, device=device)
    w = torch.randint(-9, 9, (16, 32, 1), dtype=torch.int8, device=device)
    layer = (x.shape, w.shape, (1, 16, 6), [1], [0], [1], 1, False, False, False, "")

    def call(scale, zero_point):
        arguments = (None, None, None, [], torch.float32, "", [], scale, [zero_point, 0, 0])
        y = torch.ops.faltung.conv(x, w, *arguments, *layer)
        assert_close(y, scale * (w[..., 0].float().cpu() @ (x.float().cpu() - zero_point)).to(device))

    for above_autograd in (False, True):
        replay.replayer.cover("faltung::packed_conv", packed.FORWARD, above_autograd)
    try:
        call(2.0, 3)
        with no_python(), mock.patch.object(compat, "below_autograd"):
            call(0.25, 3)
            assert not compat.below_autograd.called
    finally:
        replay.replayer.uncover("faltung::packed_conv")
    call(0.25, 7)
    assert replayed() == 3


def test_convs_gradients_are_replayed(operands):
    x, w, bias = (tensor.requires_grad_() for tensor in operands())
    expected = torch.autograd.grad(fused(x, w, bias, x).sum(), (x, w, bias))
    with no_python():
        assert_close(torch.autograd.grad(fused(x, w, bias, x).sum(), (x, w, bias)), expected, rtol=0, atol=0)
    assert replayed() == 6


def test_tracing_still_records_the_operator(operands):
    x, w, _ = operands()
    for _ in range(3):
        F.conv2d(x, w)
    with catch_warnings(action="ignore"):
        traced = torch.jit.trace(lambda x, w: F.conv2d(x, w), (x, w), check_trace=False)
    assert [node.kind() for node in traced.graph.nodes() if "aten" in node.kind()] == ["aten::_convolution"]


@pytest.mark.parametrize("algorithm", ["gemm", "fft", "winograd"])
def test_what_is_made_of_pytorch_operations_stays_in_python(algorithm, operands):
    faltung.enable(force={"forward": algorithm, "dgrad": algorithm, "wgrad": "implicit_gemm"})
    passes(*operands())
    assert_right(passes(*(tensors := operands())), tensors)
    assert (replayed(), faltung.stats().calls) == (0, 6)


def test_operands_that_need_a_copy_are_replayed(operands, randn):
    x, w, _ = operands()
    spaced, dy = randn(16)[::2], randn().expand(2, 8, 5, 4)
    assert_close(F.conv2d(x, w, spaced, padding=1), F.conv2d(x, w, spaced.clone(), padding=1))
    geometry = ([8], [1, 1], [1, 1], [1, 1], False, [0, 0], 1, [True] * 3)
    dense = dy.contiguous(memory_format=torch.channels_last)
    assert_close(*(torch.ops.aten.convolution_backward(each, x, w, *geometry) for each in (dy, dense)))
    assert replayed() == 6


def test_a_replay_holds_no_more_memory_than_python(operands, device):
    tensors = operands(last=False)
    faltung.enable(force={"dgrad": "implicit_gemm:16x16x16-w4-s1-copy.wy", "forward": "implicit_gemm"})

    def peak():
        passes(*tensors, wanted=[True, False, False])
        return peak_bytes(lambda: passes(*tensors, wanted=[True, False, False]), device)

    with in_python():
        most = peak()
    assert peak() <= most and replayed() >= 4


def test_the_table_evicts_one_unused_recording_at_a_time(operands, monkeypatch):
    monkeypatch.setattr(table, "CAPACITY", 3)
    x, w, _ = operands(x=(1, 8, 9, 3))
    heights = [x[:, :, :height] for height in range(3, 9)]
    for other in heights:
        F.conv2d(x, w), F.conv2d(other, w)
    with no_python():
        for kept in (x, *heights[-2:]):
            F.conv2d(kept, w)
        with pytest.raises(AssertionError, match="reached Python"):
            F.conv2d(heights[-3], w)


def test_python_serves_a_call_whose_replay_fails(operands, monkeypatch):
    tensors, real = operands(), Launch._record

    def record_a_bad_grid(launch, tape, values):
        real(launch, tape, values)
        action = tape.steps[-1].action
        broken = action._replace(grid=(0, 0, 0)) if tensors[0].is_cuda else action._replace(function=0)
        tape.steps[-1] = tape.steps[-1]._replace(action=broken)

    with monkeypatch.context() as patch:
        patch.setattr(Launch, "_record", record_a_bad_grid)
        assert_right(passes(*tensors), tensors)
    assert (replayed(), faltung.stats().calls) == (0, 3)
    assert_right(passes(*tensors), tensors)
    assert replayed() == 3


@pytest.mark.parametrize(("variable", "value", "warnings"), [("CXX", "false", 1), ("FALTUNG_REPLAY", "0", 0)])
def test_python_serves_without_the_module(variable, value, warnings, operands, monkeypatch, tmp_path, caplog):
    switch.remove_overrides()
    monkeypatch.setattr(replay, "replayer", replay.Replayer(replay.replayer.dispatch_key))
    monkeypatch.setattr(extension, "binary_path", lambda: tmp_path / "it's new" / "module.so")
    monkeypatch.setenv(variable, value)
    faltung.enable(force="implicit_gemm")
    assert replay.replayer.load(wait=True) is None
    assert_right(passes(*(tensors := operands())), tensors)
    assert replayed() == 0 and not list(tmp_path.rglob("*.so*"))
    assert [record.levelno for record in caplog.records] == [logging.WARNING] * warnings


def test_a_module_that_is_built_late_serves_without_a_change_to_the_dispatcher(operands, module, monkeypatch):
    switch.remove_overrides()
    build = SimpleNamespace(is_running=True, load=lambda: module)
    monkeypatch.setattr(extension, "Build", lambda: build)
    monkeypatch.setattr(replay, "replayer", replay.Replayer(replay.replayer.dispatch_key))
    faltung.enable(force="implicit_gemm")
    (x, w, _), counts, kernels = operands(), [], torch._C._dispatch_dump("aten::convolution")
    for build.is_running in (True, True, False, False):
        F.conv2d(x, w)
        counts.append(replayed())
    faltung.enable(force="implicit_gemm")
    assert counts == [0, 0, 1, 2] and torch._C._dispatch_dump("aten::convolution") == kernels


class Toy(NamedTuple):
    x: torch.Tensor
    others: list
    factor: float


def toy(run):
    """An operator of no convolution, which takes the same path."""
    return Operator(Toy, lambda call: Planned(run), None, scalars=["factor"])


@on_cpu
def test_a_replay_tells_the_driver_what_pythons_launcher_does(operands, monkeypatch):
    told, word, pointer = [], ctypes.c_uint64, ctypes.c_void_p

    def encode(map_, data_type, rank, address, sizes, strides, box, steps, *modes):
        arrays = read(sizes, word, rank), read(strides, word, rank - 1)
        arrays += read(box, ctypes.c_uint32, rank), read(steps, ctypes.c_uint32, rank)
        told.append((data_type, ctypes.cast(address, pointer).value, arrays, modes))
        ctypes.memset(map_, 255, 128)
        return ctypes.cast(map_, pointer).value % 64

    def launch(function, x, y, z, threads, one, another, shared, stream, parameters, extra):
        # Of a tensor map, the word with the faulty bit.
        kinds = [word, word, word, word, word, ctypes.c_float, ctypes.c_int32]
        values = [read(at, kinds[i], 1 + (i == 1))[-1] for i, at in enumerate(read(parameters, word, 7))]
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
    monkeypatch.setattr(driver, "ensure_context", lambda index: None)
    monkeypatch.setattr(compat, "current_stream", lambda index: 77)
    functions = fake_driver(current_stream=current_stream, launch=launch, encode_map=encode)
    monkeypatch.setattr(replay, "driver_functions", lambda: functions)
    x, w, _ = operands()
    tensor_map = TensorMap(torch.float32, (2, 36, 8), (288, 8, 1), (1, 16, 8), (1, 2, 1))
    kernel = driver.Kernel(1234, 0, (5, 3, 2), 128, 4096, (-7, tensor_map, "Q", 2**40, "Q", "f", "i"))

    def run(a):
        tape = recording.thread.tape
        tape.add(kernel, [a.others[1], y := tape.placeholder(a.x.spec), a.x, a.factor, -5])
        return [None, y]

    nothing, y = serving.serve(toy(run), (x, [None, w], 1.5))
    driver.launcher(kernel)(w, y, x, 1.5, -5)
    assert nothing is None and len(told) == 4 and told[:2] == told[2:]
    assert told[1][-2] == [2**64 - 7, 2**64 - 1 - 2**21, y.data_ptr(), 2**40, x.data_ptr(), 1.5, -5]


@on_cpu
def test_a_replay_hands_cudnn_its_stream_addresses_and_numbers_under_the_mutex():
    number, pointer, mutex, told = ctypes.c_int, ctypes.c_void_p, ctypes.create_string_buffer(64), {}

    def get_stream(handle, stream):
        stream[0] = 5
        return 0

    def set_attribute(pack, name, type_, count, values):
        told[name] = read(values, ctypes.c_uint64, count)
        return 0

    def execute(handle, plan, pack):
        told.update(
            plan=(handle, plan), locked=any(mutex.raw[:4]), factor=read(told[1001][2], ctypes.c_float, 1)
        )
        return 0

    functions = [
        ctypes.CFUNCTYPE(number, pointer, ctypes.POINTER(pointer))(get_stream),
        ctypes.CFUNCTYPE(number, pointer, pointer)(lambda handle, stream: told.update(stream=stream) or 0),
        ctypes.CFUNCTYPE(number, number, pointer)(lambda *_: 0),
        ctypes.CFUNCTYPE(number, pointer, number, number, ctypes.c_int64, pointer)(set_attribute),
        ctypes.CFUNCTYPE(number, pointer)(lambda _: 0),
        ctypes.CFUNCTYPE(number, pointer, pointer, pointer)(execute),
        ctypes.CFUNCTYPE(number, pointer)(lambda _: 0),
    ]
    addresses = tuple(ctypes.cast(function, pointer).value for function in functions)

    def run(a):
        tape = recording.thread.tape
        execution = recording.CudnnExecution(11, 22, ctypes.addressof(mutex), addresses, functions)
        tape.add(execution, [None, a.x, y := tape.placeholder(a.x.spec), a.factor])
        return y

    y = serving.serve(toy(run), (x := torch.ones(4), [], 2.5))
    assert told.pop(1001)[:2] == [x.data_ptr(), y.data_ptr()] and not any(mutex.raw[:4])
    assert told == {
        1003: [0],
        1000: [1, 2, 3],
        "stream": None,
        "plan": (22, 11),
        "locked": True,
        "factor": [2.5],
    }


def test_a_result_that_no_step_writes_is_not_replayed(randn):
    def run(a):
        tape = recording.thread.tape
        return tape.placeholder(TensorSpec.dense((4,), torch.float32)) if tape else a.x + 1

    assert torch.equal(serving.serve(toy(run), (x := randn(4), [], 1.0)), x + 1)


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
replay.replayer.load(wait=True)
faltung.enable(force="implicit_gemm")
convolve(), convolve()
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (result.returncode, result.stdout.splitlines()) == (0, ["4.0 8.0 3"] + ["4.0 8.0 6"] * 2)


GPU_ALGORITHMS = pytest.mark.parametrize("algorithm", ["implicit_gemm", "cudnn"])


@on_gpu
@GPU_ALGORITHMS
def test_threads_replay_on_their_own_streams(algorithm, operands):
    faltung.enable(force=algorithm, deterministic=True)
    x, w, bias = operands(**WIDE)
    expected = passes(x, w, bias)  # on another stream than the calls below
    torch.cuda.synchronize()

    def on_a_late_copy(_):
        with torch.cuda.stream(stream := torch.cuda.Stream()):
            late = torch.zeros_like(x)
            torch.cuda._sleep(10_000_000)
            results = [passes(late.copy_(x), w, bias) for _ in range(4)]
        stream.synchronize()
        return results

    with no_python(), ThreadPoolExecutor(3) as pool:
        results = [on_a_late_copy(0), *pool.map(on_a_late_copy, range(6))]
    assert_close(results, [[expected] * 4] * 7, rtol=0, atol=0)
    assert replayed() == 3 * (1 + 4 * 7)


@on_gpu
@GPU_ALGORITHMS
@pytest.mark.parametrize("warm_ups", [1, 2])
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
    assert replayed() == 3 * (warm_ups + 1)


@on_gpu
@pytest.mark.parametrize("seed", range(12))
def test_native_code_runs_cudnn_plans_with_the_same_bits(seed, operands):
    rng = random.Random(seed)
    rank, dtype = 1 + seed % 3, [torch.bfloat16, torch.float16, torch.float32][seed // 3 % 3]
    geometry = {name: rng.choice([1, 2]) for name in ("stride", "padding", "dilation", "groups")}
    geometry |= {"transposed": True, "extra": geometry["stride"] - 1} if seed % 2 else {}
    x = (3, 32, *(rng.randint(7, 12) for _ in range(rank)))
    w = (32, 32 // geometry["groups"], *(rng.randint(1, 3) for _ in range(rank)))
    tensors, others = (operands(x, w, 0, dtype, last=seed < 9) for _ in range(2))
    faltung.enable(force="cudnn", deterministic=True)
    with in_python():
        expected = passes(*tensors, **geometry)
    assert_right(passes(*others, **geometry), others, **geometry)
    assert_close(passes(*tensors, **geometry), expected, rtol=0, atol=0)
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
    assert (replayed(), graphs) == (4, [])
    assert_close(y, broken())


@on_gpu
def test_a_replay_that_runs_out_of_memory_gets_a_leaner_candidate(operands):
    faltung.enable(allow=["cudnn", "implicit_gemm"])
    torch.cuda.empty_cache()
    x, w, _ = operands((64, 128, 64, 64), (128, 128, 3, 3), last=False, **HALF)
    for _ in range(3):
        expected = F.conv2d(x, w, padding=1).cpu()
    (greedy,) = faltung.stats()
    assert greedy.workspace >= x.nbytes and replayed() == 3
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
    assert faltung.stats().rows[-1].workspace < greedy.workspace and replayed() == 6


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
    with in_python():
        expected = train(copy.deepcopy(model))
    assert_close(train(model), expected, rtol=0, atol=0)
    assert replayed() == 8 * 11
