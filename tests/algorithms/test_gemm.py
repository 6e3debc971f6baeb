import itertools
import math
from dataclasses import replace

import pytest
import torch

from faltung.algorithms.base import Extras, Unsupported
from faltung.algorithms.gemm import ALGORITHM, direct, im2col
from faltung.algorithms.shared import products
from faltung.problem import PASSES, TensorSpec
from support.harness import check_candidate, random_call
from support.problems import GPUS, LAYOUTS, make_problem
from support.seeded import problem_with_post_ops, seeded_problem

FLOATS = [torch.float32, torch.float64, torch.float16, torch.bfloat16]
SMALL = "gemm:im2col-64KiB"


def check(problem, candidate_id):
    return check_candidate(problem, ALGORITHM.candidate(problem, candidate_id))


def run(problem, candidate_id, *call):
    return ALGORITHM.build(problem, ALGORITHM.candidate(problem, candidate_id))(*call)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("kind", PASSES)
def test_im2col_takes_any_geometry(kind, dtype):
    for seed in range(20):
        check(seeded_problem(seed, kind, dtype=dtype), SMALL + "-by-sample" * (seed % 2))


@pytest.mark.parametrize("flip", [False, True])
@pytest.mark.parametrize("kind", PASSES)
@pytest.mark.parametrize(
    "layer",
    [
        {"size": (9, 8), "kernel": 3, "channels": 150, "filters": 170, "groups": 2, "padding": 1},
        {"size": (1500,), "kernel": 700, "channels": 2, "filters": 3, "stride": 2},
        {"size": (30, 33), "kernel": (9, 11), "channels": 20, "filters": 5, "stride": (3, 2), "dilation": 2},
    ],
    ids=["channels", "taps", "strided-taps"],
)
def test_tiles_divide_every_axis(layer, kind, flip):
    check(make_problem(kind, **layer, flip=flip, bias=True), SMALL)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int8, torch.uint8], ids=str)
@pytest.mark.parametrize("kind", ["forward", "dgrad"])
def test_epilogues(kind, dtype):
    for seed in range(20):
        check(problem_with_post_ops(seed, kind, dtype), SMALL)


@pytest.mark.parametrize(("out_dtype", "expected"), [(torch.int32, 1800), (torch.int8, 127)])
def test_int8_sums_do_not_wrap(out_dtype, expected, device):
    problem = make_problem(
        "forward", (3, 3), 3, batch=1, channels=1, filters=1, dtype=torch.int8, out_dtype=out_dtype
    )
    x, w = (torch.full((1, 1, 3, 3), value, dtype=torch.int8, device=device) for value in (100, 2))
    assert run(problem, SMALL, x, w).item() == expected


def test_integer_sums_are_exact_beyond_float32(device):
    problem = make_problem(
        "forward", (1,), 1, batch=1, channels=30001, filters=1, dtype=torch.uint8, out_dtype=torch.int32
    )
    x = torch.full((1, 30001, 1), 255, dtype=torch.uint8, device=device)
    assert run(problem, SMALL, x, x).item() == 30001 * 255 * 255


@pytest.mark.parametrize(
    "dtype", [torch.float32, pytest.param(torch.bfloat16, marks=pytest.mark.gpu)], ids=str
)
@pytest.mark.parametrize("kind", PASSES)
def test_direct_product(kind, dtype):
    ran = set()
    for seed in range(36):
        kernel, stride = [(1, 1), (1, 1), (2, 2), (1, 2), (2, 3), (3, 3)][seed % 6]
        geometry = {"kernel": kernel, "stride": stride, "dilation": 1, "padding": 0, "padding_after": 0}
        problem = seeded_problem(seed, kind, dtype=dtype, flip=False, **geometry)
        for candidate in ALGORITHM.candidates(problem, None):
            if candidate.id.startswith("gemm:direct"):
                check_candidate(problem, candidate)
                ran.add(candidate.id)
    assert ran == {"gemm:direct", "gemm:direct-by-sample"}


@pytest.fixture
def half_products_on_a_cpu(monkeypatch):
    """Stands in for cuBLAS's `out_dtype`, and checks that it would read every matrix in place."""
    bmm = torch.bmm

    def product(left, right, out_dtype=None, out=None):
        for matrices in (left, right, out):
            (_, rows, columns), (_, row, column) = matrices.shape, matrices.stride()
            assert (column == 1 and row >= columns) or (row == 1 and column >= rows)
        assert out.dtype == (out_dtype or left.dtype)
        return bmm(left.float(), right.float())

    monkeypatch.setattr(
        torch, "bmm", lambda *pair, **options: options["out"].copy_(product(*pair, **options))
    )
    monkeypatch.setattr(
        torch, "baddbmm", lambda total, *pair, **options: total.add_(product(*pair, **options))
    )
    for module in (direct, im2col):
        monkeypatch.setattr(module, "has_half_products", lambda dtype, _: dtype in products.HALVES)


@pytest.mark.host
@pytest.mark.parametrize("out_dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("kind", PASSES)
def test_half_precision_paths_of_a_gpu(kind, out_dtype, half_products_on_a_cpu):
    layer = {"dtype": torch.bfloat16, "out_dtype": out_dtype, "bias": True, "device": "cpu"}
    for layout, patch, width in itertools.product(LAYOUTS, (1, 2), (8, 300)):
        shape = {"channels": width, "filters": width, "stride": patch, "layout": layout}
        problem = make_problem(kind, (4, 6), patch, **shape, **layer)
        for candidate_id in ("gemm:direct", "gemm:direct-by-sample", "gemm:im2col-256KiB"):
            check(problem, candidate_id)


@pytest.mark.parametrize("kind", ["forward", "dgrad"])
def test_direct_product_with_post_ops(kind):
    layer = {
        "kernel": 1,
        "padding": 0,
        "padding_after": 0,
        "groups": 1,
        "channels": 6,
        "filters": 5,
        "batch": 2,
    }
    for seed in range(3):
        check(problem_with_post_ops(seed, kind, torch.float32, **layer), "gemm:direct")


@pytest.mark.parametrize("kind", ["forward", "dgrad"])
@pytest.mark.parametrize(
    ("layout", "expected"), [("last", "gemm:direct"), ("first", "gemm:direct-by-sample")]
)
def test_pointwise_layers_are_not_copied(layout, expected, kind):
    layer = {"batch": 64, "channels": 512, "filters": 384, "dtype": torch.bfloat16, "bias": True}
    problem = make_problem(kind, (28, 28), 1, layout=layout, device=GPUS["sm_90"], **layer)
    best = next(ALGORITHM.candidates(problem, None))
    assert (best.id, best.workspace) == (expected, 0)
    assert "rounds_twice" in best.attributes  # cuBLAS may round before it adds the bias


@pytest.mark.parametrize("candidate_id", ["gemm:direct", SMALL])
def test_broadcast_gradient(candidate_id):
    for kind in ("dgrad", "wgrad"):
        problem = make_problem(kind, (5, 6), 1, bias=True)
        check(replace(problem, y=TensorSpec(problem.y.shape, (0, 0, 0, 0), problem.dtype)), candidate_id)


@pytest.mark.parametrize("kind", ["forward", "dgrad"])
def test_a_sample_has_the_same_bits_in_any_batch(kind):
    whole, alone = (
        make_problem(kind, (8, 8), 3, batch=batch, channels=128, filters=128, padding=1, bias=True)
        for batch in (3, 1)
    )
    chosen = {
        next(c.id for c in ALGORITHM.candidates(problem, 2**20) if "batch_invariant" in c.attributes)
        for problem in (whole, alone)
    }
    (candidate_id,) = chosen
    first, w, extras = random_call(whole)
    together = run(whole, candidate_id, first, w, extras)
    for sample in range(3):
        assert torch.equal(
            run(alone, candidate_id, first[sample : sample + 1], w, extras)[0], together[sample]
        )


@pytest.mark.parametrize("kind", PASSES)
def test_bits_ignore_layout_and_alignment(kind):
    results = [
        check(make_problem(kind, (7, 9), 3, channels=67, filters=3, layout=layout), "gemm:im2col-1MiB")
        for layout in ("first", "last", "view")
    ]
    assert all(torch.equal(result, results[0]) for result in results)


def test_non_finite_values_stay_in_their_receptive_field(device):
    problem = make_problem("forward", (6, 6), 3, batch=1, padding=1, layout="first")
    x, w = torch.ones(problem.x.shape, device=device), torch.ones(problem.w.shape, device=device)
    assert (run(problem, SMALL, x * math.inf, w, Extras()) == math.inf).all()
    x[0, 0, 0, 0] = math.nan
    poisoned = run(problem, SMALL, x, w, Extras()).isnan()
    assert poisoned[..., :2, :2].all()
    assert poisoned.sum() == 4 * 2 * 2


@pytest.mark.parametrize("candidate_id", ["gemm:direct", "gemm:im2col-16MiB"])
def test_matmul_flags_neither_lower_precision_nor_change(candidate_id):
    gpu, cpu = torch.backends.cuda.matmul, torch.backends.mkldnn.matmul
    former = gpu.fp32_precision, cpu.fp32_precision
    gpu.fp32_precision, cpu.fp32_precision = "tf32", "bf16"
    try:
        check(make_problem("forward", (16, 16), 1, channels=128, filters=128), candidate_id)
        assert (gpu.fp32_precision, cpu.fp32_precision) == ("tf32", "bf16")
    finally:
        gpu.fp32_precision, cpu.fp32_precision = former


@pytest.mark.gpu
@pytest.mark.parametrize("kind", PASSES)
@pytest.mark.parametrize("layout", ["first", "last"])
def test_long_half_precision_sums_are_rounded_once(layout, kind):
    for size, batch in [((4, 4), 2), ((32, 32), 2 if kind == "wgrad" else 8)]:  # sums of 2048 terms at most
        layer = {"batch": batch, "channels": 2048, "filters": 640, "dtype": torch.bfloat16}
        problem = make_problem(kind, size, 1, layout=layout, **layer)
        check_candidate(problem, next(ALGORITHM.candidates(problem, None)))


@pytest.mark.parametrize(
    ("candidate_id", "reason"),
    [("gemm:direct", "overlap"), ("gemm:im2col-3MiB", "not a tile budget"), ("gemm:fast", "is not like")],
)
def test_refusals_give_a_reason(candidate_id, reason):
    with pytest.raises(Unsupported, match=reason):
        ALGORITHM.candidate(make_problem("forward", (8, 8), 3), candidate_id)
