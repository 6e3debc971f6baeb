"""Run Gluon kernels in Triton's interpreter, which lacks them, on a model of Hopper's units.

Layouts of registers mean nothing here, but shared memory has addresses and swizzles. A program's groups of
warps are threads that take turns, in an order drawn at random, and copies land either at once or as late as
they may. Barriers count as the device's do, so a wrong protocol gives a wrong result or a reported deadlock.
"""

import contextlib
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


def _swizzled(addresses, width, itemsize):
    """In elements. Within rows of `width` bytes, higher bits of an address reorder the 16-byte vectors."""
    return addresses ^ ((addresses * itemsize >> 7) % max(width // 16, 1) * 16 // itemsize)


class Shared:
    """A view of a buffer, by each element's place before the swizzle."""

    def __init__(self, memory, places, dtype, width):
        self.memory, self.places, self.dtype, self.width = memory, places, dtype, _int(width)
        self.itemsize = dtype.primitive_bitwidth // 8

    @classmethod
    def laid_out(cls, memory, dtype, shape, width):
        """A matrix whose rows are longer than the swizzle's lies in blocks of columns."""
        *outer, rows, length = shape = _ints(shape)
        row = _int(width) * 8 // dtype.primitive_bitwidth
        places = numpy.arange(memory.size).reshape(*outer, length // row, rows, row).swapaxes(-2, -3)
        return cls(memory, places.reshape(shape), dtype, width)

    def _view(self, places):
        return Shared(self.memory, places, self.dtype, self.width)

    @property
    def data(self):
        return self.memory[_swizzled(self.places, self.width, self.itemsize)]

    def index(self, index):
        assert 0 <= _int(index) < len(self.places)
        return self._view(self.places[_int(index)])

    def reshape(self, shape):
        return self._view(self.places.reshape(_ints(shape)))

    def _reinterpret(self, dtype, shape, layout):
        return Shared.laid_out(self.memory, dtype, shape, layout)

    def slice(self, start, length):
        return self._view(self.places[_int(start) :][: _int(length)])

    def permute(self, order):
        return self._view(self.places.transpose(_ints(order)))

    def load(self, layout):
        return _tensor(self.data)

    def store(self, value):
        self.memory[_swizzled(self.places, self.width, self.itemsize)] = value.to(tl.float32).handle.data


def _load_words(addresses):
    buffer = _language.largest
    assert not (addresses % 4).any() and addresses.min() >= 0
    values = buffer.memory[addresses[..., None] // buffer.itemsize + numpy.arange(4 // buffer.itemsize)]
    dtype = next(dtype for dtype, twin in _DTYPES.items() if twin == buffer.dtype)
    return torch.from_numpy(values).to(dtype).view(torch.int32).numpy()[..., 0]


def _permute_bytes(low, high, selector):
    both = low.astype(numpy.uint32) | high.astype(numpy.uint64) << 32
    picked = ((both >> (8 * (selector >> 4 * i & 7)).astype(numpy.uint64) & 255) << 8 * i for i in range(4))
    return sum(picked).astype(numpy.uint32).view(numpy.int32)


_INSTRUCTIONS = {
    "global_smem": lambda offset: offset,
    "ld.shared.b32": _load_words,
    "prmt.b32": _permute_bytes,
}


def _assembly(code, constraints, operands, dtype, is_pure, pack):
    (instruction,) = (
        function for name, function in _INSTRUCTIONS.items() if name in getattr(code, "value", code)
    )
    values = (
        each.handle.data if isinstance(each, tl.tensor) else numpy.int32([_int(each)]) for each in operands
    )
    data = instruction(*numpy.broadcast_arrays(*values))
    kind = tl.block_type(dtype, list(data.shape)) if data.ndim > 1 else dtype
    return tl.tensor(TensorHandle(numpy.array(data), dtype), kind)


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
        box, self.itemsize = list(description.box), tensor.dtype.itemsize
        self.dtype, self.layout = _DTYPES[tensor.dtype], box[-1] * self.itemsize
        self.block_type = types.SimpleNamespace(shape=box, nbytes=math.prod(box) * self.itemsize)
        self.steps, self.sides = description.steps, description.sides
        self.width = self.sides[-1] * self.itemsize * description.swizzled
        assert self.width in (0, 32, 64, 128) and self.sides[-1] * self.itemsize % 16 == 0
        assert all(side * step <= 256 for side, step in zip(self.sides, self.steps, strict=True))


def _copy(source, start, barrier, buffer, pred=True):
    start, first = _ints(start), buffer.places.flat[0]
    assert start[-1] * source.itemsize % 16 == 0 and first * source.itemsize % max(128, 8 * source.width) == 0
    if not _int(pred):
        return
    places = _swizzled(first + numpy.arange(math.prod(source.sides)), source.width, source.itemsize)

    def land():
        axes = zip(start, source.sides, source.steps, strict=True)
        wanted = [at + step * numpy.arange(side) for at, side, step in axes]
        inside = [(each >= 0) & (each < size) for each, size in zip(wanted, source.values.shape, strict=True)]
        box = numpy.zeros(source.sides, numpy.float32)
        box[numpy.ix_(*inside)] = source.values[numpy.ix_(*map(numpy.compress, inside, wanted))]
        buffer.memory[places] = box.ravel()
        barrier.change(nbytes=-box.size * source.itemsize)

    buffer.memory[places] = numpy.nan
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
    memory = numpy.full(math.prod(_ints(shape)), numpy.nan, numpy.float32)
    _language.largest = Shared.laid_out(memory, dtype, shape, layout)  # those who use addresses have just one
    return _language.largest


def _mma(left, right, sums, is_async):
    """Tensor cores cut float32 to TF32, which holds the 16-bit types exactly."""
    left, right = (
        (data.view(numpy.int32) & -0x2000).view(numpy.float32)
        for data in (left.to(tl.float32).handle.data, right.data)
    )
    return _tensor(left @ right + sums.handle.data)


class _Language(types.SimpleNamespace):
    def __getattr__(self, name):
        return (lambda *_: None) if name.endswith("Layout") else getattr(tl, name)


_language = _Language(
    NVMMASharedLayout=lambda width, bits: width,
    allocate_shared_memory=_allocate,
    arange=lambda start, end, layout: tl.arange(start, end),
    convert_layout=lambda value, layout, assert_trivial=False: value,
    inline_asm_elementwise=_assembly,
    static_range=lambda *bounds: map(tl.constexpr, range(*bounds)),
    warp_specialize=_warp_specialize,
    zeros=lambda shape, dtype, layout: tl.full(shape, 0, dtype),
)
_hopper = types.SimpleNamespace(
    fence_async_shared=lambda: None,
    mbarrier=types.SimpleNamespace(
        MBarrierLayout=lambda: None,
        arrive=lambda barrier, count=1, pred=True: _int(pred) and barrier.change(_int(count)),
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


def _on_values(function):
    return lambda *arguments: function(*(getattr(each, "value", each) for each in arguments))


@functools.cache
def _twin_of(module):
    """A second import of a kernel's module, on the model."""
    gluon = types.SimpleNamespace(jit=_jit, constexpr_function=_on_values, language=_language)
    modules = {
        "triton.experimental": types.SimpleNamespace(gluon=gluon),
        "triton.experimental.gluon": gluon,
        "triton.experimental.gluon.language.nvidia": types.SimpleNamespace(hopper=_hopper),
        "triton.experimental.gluon.language.nvidia.hopper": _hopper,
    }
    with mock.patch.dict(sys.modules, modules), contextlib.ExitStack() as restored:
        for name, each in list(sys.modules.items()):
            if name.startswith("faltung.kernels.") and "gluon" in vars(each):
                restored.enter_context(mock.patch.dict(vars(sys.modules[each.__package__])))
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
