"""Build a plain convolution's plan once more through cuDNN's C interface, for native code to execute.

The front end keeps its own plans to itself. An engine and its knobs name one plan, as they do in the store.
The numbers are those of cudnn_graph.h.
"""

from __future__ import annotations

import ctypes
import functools
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from faltung.algorithms.base import Unsupported
from faltung.algorithms.cudnn.graph import is_channels_last, padding_after
from faltung.algorithms.cudnn.library import Lease
from faltung.algorithms.cudnn.plans import PlanName
from faltung.problem import ALIGNMENT, ROLES, Problem, dense_strides


class _Type(NamedTuple):
    number: int
    c_type: Any


_HANDLE, _DESCRIPTOR = _Type(0, ctypes.c_void_p), _Type(15, ctypes.c_void_p)
_INT64, _FLOAT = _Type(3, ctypes.c_int64), _Type(4, ctypes.c_float)
_DATA_TYPE, _MODE, _KNOB_TYPE = _Type(1, ctypes.c_int), _Type(7, ctypes.c_int), _Type(9, ctypes.c_int)
_DATA_TYPES = {torch.float32: 0, torch.float16: 2, torch.bfloat16: 9}
_CONVOLUTION, _ENGINE, _ENGINE_CONFIG, _PLAN, _KNOB, _GRAPH, _TENSOR = 1, 2, 3, 5, 7, 15, 17
# Each pass's kind of descriptor, and its attributes.
_OPERATIONS = {
    "forward": (10, {"alpha": 700, "beta": 701, "convolution": 702, "w": 703, "x": 704, "y": 705}),
    "dgrad": (12, {"alpha": 706, "beta": 707, "convolution": 708, "w": 709, "x": 710, "y": 711}),
    "wgrad": (11, {"alpha": 712, "beta": 713, "convolution": 714, "w": 715, "x": 716, "y": 717}),
}
_PLAN_WORKSPACE = 402
# In the order of `Cudnn` in launch/replay/steps.h.
_FUNCTIONS = (
    "cudnnGetStream",
    "cudnnBackendCreateDescriptor",
    "cudnnBackendSetAttribute",
    "cudnnBackendFinalize",
    "cudnnBackendExecute",
    "cudnnBackendDestroyDescriptor",
)


class DirectPlan(NamedTuple):
    """Its tensors have the uids 1, 2 and 3."""

    plan: int
    handle: int
    functions: list[Any]
    owners: tuple[object, ...]


@functools.cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL("libcudnn.so.9")  # the one that PyTorch has loaded


def _check(status: int) -> None:
    if status:
        raise Unsupported(f"cuDNN's C interface gave status {status}")


class _Descriptor:
    def __init__(self, kind: int, *attributes: tuple[int, _Type, Sequence[Any]]) -> None:
        cudnn, self.pointer = _library(), ctypes.c_void_p()
        _check(cudnn.cudnnBackendCreateDescriptor(kind, ctypes.byref(self.pointer)))
        # The attributes, which it may refer to, live until it is destroyed.
        destroy = weakref.finalize(self, _destroy, self.pointer, attributes)
        destroy.atexit = False
        for name, type_, values in attributes:
            items = [value.pointer for value in values] if type_ is _DESCRIPTOR else values
            array, count = (type_.c_type * len(items))(*items), ctypes.c_int64(len(items))
            _check(cudnn.cudnnBackendSetAttribute(self.pointer, name, type_.number, count, array))
        _check(cudnn.cudnnBackendFinalize(self.pointer))

    def number(self, name: int) -> int:
        value, found, one = ctypes.c_int64(), ctypes.c_int64(), ctypes.c_int64(1)
        results = ctypes.byref(found), ctypes.byref(value)
        _check(_library().cudnnBackendGetAttribute(self.pointer, name, _INT64.number, one, *results))
        return value.value


def _destroy(pointer: ctypes.c_void_p, _: object) -> None:
    _library().cudnnBackendDestroyDescriptor(pointer)


def _operation(problem: Problem) -> _Descriptor:
    """As `graph.operation_graph` describes it."""
    problem = problem.lifted(max(problem.rank, 2))
    parts = {
        "convolution": _Descriptor(
            _CONVOLUTION,
            (100, _DATA_TYPE, [_DATA_TYPES[torch.float32]]),  # of the sums
            (101, _MODE, [0 if problem.flip else 1]),
            (106, _INT64, [problem.rank]),
            (105, _INT64, problem.padding),
            (104, _INT64, padding_after(problem)),
            (102, _INT64, problem.dilation),
            (103, _INT64, problem.stride),
        )
    }
    for uid, role in enumerate(ROLES[problem.kind], 1):
        spec = problem.spec(role)
        parts[role] = _Descriptor(
            _TENSOR,
            (901, _DATA_TYPE, [_DATA_TYPES[spec.dtype]]),
            (902, _INT64, spec.shape),
            (903, _INT64, dense_strides(spec.shape, is_channels_last(problem))),
            (906, _INT64, [uid]),
            (900, _INT64, [ALIGNMENT]),
        )
    kind, names = _OPERATIONS[problem.kind]
    factors = (names["alpha"], _FLOAT, [1.0]), (names["beta"], _FLOAT, [0.0])
    return _Descriptor(kind, *((names[name], _DESCRIPTOR, [part]) for name, part in parts.items()), *factors)


def direct_plan(problem: Problem, name: PlanName, lease: Lease, workspace: int) -> DirectPlan:
    """For a floating-point problem without an epilogue, whose device is current."""
    graph = _Descriptor(_GRAPH, (801, _DESCRIPTOR, [_operation(problem)]), (800, _HANDLE, [lease.handle]))
    engine = _Descriptor(_ENGINE, (1300, _DESCRIPTOR, [graph]), (1301, _INT64, [name.engine]))
    knobs = [_Descriptor(_KNOB, (600, _KNOB_TYPE, [k]), (601, _INT64, [value])) for k, value in name.knobs]
    config = _Descriptor(_ENGINE_CONFIG, (300, _DESCRIPTOR, [engine]), (302, _DESCRIPTOR, knobs))
    plan = _Descriptor(_PLAN, (401, _DESCRIPTOR, [config]), (400, _HANDLE, [lease.handle]))
    if (needed := plan.number(_PLAN_WORKSPACE)) != workspace:
        raise Unsupported(f"{name} needs {needed} bytes here and {workspace} in the front end")
    functions = [ctypes.cast(getattr(_library(), each), ctypes.c_void_p).value for each in _FUNCTIONS]
    return DirectPlan(plan.pointer.value or 0, lease.handle, functions, (plan, lease))
