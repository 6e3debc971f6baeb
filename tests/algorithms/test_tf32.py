"""Tensor cores truncate float32 to TF32, so the kernels round it first. Interpreted, they truncate too."""

from dataclasses import replace

import pytest
import torch

from faltung import algorithms
from faltung.algorithms import halo, sliding
from faltung.algorithms.base import Extras
from faltung.selection.measure.verification import Reference, random_operands
from support import reference
from support.harness import place, random_call
from support.hopper import HOPPER, running
from support.problems import DEVICE, make_problem

TILE = "implicit_gemm:64x32x32-w4-s3"
WAYS = [
    ("forward", "last", TILE),
    ("forward", "last", f"{TILE}-copy.w"),
    ("forward", "first", f"{TILE}-copy.xw"),
    ("forward", "first", f"{TILE}-resident2"),
    ("dgrad", "first", TILE),
    ("dgrad", "first", f"{TILE}-copy.wy"),
    ("wgrad", "first", f"{TILE}-split4"),
    ("wgrad", "last", TILE),
    ("wgrad", "first", f"{TILE}-copy.xy"),
    ("forward", "last", "sliding:16x16-t2-s2"),
    ("dgrad", "first", "sliding:16x16-t2-s2"),
    ("forward", "first", "halo:8x16-p2"),
    ("wgrad", "first", "halo:16x16-p6"),
    ("wgrad", "last", "halo:16x16-p6"),
]
each_way = pytest.mark.parametrize(("kind", "layout", "candidate_id"), WAYS)


def layer(kind, layout, size=(4, 8), **fields):
    usual = {"batch": 1, "channels": 16, "filters": 16, "padding": (1, 0), "tf32": True, "device": HOPPER}
    return make_problem(kind, size, (3, 1), layout=layout, **usual | fields)


def run(problem, candidate_id, first, second, extras):
    name = candidate_id.partition(":")[0]
    if name != "implicit_gemm" and HOPPER.capability[0] != 9:
        pytest.skip("needs a Hopper GPU, or none")
    algorithm = algorithms.get(name)
    with running(sliding.convolve, halo.convolve, halo.wgrad):
        return algorithm.build(problem, algorithm.candidate(problem, candidate_id))(first, second, extras)


@each_way
def test_no_bias_and_the_error_of_rounding(kind, layout, candidate_id):
    problem = layer(kind, layout, size=(4, 8) if DEVICE == "cpu" else (40, 56))
    first, second, _ = operands = random_operands(problem)
    result = run(problem, candidate_id, *operands)
    exact = reference.convolve(problem, first.double(), second.double())
    error = result - exact
    assert abs((error * exact).sum() / exact.square().sum()) < 1e-4  # truncating one operand gives 3.5e-4
    assert 2e-4 < error.norm() / exact.norm() < 3.6e-4
    candidate = algorithms.get(candidate_id.partition(":")[0]).candidate(problem, candidate_id)
    assert Reference(problem, operands).check(result, candidate).right


@each_way
def test_nan_and_infinity_pass(kind, layout, candidate_id):
    problem = layer(kind, layout, batch=4 if candidate_id.startswith("halo") else 1)  # a whole box
    first, second, extras = random_call(problem)
    # Adding to the first NaN's bits would carry into its sign, and truncating the second leaves infinity.
    # No arithmetic makes that second one, and what the copy engine does with it is not documented.
    low_nan = 0x7F800001 if candidate_id.startswith("implicit_gemm") else 0x7FC00000
    specials = torch.tensor([0x7FFFFFFF, low_nan, 0x7F800000, -0x800000], dtype=torch.int32)
    for i, bits in enumerate(specials):
        first.view(torch.int32)[0, i, 1, 2 * i] = bits
    second.abs_()
    result = run(problem, candidate_id, first, second, extras)
    expected = reference.convolve(problem, first.double(), second.double())
    for test in (torch.isnan, torch.isposinf, torch.isneginf):
        assert test(expected).any() and torch.equal(test(result), test(expected))


@pytest.mark.parametrize(("kind", "copies"), [("forward", "xw"), ("wgrad", "xy")])
def test_rounding_in_a_copy_or_in_the_kernel_gives_the_same_bits(kind, copies):
    aligned = layer(kind, "last", bias=True)
    shifted = aligned.with_specs({role: replace(aligned.spec(role), aligned=False) for role in copies})
    first, second, extras = random_call(aligned)
    moved = [
        place(spec, first.device, 0)[0].copy_(tensor)
        for spec, tensor in ((shifted.first, first), (shifted.second, second))
    ]
    results = []
    for problem, operands in ((aligned, (first, second)), (shifted, moved)):
        result = run(problem, f"{TILE}-copy.{copies}", *operands, extras)
        results.append([result, *([extras.bias_grad.clone()] if problem.bias_grad else [])])
    assert all(map(torch.equal, *results))


def test_a_bias_gradient_never_sums_a_rounded_copy():
    dgrad, wgrad = layer("dgrad", "first"), layer("wgrad", "first", bias=True)
    x, gradient, extras = random_call(wgrad)
    shared = {}
    run(dgrad, f"{TILE}-copy.wy", gradient, random_call(dgrad)[1], Extras(shared_copies=shared))
    assert shared
    run(wgrad, f"{TILE}-copy.xy", x, gradient, extras._replace(shared_copies=shared))
    torch.testing.assert_close(extras.bias_grad, gradient.sum((0, 2, 3)), rtol=0, atol=1e-5)
