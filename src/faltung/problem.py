"""What one pass of one convolution computes: frozen, hashable, and free of tensors.

Every pass is named after the same ordinary convolution,

    y[n, k, o] = sum over c, t of x[n, c, o * stride - padding + t * dilation] * w[k, c, t]

where x is zero outside its bounds. The sizes of x and y are both given, so they imply the padding
after the data, any cropping and any output padding. A transposed layer's forward pass is `dgrad`.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

import torch

Pass = Literal["forward", "dgrad", "wgrad"]
Role = Literal["x", "w", "y"]
Granularity = Literal["tensor", "channel"]
Ints = tuple[int, ...]
Record = TypeVar("Record")

PASSES: tuple[Pass, ...] = ("forward", "dgrad", "wgrad")
ALIGNMENT = 16

# The first operand, the second operand and the result of each pass.
ROLES: dict[Pass, tuple[Role, Role, Role]] = {
    "forward": ("x", "w", "y"),
    "dgrad": ("y", "w", "x"),
    "wgrad": ("x", "y", "w"),
}


def changed(record: Record, **fields: Any) -> Record:
    """`dataclasses.replace` for the classes here, at a fraction of its cost."""
    copy = object.__new__(type(record))
    vars(copy).update(vars(record), **fields)
    return copy


def dense_strides(shape: Ints, channels_last: bool = False) -> Ints:
    strides = [1] * len(shape)
    step = (shape[1] or 1) if channels_last else 1
    for axis in range(len(shape) - 1, -1, -1):
        if axis != 1 or not channels_last:
            strides[axis] = step
            step *= shape[axis] or 1
    return tuple(strides)


def joint_stride(axes: Iterable[tuple[int, int]]) -> int | None:
    """The stride of (size, stride) axes taken as one, or None where they can't be."""
    outer = None
    for size, stride in axes:
        if size > 1:
            if outer is not None and outer != size * stride:
                return None
            outer = stride
    return outer or 0


def _is_dense(sizes: Ints, strides: Ints) -> bool:
    """The innermost axis comes first."""
    step = 1
    for size, stride in zip(sizes, strides, strict=False):
        if size > 1:
            if stride != step:
                return False
            step *= size
    return True


def _live(shape: Ints, strides: Ints) -> Ints:
    if 1 not in shape and 0 not in shape:
        return strides
    return tuple([stride if shape[axis] > 1 else 0 for axis, stride in enumerate(strides)])


@dataclass(frozen=True)
class Device:
    """What rules and kernels may know of a device. Tests describe GPUs that they don't have."""

    type: str
    index: int | None = None
    name: str = ""
    capability: tuple[int, int] = (0, 0)
    multiprocessors: int = 1
    shared_memory: int = 0  # the most that one thread block may ask for, in bytes

    def __hash__(self) -> int:
        return self.multiprocessors  # every new size pays for it, and a process has few devices

    @functools.cached_property
    def is_gpu(self) -> bool:
        return self.type == "cuda"

    def to_torch(self) -> torch.device:
        return torch.device(self.type) if self.index is None else torch.device(self.type, self.index)


@dataclass(frozen=True, init=False)
class TensorSpec:
    shape: Ints
    strides: Ints
    dtype: torch.dtype
    aligned: bool = True  # the first element's address is a multiple of ALIGNMENT

    def __init__(self, shape: Ints, strides: Ints, dtype: torch.dtype, aligned: bool = True) -> None:
        fields = self.__dict__  # a frozen class's own way round its guard takes twice as long
        fields["shape"], fields["strides"], fields["dtype"], fields["aligned"] = (
            shape,
            strides,
            dtype,
            aligned,
        )

    def __hash__(self) -> int:
        return hash(self.shape)

    @classmethod
    def dense(cls, shape: Ints, dtype: torch.dtype, channels_last: bool = False) -> TensorSpec:
        return cls(shape, dense_strides(shape, channels_last), dtype)

    @classmethod
    def of(cls, tensor: torch.Tensor) -> TensorSpec:
        return cls(tuple(tensor.shape), tensor.stride(), tensor.dtype, tensor.data_ptr() % ALIGNMENT == 0)

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        """The size of a dense copy."""
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def vector_length(self) -> int:
        """Elements in the widest memory access."""
        return ALIGNMENT // self.dtype.itemsize

    @property
    def span(self) -> int:
        """Elements of storage from the first element to the last."""
        if 0 in self.shape:
            return 0
        return 1 + sum(map(operator.mul, self.shape, self.strides)) - sum(self.strides)

    @property
    def live_strides(self) -> Ints:
        """The strides, with 0 for axes of size 1, whose stride says nothing of the layout."""
        return _live(self.shape, self.strides)

    @property
    def is_channels_last(self) -> bool:
        shape, strides = self.shape, self.strides
        return _is_dense((shape[1], *shape[:1:-1], shape[0]), (strides[1], *strides[:1:-1], strides[0]))

    @property
    def is_channels_first(self) -> bool:
        return _is_dense(self.shape[::-1], self.strides[::-1])

    def lifted(self, rank: int) -> TensorSpec:
        """The same memory with leading spatial axes of size 1, up to `rank` spatial axes."""
        added = rank + 2 - len(self.shape)
        outer = self.shape[2] * self.strides[2]
        shape = self.shape[:2] + (1,) * added + self.shape[2:]
        strides = self.strides[:2] + (outer,) * added + self.strides[2:]
        return TensorSpec(shape, strides, self.dtype, self.aligned)


@dataclass(frozen=True)
class SumStep:
    """Add a tensor of the result's shape; broadcast axes have stride 0."""

    tensor: TensorSpec
    scaled: bool = False


@dataclass(frozen=True)
class ActivationStep:
    name: str
    alpha: float = 0.0  # leaky_relu's slope, clipped_relu's ceiling, elu's factor


@dataclass(frozen=True)
class Epilogue:
    """The form of `steps(scale * (conv + bias))`. The values come with each call, in `Extras`.

    It is computed in float32 (float64 for float64 operands). An integer result is rounded half to even,
    moved by the output's zero point, and saturated; int32 with nothing but an integer bias stays exact.
    """

    bias: torch.dtype | None = None
    scale: Granularity | None = None
    steps: tuple[SumStep | ActivationStep, ...] = ()
    input_zero_point: bool = False
    weight_zero_point: Granularity | None = None
    output_zero_point: bool = False

    @property
    def sums(self) -> tuple[SumStep, ...]:
        return tuple([step for step in self.steps if isinstance(step, SumStep)]) if self.steps else ()

    @property
    def at_most_bias(self) -> bool:
        zero_points = self.input_zero_point or self.weight_zero_point or self.output_zero_point
        return not (self.scale or self.steps or zero_points)

    @property
    def is_empty(self) -> bool:
        return self.bias is None and self.at_most_bias

    def with_sums(self, change: Callable[[TensorSpec], TensorSpec]) -> Epilogue:
        """The same steps, with `change` applied to each summed tensor."""
        if not self.steps:
            return self
        steps = (SumStep(change(s.tensor), s.scaled) if isinstance(s, SumStep) else s for s in self.steps)
        return changed(self, steps=tuple(steps))


NO_EPILOGUE = Epilogue()


@dataclass(frozen=True)
class Problem:
    """One pass over non-empty tensors. The result's spec has the exact strides that the caller gets."""

    kind: Pass
    x: TensorSpec  # (batch, channels, *size)
    w: TensorSpec  # (filters, channels / groups, *kernel)
    y: TensorSpec  # (batch, filters, *output size)
    stride: Ints
    padding: Ints  # before the data; negative crops
    dilation: Ints
    groups: int
    device: Device
    flip: bool = False  # tap t reads w[kernel - 1 - t]
    transposed: bool = False  # the user's layer maps y to x
    tf32: bool = False  # only ever set for float32 on a GPU
    epilogue: Epilogue = NO_EPILOGUE  # forward and dgrad; its channels are the result's
    bias_grad: bool = False  # wgrad also sums the layer's output gradient over all but its channels

    def __hash__(self) -> int:
        """Every new size pays for it, and these fields tell nearly all problems apart."""
        return hash((self.kind, self.x.shape, self.x.strides, self.w.shape, self.padding, self.dilation))

    @property
    def first(self) -> TensorSpec:
        return self.y if self.kind == "dgrad" else self.x

    @property
    def second(self) -> TensorSpec:
        return self.y if self.kind == "wgrad" else self.w

    @property
    def result(self) -> TensorSpec:
        return self.y if self.kind == "forward" else self.x if self.kind == "dgrad" else self.w

    def spec(self, role: Role) -> TensorSpec:
        return self.x if role == "x" else self.w if role == "w" else self.y

    @property
    def layer_pass(self) -> Pass:
        """The pass as the layer's user names it."""
        if self.transposed and self.kind != "wgrad":
            return "forward" if self.kind == "dgrad" else "dgrad"
        return self.kind

    @property
    def output_gradient(self) -> TensorSpec:
        """The operand of `wgrad` that the bias gradient sums."""
        return self.x if self.transposed else self.y

    @property
    def dtype(self) -> torch.dtype:
        """The first operand's. The second's differs only between int8 and uint8."""
        return self.first.dtype

    @property
    def is_integer(self) -> bool:
        return not self.dtype.is_floating_point

    @property
    def rank(self) -> int:
        return len(self.stride)

    @property
    def batch(self) -> int:
        return self.x.shape[0]

    @property
    def group_channels(self) -> int:
        return self.w.shape[1]

    @property
    def group_filters(self) -> int:
        return self.w.shape[0] // self.groups

    @property
    def kernel(self) -> Ints:
        return self.w.shape[2:]

    @property
    def taps(self) -> int:
        return math.prod(self.w.shape[2:])

    @property
    def padding_after(self) -> Ints:
        """The least padding after the data that gives y's size; negative where x's end is unused."""
        x, w, y, after = self.x.shape, self.w.shape, self.y.shape, []
        for i, before in enumerate(self.padding):
            after.append(
                (y[2 + i] - 1) * self.stride[i] + (w[2 + i] - 1) * self.dilation[i] + 1 - x[2 + i] - before
            )
        return tuple(after)

    @property
    def flops(self) -> int:
        return 2 * self.y.numel * self.group_channels * self.taps

    def lifted(self, rank: int = 3) -> Problem:
        """The same problem on the same memory, with leading spatial axes of size 1."""
        added = rank - self.rank
        return changed(
            self,
            x=self.x.lifted(rank),
            w=self.w.lifted(rank),
            y=self.y.lifted(rank),
            stride=(1,) * added + self.stride,
            padding=(0,) * added + self.padding,
            dilation=(1,) * added + self.dilation,
            epilogue=self.epilogue.with_sums(lambda spec: spec.lifted(rank)),
        )

    def with_specs(self, specs: dict[Role, TensorSpec]) -> Problem:
        return changed(self, **specs) if specs else self
