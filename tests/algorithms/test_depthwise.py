import itertools
import math
import random
from dataclasses import replace

import pytest
import torch

from faltung.algorithms.base import Unsupported
from faltung.algorithms.depthwise import ALGORITHM, runners
from faltung.algorithms.depthwise.tiling import Tile
from faltung.problem import PASSES, ActivationStep, Epilogue, SumStep
from support import reference
from support.harness import check_candidate, place, random_call
from support.problems import make_problem, random_problem, spec

FLOATS = (torch.float32, torch.bfloat16, torch.float16)


def depthwise(kind, size, kernel, channels=4, multiplier=1, **fields):
    filters = channels * multiplier
    return make_problem(kind, size, kernel, channels=channels, filters=filters, groups=channels, **fields)


def named(problem, details):
    return ALGORITHM.candidate(problem, f"depthwise:{details}")


def meeting_rows(problem):
    output = problem.x if problem.kind == "dgrad" else problem.y
    return math.prod(output.shape[2:-1] + problem.kernel[:-1]) * problem.group_filters ** (problem.rank > 1)


def random_case(seed, kind):
    """A depthwise problem, and a tile drawn from all that fit it."""
    rng = random.Random(f"depthwise{seed}{kind}")
    channels = rng.choice([1, 3, 4, 6, 8])
    drawn = {"groups": channels, "channels": channels, "filters": channels * rng.choice([1, 1, 1, 2, 3])}
    drawn |= {"dtype": FLOATS[seed % 3], "rank": (2, 3, 2, 1)[seed % 4]}
    problems = (random_problem(f"{seed}.{attempt}", kind, **drawn) for attempt in itertools.count())
    # The interpreter's time goes with the rows that meet, whatever the batch, channels and width.
    problem = next(p for p in problems if 4 ** (p.rank > 1) <= meeting_rows(p) <= 48)
    while True:
        tile = Tile(
            channels=rng.choice([1, 2]),
            strip=rng.randint(1, 4),
            rows=rng.choice([0, 1, 1, 2]),
            band=rng.choice([3, 8]),
            warps=rng.choice([1, 2]),
            lanes=rng.choice([1, 4, 8]) * (kind == "wgrad"),
            programs=rng.choice([0, 20]) * (kind == "wgrad"),
            packed=rng.random() < 0.3,
            staged=rng.random() < 0.15,
        )
        try:
            return problem, ALGORITHM.candidate(problem, tile.id)
        except Unsupported:
            continue


def run(problem, candidate, first, second, extras):
    return ALGORITHM.build(problem, candidate)(first, second, extras)


@pytest.mark.parametrize("kind", PASSES)
@pytest.mark.parametrize("seed", range(7))
def test_any_geometry_and_tile(kind, seed):
    check_candidate(*random_case(seed, kind))


@pytest.mark.parametrize("kind", PASSES)
def test_strides_that_are_not_compiled_in(kind):
    problem = depthwise(kind, (3, 5), 3, padding=1, dtype=torch.float16, layout="first")
    columns_outermost = {role: replace(problem.spec(role), strides=(60, 15, 1, 3)) for role in "xy"}
    problem = problem.with_specs(columns_outermost)
    check_candidate(problem, named(problem, "c2-s2-r1-b8-w1" + "-l2-p0" * (kind == "wgrad")))


@pytest.mark.parametrize("kind", PASSES)
@pytest.mark.parametrize("layout", ["first", "last"])
@pytest.mark.parametrize("stride", [1, 2])
def test_vectors_and_unmasked_columns(kind, layout, stride):
    """Sizes that the strips divide, as in real layers."""
    dtype = torch.bfloat16 if stride == 1 else torch.float16
    problem = depthwise(kind, (5, 16), 3, stride=stride, padding=1, dtype=dtype, layout=layout, bias=True)
    details = f"c{2 if layout == 'last' else 1}-s4-r2-b4-w1" + ("-l8-p2" if kind == "wgrad" else "-packed")
    check_candidate(problem, named(problem, details))


@pytest.mark.parametrize("kind", PASSES)
def test_the_first_candidate_of_a_transposed_3d_layer(kind):
    problem = depthwise(
        kind, (3, 3, 7), 3, stride=2, padding=1, bias=True, transposed=True, dtype=torch.bfloat16
    )
    check_candidate(problem, next(ALGORITHM.candidates(problem, None)))


@pytest.mark.parametrize("kind", PASSES)
@pytest.mark.parametrize("seed", [2, 5])
def test_64_bit_offsets(kind, seed, monkeypatch):
    monkeypatch.setattr(runners, "needs_wide_offsets", lambda *specs: True)
    check_candidate(*random_case(seed, kind))


@pytest.mark.parametrize("kind", ["forward", "dgrad"])
@pytest.mark.parametrize(
    ("dtype", "out_dtype", "multiplier", "weight_zero_point", "details"),
    [
        (torch.uint8, torch.uint8, 1, "channel", "c2-s2-r1-b8-w1"),
        (torch.int8, torch.int32, 2, "tensor", "c1-s4-r1-b8-w2-packed"),
        (torch.uint8, torch.float32, 2, "channel", "c1-s2-r0-b8-w2"),
    ],
)
def test_integers(kind, dtype, out_dtype, multiplier, weight_zero_point, details):
    epilogue = Epilogue(
        bias=torch.int32,
        scale=None if out_dtype == torch.int32 else "channel",
        input_zero_point=True,
        weight_zero_point=weight_zero_point,
        output_zero_point=out_dtype == torch.uint8,
    )
    types = {"dtype": dtype, "weight_dtype": torch.int8, "out_dtype": out_dtype}
    problem = depthwise(kind, (4, 7), 3, 4, multiplier, stride=(1, 2), padding=1, epilogue=epilogue, **types)
    check_candidate(problem, named(problem, details))


@pytest.mark.parametrize(
    ("kind", "details"), [("forward", "c2-s4-r1-b2-w1"), ("dgrad", "c2-s4-r1-b2-w1-staged")]
)
def test_epilogue(kind, details):
    problem = depthwise(kind, (4, 7), 3, padding=1, dtype=torch.float16, layout="first")
    addend = SumStep(spec(problem.result.shape, torch.float16, "view"), scaled=True)
    problem = replace(problem, epilogue=Epilogue(torch.float16, "channel", (addend, ActivationStep("silu"))))
    check_candidate(problem, named(problem, details))


@pytest.mark.parametrize("kind", PASSES)
def test_a_nan_reaches_only_its_receptive_field(kind):
    problem = depthwise(kind, (6, 7), 3, batch=3)
    candidate = named(problem, "c2-s4-r2-b4-w1" + "-l8-p2" * (kind == "wgrad"))
    first, second, extras = random_call(problem)
    first[0, 0, 0, 0] = first[2, 1, -1, -1] = first[2, 2, 0, -2] = float("nan")
    expected = reference.convolve(problem, first, second).isnan()
    assert expected.any()
    assert torch.equal(run(problem, candidate, first, second, extras).isnan(), expected)


@pytest.mark.parametrize("kind", ["forward", "dgrad"])
def test_the_bits_depend_on_neither_tile_nor_batch(kind):
    shape = {"size": (2, 3, 4), "kernel": (2, 3, 3), "padding": (0, 1, 1)}
    batch, alone = depthwise(kind, batch=3, **shape), depthwise(kind, batch=1, **shape)
    first, second, extras = random_call(batch)
    together = run(batch, named(batch, "c2-s4-r1-b2-w1-packed"), first, second, extras)
    assert torch.equal(run(alone, named(alone, "c1-s2-r0-b1-w2"), first[:1], second, extras), together[:1])


def test_the_weight_gradient_s_bits_do_not_depend_on_alignment():
    aligned = depthwise("wgrad", (4, 8), 3, padding=1)
    moved = aligned.with_specs({role: replace(aligned.spec(role), aligned=False) for role in "xy"})
    candidate = next(ALGORITHM.candidates(aligned, None))
    assert candidate == next(ALGORITHM.candidates(moved, None))
    x, dy, extras = random_call(aligned)
    copies = [place(where, x.device, 0)[0].copy_(tensor) for where, tensor in ((moved.x, x), (moved.y, dy))]
    assert torch.equal(run(aligned, candidate, x, dy, extras), run(moved, candidate, *copies, extras))
