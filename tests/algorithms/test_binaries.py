"""How many binaries one candidate needs as the batch and image sizes change. Nothing is compiled."""

import random
from dataclasses import replace
from unittest import mock

import pytest
import torch

from faltung import algorithms
from faltung.launch import compiler
from faltung.problem import PASSES, TensorSpec
from support.compiling import recorded_launches
from support.problems import GPUS, make_problem

pytestmark = pytest.mark.host

SIZES = 32
DENSE = {"kernel": 3, "channels": 64, "filters": 64, "padding": 1}
STEM = {"kernel": 7, "channels": 3, "filters": 64, "stride": 2, "padding": 3}
POINTWISE = {"kernel": 1, "channels": 64, "filters": 256}
STRIDED = {"kernel": 3, "channels": 128, "filters": 128, "stride": 2, "padding": 1}
DEPTHWISE = {"kernel": 5, "channels": 96, "filters": 96, "groups": 96, "padding": 2}


def layer(kind, size, **fields):
    return make_problem(kind, size, dtype=torch.bfloat16, device=GPUS["sm_90"], **fields)


def images(kind, **fields):
    rng = random.Random(0)
    return [
        layer(kind, (rng.randint(40, 200), rng.randint(40, 340)), batch=rng.randint(1, 8), **fields)
        for _ in range(SIZES)
    ]


def most_binaries(name, problems):
    """For one launch of one of the first problem's leading candidates."""
    algorithm, counts = algorithms.get(name), []
    for listed in list(algorithm.candidates(problems[0], None))[:2]:
        requests = {}
        for problem in problems:
            with mock.patch.object(compiler, "start"), recorded_launches() as launches:
                algorithm.build(problem, algorithm.candidate(problem, listed.id))
            for place, launch in enumerate(launches):
                requests.setdefault((place, launch.request.kernel), set()).add(launch.request)
        counts += map(len, requests.values())
    return max(counts)


@pytest.mark.parametrize("kind", PASSES)
@pytest.mark.parametrize("geometry", [DENSE, STEM, POINTWISE, STRIDED])
def test_implicit_gemm_needs_one_with_channels_last(kind, geometry):
    assert most_binaries("implicit_gemm", images(kind, bias=True, **geometry)) == 1


@pytest.mark.parametrize(
    ("kind", "geometry"), [*((kind, DENSE) for kind in PASSES), ("forward", STEM), ("wgrad", STEM)]
)
def test_sliding_needs_one_with_channels_last(kind, geometry):
    assert most_binaries("sliding", images(kind, bias=True, **geometry)) == 1


@pytest.mark.parametrize(("kind", "bound"), [("forward", 2), ("dgrad", 2), ("wgrad", 3)])
def test_depthwise_needs_masks_or_none_with_channels_last(kind, bound):
    assert most_binaries("depthwise", images(kind, bias=True, **DEPTHWISE)) <= bound


@pytest.mark.parametrize("kind", PASSES)
@pytest.mark.parametrize(
    ("name", "geometry", "bound"),
    [
        ("implicit_gemm", DENSE, 8),  # four lengths of vector, for one sample or several
        ("implicit_gemm", POINTWISE, 8),
        ("sliding", DENSE, 22),  # seven boxes, and the vectors that fit in each
        ("halo", DENSE, 15),  # three lengths of box, in place or for each length of vector
        ("depthwise", DEPTHWISE, 9),
    ],
)
def test_channels_first_needs_one_for_each_length_of_vector(kind, name, geometry, bound):
    assert most_binaries(name, images(kind, bias=True, layout="first", **geometry)) <= bound


@pytest.mark.parametrize("kind", ["forward", "dgrad"])
def test_short_sequences_need_one(kind):
    fields = {"kernel": 7, "batch": 1, "channels": 80, "filters": 512, "padding": 3, "layout": "first"}
    problems = [layer(kind, (length,), bias=True, **fields) for length in range(300, 800, 13)]
    assert most_binaries("implicit_gemm", problems) == 1


def test_depthwise_compiles_in_no_stride_that_grows_with_the_image():
    def columns_outermost(spec):
        batch, channels, height, width = spec.shape
        swapped = TensorSpec.dense((batch, channels, width, height), spec.dtype, True).strides
        return replace(spec, strides=(*swapped[:2], swapped[3], swapped[2]))

    mixed = images("forward", layout=("first", "last", "last"), **DEPTHWISE)
    turned = [replace(each, x=columns_outermost(each.x)) for each in mixed]
    algorithm = algorithms.get("depthwise")
    for problems in (mixed, turned):
        with mock.patch.object(compiler, "start"), recorded_launches() as launches:
            for problem in problems:
                algorithm.build(problem, algorithm.candidate(problem, "depthwise:c2-s4-r1-b8-w4"))
        assert len({launch.request for launch in launches}) <= 2


def test_a_resident_candidate_on_copies_rebuilds_from_its_id():
    problem = layer("forward", (2**17,), kernel=11, channels=32, filters=32, padding=5, layout="first")
    algorithm = algorithms.get("implicit_gemm")
    listed = list(algorithm.candidates(problem, None))
    assert any("resident" in candidate.id and "copy" in candidate.id for candidate in listed)
    assert [algorithm.candidate(problem, candidate.id) for candidate in listed] == listed
