"""Run Gluon kernels in Triton's interpreter, which lacks them, on a model of Hopper's units.

Layouts mean nothing here. A program's groups of warps are threads that take turns, in an order drawn at
random, and copies land either at once or as late as they may. Barriers count as the device's do, so a wrong
protocol gives a wrong result or a reported deadlock.
"""

import functools
import importlib
import math
import random
import sys
import threading
import types
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy
import torch
import triton
import triton.language as tl
from triton.runtime.interpreter import TensorHandle

from faltung.launch.arguments import TensorMap
from faltung.launch.kernel import Launch
from support import reference

_rng = random.Random(0)
_DTYPES = {torch.float16: tl.float16, torch.bfloat16: tl.bfloat16, torch.float32: tl.float32}


def _int(value):
    return (
        int(value.handle.data.item()) if isinstance(value, tl.tensor) else int(getattr(value, "value", value))
    )


def _ints(values):
    return [_int(value) for value in values]


def _tensor(data):
    """Values are kept as float32 throughout, which holds every operand exactly."""
    return tl.tensor(TensorHandle(numpy.array(data), tl.float32), tl.block_type(tl.float32, list(data.shape)))


class Shared:
    def __init__(self, data, dtype):
        self.data, self.dtype = data, dtype

    def index(self, index):
        assert 0 <= _int(index) < len(self.data)
        return Shared(self.data[_int(index)], self.dtype)

    def reshape(self, shape):
        return Shared(self.data.reshape(_ints(shape)), self.dtype)

    def _reinterpret(self, dtype, shape, layout):
        return self.reshape(shape)

    def slice(self, start, length):
        return Shared(self.data[_int(start) :][: _int(length)], self.dtype)

    def permute(self, order):
        return Shared(self.data.transpose(_ints(order)), self.dtype)

    def load(self, layout):
        return _tensor(self.data)

    def store(self, value):
        self.data[...] = value.to(tl.float32).handle.data


class Barrier:
    def init(self, count):
        self.count = self.pending = _int(count)
        self.phase = self.bytes = 0
        self.copies = []

    def change(self, arrivals=0, nbytes=0):
        self.pending -= arrivals
        self.bytes += _int(nbytes)
        assert self.pending >= 0
        if not self.pending and not self.bytes:
            self.phase, self.pending = self.phase ^ 1, self.count

    def has_passed(self, phase):
        while self.copies and not self.pending:
            self.copies.pop()()
        return self.phase != _int(phase)


class Descriptor:
    def __init__(self, tensor, description):
        self.values = tensor.detach().as_strided(description.shape, description.strides).float().numpy()
        if description.tf32:
            self.values = reference.rounded_to_tf32(torch.from_numpy(self.values)).numpy()
        self.dtype, self.layout, box = _DTYPES[tensor.dtype], None, list(description.box)
        self.block_type = types.SimpleNamespace(shape=box, nbytes=math.prod(box) * tensor.dtype.itemsize)
        self.itemsize, self.steps, self.sides = tensor.dtype.itemsize, description.steps, description.sides
        assert box[-1] == self.sides[-1]


def _copy(source, start, barrier, buffer, pred=True):
    start = _ints(start)
    assert start[-1] * source.itemsize % 16 == 0
    if not _int(pred):
        return

    def land():
        axes = zip(start, source.sides, source.steps, strict=True)
        wanted = [at + step * numpy.arange(side) for at, side, step in axes]
        inside = [(each >= 0) & (each < size) for each, size in zip(wanted, source.values.shape, strict=True)]
        box = numpy.zeros(source.sides, numpy.float32)
        box[numpy.ix_(*inside)] = source.values[numpy.ix_(*map(numpy.compress, inside, wanted))]
        buffer.data[...] = box.reshape(buffer.data.shape)
        barrier.change(nbytes=-source.block_type.nbytes)

    buffer.data[...] = numpy.nan
    if _rng.random() < 0.5:
        land()
    else:
        barrier.copies.append(land)


class Warps:
    """One group runs at a time, until it waits."""

    def __init__(self, count):
        self._turn = threading.Condition()
        self._waiting, self._count, self._running, self._failed = {}, count, None, False

    def run(self, function, arguments):
        try:
            self.wait_until(lambda: True)
            function(*arguments)
        except BaseException:
            self._failed = True
            raise
        finally:
            with self._turn:
                self._count -= 1
                self._pass_turn()

    def wait_until(self, is_ready):
        me = threading.get_ident()
        with self._turn:
            self._waiting[me] = is_ready
            self._pass_turn()
            self._turn.wait_for(lambda: self._failed or self._running == me)
            del self._waiting[me]
            assert not self._failed, "a deadlock, or other warps failed"

    def _pass_turn(self):
        self._running = None
        if self._waiting and len(self._waiting) == self._count:
            ready = [group for group, is_ready in self._waiting.items() if is_ready()]
            self._running = _rng.choice(ready) if ready else None
            self._failed |= not ready
        self._turn.notify_all()


def _warp_specialize(groups, *_):
    _language.warps = warps = Warps(len(groups))
    with ThreadPoolExecutor(len(groups)) as pool:
        futures = [pool.submit(warps.run, *group) for group in groups]
    errors = [future.exception() for future in futures if future.exception()]
    if errors:
        raise min(errors, key=lambda error: "deadlock" in str(error))


def _allocate(dtype, shape, layout):
    if dtype == tl.int64:
        barriers = [Barrier() for _ in range(_int(shape[0]))]
        return types.SimpleNamespace(index=lambda index: barriers[_int(index)])
    return Shared(numpy.full(_ints(shape), numpy.nan, numpy.float32), dtype)


def _mma(left, right, sums, is_async):
    """Tensor cores cut float32 to TF32, which holds the 16-bit types exactly."""
    left, right = (
        (data.view(numpy.int32) & -0x2000).view(numpy.float32) for data in (left.handle.data, right.data)
    )
    return _tensor(left @ right + sums.handle.data)


class _Language(types.SimpleNamespace):
    def __getattr__(self, name):
        return (lambda *_: None) if name.endswith("Layout") else getattr(tl, name)


_language = _Language(
    allocate_shared_memory=_allocate,
    arange=lambda start, end, layout: tl.arange(start, end),
    convert_layout=lambda value, layout, assert_trivial=False: value,
    static_range=lambda *bounds: map(tl.constexpr, range(*bounds)),
    warp_specialize=_warp_specialize,
    zeros=lambda shape, dtype, layout: tl.full(shape, 0, dtype),
)
_hopper = types.SimpleNamespace(
    fence_async_shared=lambda: None,
    mbarrier=types.SimpleNamespace(
        MBarrierLayout=lambda: None,
        arrive=lambda barrier: barrier.change(arrivals=1),
        expect=lambda barrier, nbytes, pred=True: _int(pred) and barrier.change(1, nbytes),
        init=Barrier.init,
        wait=lambda barrier, phase: _language.warps.wait_until(lambda: barrier.has_passed(phase)),
    ),
    tma=types.SimpleNamespace(async_copy_global_to_shared=_copy),
    warpgroup_mma=_mma,
    warpgroup_mma_wait=lambda _, deps: deps,
)


def _jit(function):
    function.__globals__.setdefault("tl", tl)  # the interpreter looks for it there
    function.__globals__["range"] = lambda *bounds: (tl.full((), i, tl.int32) for i in range(*bounds))
    return triton.jit(function)


@functools.cache
def _twin_of(module):
    """A second import of a kernel's module, on the model."""
    gluon = types.SimpleNamespace(jit=_jit, constexpr_function=lambda _: lambda *_: None, language=_language)
    modules = {
        "triton.experimental": types.SimpleNamespace(gluon=gluon),
        "triton.experimental.gluon": gluon,
        "triton.experimental.gluon.language.nvidia": types.SimpleNamespace(hopper=_hopper),
        "triton.experimental.gluon.language.nvidia.hopper": _hopper,
    }
    with mock.patch.dict(sys.modules, modules), mock.patch.dict(vars(sys.modules["faltung.kernels.sliding"])):
        for name in (module, "faltung.kernels.sliding.walk"):
            del sys.modules[name]
        return importlib.import_module(module)


def _yielding(method):
    return lambda constant, other: NotImplemented if isinstance(other, tl.tensor) else method(constant, other)


# The compiler lets a tensor decide when it meets a constant. The interpreter would not.
_YIELDING = {
    name: _yielding(getattr(tl.constexpr, name)) for name in ("__add__", "__sub__", "__mul__", "__lt__")
}


class _Modelled(Launch):
    """A launch that hands the kernel's twin a `Descriptor` for each `TensorMap`."""

    def __init__(self, kernel, grid, device, arguments, **options):
        self._parts = getattr(_twin_of(kernel.fn.__module__), kernel.fn.__name__), grid, device
        self._given = arguments

    def __call__(self, *values):
        maps = {name: value for name, value in self._given.items() if isinstance(value, TensorMap)}
        mapped = dict(zip(maps, map(Descriptor, values, maps.values()), strict=False))
        with mock.patch.multiple(tl.constexpr, **_YIELDING):
            Launch(*self._parts, self._given | mapped)(*values[len(maps) :])


def modelled(host_module):
    """Inside, a module's launches run on the model. Their kernels must take their tensor maps first."""
    return mock.patch.object(host_module, "Launch", _Modelled)
