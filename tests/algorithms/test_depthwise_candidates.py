"""What is listed for GPUs that need not be here, and that it compiles for them."""

from dataclasses import replace

import pytest
import torch

from faltung.algorithms.base import Unsupported
from faltung.algorithms.depthwise import ALGORITHM
from faltung.problem import PASSES, ActivationStep, Epilogue
from support.compiling import recorded_launches
from support.problems import GPUS, make_problem

pytestmark = pytest.mark.host


def layer(kind, size=(28, 28), kernel=3, **fields):
    usual = {"batch": 32, "channels": 64, "filters": 64, "groups": 64, "padding": 1}
    return make_problem(
        kind, size, kernel, **usual | {"dtype": torch.bfloat16, "device": GPUS["sm_90"]} | fields
    )


def launches(problem, candidate_id):
    with recorded_launches() as recorded:
        ALGORITHM.build(problem, ALGORITHM.candidate(problem, candidate_id))
    return recorded


QUANTISED = Epilogue(torch.int32, "channel", (ActivationStep("relu"),), True, "channel", True)
HUGE = {"size": (32800, 32800), "batch": 1, "channels": 2, "filters": 2, "groups": 2}
COMPILED = [
    ("sm_80", layer("forward", bias=True), "c2-s4-r1-b8-w4-packed"),
    ("sm_80", layer("wgrad", dtype=torch.float16, layout="first"), "c1-s4-r1-b8-w1-l1-p0"),
    ("sm_90", layer("dgrad", (9, 9, 9), stride=2, filters=128, layout="first"), "c1-s4-r1-b8-w4"),
    ("sm_90", layer("forward", dtype=torch.uint8, epilogue=QUANTISED), "c2-s2-r0-b1-w4"),
    ("sm_90", layer("forward", **HUGE), "c2-s2-r1-b8-w4"),
    ("sm_90", layer("wgrad", **HUGE), "c1-s2-r0-b8-w1-l2-p4"),
    ("sm_90", layer("forward", (4, 4, 4)), "c1-s1-r0-b1-w4"),  # tuples of one element
    ("sm_90", layer("wgrad", kernel=1, bias=True), "c1-s1-r0-b1-w1-l1-p0"),
    ("sm_100", layer("dgrad", dtype=torch.float32), "c2-s2-r2-b8-w4"),
    ("sm_100", layer("wgrad", bias=True), "c2-s3-r1-b8-w4-l32-p2"),
]


@pytest.mark.parametrize(
    ("gpu", "problem", "details"), COMPILED, ids=[f"{g}-{p.kind}-{d}" for g, p, d in COMPILED]
)
def test_kernels_compile(gpu, problem, details):
    binaries = [
        launch.binary() for launch in launches(replace(problem, device=GPUS[gpu]), f"depthwise:{details}")
    ]
    assert binaries
    if problem.kind != "wgrad":
        assert not any(binary.shared_memory for binary in binaries), "a layout conversion crept in"


def test_a_nearby_size_reuses_the_binary():
    requests = [
        launches(layer("forward", size, batch=batch, bias=True), "depthwise:c2-s4-r1-b8-w4-packed")[
            -1
        ].request
        for size, batch in (((28, 28), 32), ((31, 36), 5))
    ]
    assert requests[0] == requests[1]


@pytest.mark.parametrize("kind", PASSES)
@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"layout": "first", "bias": True, "transposed": True},
        {"size": (16, 16, 16), "kernel": 5, "stride": 2},
        {"size": (32, 32), "kernel": 31, "padding": 15, "layout": "first"},
        {"size": (4096,), "kernel": 257},
        {"size": (1, 1), "batch": 1},
        {"size": (64, 64), "dilation": 24, "padding": 24},
        {"size": (256, 256), "kernel": 64, "stride": 32, "filters": 192},
        HUGE,
    ],
)
def test_listed_candidates_rebuild_and_one_needs_no_workspace(kind, fields):
    problem = layer(kind, **fields)
    listed = list(ALGORITHM.candidates(problem, None))
    assert len({candidate.id for candidate in listed}) == len(listed)
    assert [ALGORITHM.candidate(problem, candidate.id) for candidate in listed] == listed
    assert min(candidate.workspace for candidate in listed) == 0


def test_channels_first_is_offered_in_place_and_staged():
    listed = ALGORITHM.candidates(layer("forward", (14, 14), 7, padding=3, layout="first"), None)
    assert {candidate.id.endswith("-staged") for candidate in listed} == {False, True}


@pytest.mark.parametrize(
    ("problem", "reason"),
    [
        (layer("forward", groups=32), "one input channel"),
        (layer("forward", dtype=torch.float64), "float64"),
        (layer("wgrad", dtype=torch.int8), "no wgrad kernel"),
        (layer("forward", (8192,), 4096), "too wide"),
    ],
)
def test_refusals_give_the_reason(problem, reason):
    with pytest.raises(Unsupported, match=reason):
        list(ALGORITHM.candidates(problem, None))


@pytest.mark.parametrize(
    "details",
    [
        "",
        "c3-s4-r1-b8-w4",
        "c1-s0-r1-b8-w4",
        "c1-s4-r1-b0-w4",
        "c1-s4-r1-b8-w3",
        "c1-s3-r1-b8-w4",
        "c1-s200-r9-b8-w4",
        "c1-s4-r1-b8-w4-l32-p2",
        "c1-s4-r1-b8-w4-staged",
    ],
)
def test_ids_that_do_not_fit_are_refused(details):
    with pytest.raises(Unsupported):
        ALGORITHM.candidate(layer("dgrad", stride=2), f"depthwise:{details}")
