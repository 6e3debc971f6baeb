"""Seeded problems for the algorithms that are made of PyTorch operations."""

import random
from dataclasses import replace

import torch

from faltung.activations import ACTIVATIONS
from faltung.problem import ActivationStep, Epilogue, SumStep, TensorSpec
from support.problems import DEVICE, LAYOUTS, random_problem, spec


def seeded_problem(seed, kind, **fixed):
    """On a GPU each new bias gradient costs a compile, so only the first seeds have one there."""
    if DEVICE == "cuda" and kind == "wgrad":
        fixed["bias"] = seed == 0
    return random_problem(seed, kind, **fixed)


def problem_with_post_ops(seed, kind, dtype, **fixed):
    """For `forward` or `dgrad`. Integer operands also get zero points and any dtype of result."""
    rng = random.Random(f"post-ops {seed}")
    integer = not dtype.is_floating_point
    if integer:
        fixed["weight_dtype"] = rng.choice([torch.int8, torch.uint8])
        fixed["out_dtype"] = rng.choice([torch.int32, torch.int8, torch.uint8, torch.float32, torch.bfloat16])
    problem = random_problem(seed, kind, dtype=dtype, bias=False, **fixed)
    shape = problem.result.shape
    per_channel = TensorSpec(shape, (0, 1, *[0] * problem.rank), torch.float32)
    steps = [
        SumStep(spec(shape, dtype, rng.choice(LAYOUTS)), scaled=rng.random() < 0.5),
        SumStep(per_channel),
        ActivationStep(rng.choice(list(ACTIVATIONS)), 0.5),
    ]
    epilogue = Epilogue(
        bias=rng.choice([None, torch.int32, torch.float32] if integer else [None, dtype]),
        scale=rng.choice([None, "tensor", "channel"]),
        steps=tuple(rng.sample(steps, rng.randint(0, 2))),
    )
    if integer:
        epilogue = replace(
            epilogue,
            input_zero_point=rng.random() < 0.7,
            weight_zero_point=rng.choice([None, "tensor", "channel"]),
            output_zero_point=not problem.result.dtype.is_floating_point and rng.random() < 0.5,
        )
    return replace(problem, epilogue=epilogue)
