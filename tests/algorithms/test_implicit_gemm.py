import itertools
from unittest import mock

import pytest
import torch

from faltung.activations import ACTIVATIONS
from faltung.algorithms.base import Unsupported
from faltung.algorithms.implicit_gemm import ALGORITHM, convolve, wgrad
from faltung.problem import PASSES, ActivationStep, Epilogue, SumStep
from support.compiling import recorded_launches
from support.harness import check_candidate, place, random_call
from support.problems import DEVICE, GPUS, make_problem, random_problem, spec

DTYPES = (torch.float16, torch.bfloat16, torch.float32)


def listed(problem):
    return list(ALGORITHM.candidates(problem, None))


def check_id(problem, details):
    return check_candidate(problem, ALGORITHM.candidate(problem, f"implicit_gemm:{details}"))


@pytest.mark.parametrize("kind", PASSES)
@pytest.mark.parametrize("seed", range(18))
def test_listed_candidates_on_generated_geometries(kind, seed):
    problem = random_problem(seed, kind, dtype=DTYPES[seed % 3], tf32=seed % 6 == 5 and DEVICE == "cuda")
    candidates = listed(problem)
    assert min(candidate.workspace for candidate in candidates) == 0 or DEVICE == "cpu"
    check_candidate(problem, candidates[seed % len(candidates)])


@pytest.mark.parametrize("kind", PASSES)
@pytest.mark.parametrize(
    ("size", "geometry"),
    [
        ((37,), {"kernel": 7, "padding": 3}),
        ((41,), {"kernel": 5, "padding": 4, "dilation": 3, "flip": True, "layout": "first"}),
        ((5, 8), {"kernel": 3, "padding": 1, "stride": (2, 1), "layout": "first"}),
        ((3, 4, 6), {"kernel": 3, "padding": (1, 0, -1), "padding_after": 2}),
    ],
)
def test_bands(kind, size, geometry):
    problem = make_problem(kind, size, channels=8, filters=6, dtype=torch.float16, bias=True, **geometry)
    check_id(problem, "64x32x32-w4-s3-band3-split9" if kind == "wgrad" else "64x32x32-w4-s3-band4")


@pytest.mark.parametrize("layout", ["first", "last"])
@pytest.mark.parametrize(
    ("kind", "details"), [("forward", "band2-copy.xw"), ("dgrad", "copy.wy"), ("wgrad", "split8-copy.xy")]
)
def test_a_stem_on_padded_copies(kind, details, layout):
    problem = make_problem(
        kind,
        (13, 14),
        7,
        channels=3,
        filters=13,
        stride=2,
        padding=3,
        dtype=torch.bfloat16,
        layout=layout,
        bias=True,
    )
    check_id(problem, f"64x32x64-w4-s3-{details}")


@pytest.mark.parametrize("kind", PASSES)
@pytest.mark.parametrize(("channels", "filters", "stride", "band"), [(4, 4, 1, "-band2"), (3, 5, 2, "")])
def test_packed_groups(kind, channels, filters, stride, band):
    problem = make_problem(
        kind, (6, 7), 3, channels=8 * channels, filters=8 * filters, groups=8, stride=stride, padding=1,
        dtype=torch.float16, bias=True,
    )  # fmt: skip
    check_id(problem, f"64x32x32-w4-s3{band}-pack4")


@pytest.mark.parametrize(("stride", "dilation", "kernel"), [(4, 6, 5), (3, 2, 4), (5, 1, 2), (2, 2, 3)])
def test_phases_where_stride_and_dilation_share_factors(stride, dilation, kernel):
    problem = make_problem("dgrad", (43,), kernel, stride=stride, dilation=dilation, padding=3, bias=True)
    check_id(problem, "16x16x16-w4-s2")


@pytest.mark.parametrize("kind", PASSES)
@pytest.mark.parametrize("size", [(4, 6), (7, 7)])
def test_pointwise_channels_first_in_place(kind, size):
    problem = make_problem(
        kind, size, 1, channels=40, filters=24, dtype=torch.bfloat16, layout="first", bias=True
    )
    check_id(problem, "64x32x32-w4-s3")


@pytest.mark.parametrize(
    ("kind", "stride", "details"),
    [("forward", 1, "band2-resident2"), ("dgrad", 2, "resident9"), ("dgrad", 2, "resident1-copy.xwy")],
)
def test_resident_weights(kind, stride, details):
    problem = make_problem(
        kind, (18, 20), 3, channels=8, filters=8, stride=stride, padding=1, dtype=torch.float16, bias=True,
        layout="first" if "copy" in details else "last",
    )  # fmt: skip
    check_id(problem, f"64x16x32-w4-s3-{details}")


def test_a_narrow_pointwise_gradient_that_llvms_vectoriser_miscompiled():
    problem = make_problem("dgrad", (12, 12), 1, channels=16, filters=96, dtype=torch.bfloat16)
    check_id(problem, "128x16x32-w4-s4")


@pytest.mark.parametrize("kind", PASSES)
def test_wide_offsets(kind):
    problem = make_problem(kind, (6, 9), 3, stride=(2, 1), padding=1, groups=2, flip=True, bias=True)
    with mock.patch.object(wgrad if kind == "wgrad" else convolve, "needs_wide_offsets", return_value=True):
        check_id(problem, "32x16x32-w4-s3-band2" + "-split12" * (kind == "wgrad"))


def test_a_long_weight_gradient_restarts_its_sum():
    problem = make_problem("wgrad", (150,), 3, dtype=torch.float16, bias=True)
    with mock.patch.object(wgrad, "LONGEST_SUM", 96):
        check_id(problem, "16x16x32-w4-s3")


@pytest.mark.gpu
def test_a_long_positive_sum_does_not_shrink():
    problem = make_problem("wgrad", (2**22,), 1, batch=1, dtype=torch.bfloat16, channels=8, filters=8)
    x, y = (place(operand, DEVICE, 0)[0].uniform_() for operand in (problem.x, problem.y))
    unsplit = next(candidate for candidate in listed(problem) if candidate.workspace == 0)
    result = ALGORITHM.build(problem, unsplit)(x, y)
    torch.testing.assert_close(result[..., 0].double(), y[0].double() @ x[0].double().T, rtol=2**-8, atol=0)


@pytest.mark.parametrize(("number", "name"), list(enumerate(ACTIVATIONS)))
def test_post_ops(number, name):
    kind, layout = ("forward", "dgrad")[number % 2], ("last", "first", "view")[number % 3]
    shape = (2, 8, 5, 6)
    steps = (
        SumStep(spec(shape, torch.float16, layout), scaled=True),
        ActivationStep(name, 0.75),
        SumStep(spec(shape, torch.int8, "last")),
    )
    epilogue = Epilogue(torch.float32, ("tensor", "channel")[number % 2], steps)
    problem = make_problem(
        kind, shape[2:], 3, channels=8, filters=8, padding=1, dtype=torch.float16, epilogue=epilogue,
        out_dtype=(torch.float16, torch.float32)[number // 4],
    )  # fmt: skip
    check_id(problem, "64x16x32-w4-s3")


@pytest.mark.parametrize("seed", range(12))
def test_integers(seed):
    dtype, weight_dtype = list(itertools.product((torch.int8, torch.uint8), repeat=2))[seed % 4]
    out_dtype = (torch.int32, torch.int8, torch.uint8, torch.float32)[seed // 3]
    epilogue = Epilogue(
        bias=torch.int32 if out_dtype == torch.int32 else torch.float32,
        scale=None if out_dtype == torch.int32 else "channel",
        input_zero_point=seed % 2 == 0,
        weight_zero_point=(None, "tensor", "channel")[seed % 3],
        output_zero_point=out_dtype == torch.uint8,
    )
    kind = "dgrad" if seed % 5 == 1 else "forward"
    problem = random_problem(
        seed, kind, dtype=dtype, weight_dtype=weight_dtype, out_dtype=out_dtype, bias=False, epilogue=epilogue
    )
    check_candidate(problem, listed(problem)[0])


@pytest.mark.parametrize("kind", PASSES)
def test_a_nan_stays_in_its_receptive_field_unless_the_candidate_says_otherwise(kind):
    problem = make_problem(
        kind, (9, 9), 3, channels=8, filters=8, groups=2, stride=(2, 1), dtype=torch.float16
    )
    candidate = next(c for c in listed(problem) if "spreads_nan" not in c.attributes)
    first, second, extras = random_call(problem)
    first[-1, -1, -1, -1] = float("nan")
    result = ALGORITHM.build(problem, candidate)(first, second, extras)
    assert result.isnan().sum() == (36 if kind == "dgrad" else 4)


@pytest.mark.parametrize(
    "details",
    [
        "",
        "64x64x64",
        "48x64x64-w4-s3",
        "64x64x64-w4-s3-band2",
        "64x64x64-w4-s3-pack2",
        "64x64x64-w4-s3-split8",
    ],
)
def test_ids_that_cannot_serve_are_refused(details):
    with pytest.raises(Unsupported):
        ALGORITHM.candidate(make_problem("forward", (8,), 1), f"implicit_gemm:{details}")


@pytest.mark.host
@pytest.mark.parametrize("gpu", GPUS)
@pytest.mark.parametrize("kind", PASSES)
def test_compiles(gpu, kind):
    problem = make_problem(
        kind, (56, 56), 3, batch=8, channels=64, filters=64, stride=2, padding=1, dtype=torch.bfloat16,
        bias=True, device=GPUS[gpu],
    )  # fmt: skip
    with recorded_launches() as launches:
        ALGORITHM.build(problem, listed(problem)[0])
    assert launches and all(launch.binary().cubin for launch in launches)


@pytest.mark.host
@pytest.mark.parametrize("kind", PASSES)
def test_other_sizes_share_one_binary(kind):
    requests = set()
    for batch, size in [(8, (56, 56)), (3, (61, 47)), (20, (40, 75))]:
        problem = make_problem(
            kind,
            size,
            3,
            batch=batch,
            channels=64,
            filters=64,
            padding=1,
            dtype=torch.bfloat16,
            device=GPUS["sm_90"],
        )
        with recorded_launches() as launches, mock.patch("faltung.launch.compiler.start"):
            ALGORITHM.build(problem, ALGORITHM.candidate(problem, "implicit_gemm:128x64x64-w4-s3"))
        requests.add(launches[0].request)
    assert len(requests) == 1
