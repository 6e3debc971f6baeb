import os
import pickle
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from faltung.algorithms.implicit_gemm import ALGORITHM
from faltung.launch import compiler, driver, limits, worker
from faltung.launch.arguments import INT32_MAX, Const, Multiple, divisor, hinted
from faltung.launch.kernel import Launch
from support.compiling import recorded_launches
from support.problems import GPUS, make_problem

pytestmark = pytest.mark.host


@given(st.integers(1, INT32_MAX), st.integers(0, INT32_MAX))
def test_a_divisor_divides_exactly(value, index):
    _, magic, shift = divisor(value)
    assert -(2**31) <= magic < 0
    last_multiple = INT32_MAX // value * value
    for dividend in (index, INT32_MAX, last_multiple, last_multiple - 1):
        assert dividend * (magic % 2**32) >> shift == dividend // value


@pytest.mark.parametrize(
    ("value", "dtype", "expected"),
    [
        (1, torch.float16, Const(1)),
        (7, torch.float16, 7),
        (12, torch.float16, Multiple(12, 4)),
        (64, torch.float32, Multiple(64, 4)),
        (-64, torch.int8, Multiple(-64, 16)),
    ],
)
def test_hints_say_no_more_than_a_vector_needs(value, dtype, expected):
    assert hinted(value, dtype) == expected


def launch_of(details, gpu):
    problem = make_problem(
        "forward", (64,), 1, channels=512, filters=64, dtype=torch.float16, device=GPUS[gpu]
    )
    with recorded_launches() as launches:
        ALGORITHM.build(problem, ALGORITHM.candidate(problem, f"implicit_gemm:{details}"))
    return launches[0]


def test_a_kernel_that_needs_too_much_shared_memory_is_refused():
    with pytest.raises(compiler.CompileError, match="shared memory"):
        launch_of("64x64x256-w4-s5", "sm_80").binary()


def test_a_kernel_that_needs_too_much_tensor_memory_is_refused_and_not_listed():
    problem = make_problem(
        "forward", (224, 224), 3, batch=128, channels=3, filters=32, stride=2, padding=1, layout="first",
        tf32=True, device=GPUS["sm_100"],
    )  # fmt: skip
    too_large = ALGORITHM.candidate(problem, "implicit_gemm:128x128x16-w8-s2-band4-resident148-copy.x")
    with recorded_launches() as launches:
        ALGORITHM.build(problem, too_large)
    with pytest.raises(compiler.CompileError, match="tensor memory"):
        launches[0].binary()
    assert compiler.binary(launches[0].request).only_traps
    assert too_large not in ALGORITHM.candidates(problem, None)


@pytest.mark.parametrize(
    ("changes", "grid", "reason"),
    [
        ({"threads": 1024, "registers": 65}, (1, 1, 1), "registers"),
        ({"threads": 2048, "registers": 16}, (1, 1, 1), "threads"),
        ({"scratch": 128}, (1, 1, 1), "scratch"),
        ({"launches_plainly": False}, (1, 1, 1), "clusters"),
        ({"only_traps": True}, (1, 1, 1), "trap"),
        ({}, (2**31, 1, 1), "grid"),
        ({}, (1, 1, 2**16), "grid"),
        ({"parameters": (8, 4, 8, 8, 8)}, (1, 1, 1), "takes 5 parameters"),
        ({"parameters": (4, 4, 8, 8)}, (1, 1, 1), "4 bytes as parameter 0"),
        ({"parameters": (8, 128, 8, 8)}, (1, 1, 1), "128 bytes as parameter 1"),
    ],
)
def test_each_limit_is_checked(changes, grid, reason):
    binary = worker.Binary("kernel", b"", 384, 0, parameters=(8, 4, 8, 8), registers=168)
    assert limits.misfit(binary, GPUS["sm_90"], (INT32_MAX, 2**16 - 1, 1), ["Q", 5]) is None
    assert reason in limits.misfit(binary._replace(**changes), GPUS["sm_90"], grid, ["Q", 5])


def test_a_binary_lists_the_parameters_that_the_driver_is_given():
    launch = launch_of("16x16x16-w4-s1", "sm_90")
    binary = launch.binary()
    assert 16 <= binary.registers <= 255
    with mock.patch.object(driver, "_load"):
        assert len(launch._loaded().parameters) == len(binary.parameters)
    with_another = binary._replace(parameters=(*binary.parameters, 8))
    with (
        mock.patch.object(compiler, "binary", return_value=with_another),
        pytest.raises(compiler.CompileError, match="parameters"),
    ):
        launch.binary()


def test_a_change_to_the_llvm_patch_changes_the_cache_key(tmp_path):
    source = Path(worker.__file__).read_text()
    (tmp_path / "changed_worker.py").write_text(source.replace('"sm_80"', '"sm_86"'))
    script = """
import pickle, sys, triton, changed_worker
from faltung.launch import worker
triton.compile = lambda source, *_: print(source.hash())
request = pickle.load(sys.stdin.buffer)
for each in (worker, worker, changed_worker):
    each._compile(request)
"""
    path = os.pathsep.join([str(tmp_path), *sys.path])
    first, again, changed = subprocess.check_output(
        [sys.executable, "-c", script],
        input=pickle.dumps(launch_of("16x16x16-w4-s1", "sm_90").request),
        env={**os.environ, "TRITON_INTERPRET": "0", "PYTHONPATH": path},
    ).split()
    assert first == again != changed


def test_a_compile_error_names_its_kernel_and_leaves_the_pool_working():
    request = launch_of("16x16x16-w4-s1", "sm_90").request
    with pytest.raises(compiler.CompileError, match=r"missing.*AttributeError"):
        compiler.binary(request._replace(kernel="missing"))
    assert compiler.binary(request).name == "convolve"


def test_a_compiler_that_fails_at_start_up_gives_its_own_message(tmp_path, monkeypatch):
    request = launch_of("16x16x16-w4-s1", "sm_90").request
    compiler.wait_for_all()
    (tmp_path / "triton.py").write_text("raise ImportError('libtriton was built for another Python')")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(compiler.CompileError, match="libtriton was built for another Python"):
        compiler._Pool().submit(request, urgent=True).result()


def test_a_launch_names_the_arguments_that_its_kernel_lacks():
    from faltung.kernels.implicit_gemm.wgrad import sum_splits

    with pytest.raises(TypeError, match="surplus"):
        Launch(sum_splits, (1,), GPUS["sm_90"], {"surplus": 1})


def test_a_kernels_cache_key_does_not_depend_on_what_was_compiled_before():
    script = """
import sys
from pathlib import Path
from unittest import mock
from faltung.kernels.implicit_gemm.convolve import convolve
from faltung.kernels.shared.finish_pass import copy_tiles
from faltung.launch import worker
worker._make_cache_keys_repeatable()
kernels = [copy_tiles, convolve]
print(sorted(kernel.cache_key for kernel in kernels[:: int(sys.argv[1])]))
"""
    environment = {**os.environ, "TRITON_INTERPRET": "0", "PYTHONPATH": os.pathsep.join(sys.path)}
    forwards, backwards = (
        subprocess.check_output([sys.executable, "-c", script, step], env=environment) for step in ("1", "-1")
    )
    assert forwards == backwards


def test_a_failed_compilation_keeps_no_caller_alive():
    request = launch_of("16x16x16-w4-s1", "sm_90").request._replace(kernel="absent")
    with pytest.raises(compiler.CompileError, match="absent"):
        compiler.binary(request)
    assert compiler.start(request).exception().__traceback__ is None
