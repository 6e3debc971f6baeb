"""Record a call as a program, in the terms of the C++ in `native/`."""

import contextlib
import ctypes
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from faltung import compat, recording
from faltung.calls.call import Call
from faltung.launch import driver, tensor_maps
from faltung.launch.arguments import TensorMap
from faltung.problem import TensorSpec
from faltung.recording import CudnnExecution, Meter, Placeholder, Step


class Program(NamedTuple):
    inputs: int  # how many tensors a call brings. They have the first slots.
    specs: list[TensorSpec]  # of the other slots
    scalars: int  # how many numbers it brings
    constants: list[float]  # the other numbers
    steps: list[Step]
    results: list[int]
    is_single: bool  # it returns a tensor rather than a sequence
    meters: list[int]
    context: int  # CUDA's, for a thread that has none
    owners: list[object]

    @property
    def holds_cudnn_plan(self) -> bool:
        return any(type(step.action) is CudnnExecution for step in self.steps)


def program_of(call: Call, run: Callable[[Any], Any], meter: Meter) -> Program:
    first = call.arguments[0]
    index = first.get_device()
    switches = first.is_cuda and index != compat.current_device()
    device = torch.cuda.device(index) if switches else contextlib.nullcontext()
    with device, recording.Tape("CUDA" if first.is_cuda else "CPU") as tape:
        arguments = call.placeholders(tape)
        inputs, scalars = len(tape.specs), len(tape.numbers)
        results = run(arguments)
    is_single, meters = isinstance(results, Placeholder), [meter, *tape.meters]
    return Program(
        inputs,
        tape.specs[inputs:],
        scalars,
        tape.numbers[scalars:],
        list(map(_with_encoded_maps, tape.steps)),
        list(map(tape.slot_of, [results] if is_single else results)),
        is_single,
        list(map(ctypes.addressof, meters)),
        driver.primary_context(index) if first.is_cuda else 0,
        [*meters, *(action.owner for action, _ in tape.steps if type(action) is CudnnExecution)],
    )


def _with_encoded_maps(step: Step) -> Step:
    kernel = step.action
    if type(kernel) is not driver.Kernel or not kernel.may_have_maps:
        return step
    parameters = tuple(tensor_maps.encoding_of(p) if type(p) is TensorMap else p for p in kernel.parameters)
    return step._replace(action=kernel._replace(parameters=parameters))  # type: ignore[arg-type]
