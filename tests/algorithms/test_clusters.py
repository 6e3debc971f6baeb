"""Weight gradients whose programs join their sums in a cluster. Without a GPU, the joining is a stand-in."""

import collections
import contextlib
from unittest import mock

import pytest
import torch
import triton.language as tl

from faltung import Policy, algorithms
from faltung.algorithms.base import Unsupported
from faltung.launch.limits import cluster_sizes
from faltung.selection.listing import Listing
from support.compiling import recorded_launches
from support.harness import check_candidate
from support.hopper import HOPPER
from support.problems import DEVICE, GPUS, make_problem

DENSE, DEPTHWISE = {"channels": 24, "filters": 40}, {"channels": 12, "filters": 12, "groups": 12}
WAYS = [
    (DENSE, "implicit_gemm:64x32x32-w4-s3-cluster4"),
    (DENSE | {"layout": "first", "dtype": torch.float32}, "implicit_gemm:64x32x32-w4-s3-cluster2"),
    (DENSE | {"groups": 4}, "implicit_gemm:128x64x32-w8-s3-band2-pack2-cluster8"),
    (DENSE | {"batch": 1, "flip": True}, "implicit_gemm:64x64x64-w4-s3-cluster16"),
    (DEPTHWISE, "depthwise:c2-s4-r1-b3-w2-l4-p0-cluster4"),
    (DEPTHWISE | {"layout": "first", "stride": 2}, "depthwise:c1-s2-r0-b4-w2-l1-p0-cluster2"),
]


def layer(device, **changes):
    usual = {"batch": 3, "padding": 1, "bias": True, "dtype": torch.float16}
    return make_problem("wgrad", (7, 11), 3, device=device, **usual | changes)


def named(problem, candidate_id):
    return algorithms.get(candidate_id.partition(":")[0]).candidate(problem, candidate_id)


@contextlib.contextmanager
def joining_in_turn():
    """The interpreter runs a cluster's programs one after another, so the last one gets all the sums."""
    from faltung.kernels.depthwise import wgrad as depthwise
    from faltung.kernels.implicit_gemm import wgrad as implicit_gemm

    calls, totals = collections.Counter(), {}

    def cluster_sum(values, index, members):
        tile, member = (int(tl.program_id(axis).handle.data.item()) for axis in (0, 1))
        assert sorted(index.handle.data.flat) == list(range(index.handle.data.size))
        calls[tile, member] += 1
        key = tile, calls[tile, member]
        totals[key] = totals[key] + values if member else values
        return totals[key], tl.full(values.shape, member == members - 1, tl.int1)

    with (
        mock.patch.object(depthwise, "cluster_sum", cluster_sum),
        mock.patch.object(implicit_gemm, "cluster_sum", cluster_sum),
    ):
        yield


@pytest.mark.parametrize(("changes", "candidate_id"), WAYS)
def test_the_sums_are_whole_with_no_workspace(changes, candidate_id):
    if int(candidate_id.rpartition("cluster")[2]) not in cluster_sizes(HOPPER):
        pytest.skip("needs a GPU with such clusters, or none")
    problem = layer(HOPPER, **changes)
    candidate = named(problem, candidate_id)
    assert candidate.workspace == 0
    with joining_in_turn() if DEVICE == "cpu" else contextlib.nullcontext():
        check_candidate(problem, candidate)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "channels", [{"channels": 64, "filters": 64}, {"channels": 64, "filters": 64, "groups": 64}]
)
def test_a_full_device_gives_the_same_bits(channels):
    if not cluster_sizes(HOPPER):
        pytest.skip("needs a GPU with clusters")
    problem = make_problem("wgrad", (56, 56), 3, batch=16, dtype=torch.bfloat16, bias=True, **channels)
    candidate = next(Listing(problem, Policy(workspace_limit=0)).eligible())
    assert "cluster" in candidate.id
    results = [check_candidate(problem, candidate) for _ in range(4)]
    assert all(torch.equal(result, results[0]) for result in results)


@pytest.mark.host
@pytest.mark.parametrize(
    "channels", [{"channels": 32, "filters": 16}, {"channels": 64, "filters": 64}, DEPTHWISE]
)
def test_a_limit_of_0_leads_with_clusters_where_there_are_any(channels):
    def short_list(gpu):
        problem = make_problem(
            "wgrad", (112, 112), 3, batch=64, dtype=torch.bfloat16, device=GPUS[gpu], **channels
        )
        return [each.id for each in Listing(problem, Policy(workspace_limit=0)).short_list(quick_only=True)]

    assert all("cluster" in each for each in short_list("sm_90")[:2])
    assert short_list("sm_80") and not any("cluster" in each for each in short_list("sm_80"))


@pytest.mark.host
@pytest.mark.parametrize(("changes", "candidate_id"), [WAYS[0], WAYS[4]])
def test_only_gpus_with_clusters_compile_them(changes, candidate_id):
    with pytest.raises(Unsupported, match="clusters"):
        named(layer(GPUS["sm_80"], **changes), candidate_id)
    for gpu in ("sm_90", "sm_100"):
        problem = layer(GPUS[gpu], **changes)
        candidate = named(problem, candidate_id)
        with recorded_launches() as launches:
            algorithms.get(candidate.algorithm).build(problem, candidate)
        assert [launch.binary().cluster for launch in launches] == [4]
