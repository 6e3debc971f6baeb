"""On a Hopper GPU the kernels themselves run. Without a GPU they run on `support.gluon_model`."""

import random
from dataclasses import replace
from unittest import mock

import pytest
import torch

from faltung.algorithms.base import Unsupported
from faltung.algorithms.halo import ALGORITHM, convolve, kernel_problem, wgrad
from faltung.algorithms.halo.config import Config
from faltung.algorithms.halo.walk import tensor_map
from faltung.algorithms.implicit_gemm.layout import collapsed
from faltung.algorithms.shared import staging
from faltung.problem import PASSES, ActivationStep, Epilogue, SumStep
from faltung.selection import rules
from support.compiling import recorded_launches
from support.harness import check_candidate, random_call
from support.hopper import HOPPER, SMALL, running
from support.problems import GPUS, LAYOUTS, make_problem, random_problem, spec

HALF = {"dtype": torch.float16, "device": SMALL}
FORMATS = {
    "float16": HALF,
    "bfloat16": {"dtype": torch.bfloat16, "device": SMALL},
    "tf32": {"dtype": torch.float32, "tf32": True, "device": SMALL},
}

pytestmark = pytest.mark.skipif(HOPPER.capability[0] != 9, reason="needs a Hopper GPU, or none")


@pytest.fixture
def runnable():
    with running(convolve, wgrad):
        yield


def listed(problem):
    return list(ALGORITHM.candidates(problem, None))


def by_id(problem, details):
    return ALGORITHM.candidate(problem, f"halo:{details}")


@pytest.mark.parametrize("kind", PASSES)
@pytest.mark.parametrize("seed", range(12))
def test_listed_candidates_on_generated_geometries(runnable, kind, seed):
    rng, rank = random.Random(seed), 1 + seed % 3
    stride = rng.choices([1] if kind == "dgrad" else [1, 1, 2, 3], k=rank)
    problem = random_problem(
        seed, kind, rank=rank, stride=stride, groups=1, **rng.choice([*FORMATS.values()])
    )
    candidates = listed(problem)
    check_candidate(problem, candidates[seed % len(candidates)])


def copies_made(problem, candidate):
    with mock.patch.object(staging, "LayoutCopy", wraps=staging.LayoutCopy) as copy:
        check_candidate(problem, candidate)
    return copy.call_count


@pytest.mark.parametrize("kind", PASSES)
@pytest.mark.parametrize(
    ("layout", "name"), [("first", "bfloat16"), ("first", "tf32"), ("last", "float16"), ("last", "tf32")]
)
def test_images_are_read_in_place(runnable, kind, layout, name):
    problem = make_problem(
        kind, (7, 24), 3, channels=24, filters=40, padding=1, bias=True, layout=layout, **FORMATS[name]
    )
    needs_rows_of_y = (kind, layout, name) == ("wgrad", "last", "tf32")
    assert copies_made(problem, listed(problem)[0]) == needs_rows_of_y


@pytest.mark.parametrize("kind", ["forward", "wgrad"])
@pytest.mark.parametrize(
    ("size", "layer", "name"),
    [
        ((3, 5, 16), {"kernel": 3, "padding": 1}, "float16"),
        ((6, 4, 8), {"kernel": (3, 1, 1), "padding": (1, 0, 0)}, "tf32"),
        ((3, 136), {"kernel": 3, "padding": (1, 8), "dilation": (2, 8)}, "bfloat16"),
        ((9, 72), {"kernel": 3, "stride": 2, "padding": 1}, "bfloat16"),
        ((4, 104), {"kernel": (2, 4), "stride": (1, 3), "padding": (3, -2)}, "float16"),
        ((328,), {"kernel": 7, "dilation": 3, "padding": 9, "flip": True}, "float16"),
        ((200,), {"kernel": 16, "stride": 8, "padding": 4}, "tf32"),
        ((6, 20), {"kernel": 1}, "bfloat16"),
    ],
)
def test_every_shift_of_channels_first_rows(runnable, kind, size, layer, name):
    problem = make_problem(
        kind, size, channels=19, filters=16, bias=True, layout="first", **layer, **FORMATS[name]
    )
    copies = copies_made(problem, listed(problem)[0])
    assert copies == (
        kind == "wgrad" and problem.y.shape[-1] % problem.y.vector_length > 0 and problem.taps > 1
    )


@pytest.mark.parametrize("layout", ["first", "last"])
@pytest.mark.parametrize(
    ("kind", "details"),
    [
        ("forward", "16x32-p8"),
        ("forward", "32x64-p4"),
        ("dgrad", "64x256-p1"),
        ("wgrad", "16x32-p9-t3"),
        ("wgrad", "32x128-p2"),
        ("wgrad", "64x256-p1"),
    ],
)
def test_tiles_over_ragged_channels(runnable, kind, details, layout):
    kernel = (1, 2) if "256" in details else (3, 1) if "p8" in details else (1, 3)
    problem = make_problem(
        kind,
        (5, 24),
        kernel,
        batch=3,
        channels=40,
        filters=88,
        padding=(0, 4),
        bias=True,
        layout=layout,
        **HALF,
    )
    check_candidate(problem, by_id(problem, details))


@pytest.mark.parametrize("kind", PASSES)
@pytest.mark.parametrize(
    ("channels", "filters", "layout", "details"),
    [(4, 4, "last", "32x32-p2-pack8"), (2, 6, "first", "16x32-p2-pack4"), (21, 5, "first", "16x16-p2")],
)
def test_groups(runnable, kind, channels, filters, layout, details):
    problem = make_problem(
        kind,
        (3, 8),
        3,
        channels=8 * channels,
        filters=8 * filters,
        groups=8,
        padding=1,
        bias=True,
        layout=layout,
        **HALF,
    )
    check_candidate(problem, by_id(problem, details))


@pytest.mark.parametrize("kind", PASSES)
@pytest.mark.parametrize(("dilation", "padding"), [(5, 5), (12, 12), (1, 6), (3, -1)])
def test_planes_that_are_all_padding(runnable, kind, dilation, padding):
    problem = make_problem(
        kind, (11, 10), 3, channels=16, filters=16, dilation=dilation, padding=padding, bias=True, **HALF
    )
    check_candidate(problem, by_id(problem, "16x16-p2"))


def test_a_box_cut_into_legs_counts_each_plane_of_y_once(runnable):
    problem = make_problem(
        "wgrad", (23, 64), 3, batch=1, channels=32, filters=16, padding=1, bias=True, layout="first",
        dtype=torch.float16, device=replace(HOPPER, multiprocessors=3),
    )  # fmt: skip
    assert wgrad.Tiling(problem, Config.parse("halo:16x16-p2")).length == 8
    check_candidate(problem, by_id(problem, "16x16-p2"))


@pytest.mark.parametrize(
    ("kind", "layout", "stride"),
    [("forward", "last", 1), ("forward", "view", 1), ("dgrad", "first", 1), ("dgrad", "first", 2)],
)
def test_post_ops(runnable, kind, layout, stride):
    shape = (2, 32, 5, 16)
    steps = (SumStep(spec(shape, torch.float16, layout), scaled=True), ActivationStep("silu", 0.0))
    problem = make_problem(
        kind, shape[2:], 3, channels=32, filters=32, padding=1, stride=stride, layout=layout,
        out_dtype=torch.float32, epilogue=Epilogue(torch.float32, "channel", steps), **HALF,
    )  # fmt: skip
    check_candidate(problem, by_id(problem, "16x64-p2"))


def test_wide_offsets(runnable):
    problem = make_problem("forward", (6, 8), 3, channels=16, filters=16, bias=True, layout="first", **HALF)
    with mock.patch.object(convolve, "needs_wide_offsets", return_value=True):
        check_candidate(problem, by_id(problem, "16x16-p2"))


@pytest.mark.parametrize(
    ("size", "layer", "name"),
    [
        ((9, 32), {"kernel": 3, "stride": 2, "padding": 1}, "float16"),
        ((10, 15), {"kernel": 1, "stride": 2}, "tf32"),
        ((4, 6, 16), {"kernel": 2, "stride": 2, "transposed": True}, "bfloat16"),
        ((256,), {"kernel": 16, "stride": 8, "padding": 4, "flip": True}, "float16"),
        ((11, 37), {"kernel": (5, 6), "stride": (3, 4), "padding": (-1, 5)}, "tf32"),
        ((9, 16), {"kernel": 3, "stride": (2, 1), "dilation": (1, 2), "padding": 2}, "float16"),
    ],
)
def test_strided_input_gradients(runnable, size, layer, name):
    problem = make_problem(
        "dgrad", size, channels=12, filters=24, bias=True, layout="first", **layer, **FORMATS[name]
    )
    check_candidate(problem, listed(problem)[0])


@pytest.mark.parametrize("kind", ["forward", "dgrad"])
def test_a_nan_stays_in_its_receptive_field(runnable, kind):
    problem = make_problem(
        kind, (9, 16), 3, channels=32, filters=32, groups=2, padding=1, layout="first", **HALF
    )
    candidate = by_id(problem, "16x16-p2")
    first, second, extras = random_call(problem)
    first[0, -1, 4, -1] = float("nan")
    assert "spreads_nan" not in candidate.attributes
    assert ALGORITHM.build(problem, candidate)(first, second, extras).isnan().sum() == 16 * 6


@pytest.mark.parametrize("kind", ["forward", "dgrad"])
def test_a_samples_bits_depend_on_neither_the_batch_nor_the_box(runnable, kind):
    geometry = {"channels": 32, "filters": 32, "padding": 1, "dtype": torch.bfloat16, "layout": "first"}
    batch = make_problem(kind, (5, 48), 3, batch=4, device=SMALL, **geometry)
    alone = make_problem(kind, (5, 48), 3, batch=1, device=HOPPER, **geometry)
    assert len({convolve.Tiling(each, Config.parse("halo:16x32-p2")).box for each in (batch, alone)}) == 2
    first, second, _ = random_call(batch)
    results = [
        ALGORITHM.build(problem, by_id(problem, "16x32-p2"))(samples, second)
        for problem, samples in ((batch, first), (alone, first[3:4]))
    ]
    assert torch.equal(results[0][3:4], results[1])


@pytest.mark.gpu
@pytest.mark.parametrize("kind", PASSES)
@pytest.mark.parametrize("name", ["bfloat16", "tf32"])
def test_a_full_device_gives_the_same_bits_at_any_address(kind, name):
    problem = make_problem(
        kind,
        (24, 40, 56),
        3,
        channels=32,
        filters=32,
        padding=1,
        layout="first",
        **FORMATS[name] | {"device": HOPPER},
    )
    candidate = listed(problem)[0]
    checked = check_candidate(problem, candidate)
    runner, (first, second, _) = ALGORITHM.build(problem, candidate), random_call(problem)
    copies = [first.clone() for _ in range(3)]
    assert all(torch.equal(runner(copy, second), checked) for copy in copies * 20)


def on_h100(kind, size=(64, 64), **changes):
    layer = {"kernel": 3, "channels": 64, "filters": 64, "padding": 1, "batch": 16, "layout": "first"}
    return make_problem(kind, size, **layer | {"dtype": torch.bfloat16, "device": GPUS["sm_90"]} | changes)


@pytest.mark.host
@pytest.mark.parametrize("kind", PASSES)
def test_an_id_that_fits_one_size_fits_all(kind):
    """A shorter box has a larger patch."""
    for candidate in listed(on_h100(kind, dilation=(1, 24), padding=(1, 24))):
        for batch, width in ((1, 8), (64, 16), (6, 40)):
            other = on_h100(kind, (9, width), batch=batch, dilation=(1, 24), padding=(1, 24))
            assert ALGORITHM.candidate(other, candidate.id).attributes == candidate.attributes


@pytest.mark.host
@pytest.mark.parametrize(
    ("kind", "changes", "reason"),
    [
        ("forward", {"stride": 9}, "strides up to"),
        ("forward", {"dtype": torch.float32}, "float16"),
        ("forward", {"device": GPUS["sm_100"]}, "capability"),
        ("forward", {"dilation": 150, "padding": 150}, "don't fit"),
        ("forward", {"dilation": (2**27, 1), "padding": (2**27, 1)}, "32 bits"),
        ("dgrad", {"stride": 2, "dilation": 2}, "both a stride and a dilation"),
        ("dgrad", {"stride": 3}, "strides of 2, 4 or 8"),
        ("dgrad", {"stride": 2, "layout": "last"}, "only channels-first"),
    ],
)
def test_layers_that_it_cannot_serve_get_a_reason(kind, changes, reason):
    with pytest.raises(Unsupported, match=reason):
        listed(on_h100(kind, **changes))


@pytest.mark.host
@pytest.mark.parametrize(
    "details",
    ["", "16x32", "24x32-p2", "8x32-p2", "16x32-p2-t3", "16x32-p2-pack2", "16x128-p4", "128x128-p2"],
)
def test_ids_that_cannot_serve_are_refused(details):
    with pytest.raises(Unsupported):
        by_id(on_h100("forward"), details)


@pytest.mark.host
@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("forward", {}),
        ("dgrad", {"dtype": torch.float32, "tf32": True, "stride": 2}),
        ("wgrad", {"dtype": torch.float32, "tf32": True}),
        ("wgrad", {"layout": "last"}),
    ],
)
def test_compiles(kind, changes):
    problem = on_h100(kind, bias=True, **changes)
    with recorded_launches() as launches:
        ALGORITHM.build(problem, listed(problem)[0])
    assert launches and all(launch.binary().cubin for launch in launches)


@pytest.mark.host
@pytest.mark.parametrize("kind", PASSES)
def test_tma_gets_whole_vectors_from_any_tensors(kind):
    for seed in range(300):
        rng = random.Random(seed)
        size = tuple(rng.choices([1, 1, 4, 5, 8], k=1 + seed % 3))
        kernel = rng.choices([1, 1, 3], k=len(size))
        fields = rng.choice([*FORMATS.values()]) | {
            "device": GPUS["sm_90"],
            "channels": rng.choice([1, 3, 8]),
        }
        layout = tuple(rng.choices(LAYOUTS, k=3))
        problem = make_problem(kind, size, kernel, padding=[k // 2 for k in kernel], layout=layout, **fields)
        seen = collapsed(kernel_problem(problem))
        for operand in (seen.first, seen.second)[: 1 + (kind == "wgrad")]:
            ones = (1,) * (1 + seen.rank)
            described = tensor_map(operand, ones, 1, ones, swizzled=False)
            *outer, inner = (
                stride * (size > 1) for size, stride in zip(described.shape, described.strides, strict=True)
            )
            assert (
                operand.aligned
                and inner in (0, 1)
                and not any(stride % operand.vector_length for stride in outer)
            )


@pytest.mark.host
@pytest.mark.parametrize(
    ("kind", "changes", "place"),
    [
        ("forward", {}, "first"),
        ("dgrad", {"stride": 2, "channels": 512}, "first"),
        ("wgrad", {"size": (4096,), "kernel": 7, "padding": 3}, "first"),
        ("wgrad", {"size": (35, 35), "layout": "last", "dtype": torch.float32, "tf32": True}, "first"),
        ("wgrad", {"layout": "last"}, "timed"),
        ("wgrad", {"size": (40, 40)}, "timed"),
        ("forward", {"dilation": 12}, "timed"),
        ("forward", {"kernel": 1, "stride": 2}, "timed"),
        ("forward", {"kernel": 1, "padding": 0}, "absent"),
        ("forward", {"layout": "last"}, "absent"),
        ("forward", {"size": (65, 65)}, "absent"),
        ("forward", {"size": (8, 8)}, "absent"),
        ("forward", {"channels": 3}, "absent"),
        ("forward", {"size": (4096,), "kernel": 513}, "absent"),
        ("forward", {"groups": 64}, "absent"),
        ("wgrad", {"dtype": torch.float32}, "absent"),
        ("forward", {"device": GPUS["sm_80"]}, "absent"),
    ],
)
def test_its_place_in_the_rules(kind, changes, place):
    timed = [name for name, count in rules.preferences(on_h100(kind, **changes)) if count]
    assert ("first" if timed[0] == "halo" else "timed" if "halo" in timed else "absent") == place
