"""PyTorch's own samples, against float64."""

import importlib.util
import math
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from scatters.checks import check

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("expecttest"), reason="OpInfo needs expecttest")

KERNELS = {
    **{
        f"interpolate:{mode}": "interpolation_gradient"
        for mode in ("linear", "bilinear", "trilinear", "bicubic")
    },
    "_upsample_bilinear2d_aa": "interpolation_gradient",
    "pad:replicate": "replication_gradient",
    "pad:replicate_negative": "replication_gradient",
    "grid_sample": "scatter_input_gradient",
    "nll_loss": "merge_losses",
    "cross_entropy": "merge_losses",
    **{f"max_unpool{rank}d:grad": "copy_winners" for rank in (1, 2, 3)},
}


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    script, file = (
        Path(__file__).with_name("opinfo_samples.py"),
        tmp_path_factory.mktemp("opinfo") / "samples.pt",
    )
    subprocess.run([sys.executable, script, file, *KERNELS], check=True)
    return torch.load(file)


def is_reduced_map(arguments, keywords):
    """PyTorch's own kernels for the other losses repeat."""
    x, labels, *_ = arguments
    return x.dim() > 2 and not labels.is_floating_point() and keywords.get("reduction") != "none"


@pytest.mark.parametrize("name", KERNELS)
def test_samples(name, samples, device, kernels):
    function, kernel, cases = name.partition(":")[0], KERNELS[name], samples[name]
    function = getattr(F, function, None) or getattr(torch.ops.aten, function)
    if kernel == "merge_losses":
        cases = [case for case in cases if is_reduced_map(*case)]
    assert cases
    if device == "cpu":  # the interpreter is slow
        cases = [min(cases, key=lambda case: case[0][0].numel() or math.inf)]
    parts = slice(None) if kernel in ("merge_losses", "copy_winners") else slice(1, None)
    for case in cases:
        check(
            lambda arguments, keywords: function(*arguments, **keywords),
            case,
            device,
            kernels,
            kernel,
            parts=parts,
        )
