import os
import subprocess
import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from faltung.algorithms.implicit_gemm import ALGORITHM
from faltung.launch import compiler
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


def test_a_compile_error_names_its_kernel_and_leaves_the_pool_working():
    request = launch_of("16x16x16-w4-s1", "sm_90").request
    with pytest.raises(compiler.CompileError, match=r"missing.*AttributeError"):
        compiler.binary(request._replace(kernel="missing"))
    assert compiler.binary(request).name == "convolve"


def test_a_launch_names_the_arguments_that_its_kernel_lacks():
    from faltung.kernels.implicit_gemm.wgrad import sum_splits

    with pytest.raises(TypeError, match="surplus"):
        Launch(sum_splits, (1,), GPUS["sm_90"], {"surplus": 1})


def test_a_kernels_cache_key_does_not_depend_on_what_was_compiled_before():
    script = """
import sys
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
