"""Print each built-in layer's candidate ids, and a digest of what the first ones compile. It needs no GPU.

A change that only moves code leaves the output as it was.
"""

import contextlib
import hashlib
import itertools
from unittest import mock

import torch

from faltung import algorithms, workloads
from faltung.algorithms.base import Unsupported
from faltung.calls.problems import layer_problems
from faltung.launch import compiler
from faltung.problem import Device, Problem, TensorSpec

H100 = Device("cuda", 0, "H100", (9, 0), 132, 232448)
FORMATS = ((torch.bfloat16, True), (torch.bfloat16, False), (torch.float32, False))
BUILT = 3  # of each algorithm's candidates


def problems_of(layer: workloads.Layer, dtype: torch.dtype, channels_last: bool) -> list[Problem]:
    names = ("bias", "stride", "padding", "dilation", "groups", "transposed", "output_padding")
    x, w = (
        TensorSpec.dense(shape, dtype, channels_last) for shape in (layer.input_shape, layer.weight_shape)
    )
    return list(
        layer_problems(x, w, H100, tf32=True, **{name: getattr(layer, name) for name in names}).values()
    )


def fingerprint(name: str, problem: Problem) -> str:
    algorithm, requests = algorithms.get(name), []
    candidates = list(algorithm.candidates(problem, None))
    with mock.patch.object(compiler, "start", requests.append):
        for candidate in candidates[:BUILT]:
            algorithm.build(problem, candidate)
    digest = hashlib.sha256(repr([request._replace(module="") for request in requests]).encode())
    return " ".join([digest.hexdigest()[:12], *(candidate.id for candidate in candidates)])


def main() -> None:
    for layer, format_ in zip(workloads.load("models"), itertools.cycle(FORMATS)):
        for problem in problems_of(layer, *format_):
            for name in ("implicit_gemm", "sliding", "halo", "depthwise"):
                with contextlib.suppress(Unsupported):
                    print(layer.model, layer.name, problem.layer_pass, fingerprint(name, problem))


if __name__ == "__main__":
    main()
