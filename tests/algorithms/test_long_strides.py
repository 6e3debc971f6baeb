"""The work of planning and running a layer doesn't grow with its stride."""

import pytest
import torch

from faltung import algorithms
from faltung.algorithms.base import Unsupported
from faltung.algorithms.shared.tiled.correlations import Correlations
from support.harness import check_candidate
from support.problems import GPUS, make_problem

pytestmark = pytest.mark.host
LONG = 2**32


def test_only_phases_with_taps_are_listed_one_by_one():
    problem = make_problem("dgrad", (LONG + 3,), 3, stride=LONG, transposed=True, device="cpu")
    assert [len(phase.taps) for phase in Correlations(problem).phases[0]] == [0, 1, 1, 1]
    assert next(algorithms.get("gemm").candidates(problem, 2**20)).workspace <= 2**20


@pytest.mark.parametrize(("stride", "dilation", "flip"), [((40, 2), 1, False), ((24, 30), (3, 15), True)])
def test_what_no_tap_reaches_still_gets_the_epilogue(stride, dilation, flip):
    geometry = {"stride": stride, "dilation": dilation, "flip": flip, "padding": 2, "transposed": True}
    problem = make_problem("dgrad", (85, 70), 3, bias=True, dtype=torch.float64, device="cpu", **geometry)
    check_candidate(problem, algorithms.get("gemm").candidate(problem, "gemm:im2col-1MiB"))


@pytest.mark.parametrize(
    ("name", "kind"), [("torch", "dgrad"), ("implicit_gemm", "dgrad"), ("depthwise", "forward")]
)
def test_kernels_that_cannot_take_it_say_so(name, kind):
    problem = make_problem(kind, (3, 3), 3, stride=LONG, padding=LONG, groups=4, device=GPUS["sm_90"])
    with pytest.raises(Unsupported, match="stride"):
        next(algorithms.get(name).candidates(problem, None))
