"""What a runner asks of cuDNN, from Python and through a recording. These tests need no GPU."""

import contextlib
import ctypes
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch

from faltung import recording
from faltung.algorithms.base import NO_EXTRAS, Extras, Unsupported
from faltung.algorithms.cudnn import handles, plans
from faltung.algorithms.cudnn.constants import Kind
from faltung.algorithms.cudnn.runner import PlanRunner
from faltung.problem import ALIGNMENT, ActivationStep, Epilogue, SumStep, TensorSpec
from support.cudnn_model import EXECUTION_FAILED, layer, listed, modelled

pytestmark = pytest.mark.host

BF16 = torch.bfloat16
PLAIN = layer(size=(14, 14), batch=2)
FUSED = replace(PLAIN, epilogue=Epilogue(BF16, steps=(SumStep(PLAIN.y), ActivationStep("relu"))))
SCALED = replace(PLAIN, epilogue=Epilogue(BF16, "tensor"))
BIAS = TensorSpec((64,), (1,), BF16)
STREAM = 2**41
PATIENCE = 60  # seconds before a deadlock fails its test


@pytest.fixture(autouse=True)
def cudnn():
    with modelled() as model:
        yield model


class Tape:
    def __init__(self):
        self.steps = []

    def placeholder(self, spec):
        return recording.Placeholder(0, spec)

    def add(self, action, values):
        self.steps.append((action, values))


@pytest.fixture
def tape(monkeypatch):
    monkeypatch.setattr(recording.thread, "tape", Tape())
    return recording.thread.tape


def runner_of(problem, with_workspace=False):
    for heuristic in plans.HEURISTICS:
        for name, compiles in plans.suggested_plans(problem, heuristic).items():
            with contextlib.suppress(Unsupported):
                if not compiles and bool(plans.execution_plan(problem, name).workspace) == with_workspace:
                    return PlanRunner(problem, name)
    raise AssertionError("cuDNN has no such plan")


def scaled_runner(monkeypatch):
    """Only cuDNN's compiler fuses a scale, and it needs a GPU, so the plan is a plain one."""
    plan = runner_of(PLAIN).plan
    monkeypatch.setattr("faltung.algorithms.cudnn.runner.execution_plan", lambda *_: plan)
    return PlanRunner(SCALED, None)


def empty(spec):
    return torch.empty_strided(spec.shape, spec.strides, dtype=spec.dtype)


def call(runner):
    return runner(empty(PLAIN.x), empty(PLAIN.w))


def in_thread(function, *arguments):
    return ThreadPoolExecutor(1).submit(function, *arguments).result(PATIENCE)


def is_free(mutex):
    """As native code on another thread finds it."""
    libc, address = ctypes.CDLL(None), ctypes.c_void_p(mutex)
    return in_thread(
        lambda: not libc.pthread_mutex_trylock(address) and not libc.pthread_mutex_unlock(address)
    )


def test_each_uid_gets_its_tensor(cudnn):
    x, w, bias, summed = map(empty, (PLAIN.x, PLAIN.w, BIAS, PLAIN.y))
    runner = runner_of(FUSED)
    y = runner(x, w, Extras(bias=bias, sums=(summed,), sum_scales=(1.0,)))
    (execution,) = cudnn.executions
    assert execution.pointers == {uid: t.data_ptr() for uid, t in enumerate((x, w, y, summed, bias), 1)}
    assert (execution.plan, execution.workspace) == (runner.plan.descriptor.address, 0)
    assert Kind.VARIANT_PACK not in cudnn.kinds.values()


def test_a_number_is_a_float_on_the_host_and_an_unaligned_bias_is_copied(cudnn, monkeypatch):
    bias, seen = torch.arange(65, dtype=BF16)[1:], []

    def read(execution):
        bias_at, scale_at = execution.pointers[4], execution.pointers[5]
        seen.extend(
            [bias_at % ALIGNMENT, ctypes.string_at(bias_at, 128), ctypes.c_float.from_address(scale_at).value]
        )
        return 0

    cudnn.on_execute = read
    scaled_runner(monkeypatch)(empty(PLAIN.x), empty(PLAIN.w), Extras(bias=bias, scale=0.75))
    assert seen == [0, ctypes.string_at(bias.data_ptr(), 128), 0.75]


def test_a_plan_that_needs_workspace_gets_it(cudnn):
    call(runner_of(PLAIN, with_workspace=True))
    assert cudnn.executions[0].workspace


def test_the_stream_is_set_only_when_the_handle_has_another(cudnn):
    runner = runner_of(PLAIN)
    cudnn.thread.stream = STREAM
    call(runner)
    call(runner)
    assert cudnn.stream_changes == 1
    cudnn.streams[runner.plan.handle.address] = 0  # as a replay would
    call(runner)
    assert [execution.stream for execution in cudnn.executions] == [STREAM] * 3


def test_a_build_never_finds_the_stream_of_an_earlier_one(cudnn):
    cudnn.thread.stream = STREAM
    runner_of(PLAIN)
    cudnn.thread.stream, seen = 0, set()
    cudnn.on_finalize = lambda _: seen.add(cudnn.streams[handles.builders[0].address]) or 0
    runner_of(layer())
    assert seen == {0}


def test_new_threads_share_the_plan_and_the_handle(cudnn):
    runner = runner_of(PLAIN)
    cudnn.finalized.clear()
    cudnn.bound_threads.clear()
    barrier = threading.Barrier(4, timeout=PATIENCE)

    def work(number):
        cudnn.thread.stream = STREAM + number
        barrier.wait()
        own = runner_of(PLAIN) if number % 2 else runner
        x, w = empty(PLAIN.x), empty(PLAIN.w)
        for _ in range(50):
            own(x, w)
        return x, cudnn.thread.stream

    with ThreadPoolExecutor(4) as pool:
        streams = {x.data_ptr(): stream for x, stream in list(pool.map(work, range(4)))}
    assert len(cudnn.executions) == 200
    assert all(execution.stream == streams[execution.pointers[1]] for execution in cudnn.executions)
    assert {(e.handle, e.plan) for e in cudnn.executions} == {
        (runner.plan.handle.address, runner.plan.descriptor.address)
    }
    assert cudnn.finalized.keys() == {Kind.VARIANT_PACK}
    assert len(cudnn.streams) == 2
    assert len(cudnn.bound_threads) == len(set(cudnn.bound_threads)) == 4


def test_the_mutex_is_held_during_an_execution_and_freed_after_a_failure(cudnn):
    runner, seen = runner_of(PLAIN), []
    mutex = ctypes.addressof(runner.plan.handle.mutex)
    cudnn.on_execute = lambda _: seen.append(is_free(mutex)) or EXECUTION_FAILED
    with pytest.raises(RuntimeError, match="CUDNN_STATUS_EXECUTION_FAILED"):
        call(runner)
    assert seen == [False]
    assert is_free(mutex)
    assert Kind.VARIANT_PACK not in cudnn.kinds.values()


def test_a_finaliser_may_convolve_while_the_mutex_is_held(cudnn):
    runner = runner_of(PLAIN)

    def again(_):
        if len(cudnn.executions) == 1:
            call(runner)
        return 0

    cudnn.on_execute = again
    in_thread(call, runner)
    assert len(cudnn.executions) == 2


def test_a_build_holds_up_no_execution(cudnn):
    runner = runner_of(PLAIN)

    def meanwhile(kind):
        if kind == Kind.EXECUTION_PLAN:
            in_thread(call, runner)
        return 0

    cudnn.on_finalize = meanwhile
    listed(layer(), count=1)
    assert cudnn.executions


def test_capture_refuses_new_handles_but_not_new_plans(cudnn):
    cudnn.capturing = True
    with pytest.raises(Unsupported, match="warm up first"):
        listed(PLAIN)
    assert not cudnn.streams
    cudnn.capturing = False
    listed(PLAIN, count=1)
    cudnn.capturing = True
    assert listed(layer(), count=1)


@pytest.mark.parametrize("with_workspace", [False, True])
def test_a_first_call_may_be_recorded(cudnn, tape, with_workspace):
    runner = runner_of(PLAIN, with_workspace)
    cudnn.finalized.clear()
    x, w = tape.placeholder(PLAIN.x), tape.placeholder(PLAIN.w)
    y = runner(x, w, NO_EXTRAS)
    ((action, (workspace, *values)),) = tape.steps
    assert values == [x, w, y]
    assert workspace.spec.nbytes == runner.plan.workspace if with_workspace else workspace is None
    assert not cudnn.executions and not cudnn.finalized
    assert cudnn.kinds[action.plan] == Kind.EXECUTION_PLAN and action.owner is runner.plan
    assert action.handle == handles.executors[0].address and is_free(action.mutex)
    backend = ["CreateDescriptor", "SetAttribute", "Finalize", "Execute", "DestroyDescriptor"]
    names = ["cudnnGetStream", "cudnnSetStream", *(f"cudnnBackend{name}" for name in backend)]
    assert action.functions == tuple(
        ctypes.cast(getattr(cudnn, name), ctypes.c_void_p).value for name in names
    )


def test_a_recording_takes_numbers_but_no_unaligned_bias(tape, monkeypatch):
    runner = scaled_runner(monkeypatch)
    x, w, bias = map(tape.placeholder, (PLAIN.x, PLAIN.w, BIAS))
    y = runner(x, w, Extras(bias=bias, scale=0.75))
    assert tape.steps[0][1] == [None, x, w, y, bias, 0.75]
    with pytest.raises(recording.NotReplayable):
        runner(x, w, Extras(bias=tape.placeholder(replace(BIAS, aligned=False)), scale=0.75))
