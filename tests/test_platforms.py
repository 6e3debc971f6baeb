"""Stand-ins for machines that the tests don't run on."""

import os
import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from faltung import devices
from faltung.algorithms.base import Unsupported
from faltung.algorithms.cudnn import library
from faltung.bench.checking import peak_workspace
from faltung.policy import Policy
from faltung.selection.failures import is_out_of_memory
from faltung.selection.listing import Listing
from faltung.selection.measure.trial import free_memory
from faltung.selection.store.environment import environment_of
from support import cudnn_model
from support.problems import GPUS, make_problem

pytestmark = pytest.mark.host

WINDOWS = """
import os, sys, torch
for name in ("fork", "register_at_fork", "getuid", "setsid", "sched_getaffinity", "RTLD_NOLOAD"):
    delattr(os, name)
sys.modules.update(triton=None, fcntl=None, resource=None, pwd=None)
import faltung
x, w = (torch.randn(shape, requires_grad=True) for shape in ((2, 4, 9), (4, 4, 3)))
step = lambda: torch.autograd.grad(torch.conv1d(x, w).square().sum(), (x, w))
expected = step()
faltung.enable(force="gemm")
torch.testing.assert_close(step(), expected, rtol=1e-4, atol=1e-3)
print(faltung.stats().calls, [name for name in ("torch._inductor", "torch._dynamo") if name in sys.modules])
"""


def test_windows_needs_no_fork_and_enable_imports_no_compiler():
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    result = subprocess.run([sys.executable, "-c", WINDOWS], capture_output=True, text=True, env=environment)
    assert (result.stdout, result.stderr) == ("3 []\n", "")


def test_rocm_gets_what_pytorchs_own_operations_can_do(monkeypatch):
    def no_cudnn():
        raise OSError("libcudnn.so.9: cannot open shared object file")

    gpu = SimpleNamespace(name="AMD Instinct MI300X", major=9, minor=4, multi_processor_count=304)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: gpu)
    monkeypatch.setattr(torch.version, "hip", "7.0")
    monkeypatch.setattr(devices, "_describe_gpu", devices._describe_gpu.__wrapped__)
    monkeypatch.setattr(library, "_shared_object", no_cudnn)
    monkeypatch.setattr(library, "_library_or_reason", library._library_or_reason.__wrapped__)
    problem = make_problem(
        "forward", (64, 64), 3, channels=32, filters=32, dtype=torch.bfloat16, device="cuda:0"
    )
    for policy, first in ((Policy(), "torch"), (Policy(deterministic=True), "gemm")):
        listing = Listing(problem, policy)
        assert next(listing.eligible()).algorithm == first
        assert {each.algorithm for each in listing.short_list()} <= {"torch", "gemm", "fft", "winograd"}
        assert {"sliding", "implicit_gemm", "cudnn"} <= listing.unsupported


@pytest.fixture
def an_old_gpu(monkeypatch):
    """PyTorch's own check runs again, and finds a GPU that its cuDNN has dropped beside a new one."""
    if (torch.backends.cudnn.version() or 0) < 91100:
        pytest.skip("this PyTorch has no cuDNN that drops old GPUs")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "get_device_capability", [(9, 0), (6, 1)].__getitem__)
    return lambda: vars(torch.backends.cudnn.m).update(__cudnn_version=None)


def test_an_older_gpu_costs_only_itself_its_cudnn(an_old_gpu, monkeypatch):
    version = torch.backends.cudnn.version
    expected = str(version())
    an_old_gpu()
    with pytest.raises(RuntimeError, match=r"SM < 7\.5"):
        version()
    an_old_gpu()
    assert environment_of(GPUS["sm_90"])["cudnn"] == expected
    with cudnn_model.modelled(), monkeypatch.context() as patch:
        patch.setattr(torch.backends.cudnn, "version", version)
        an_old_gpu()
        assert cudnn_model.listed(cudnn_model.layer(), count=1)[0].algorithm == "cudnn"
        with pytest.raises(Unsupported, match=r"7\.5 or later"):
            cudnn_model.listed(cudnn_model.layer(device=replace(GPUS["sm_90"], index=1, capability=(6, 1))))


def test_a_pluggable_allocator_needs_no_statistics(monkeypatch):
    def unsupported(*_, **__):
        raise RuntimeError("CUDAPluggableAllocator does not yet support getDeviceStats.")

    monkeypatch.setattr(torch.cuda.memory, "memory_stats_as_nested_dict", unsupported)
    monkeypatch.setattr(torch.cuda, "get_allocator_backend", lambda: "pluggable")
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (2**30, 2**31))
    problem = make_problem("forward", (8,), 3, device=GPUS["sm_90"])
    with pytest.raises(RuntimeError, match="getDeviceStats"):
        torch.cuda.memory_reserved(0)
    assert free_memory(problem.device) == 2**30
    assert peak_workspace(lambda: torch.ones(1), problem) is None
    assert is_out_of_memory(RuntimeError("std::bad_alloc: out_of_memory: RMM failure"))
