"""Put a recording, and the call that it stands for, in the terms of the C++ in `native/`."""

import ctypes
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from faltung.launch import cuda, driver, tensor_maps
from faltung.launch.arguments import TensorMap
from faltung.problem import ALIGNMENT, TensorSpec
from faltung.recording import NotReplayable, Placeholder, Tape

INPUTS = 3  # a tape's first slots


def connect_driver(module: ModuleType) -> None:
    current_stream = ctypes.CDLL("libtorch_cuda.so").aoti_torch_get_current_cuda_stream
    functions = (current_stream, cuda.library().cuLaunchKernel, cuda.library().cuTensorMapEncodeTiled)
    module.use_driver(*(ctypes.cast(function, ctypes.c_void_p).value for function in functions))


def key_of(
    module: ModuleType, settings: Sequence[int], inputs: Sequence[Tensor | None], arguments: Sequence[Any]
) -> list[int]:
    """Each list follows its length, so no two calls spell the same key."""
    key = list(settings)
    for t in inputs:
        if t is None:
            key.append(-1)
        else:
            dtype = module.DTYPES[str(t.dtype)]
            key += (t.dim(), *t.shape, *t.stride(), dtype, t.get_device(), t.data_ptr() % ALIGNMENT)
    for argument in arguments:
        key += (len(argument), *argument) if isinstance(argument, Sequence) else (argument,)
    return key


def _kernel(module: ModuleType, kernel: driver.Kernel) -> Any:
    tensors = []
    for position, parameter in enumerate(kernel.parameters):
        if isinstance(parameter, TensorMap):
            tensors.append((position, module.Encoding(*tensor_maps.encoding_of(parameter))))
        elif not isinstance(parameter, int):
            tensors.append((position, None))
    fixed = [parameter if isinstance(parameter, int) else 0 for parameter in kernel.parameters]
    return module.Kernel(kernel.function, kernel.grid, kernel.threads, kernel.shared_memory, fixed, tensors)


def program_of(module: ModuleType, tape: Tape, results: Sequence[Placeholder | None]) -> Any:
    """A tensor lives from its first step to its last, so a replay never holds more than the call did."""
    returned = [None if result is None else result.slot for result in results]
    uses = [(slot, number) for number, step in enumerate(tape.steps) for slot in step.slots if slot >= INPUTS]
    first_steps, last_steps = dict(reversed(uses)), dict(uses)
    if not first_steps.keys() >= set(returned) - {None}:
        raise NotReplayable("no step writes a result")
    steps = [
        module.Step(
            _kernel(module, action) if isinstance(action, driver.Kernel) else module.Callback(action),
            slots,
            [slot for slot, first in first_steps.items() if first == number],
            [slot for slot, last in last_steps.items() if last == number and slot not in returned],
        )
        for number, (action, slots) in enumerate(tape.steps)
    ]
    specs = []
    for slot, spec in enumerate(tape.specs):
        if slot not in returned:
            spec = TensorSpec.dense((spec.span * spec.dtype.itemsize,), torch.uint8)
        specs.append(module.Spec(spec.shape, spec.strides, module.DTYPES[str(spec.dtype)]))
    counters = list(map(ctypes.addressof, tape.counters))
    return module.Program(specs, steps, returned, counters, tape.counters)
