"""PyTorch's own samples and error cases for the three norms."""

import importlib.util
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_leaves, tree_map_only

import faltung
from norms.checks import randn

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("expecttest"), reason="OpInfo needs expecttest")


def results_of(name, case, device, dtype=torch.float32):
    """The result, the gradients, and the arguments afterwards, which hold the running statistics."""

    def placed(tensor):
        return tensor.detach().to(device, dtype, copy=True).requires_grad_(tensor.requires_grad)

    arguments, keywords = case = tree_map_only(torch.Tensor, placed, case)
    tensors = [each for each in tree_leaves(case) if isinstance(each, torch.Tensor)]
    y = getattr(F, name)(*arguments, **keywords)
    inputs = [each for each in tensors if each.requires_grad]
    gradients = torch.autograd.grad(y, inputs, randn(*y.shape).to(y), allow_unused=True) if y.numel() else ()
    return [each.detach().cpu().double() for each in (y, *gradients, *tensors) if each is not None]


def outcome(*arguments):
    try:
        return results_of(*arguments)
    except (RuntimeError, ValueError) as error:
        return type(error)


def test_samples_and_errors(device, kernels, tmp_path):
    script, file = Path(__file__).with_name("opinfo_samples.py"), tmp_path / "cases.pt"
    subprocess.run([sys.executable, script, file], check=True)
    cases = torch.load(file)
    assert any(each["errors"] for each in cases.values())
    for name, each in cases.items():
        served = 0
        for case in (
            each["samples"][:: 1 if device == "cuda" else 3] + each["errors"]
        ):  # the interpreter is slow
            stock = outcome(name, case, device)
            kernels.clear()
            with faltung.enabled():
                ours = outcome(name, case, device)
            if isinstance(stock, type):
                assert ours is stock, (name, case)
                continue
            assert ("normalize" in kernels) == (case[0][0].numel() > 0), (name, case)
            served += "input_gradient" in kernels
            # Some samples normalise two or three values, which magnifies any rounding. Stock shows how much.
            for actual, theirs, exact in zip(
                ours, stock, results_of(name, case, "cpu", torch.float64), strict=True
            ):
                errors = (theirs - exact).nan_to_num().abs()
                slack = 2.0**-16 + 4 * (float(errors.max()) if errors.numel() else 0)
                torch.testing.assert_close(actual, exact, rtol=2.0**-16, atol=slack, equal_nan=True)
        assert served >= 2, name
