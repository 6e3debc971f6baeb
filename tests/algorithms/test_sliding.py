"""On a Hopper GPU the kernels themselves run. Without a GPU they run on `support.gluon_model`."""

import random
from unittest import mock

import pytest
import torch

from faltung.algorithms.base import Unsupported
from faltung.algorithms.sliding import ALGORITHM, convolve, wgrad
from faltung.algorithms.sliding.folding import folds
from faltung.problem import PASSES, ActivationStep, Epilogue, SumStep
from faltung.selection import rules
from support.compiling import recorded_launches
from support.harness import check_candidate, random_call
from support.hopper import HOPPER, SMALL, running
from support.problems import GPUS, make_problem, random_problem, spec

HALF = {"dtype": torch.float16, "device": SMALL}

pytestmark = pytest.mark.skipif(HOPPER.capability[0] != 9, reason="needs a Hopper GPU, or none")


@pytest.fixture
def runnable():
    with running(convolve, wgrad):
        yield


def listed(problem):
    return list(ALGORITHM.candidates(problem, None))


def by_id(problem, details):
    return ALGORITHM.candidate(problem, f"sliding:{details}")


@pytest.mark.parametrize("kind", PASSES)
@pytest.mark.parametrize("seed", range(10))
def test_listed_candidates_on_generated_geometries(runnable, kind, seed):
    rng, rank = random.Random(seed), 1 + seed % 3
    strides = [1] if kind == "dgrad" else [1, 1, 2, 3]
    kernel, stride, dilation = (rng.choices(options, k=rank) for options in ([1, 2, 3], strides, [1, 2]))
    sliding = rng.randrange(max(1, rank - 1))
    kernel[sliding] = stride[sliding] + rng.choice([1, 2, 2, 4])
    dilation[sliding] = 1 if stride[sliding] > 1 else rng.choice([1, 3])
    dtype = (torch.float16, torch.bfloat16, torch.float32)[seed % (2 if kind == "wgrad" else 4) % 3]
    problem = random_problem(
        seed, kind, rank=rank, kernel=kernel, dilation=dilation, stride=stride, groups=1, dtype=dtype,
        tf32=dtype == torch.float32, device=SMALL,
    )  # fmt: skip
    candidates = listed(problem)
    check_candidate(problem, candidates[seed % len(candidates)])


@pytest.mark.parametrize("kind", PASSES)
@pytest.mark.parametrize(
    "details", ["32x32-t3-s2", "16x16-t2-s3-tiles3", "64x64-t2-s2", "32x32-t3-s3-tiles2", "16x64-t2-s4"]
)
def test_tiles_over_ragged_channels(runnable, kind, details):
    problem = make_problem(kind, (7, 21), 3, batch=5, channels=40, filters=56, padding=1, bias=True, **HALF)
    check_candidate(problem, by_id(problem, details))


@pytest.mark.parametrize("kind", PASSES)
@pytest.mark.parametrize("layout", ["first", "last"])
def test_a_volume(runnable, kind, layout):
    problem = make_problem(kind, (5, 6, 16), 3, channels=32, filters=32, padding=1, layout=layout, **HALF)
    check_candidate(problem, listed(problem)[0])


@pytest.mark.parametrize("kind", PASSES)
@pytest.mark.parametrize(
    ("channels", "filters", "details"),
    [(4, 4, "32x32-t3-s3-pack8"), (2, 6, "16x32-t2-s3-pack4"), (24, 8, "16x16-t2-s3")],
)
def test_groups(runnable, kind, channels, filters, details):
    problem = make_problem(
        kind, (4, 7), 3, channels=8 * channels, filters=8 * filters, groups=8, padding=1, bias=True, **HALF
    )
    check_candidate(problem, by_id(problem, details))


@pytest.mark.parametrize("kind", ["forward", "wgrad"])
@pytest.mark.parametrize(
    ("size", "layer"),
    [
        ((21, 22), {"kernel": 7, "channels": 3, "stride": 2, "padding": 3, "layout": "first"}),
        ((4, 5, 9), {"kernel": 3, "channels": 1, "padding": 1, "flip": True}),
        ((19, 31), {"kernel": 5, "channels": 5, "stride": 4, "padding": (2, -1), "layout": "view"}),
    ],
)
def test_images_are_folded(runnable, kind, size, layer):
    problem = make_problem(kind, size, filters=24, bias=True, **layer, **HALF)
    assert folds(problem)
    check_candidate(problem, listed(problem)[0])


@pytest.mark.parametrize("kind", PASSES)
@pytest.mark.parametrize(("dilation", "padding"), [(5, 5), (12, 12), (1, 6), (3, -1)])
def test_planes_that_are_all_padding(runnable, kind, dilation, padding):
    problem = make_problem(
        kind, (11, 10), 3, channels=16, filters=16, dilation=dilation, padding=padding, bias=True, **HALF
    )
    check_candidate(problem, by_id(problem, "16x16-t2-s2"))


@pytest.mark.parametrize(("kind", "layout"), [("forward", "last"), ("dgrad", "first"), ("forward", "view")])
def test_post_ops(runnable, kind, layout):
    shape = (2, 32, 5, 8)
    steps = (SumStep(spec(shape, torch.float16, layout), scaled=True), ActivationStep("silu", 0.0))
    problem = make_problem(
        kind, shape[2:], 3, channels=32, filters=32, padding=1, layout=layout, out_dtype=torch.float32,
        epilogue=Epilogue(torch.float32, "channel", steps), **HALF,
    )  # fmt: skip
    check_candidate(problem, by_id(problem, "32x32-t2-s3"))


def test_wide_offsets(runnable):
    problem = make_problem("forward", (6, 9), 3, channels=16, filters=16, bias=True, **HALF)
    with mock.patch.object(convolve, "needs_wide_offsets", return_value=True):
        check_candidate(problem, by_id(problem, "16x16-t2-s2"))


def test_a_long_weight_gradient_takes_more_splits(runnable):
    problem = make_problem("wgrad", (24, 32), 3, channels=16, filters=16, **HALF)
    usual = by_id(problem, "16x16-t2-s2")
    with mock.patch.object(wgrad, "LONGEST_SUM", 256):
        assert by_id(problem, "16x16-t2-s2").workspace == 3 * usual.workspace
        check_candidate(problem, by_id(problem, "16x16-t2-s2"))


@pytest.mark.parametrize("kind", ["forward", "dgrad"])
def test_a_nan_stays_in_its_receptive_field(runnable, kind):
    problem = make_problem(kind, (9, 9), 3, channels=32, filters=32, groups=2, padding=1, **HALF)
    candidate = by_id(problem, "16x16-t2-s2")
    first, second, extras = random_call(problem)
    first[0, -1, 4, -1] = float("nan")
    assert "spreads_nan" not in candidate.attributes
    assert ALGORITHM.build(problem, candidate)(first, second, extras).isnan().sum() == 16 * 6


@pytest.mark.parametrize("kind", ["forward", "dgrad"])
def test_a_samples_bits_depend_on_neither_the_batch_nor_the_shares(runnable, kind):
    geometry = {"channels": 32, "filters": 32, "padding": 1, "dtype": torch.bfloat16}
    batch = make_problem(kind, (9, 10), 3, batch=5, device=SMALL, **geometry)
    alone = make_problem(kind, (9, 10), 3, batch=1, device=HOPPER, **geometry)
    first, second, _ = random_call(batch)
    results = [
        ALGORITHM.build(problem, by_id(problem, "32x32-t3-s2"))(samples, second)
        for problem, samples in ((batch, first), (alone, first[3:4]))
    ]
    assert torch.equal(results[0][3:4], results[1])


@pytest.mark.gpu
@pytest.mark.parametrize("kind", PASSES)
def test_a_full_device_gives_the_same_bits_at_any_address(kind):
    problem = make_problem(
        kind, (24, 40, 56), 3, channels=32, filters=32, padding=1, dtype=torch.bfloat16, device=HOPPER
    )
    candidate = listed(problem)[0]
    checked = check_candidate(problem, candidate)
    runner, (first, second, _) = ALGORITHM.build(problem, candidate), random_call(problem)
    copies = [first.clone() for _ in range(3)]
    assert all(torch.equal(runner(copy, second), checked) for copy in copies * 20)


@pytest.mark.host
@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"stride": 5}, "strides up to"),
        ({"stride": 2, "dilation": 2}, "to slide along"),
        ({"kernel": 1}, "to slide along"),
        ({"dtype": torch.float32}, "float16"),
        ({"device": GPUS["sm_80"]}, "capability"),
        ({"device": GPUS["sm_100"]}, "capability"),
        ({"channels": 2048}, "don't fit"),
    ],
)
def test_layers_that_it_cannot_serve_get_a_reason(changes, reason):
    layer = {"kernel": 3, "channels": 32, "dtype": torch.float16, "device": GPUS["sm_90"]} | changes
    with pytest.raises(Unsupported, match=reason):
        listed(make_problem("forward", (16, 16), **layer))


@pytest.mark.host
@pytest.mark.parametrize(
    "details",
    [
        "",
        "32x32",
        "48x32-t2-s2",
        "8x32-t2-s2",
        "32x32-t2-s2-pack2",
        "32x32-t2-s2-tiles2",
        "64x64-t3-s8-tiles3",
    ],
)
def test_ids_that_cannot_serve_are_refused(details):
    with pytest.raises(Unsupported):
        by_id(make_problem("forward", (8, 8), 3, channels=32, **HALF), details)


@pytest.mark.host
@pytest.mark.parametrize(
    ("kind", "dtype", "layout"),
    [
        ("forward", torch.bfloat16, "last"),
        ("dgrad", torch.float32, "first"),
        ("wgrad", torch.float16, "last"),
    ],
)
def test_compiles(kind, dtype, layout):
    problem = make_problem(
        kind, (64, 64, 64), 3, channels=32, filters=32, padding=1, dtype=dtype, tf32=dtype == torch.float32,
        layout=layout, bias=True, device=GPUS["sm_90"],
    )  # fmt: skip
    with recorded_launches() as launches:
        ALGORITHM.build(problem, listed(problem)[0])
    assert launches and all(launch.binary().cubin for launch in launches)


@pytest.mark.host
@pytest.mark.parametrize("kind", ["forward", "dgrad"])
def test_the_smallest_tile_compiles(kind):
    problem = make_problem(
        kind, (8, 8), 3, channels=8, filters=8, dtype=torch.float32, tf32=True, device=GPUS["sm_90"]
    )
    with recorded_launches() as launches:
        ALGORITHM.build(problem, by_id(problem, "8x16-t2-s2"))
    assert launches and all(launch.binary().cubin for launch in launches)


@pytest.mark.host
@pytest.mark.parametrize(
    ("kind", "changes", "place"),
    [
        ("forward", {}, "first"),
        ("forward", {"channels": 3, "kernel": 7, "stride": 2}, "first"),
        ("wgrad", {"channels": 512, "filters": 512, "dilation": 4}, "first"),
        ("dgrad", {"channels": 45}, "timed"),
        ("forward", {"channels": 128, "filters": 128}, "timed"),
        ("forward", {"channels": 512, "filters": 512}, "absent"),
        ("forward", {"groups": 32}, "absent"),
        ("forward", {"size": (2**16,)}, "absent"),
        ("forward", {"size": (8, 8)}, "absent"),
        ("forward", {"device": GPUS["sm_80"]}, "absent"),
    ],
)
def test_its_place_in_the_rules(kind, changes, place):
    layer = {"size": (100, 100), "kernel": 3, "channels": 32, "filters": 32, "device": GPUS["sm_90"]}
    problem = make_problem(kind, batch=8, dtype=torch.bfloat16, **layer | changes)
    timed = [name for name, count in rules.preferences(problem) if count]
    assert ("first" if timed[0] == "sliding" else "timed" if "sliding" in timed else "absent") == place
