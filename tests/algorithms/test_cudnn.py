import contextvars
import itertools
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch

from faltung.algorithms.cudnn import ALGORITHM, handles, may_compile, plans
from faltung.algorithms.cudnn.candidate import parse_id
from faltung.problem import PASSES, ActivationStep, Epilogue, SumStep
from support.harness import assert_right, check_candidate, random_call
from support.problems import make_problem

pytestmark = pytest.mark.gpu

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
LAYERS = {
    "channels-last": {"bias": True},
    "channels-first": {"layout": "first", "bias": True},
    "matrix product": {"layout": "first", "kernel": 1, "padding": 0, "size": (16, 16)},
    "odd channels": {"channels": 3, "filters": 45, "stride": 2, "bias": True, "transposed": True},
    "views": {"layout": ("view", "view", "last"), "dtype": F16},
    "1D, flipped": {"size": (100,), "dilation": 2, "flip": True},
    "3D, uneven padding": {"size": (6, 7, 8), "padding_after": 2},
    "groups": {"groups": 4},
    "float32": {"dtype": F32, "layout": "first"},
    "tf32": {"dtype": F32, "tf32": True},
    "one output position": {"size": (2, 2), "stride": 2, "batch": 1, "channels": 209, "filters": 209},
}


def layer(kind="forward", size=(14, 14), kernel=3, **fields):
    defaults = {"batch": 4, "channels": 64, "filters": 64, "dtype": BF16, "padding": 1}
    return make_problem(kind, size, kernel, **defaults | fields)


def first_candidates(problem, count):
    candidates = list(itertools.islice(ALGORITHM.candidates(problem, None), count))
    assert candidates
    return candidates


def with_residual(problem):
    return replace(problem, epilogue=Epilogue(BF16, steps=(SumStep(problem.y), ActivationStep("relu"))))


# test_cudnn_listing.py has the refusals.
SERVED = [
    (name, kind) for name in LAYERS for kind in PASSES if (name, kind) != ("3D, uneven padding", "wgrad")
]


@pytest.mark.parametrize(("name", "kind"), SERVED)
def test_the_first_candidates_are_right(name, kind):
    problem = layer(kind, **LAYERS[name])
    for candidate in first_candidates(problem, 3):
        check_candidate(problem, candidate)


@pytest.mark.parametrize("scaled", [False, True])
def test_post_ops_are_right_and_keep_nan(scaled):
    problem = with_residual(layer())
    if scaled:
        steps = (ActivationStep("leaky_relu", 0.25), SumStep(problem.y, scaled=True))
        problem = replace(problem, epilogue=Epilogue(BF16, "tensor", steps))
    for candidate in first_candidates(problem, 3):
        check_candidate(problem, candidate)
        x, w, extras = random_call(problem)
        x[0, 0, 0, 0] = float("nan")
        assert ALGORITHM.build(problem, candidate)(x, w, extras)[0, :, :2, :2].isnan().all(), candidate.id


def test_int8_is_right():
    problem = layer(dtype=torch.int8, epilogue=Epilogue(F32, "channel", (ActivationStep("relu"),)))
    for candidate in first_candidates(problem, 2):
        check_candidate(problem, candidate)


@pytest.mark.parametrize("kind", PASSES)
@pytest.mark.parametrize("name", ["channels-last", "channels-first", "odd channels"])
def test_a_call_stays_within_its_stated_workspace(name, kind):
    problem = layer(kind, **LAYERS[name])
    call = random_call(problem)
    for candidate in first_candidates(problem, 3):
        runner = ALGORITHM.build(problem, candidate)
        result = runner(*call)
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_stats()["requested_bytes.all.current"]
        runner.write(*call[:2], result, call[2])
        assert torch.cuda.memory_stats()["requested_bytes.all.peak"] - before <= candidate.workspace


def test_threads_call_one_runner_on_their_own_streams():
    problem = layer(bias=True)
    candidate = first_candidates(problem, 1)[0]
    runner = ALGORITHM.build(problem, candidate)

    def run(seed):
        with torch.cuda.stream(torch.cuda.Stream()):
            call = random_call(problem, seed)
            assert_right(problem, candidate, *call, runner(*call))

    for _ in range(2):  # each round has new threads
        with ThreadPoolExecutor(3) as pool:
            list(pool.map(run, range(6)))


def deterministic_runner(problem):
    candidates = ALGORITHM.candidates(problem, None)
    candidate = next(each for each in candidates if "deterministic" in each.attributes)
    return candidate, ALGORITHM.build(problem, candidate)


@pytest.mark.parametrize("kind", PASSES)
def test_threads_share_one_plan_and_get_the_same_bits(kind):
    problem = layer(kind)
    _, runner = deterministic_runner(problem)
    calls = [random_call(problem, seed) for seed in range(4)]
    expected = [runner(*call) for call in calls]
    torch.cuda.synchronize()
    built, executors = plans._build.cache_info().misses, dict(handles.executors)

    def run(number):
        with torch.cuda.stream(torch.cuda.Stream()):
            results = [runner(*calls[number]) for _ in range(100)]
            return all(torch.equal(result, expected[number]) for result in results)

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(run, range(4)))
    assert (plans._build.cache_info().misses, handles.executors) == (built, executors)


def test_a_thread_whose_first_use_of_cuda_is_cudnn_builds_and_runs():
    problem = layer(size=(15, 17))
    call = random_call(problem)
    with ThreadPoolExecutor(1) as pool:
        candidate, runner = pool.submit(deterministic_runner, problem).result()
    result = runner(*call)
    assert_right(problem, candidate, *call, result)
    again = torch.zeros_like(result)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(runner.write, *call[:2], again, call[2]).result()
    assert torch.equal(again, result)


@pytest.mark.parametrize("problem_of", [layer, lambda: with_residual(layer()), lambda: layer("wgrad")])
def test_an_id_rebuilds_to_the_same_bits(problem_of):
    problem = problem_of()
    candidate, runner = deterministic_runner(problem)
    call = random_call(problem)
    plans._build.cache_clear()
    assert ALGORITHM.candidate(problem, candidate.id) == candidate
    assert torch.equal(ALGORITHM.build(problem, candidate)(*call), runner(*call))


def test_a_fused_layer_is_served_without_the_compiler():
    problem = layer(epilogue=Epilogue(BF16, "tensor", (ActivationStep("silu"),)))
    context = contextvars.copy_context()
    context.run(may_compile.set, False)
    for candidate in context.run(first_candidates, problem, 2):
        variant, name = parse_id(candidate.id)
        assert not plans.execution_plan(variant.inner(problem), name).compiles
        check_candidate(problem, candidate)


def test_a_cuda_graph_captures_a_staged_call():
    problem = layer(layout="first", bias=True)
    candidate = first_candidates(problem, 1)[0]
    runner, call, graph = ALGORITHM.build(problem, candidate), random_call(problem), torch.cuda.CUDAGraph()
    runner(*call)
    with torch.cuda.graph(graph):
        result = runner(*call)
    call[0].neg_()
    graph.replay()
    assert_right(problem, candidate, *call, result)
