"""cuDNN lists and builds plans from a description of a GPU, so these tests need none."""

import contextlib
import itertools
import json
import threading
from dataclasses import replace

import pytest
import torch

from faltung.algorithms.base import Unsupported
from faltung.algorithms.cudnn import ALGORITHM, library, plans
from faltung.algorithms.cudnn import candidate as candidate_module
from faltung.algorithms.cudnn.candidate import parse_id
from faltung.algorithms.cudnn.graph import operation_graph, padding_after
from faltung.algorithms.cudnn.plans import PlanName
from faltung.algorithms.cudnn.variants import Variant, variants
from faltung.problem import PASSES, ActivationStep, Epilogue, SumStep
from support.problems import GPUS, make_problem

pytestmark = pytest.mark.host
cudnn = pytest.importorskip("cudnn")

BF16 = torch.bfloat16
H100 = {
    "deviceName": "NVIDIA H100 80GB HBM3",
    "deviceVer": 900,
    "driverVer": 13000,
    "cudaDeviceId": 0,
    "pciDeviceId": 0,
    "isTccDriver": 0,
    "supportCoopLaunch": 1,
    "multiProcessorCount": 132,
    "warpSize": 32,
    "maxCtasPerSM": 32,
    "maxThreadsPerBlock": 1024,
    "maxThreadsPerSM": 2048,
    "maxRegistersPerSM": 65536,
    "regsPerBlock": 65536,
    "maxSharedMemoryPerBlock": 49152,
    "maxSharedMemoryPerBlockOptin": 232448,
    "reservedSharedMemoryPerBlock": 1024,
    "totalGlobalMem": 80 * 2**30,
    "l2CacheSize": 50 * 2**20,
    "smClockRateKHz": 1980000,
    "memClockRateKHz": 2619000,
    "maxGridSize": [2**31 - 1, 65535, 65535],
    "maxBlockSize": [1024, 1024, 64],
}


@pytest.fixture(autouse=True)
def target(monkeypatch):
    if not torch.backends.cudnn.is_available():
        pytest.skip("this PyTorch has no cuDNN")
    keywords = {"device_property": cudnn.create_device_properties(json.dumps(H100))}
    monkeypatch.setattr(library, "on_device", lambda _: contextlib.nullcontext(keywords))
    monkeypatch.setattr(plans, "_thread", threading.local())
    return keywords


def layer(kind="forward", size=(56, 56), kernel=3, **fields):
    defaults = {"batch": 32, "channels": 64, "filters": 64, "dtype": BF16, "padding": kernel // 2}
    return make_problem(kind, size, kernel, device=GPUS["sm_90"], **defaults | fields)


def listed(problem, limit=None, count=None):
    return list(itertools.islice(ALGORITHM.candidates(problem, limit), count))


def variant_of(candidate):
    return parse_id(candidate.id)[0]


def with_residual(problem):
    return replace(problem, epilogue=Epilogue(BF16, steps=(SumStep(problem.y), ActivationStep("relu"))))


@pytest.mark.parametrize("kind", PASSES)
@pytest.mark.parametrize(
    "fields",
    [
        {"bias": True},
        {"layout": "first", "size": (500,), "dtype": torch.float32, "tf32": True},
        {"size": (8, 8, 8), "channels": 45, "stride": 2, "padding_after": 2, "flip": True},
    ],
)
def test_every_id_rebuilds_with_nothing_cached(kind, fields, monkeypatch):
    even = {"padding_after": None} if kind == "wgrad" else {}  # cuDNN gets no uneven weight gradient
    problem = layer(kind, **fields | even)
    candidates = listed(problem)
    assert len({candidate.id for candidate in candidates}) == len(candidates) > 3
    for candidate in candidates[:: len(candidates) // 8 + 1]:
        monkeypatch.setattr(plans, "_thread", threading.local())
        assert ALGORITHM.candidate(problem, candidate.id) == candidate


def test_knob_numbers_are_cudnns(target):
    problem = layer("wgrad")
    known = plans.Plans(problem)
    names = [n for n in known.listed("A") if all(knob in plans._SETTABLE_KNOBS for knob, _ in n.knobs)]
    assert names
    for name in names:
        assert PlanName.parse(known._graph_of(name, target).get_plan_name_at_index(0)) == name


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, Variant()),
        ({"bias": True}, Variant(fused=True)),
        ({"bias": True, "layout": "first"}, Variant(staged=True)),
        ({"bias": True, "layout": ("view", "first", "last")}, Variant(staged=True, fused=True)),
        ({"bias": True, "filters": 45}, Variant(padded=True)),
        ({"layout": "first", "dtype": torch.float32}, Variant()),
    ],
)
def test_the_first_candidate_is_the_best_guess(fields, expected):
    assert variant_of(listed(layer(**fields), count=1)[0]) == expected


def test_the_first_six_cover_a_second_variant():
    first_six = listed(layer(bias=True), count=6)
    assert {variant_of(candidate).fused for candidate in first_six} == {True, False}


def test_a_channels_first_matrix_product_starts_with_no_plan_that_transposes_inside_cudnn():
    problem = layer(kernel=1, layout="first")
    assert next(iter(variants(problem))) == Variant()
    for candidate in listed(problem, count=6):
        assert variant_of(candidate).staged or candidate.workspace < problem.x.nbytes


def test_notes_become_attributes():
    strict = listed(layer("wgrad", dtype=torch.float32, layout="first"))
    assert not any("tensor_core" in candidate.attributes for candidate in strict)
    assert {"deterministic" in candidate.attributes for candidate in strict} == {True, False}
    fast = listed(layer(dtype=torch.float32, tf32=True), count=1)[0]
    assert "tensor_core" in fast.attributes
    with pytest.raises(Unsupported, match="TF32"):
        ALGORITHM.candidate(layer(dtype=torch.float32), fast.id)


@pytest.mark.parametrize("keeps_nan", [True, False])
def test_a_fused_activation_is_listed_only_if_it_keeps_nan(keeps_nan, monkeypatch):
    monkeypatch.setattr(candidate_module, "keeps_nan", lambda p, _: keeps_nan or not p.epilogue.steps)
    first = listed(with_residual(layer()), count=1)[0]
    assert variant_of(first).fused == keeps_nan
    assert ("rounds_twice" in first.attributes) != keeps_nan


def test_a_graph_takes_one_pointer_for_each_value_of_a_call(target):
    problem = layer(size=(50,), dtype=torch.int8)
    steps = (SumStep(problem.y, scaled=True), ActivationStep("clipped_relu", 6.0))
    graph = operation_graph(replace(problem, epilogue=Epilogue(torch.float32, "tensor", steps)), target)
    tensors = [graph.query_tensor_attributes_of_uid(uid) for uid in range(4, 8)]
    assert [tensor.get_is_pass_by_value() for tensor in tensors] == [False, True, False, True]
    assert [tensor.get_dim()[:2] for tensor in tensors] == [[1, 64], [1, 1], [32, 64], [1, 1]]


def test_a_limit_of_zero_drops_the_bias_gradients_partial_sums():
    fitting = [c for c in listed(layer("wgrad", bias=True), limit=0) if c.workspace == 0]
    assert fitting and all(variant_of(candidate).lean for candidate in fitting)


@pytest.mark.parametrize(
    ("before", "after", "expected"), [(1, 1, 1), (0, 0, 0), (1, 0, 1), (2, 3, 3), (0, 1, 1)]
)
def test_padding_is_even_where_that_gives_the_same_size(before, after, expected):
    assert padding_after(layer(size=(16,), stride=2, padding=before, padding_after=after)) == (expected,)


@pytest.mark.parametrize(
    ("problem", "reason"),
    [
        (make_problem("forward", (8,), 3, device="cpu"), "needs a GPU"),
        (layer(padding=-1), "cropping"),
        (layer(batch=8192), "2 GiB"),
        (layer(dtype=torch.uint8), "int8"),
        (layer(dtype=torch.int8, out_dtype=torch.int32), "no int32"),
        (layer(dtype=torch.float64), "float64"),
        (layer("wgrad", padding=0, padding_after=1), "uneven padding"),
        (layer(dtype=torch.int8, epilogue=Epilogue(input_zero_point=True)), "zero point"),
    ],
)
def test_a_refusal_says_why(problem, reason):
    with pytest.raises(Unsupported, match=reason):
        listed(problem)


@pytest.mark.parametrize("details", ["", "eng", "fast+eng0", "eng9999", "eng0_k3.77", "eng0_k2"])
def test_a_bad_id_is_refused(details):
    with pytest.raises(Unsupported):
        ALGORITHM.candidate(layer(), f"cudnn:{details}")
