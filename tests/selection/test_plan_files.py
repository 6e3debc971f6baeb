"""Plan files serve the calls that real models make."""

import json

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import faltung
from faltung import selection
from faltung.errors import PlanFileError
from faltung.selection.store import plan_files

pytestmark = pytest.mark.host

W = torch.randn(4, 4, 3, 3)


@pytest.fixture
def tuned(tmp_path):
    """Tunes a call with a store of its own, and gives the plan file."""

    def export(call):
        path, fields = tmp_path / "plans.json", {"cache_dir": tmp_path / "theirs", "allow": ["gemm"]}
        with faltung.enabled(**fields):
            call()
        plan_files.export_plans(path, faltung.Policy(**fields))
        selection.reset()
        return path

    yield export
    faltung.disable()


def assert_served(x, w=W):
    patches = x.unfold(2, w.shape[2], 1).unfold(3, w.shape[3], 1)
    assert_close(F.conv2d(x, w), torch.einsum("nchwij,kcij->nkhw", patches, w), rtol=1e-4, atol=1e-4)
    assert (faltung.stats().rows[-1].algorithm, faltung.stats().rows[-1].source) == ("gemm", "plan file")


def test_the_stride_of_a_size_1_axis_does_not_matter(tuned):
    x, w = torch.randn(1, 4, 6, 6), torch.randn(4, 4, 1, 3)
    faltung.enable(plans=tuned(lambda: F.conv2d(x, w)), search="stored", deterministic=True)
    assert_served(x.as_strided(x.shape, (999, 36, 6, 1)), w.as_strided(w.shape, (12, 3, 77, 1)))


@pytest.mark.parametrize("sizes", [(32, 33), (33, 32)])
def test_the_order_of_sizes_makes_no_difference(tuned, sizes):
    faltung.enable(
        plans=tuned(lambda: F.conv2d(torch.randn(2, 4, 32, 32), W)), search="stored", deterministic=True
    )
    for size in sizes:
        assert_served(torch.randn(2, 4, size, size))


def test_a_chunk_is_served_at_batch_1_where_it_is_contiguous(tuned):
    faltung.enable(plans=tuned(lambda: F.conv2d(torch.randn(2, 8, 6, 6).chunk(2, 1)[0], W)), search="stored")
    assert_served(torch.randn(1, 8, 6, 6).chunk(2, 1)[0])


def test_the_file_is_read_once_at_enable(tuned):
    path = tuned(lambda: F.conv2d(torch.randn(2, 4, 6, 6), W))
    faltung.enable(plans=path, search="stored")
    path.unlink()
    assert_served(torch.randn(2, 4, 7, 7))
    with pytest.raises(PlanFileError, match="can't be read"):
        faltung.enable(plans=path)
    assert_served(torch.randn(2, 4, 8, 8))


@pytest.mark.parametrize(
    ("x", "w", "words"),
    [
        (torch.ones(2, 4, 6, 6).double(), W.double(), "dtype float32 (here float64)"),
        (torch.ones(2, 6, 6, 4).movedim(3, 1), W, "input layout channels-first (here channels-last)"),
        (torch.ones(8, 4, 6, 6), W, "sizes that differ by a factor of 4 (a choice reaches 3)"),
        (torch.ones(2, 4, 6, 6), W[:2], "weight 4x4x3x3 (here 2x4x3x3)"),
    ],
)
@pytest.mark.parametrize("place", ["the plan file", "this machine's store"])
def test_a_miss_names_the_nearest_entry_and_how_it_differs(tuned, tmp_path, place, x, w, words):
    path = tuned(
        lambda: [
            F.conv2d(torch.ones(2, 4, 6, 6), W[:, :, :1, :1], stride=2),
            F.conv2d(torch.ones(2, 4, 6, 6), W),
        ]
    )
    faltung.enable(
        search="stored", **({"plans": path} if "plan" in place else {"cache_dir": tmp_path / "theirs"})
    )
    with pytest.raises(faltung.NoCandidateError) as raised:
        F.conv2d(x, w)
    assert f"entry in {place} is x 2x4x6x6 w 4x4x3x3 float32 channels-first, which has {words}" in str(
        raised.value
    )


def test_an_empty_choice_is_a_damaged_file(tuned):
    path = tuned(lambda: F.conv2d(torch.randn(2, 4, 6, 6), W))
    data = json.loads(path.read_text())
    data["plans"][0]["choice"] = ""
    path.write_text(json.dumps(data))
    with pytest.raises(PlanFileError, match="choice is empty"):
        faltung.enable(plans=path)
