import warnings

import pytest
import torch

from faltung.calls import replay, table
from faltung.hooks import norms, switch
from faltung.norms import planning, verification
from support.launches import served_kernels

CUDNN_RESERVE = 16


def _cudnn_forward(x, weight, bias, running_mean, running_var, training, momentum, eps):
    y, *saved = norms._stock(
        "native_batch_norm", (x, weight, bias, running_mean, running_var, training, momentum, eps)
    )
    return y, *saved, torch.ones(CUDNN_RESERVE * training, dtype=torch.uint8)


def _cudnn_backward(x, dy, weight, running_mean, running_var, mean, rstd, eps, reserve):
    assert reserve.shape == (CUDNN_RESERVE,), "cuDNN got a reserve that is not its own"
    values = (dy, x, weight, running_mean, running_var, mean, rstd, True, eps, [True] * 3)
    return norms._stock("native_batch_norm_backward", values)


@pytest.fixture
def hooks(device, monkeypatch):
    """Call it to have the overrides on the CPU too, where there is no GPU, over a stand-in for cuDNN."""
    switch.remove_overrides()
    table.clear()
    with (
        torch.library._scoped_library("aten", "IMPL") as cudnn,
        torch.library._scoped_library("aten", "IMPL") as library,
    ):

        def register():
            if device == "cpu":
                with warnings.catch_warnings():
                    warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
                    cudnn.impl("cudnn_batch_norm", _cudnn_forward, "CPU")
                    cudnn.impl("cudnn_batch_norm_backward", _cudnn_backward, "CPU")
                    torch.library._impls -= cudnn._op_impls  # torch 2.11 allows one Python kernel a key
                    cudnn._op_impls.clear()
                    norms.register(library, "CPU")
                monkeypatch.setattr(norms, "register", lambda library: None)  # some keys are for all devices

        yield register
        for name in norms.OPERATORS:
            replay.replayer.uncover(f"aten::{name}")
    switch.remove_overrides()
    table.clear()


@pytest.fixture
def any_size(device, monkeypatch):
    """Even small norms use the kernels. The interpreter is spared the trials, which have their own tests."""
    monkeypatch.setattr(planning, "FEWEST_ELEMENTS", 0)
    if device == "cpu":
        monkeypatch.setattr(verification, "verdicts", {})
        monkeypatch.setattr(verification, "judge", lambda trial: verification.Verdict((), None))


@pytest.fixture
def kernels(hooks, any_size, monkeypatch):
    """Gives the names of the norms' kernels that served calls. Nothing is replayed, which would hide them."""
    names = served_kernels(monkeypatch, verification, lambda kernel: ".norms." in kernel.__module__)
    hooks()
    return names
