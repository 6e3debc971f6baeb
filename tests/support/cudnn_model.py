"""The real cuDNN on a described GPU, which lets it list and build plans where there is none.

A layer of C functions stands between it and Faltung. It invents the handles, hands cuDNN the description in
their place, and notes each execution instead of making it.
"""

import collections
import contextlib
import ctypes
import itertools
import json
import threading
from ctypes import CFUNCTYPE, POINTER, c_int, c_int64, c_size_t, c_void_p
from typing import NamedTuple

import pytest
import torch

from faltung import compat
from faltung.algorithms.cudnn import ALGORITHM, graph, handles, library, plans, runner
from faltung.algorithms.cudnn.constants import Attr, Kind, Type
from support.problems import GPUS, make_problem

H100 = {
    "deviceName": "NVIDIA H100 80GB HBM3",
    "deviceVer": 900,
    "driverVer": 13000,
    "cudaDeviceId": 0,
    "pciDeviceId": 0,
    "isTccDriver": 0,
    "supportCoopLaunch": 1,
    "multiProcessorCount": 132,
    "warpSize": 32,
    "maxCtasPerSM": 32,
    "maxThreadsPerBlock": 1024,
    "maxThreadsPerSM": 2048,
    "maxRegistersPerSM": 65536,
    "regsPerBlock": 65536,
    "maxSharedMemoryPerBlock": 49152,
    "maxSharedMemoryPerBlockOptin": 232448,
    "reservedSharedMemoryPerBlock": 1024,
    "totalGlobalMem": 80 * 2**30,
    "l2CacheSize": 50 * 2**20,
    "smClockRateKHz": 1980000,
    "memClockRateKHz": 2619000,
    "maxGridSize": [2**31 - 1, 65535, 65535],
    "maxBlockSize": [1024, 1024, 64],
}
NOT_SUPPORTED, EXECUTION_FAILED = 3000, 5000
DEVICEPROP_DESCRIPTOR, DEVICEPROP_JSON_REPRESENTATION, TYPE_CHAR = 38, 2702, 24
TAKES_DEVICEPROP = {Kind.ENGINEHEUR: 204, Kind.ENGINE: 1307}
FIRST_HANDLE = 2**40  # it doesn't survive being passed as a C int
SIGNATURES = {
    "cudnnCreate": (POINTER(c_void_p),),
    "cudnnGetStream": (c_void_p, POINTER(c_void_p)),
    "cudnnSetStream": (c_void_p, c_void_p),
    "cudnnBackendCreateDescriptor": (c_int, POINTER(c_void_p)),
    "cudnnBackendSetAttribute": (c_void_p, c_int, c_int, c_int64, c_void_p),
    "cudnnBackendGetAttribute": (c_void_p, c_int, c_int, c_int64, POINTER(c_int64), c_void_p),
    "cudnnBackendFinalize": (c_void_p,),
    "cudnnBackendExecute": (c_void_p, c_void_p, c_void_p),
    "cudnnBackendDestroyDescriptor": (c_void_p,),
}
_callbacks = []  # a descriptor may be collected after its test has ended


class Execution(NamedTuple):
    handle: int
    stream: int
    plan: int
    pointers: dict[int, int]  # by uid
    workspace: int


class Thread(threading.local):
    stream = 0


class Model:
    def __init__(self, real):
        self.real = real
        for name, arguments in SIGNATURES.items():
            getattr(real, name).argtypes = arguments
            _callbacks.append(CFUNCTYPE(c_int, *arguments)(getattr(self, f"_{name}")))
            setattr(self, name, _callbacks[-1])
        self.version = torch.backends.cudnn.version()
        self.cudnnGetVersion = CFUNCTYPE(c_size_t)(lambda: self.version)
        self.cudnnGetErrorString = real.cudnnGetErrorString
        self.cudnnGetLastErrorString = real.cudnnGetLastErrorString
        self.thread, self.capturing, self.bound_threads = Thread(), False, []
        self.streams, self.stream_changes = {}, 0  # by handle
        self.kinds, self.attributes = {}, {}  # of each live descriptor
        self.finalized = collections.Counter()  # by kind
        self.executions = []
        self.on_execute = self.on_finalize = lambda _: 0  # they return a status
        self.extra_notes = {}  # by attribute; None makes it unreadable
        self.gpu, text = c_void_p(), json.dumps(H100).encode()
        assert not real.cudnnBackendCreateDescriptor(DEVICEPROP_DESCRIPTOR, self.gpu)
        described = DEVICEPROP_JSON_REPRESENTATION, TYPE_CHAR, len(text), text
        assert not real.cudnnBackendSetAttribute(self.gpu, *described)
        assert not real.cudnnBackendFinalize(self.gpu)

    def _cudnnCreate(self, handle):
        handle[0] = FIRST_HANDLE + len(self.streams)
        self.streams[handle[0]] = 0
        return 0

    def _cudnnGetStream(self, handle, stream):
        stream[0] = self.streams[handle]
        return 0

    def _cudnnSetStream(self, handle, stream):
        self.streams[handle] = stream or 0
        self.stream_changes += 1
        return 0

    def _cudnnBackendCreateDescriptor(self, kind, descriptor):
        status = self.real.cudnnBackendCreateDescriptor(kind, descriptor)
        self.kinds[descriptor[0]], self.attributes[descriptor[0]] = kind, {}
        return status

    def _cudnnBackendDestroyDescriptor(self, descriptor):
        del self.kinds[descriptor], self.attributes[descriptor]
        return self.real.cudnnBackendDestroyDescriptor(descriptor)

    def _cudnnBackendSetAttribute(self, descriptor, name, type_, count, values):
        c_type = {Type.BOOLEAN: ctypes.c_bool, Type.FLOAT: ctypes.c_float, Type.DOUBLE: ctypes.c_double}.get(
            type_,
            c_int64 if type_ in (Type.HANDLE, Type.INT64, Type.VOID_PTR, Type.BACKEND_DESCRIPTOR) else c_int,
        )
        self.attributes[descriptor][name] = ctypes.cast(values, POINTER(c_type))[:count]
        if name == Attr.OPERATIONGRAPH_HANDLE:
            return 0
        return self.real.cudnnBackendSetAttribute(descriptor, name, type_, count, values)

    def _cudnnBackendGetAttribute(self, descriptor, name, type_, most, count, values):
        status = self.real.cudnnBackendGetAttribute(descriptor, name, type_, most, count, values)
        if name in self.extra_notes:
            if self.extra_notes[name] is None:
                return NOT_SUPPORTED
            ctypes.cast(values, POINTER(c_int))[count[0]] = self.extra_notes[name]
            count[0] += 1
        return status

    def _cudnnBackendFinalize(self, descriptor):
        kind = self.kinds[descriptor]
        self.finalized[kind] += 1
        if name := TAKES_DEVICEPROP.get(kind):
            gpu = ctypes.byref(self.gpu)
            self.real.cudnnBackendSetAttribute(descriptor, name, Type.BACKEND_DESCRIPTOR, 1, gpu)
        return self.on_finalize(kind) or self.real.cudnnBackendFinalize(descriptor)

    def _cudnnBackendExecute(self, handle, plan, pack):
        given = self.attributes[pack]
        uids, pointers = given[Attr.VARIANT_PACK_UNIQUE_IDS], given[Attr.VARIANT_PACK_DATA_POINTERS]
        by_uid, (workspace,) = dict(zip(uids, pointers, strict=True)), given[Attr.VARIANT_PACK_WORKSPACE]
        self.executions.append(execution := Execution(handle, self.streams[handle], plan, by_uid, workspace))
        return self.on_execute(execution)


def layer(kind="forward", size=(56, 56), kernel=3, **fields):
    defaults = {"batch": 32, "channels": 64, "filters": 64, "dtype": torch.bfloat16, "padding": kernel // 2}
    return make_problem(kind, size, kernel, **defaults | {"device": GPUS["sm_90"]} | fields)


def listed(problem, limit=None, count=None):
    return list(itertools.islice(ALGORITHM.candidates(problem, limit), count))


def forget():
    """Empty every cache of the package."""
    for module in (runner, plans, graph, library):
        for value in vars(module).values():
            if hasattr(value, "cache_clear"):
                value.cache_clear()


@contextlib.contextmanager
def modelled():
    """Tensors that runners allocate are on the CPU."""
    if torch.version.hip or not torch.backends.cudnn.is_available():
        pytest.skip("this PyTorch has no cuDNN")
    model = Model(library._shared_object())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(library, "_shared_object", lambda: model)
        patch.setattr(handles, "builders", {})
        patch.setattr(handles, "executors", {})
        patch.setattr(handles, "_thread", type(handles._thread)())
        patch.setitem(vars(compat), "current_stream", lambda _: model.thread.stream)
        patch.setitem(vars(compat), "empty_cuda", compat.empty_cpu)
        patch.setattr(torch.backends.cudnn, "version", lambda: model.version)
        patch.setattr(torch.cuda, "device", contextlib.nullcontext)
        patch.setattr(
            torch.cuda, "set_device", lambda _: model.bound_threads.append(threading.current_thread())
        )
        patch.setattr(torch.cuda, "is_current_stream_capturing", lambda: model.capturing)
        forget()
        try:
            yield model
        finally:
            forget()
