"""What one pass of one convolution computes: frozen, hashable, and free of tensors.

Every pass is named after the same ordinary convolution,

    y[n, k, o] = sum over c, t of x[n, c, o * stride - padding + t * dilation] * w[k, c, t]

where x is zero outside its bounds. The sizes of x and y are both given, so they imply the padding
after the data, any cropping and any output padding. A transposed layer's forward pass is `dgrad`.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Literal

import torch

Pass = Literal["forward", "dgrad", "wgrad"]
Role = Literal["x", "w", "y"]
Granularity = Literal["tensor", "channel"]
Ints = tuple[int, ...]

PASSES: tuple[Pass, ...] = ("forward", "dgrad", "wgrad")
ALIGNMENT = 16

# The first operand, the second operand and the result of each pass.
ROLES: dict[Pass, tuple[Role, Role, Role]] = {
    "forward": ("x", "w", "y"),
    "dgrad": ("y", "w", "x"),
    "wgrad": ("x", "y", "w"),
}


def dense_strides(shape: Ints, channels_last: bool = False) -> Ints:
    axes = range(len(shape))
    order = [0, *axes[2:], 1] if channels_last else list(axes)
    strides, step = [0] * len(shape), 1
    for axis in reversed(order):
        strides[axis] = step
        step *= max(shape[axis], 1)
    return tuple(strides)


def joint_stride(axes: Iterable[tuple[int, int]]) -> int | None:
    """The stride of (size, stride) axes taken as one, or None where they can't be."""
    live = [axis for axis in axes if axis[0] > 1]
    if any(outer != size * stride for (_, outer), (size, stride) in itertools.pairwise(live)):
        return None
    return live[-1][1] if live else 0


@dataclass(frozen=True)
class Device:
    """What rules and kernels may know of a device. Tests describe GPUs that they don't have."""

    type: str
    index: int | None = None
    name: str = ""
    capability: tuple[int, int] = (0, 0)
    multiprocessors: int = 1
    shared_memory: int = 0  # the most that one thread block may ask for, in bytes

    @property
    def is_gpu(self) -> bool:
        return self.type == "cuda"

    def to_torch(self) -> torch.device:
        return torch.device(self.type) if self.index is None else torch.device(self.type, self.index)


@dataclass(frozen=True)
class TensorSpec:
    shape: Ints
    strides: Ints
    dtype: torch.dtype
    aligned: bool = True  # the first element's address is a multiple of ALIGNMENT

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
        return self.numel * self.dtype.itemsize

    @property
    def vector_length(self) -> int:
        """Elements in the widest memory access."""
        return ALIGNMENT // self.dtype.itemsize

    @property
    def span(self) -> int:
        """Elements of storage from the first element to the last."""
        if self.numel == 0:
            return 0
        return 1 + sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))

    @property
    def live_strides(self) -> Ints:
        """The strides, with 0 for axes of size 1, whose stride says nothing of the layout."""
        return tuple(stride if size > 1 else 0 for size, stride in zip(self.shape, self.strides, strict=True))

    @property
    def is_channels_last(self) -> bool:
        return self.live_strides == TensorSpec.dense(self.shape, self.dtype, True).live_strides

    @property
    def is_channels_first(self) -> bool:
        return self.live_strides == TensorSpec.dense(self.shape, self.dtype).live_strides

    def lifted(self, rank: int) -> TensorSpec:
        """The same memory with leading spatial axes of size 1, up to `rank` spatial axes."""
        added = rank + 2 - len(self.shape)
        outer = self.shape[2] * self.strides[2]
        return replace(
            self,
            shape=self.shape[:2] + (1,) * added + self.shape[2:],
            strides=self.strides[:2] + (outer,) * added + self.strides[2:],
        )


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
        return tuple(step for step in self.steps if isinstance(step, SumStep))

    @property
    def at_most_bias(self) -> bool:
        return self == Epilogue(bias=self.bias)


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
    epilogue: Epilogue = Epilogue()  # forward and dgrad; its channels are the result's
    bias_grad: bool = False  # wgrad also sums the layer's output gradient over all but its channels

    @property
    def first(self) -> TensorSpec:
        return self.spec(ROLES[self.kind][0])

    @property
    def second(self) -> TensorSpec:
        return self.spec(ROLES[self.kind][1])

    @property
    def result(self) -> TensorSpec:
        return self.spec(ROLES[self.kind][2])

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
        return math.prod(self.kernel)

    @property
    def padding_after(self) -> Ints:
        """The least padding after the data that gives y's size; negative where x's end is unused."""
        axes = zip(
            self.x.shape[2:],
            self.y.shape[2:],
            self.kernel,
            self.stride,
            self.dilation,
            self.padding,
            strict=True,
        )
        return tuple((out - 1) * s + (k - 1) * d + 1 - size - before for size, out, k, s, d, before in axes)

    @property
    def flops(self) -> int:
        return 2 * self.y.numel * self.group_channels * self.taps

    def lifted(self, rank: int = 3) -> Problem:
        """The same problem on the same memory, with leading spatial axes of size 1."""
        added = rank - self.rank
        steps = tuple(
            replace(step, tensor=step.tensor.lifted(rank)) if isinstance(step, SumStep) else step
            for step in self.epilogue.steps
        )
        return replace(
            self,
            x=self.x.lifted(rank),
            w=self.w.lifted(rank),
            y=self.y.lifted(rank),
            stride=(1,) * added + self.stride,
            padding=(0,) * added + self.padding,
            dilation=(1,) * added + self.dilation,
            epilogue=replace(self.epilogue, steps=steps),
        )

    def with_specs(self, specs: dict[Role, TensorSpec]) -> Problem:
        return replace(self, x=specs.get("x", self.x), w=specs.get("w", self.w), y=specs.get("y", self.y))
