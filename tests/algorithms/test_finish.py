from dataclasses import replace

import pytest
import torch

from faltung.algorithms.base import Candidate
from faltung.algorithms.shared.finish import finish_attributes, finish_workspace, raw_problem
from faltung.algorithms.shared.finish_pass import KernelPass, TorchPass
from faltung.problem import ActivationStep, Epilogue, SumStep
from support import reference
from support.compiling import recorded_launches
from support.harness import assert_right, place, random_call
from support.problems import GPUS, make_problem, spec

BF16, F16, F32, I8, I32 = torch.bfloat16, torch.float16, torch.float32, torch.int8, torch.int32


def post_ops(problem, sum_layout, *names, **fields):
    added = SumStep(spec(problem.y.shape, F16, sum_layout), scaled=True)
    steps = (added, *(ActivationStep(name, 0.5) for name in names))
    return replace(problem, epilogue=Epilogue(F32, "channel", steps, **fields))


def layer(size, filters, layout, **fields):
    return make_problem("forward", size, 1, filters=filters, layout=layout, **fields)


PROBLEMS = {
    "whole vectors": layer((9, 5), 72, "last", dtype=BF16, bias=True),
    "45 channels": layer((7, 7), 45, "last", dtype=F16, bias=True),
    "one channel": layer((2500,), 1, "last", bias=True),
    "odd planes": post_ops(layer((7, 7), 45, "first", dtype=F16), "first", "relu"),
    "even planes": post_ops(layer((4, 4, 4), 37, "first"), "first", "leaky_relu", "gelu", "elu"),
    "sum in another layout": post_ops(layer((4, 6), 5, "first"), "last", "tanh", "clipped_relu"),
    "view": post_ops(layer((3, 4, 5), 3, "view"), "view", "silu", "sigmoid"),
    "wider result": layer((6, 6), 8, "last", dtype=F16, out_dtype=F32),
    "int8 result": post_ops(layer((6, 6), 16, "last", dtype=I8), "last", "relu", output_zero_point=True),
    "exact int32": layer((6, 6), 3, "first", dtype=I8, out_dtype=I32, epilogue=Epilogue(bias=I32)),
    "several slices": post_ops(layer((150, 150), 3, "first"), "first"),
}


@pytest.mark.parametrize("kind", [KernelPass, TorchPass])
@pytest.mark.parametrize("name", PROBLEMS)
def test_the_pass_applies_the_epilogue_and_writes_nothing_else(name, kind, device):
    problem = PROBLEMS[name]
    first, second, extras = random_call(problem)
    raw_spec = raw_problem(problem).result
    result, buffer = place(problem.result, device, 77)
    raw = result if raw_spec == problem.result else place(raw_spec, device, 77)[0]
    raw.copy_(reference.convolve(problem, first, second))
    kind(raw_spec, problem.result, problem.epilogue, problem.device)(raw, result, extras)
    assert_right(problem, Candidate("finish", 0, finish_attributes(problem)), first, second, extras, result)
    result.fill_(77)
    assert (buffer == 77).all()


def test_a_raw_problem_keeps_only_the_operands_zero_points():
    epilogue = Epilogue(F32, "tensor", input_zero_point=True, output_zero_point=True)
    raw = raw_problem(layer((6, 6), 16, "last", dtype=I8, epilogue=epilogue))
    assert raw.epilogue == Epilogue(input_zero_point=True)
    assert raw.y.dtype == I32 and raw.y.is_channels_last


def test_a_gpu_needs_workspace_only_for_sums_of_another_dtype():
    in_place, narrowed = (replace(PROBLEMS[n], device=GPUS["sm_90"]) for n in ("odd planes", "int8 result"))
    assert finish_workspace(in_place) == 0
    assert finish_workspace(narrowed) == 4 * narrowed.y.numel


@pytest.mark.host
@pytest.mark.parametrize(
    ("gpu", "name"), [("sm_80", "whole vectors"), ("sm_90", "odd planes"), ("sm_100", "int8 result")]
)
def test_the_pass_compiles(gpu, name):
    problem = PROBLEMS[name]
    with recorded_launches() as launches:
        KernelPass(raw_problem(problem).result, problem.result, problem.epilogue, GPUS[gpu])
    assert [bool(launch.binary().cubin) for launch in launches] == [True]
