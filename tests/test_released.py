"""What an earlier release wrote, and what was written against it, still works."""

import importlib
import json
import pickle
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import faltung
from faltung import aliases, selection
from faltung.devices import describe
from faltung.selection.store import environment
from faltung.workloads import load, to_csv

pytestmark = pytest.mark.host

RELEASE = Path(__file__).parent / "released" / "7d8e09a"
EXAMPLES = json.loads((RELEASE / "examples.json").read_text())


@pytest.fixture(autouse=True)
def new_process():
    selection.reset()
    yield
    faltung.disable()


@pytest.mark.parametrize("page", EXAMPLES)
def test_the_manuals_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {}
    for example in EXAMPLES[page]:
        exec(compile(example, page, "exec"), namespace)
    assert namespace.keys() - {"__builtins__"}


def test_every_module_keeps_its_path():
    for name in set((RELEASE / "modules.txt").read_text().split()) - {"faltung.__main__"}:
        module, new = importlib.import_module(name), aliases.MOVED.get(name.removeprefix("faltung."))
        assert module.__name__ in (name, f"faltung.{new}")
    from faltung.selection.store import Store  # a package has taken this module's path

    assert Store is selection.store.folder.Store


def test_a_record_opens_whole_and_is_written_as_it_was():
    layers = load(str(RELEASE / "layers.csv"))
    assert [(layer.count, layer.describe()) for layer in layers] == [
        (1, "2x3x12x12 -> 8, kernel 3x3, stride 2x2, padding 1x1, bias"),
        (1, "2x8x6x6 -> 8, kernel 3x3, padding 2x2, dilation 2x2, groups 4"),
        (1, "2x8x6x6 -> 4, kernel 3x3, stride 2x2, padding 1x1, transposed, output padding 1x1, bias"),
        (3, "2x4x144 -> 2, kernel 5"),
    ]
    assert to_csv(layers) == (RELEASE / "layers.csv").read_text()


def test_pickles_open():
    policy, summed, activation = pickle.loads((RELEASE / "objects.pickle").read_bytes())
    expected = faltung.Policy(
        workspace_limit="8MiB", deterministic=True, deny=["fft"], force={"forward": "gemm"}
    )
    assert (policy, hash(policy), repr(policy)) == (expected, hash(expected), repr(expected))
    x, w = torch.randn(1, 2, 3), torch.randn(2, 2, 1)
    y = faltung.conv(x, w, post_ops=[summed, activation], policy=policy)
    assert_close(y, F.elu(F.conv1d(x, w) + 0.5 * torch.arange(3.0), 0.25))
    assert [row.algorithm for row in faltung.stats()] == ["gemm"]


def test_a_saved_export_runs_with_its_policy():
    x, w, bias = torch.randn(1, 2, 4, 4), torch.randn(2, 2, 3, 3), torch.randn(2)
    y = F.leaky_relu(2 * F.conv2d(x, w, bias, padding=1) + 0.5 * x, 0.25)
    expected = F.max_pool2d(y, 2), torch.nn.grad.conv2d_weight(x, w.shape, y, padding=1)
    assert faltung.conv and faltung.max_pool  # naming them defines their operators
    assert_close(
        torch.export.load(RELEASE / "block.pt2").module()(x, w, bias), expected, rtol=1e-4, atol=1e-4
    )
    assert next((row.algorithm, row.source) for row in faltung.stats()) == ("gemm", "rules")


def test_a_plan_file_serves_every_pass(tmp_path):
    """Only its machine is changed to this one. A GPU's file also names a package that is no longer used."""
    data, here = json.loads((RELEASE / "plans.json").read_text()), environment.environment_of(describe("cpu"))
    for plan in data["plans"]:
        plan["environment"] |= {"torch": here["torch"], "device": here["device"], "cudnn_frontend": "1.18.0"}
    (tmp_path / "plans.json").write_text(json.dumps(data))
    x, w = torch.randn(2, 4, 8, 8, requires_grad=True), torch.randn(4, 4, 3, 3, requires_grad=True)

    def gradients():
        return torch.autograd.grad(F.conv2d(x, w, padding=1).square().mean(), (x, w))

    with faltung.enabled(plans=tmp_path / "plans.json", search="stored"):
        actual = gradients()
    assert_close(actual, gradients())
    served = [(row.layer_pass, row.candidate, row.source) for row in faltung.stats()]
    assert served == [(name, "gemm:im2col-16MiB", "plan file") for name in ("forward", "dgrad", "wgrad")]
