"""Layers whose patches don't overlap (pointwise, patch embeddings, their transposes) as one product.

With P positions, K filters and R = channels × taps, x is a P×R matrix, w is K×R and y is P×K. The matrices
are batched over the groups, or `by_sample` over the batch, which reads channels-first tensors in place.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from faltung.algorithms.base import Extras, Runner, Unsupported
from faltung.algorithms.shared.products import HALVES, full_precision, has_half_products, multiply
from faltung.devices import allocate
from faltung.problem import ROLES, Ints, Problem, Role, TensorSpec, dense_strides, joint_stride

Axes = Sequence[tuple[int, int]]  # the sizes and strides of the tensor axes that make one matrix axis

# cuBLAS may split a long sum when the result has too few tiles to fill the device, and then adds the parts in
# the result's dtype. Such results are computed in float32.
_SHORT_SUM = 256
_FULL_MULTIPROCESSOR = 128 * 256


class _Matrices:
    """A tensor as a batch of matrices: where BLAS can read it in place, or else how to copy it."""

    def __init__(self, batch: Axes, rows: Axes, columns: Axes) -> None:
        groups = (batch, rows, columns)
        self.shape = tuple(math.prod(size for size, _ in axes) for axes in groups)
        self.axis_sizes, self.axis_strides = zip(*batch, *rows, *columns, strict=True)
        outer, row, column = map(joint_stride, groups)
        self.strides: Ints | None = None
        if outer is not None and row is not None and column is not None:
            _, height, width = self.shape
            if (column == 1 and row >= width) or (row == 1 and column >= height):
                self.strides = (
                    outer if self.shape[0] > 1 else max(row * height, column * width),
                    row,
                    column,
                )
        # A copy keeps the tensor's fastest axis fastest.
        finest_row, finest_column = (min(stride for size, stride in axes if size > 1) for axes in groups[1:])
        _, height, width = self.shape
        self.copy_strides = (height * width, *((1, height) if finest_row < finest_column else (width, 1)))

    def by_axis(self, tensor: Tensor) -> Tensor:
        return tensor.as_strided(self.axis_sizes, self.axis_strides)


class DirectProduct(Runner):
    """Serves a problem whose epilogue is at most a bias of its own dtype."""

    def __init__(self, problem: Problem, by_sample: bool) -> None:
        super().__init__(problem)
        _check(problem, by_sample)
        matrices = _describe(problem, by_sample)
        self._first, self._second, self._result = (matrices[role] for role in ROLES[problem.kind])
        self._precision = full_precision(problem.dtype, problem.device)
        self._sums_samples = by_sample and problem.kind == "wgrad"
        self._sum_dtype = self._choose_sum_dtype()
        self._in_place = (
            self._result.strides is not None
            and self._sum_dtype == problem.result.dtype
            and not self._sums_samples
        )
        self._has_gaps = problem.kind == "dgrad" and not covers_x(problem)
        self._fuses_bias = (
            self._in_place
            and problem.epilogue.bias == self._sum_dtype
            and self._result.shape[0] == 1
            and self._result.shape[2] == problem.result.shape[1]
        )
        if problem.epilogue.bias:
            self._bias_strides = _describe(_with_bias_strides(problem), by_sample)[
                ROLES[problem.kind][2]
            ].axis_strides

    def _choose_sum_dtype(self) -> torch.dtype:
        problem = self.problem
        if problem.dtype not in HALVES:
            return problem.dtype
        length = self._first.shape[1 if problem.kind == "wgrad" else 2]
        fills_device = math.prod(self._result.shape) >= _FULL_MULTIPROCESSOR * problem.device.multiprocessors
        rounds_once = (length <= _SHORT_SUM or fills_device) and not self._sums_samples
        return problem.dtype if rounds_once and problem.result.dtype == problem.dtype else torch.float32

    @property
    def workspace(self) -> int:
        problem = self.problem
        copied = [matrices for matrices in (self._first, self._second) if matrices.strides is None]
        total = sum(math.prod(matrices.shape) for matrices in copied) * problem.dtype.itemsize
        sums = 0 if self._in_place else math.prod(self._result.shape)
        if self._sums_samples:
            sums += problem.batch + problem.w.numel
        return total + sums * self._sum_dtype.itemsize

    def _empty(self, matrices: _Matrices, dtype: torch.dtype) -> Tensor:
        return allocate(matrices.shape, matrices.copy_strides, dtype, self.problem.device)

    def _read(self, matrices: _Matrices, tensor: Tensor) -> Tensor:
        if matrices.strides is not None:
            return tensor.as_strided(matrices.shape, matrices.strides)
        copy = self._empty(matrices, tensor.dtype)
        copy.view(matrices.axis_sizes).copy_(matrices.by_axis(tensor))
        return copy

    def write(self, first: Tensor, second: Tensor, result: Tensor, extras: Extras) -> None:
        kind, matrices = self.problem.kind, self._result
        left, right = self._read(self._first, first), self._read(self._second, second)
        if kind == "forward":
            right = right.mT
        elif kind == "wgrad":
            left, right = right.mT, left
        if self._has_gaps:
            result.zero_()
        total = self._read(matrices, result) if self._in_place else self._empty(matrices, self._sum_dtype)
        with self._precision:
            if extras.bias is None:
                multiply(left, right, total, accumulate=False)
            elif self._fuses_bias:
                torch.addmm(extras.bias, left[0], right[0], out=total[0])
            else:
                total.view(matrices.axis_sizes).copy_(
                    extras.bias.as_strided(matrices.axis_sizes, self._bias_strides)
                )
                multiply(left, right, total, accumulate=True)
            if self._sums_samples:
                self._add_samples(total, result)
            elif not self._in_place:
                matrices.by_axis(result).copy_(total.view(matrices.axis_sizes))

    def _add_samples(self, partial_sums: Tensor, result: Tensor) -> None:
        """As a product with ones, since a GPU's `sum` takes scratch memory that we can't bound."""
        matrices, device = self._result, self.problem.device
        count, height, width = matrices.shape
        ones, total = (
            allocate(shape, dense_strides(shape), self._sum_dtype, device)
            for shape in ((1, 1, count), (1, 1, height * width))
        )
        with full_precision(self._sum_dtype, device):
            flat = partial_sums.as_strided(
                (1, count, height * width), (count * height * width, height * width, 1)
            )
            multiply(ones.fill_(1), flat, total, accumulate=False)
        total = total.as_strided((height, width), matrices.copy_strides[1:])
        matrices.by_axis(result)[0].copy_(total.view(matrices.axis_sizes[1:]))


def covers_x(problem: Problem) -> bool:
    return math.prod(problem.y.shape[2:]) * problem.taps == math.prod(problem.x.shape[2:])


def _check(problem: Problem, by_sample: bool) -> None:
    if problem.is_integer or (
        problem.dtype in HALVES and not has_half_products(problem.dtype, problem.device)
    ):
        raise Unsupported(f"this device has no {problem.dtype} product with wide sums")
    if any(problem.padding) or max(problem.padding_after) > 0 or (problem.flip and problem.taps > 1):
        raise Unsupported("one product can neither pad nor flip")
    axes = zip(problem.y.shape[2:], problem.kernel, problem.stride, problem.dilation, strict=True)
    if any(size > 1 and (kernel - 1) * dilation >= stride for size, kernel, stride, dilation in axes):
        raise Unsupported("its patches overlap")
    if by_sample and (problem.groups > 1 or problem.batch == 1):
        raise Unsupported("a product for each sample needs one group and several samples")
    positions = math.prod(problem.y.shape[2:]) * (1 if by_sample else problem.batch)
    if min(positions, problem.group_filters, problem.group_channels * problem.taps) == 1:
        raise Unsupported("one of its matrices is a vector")
    if max(max(spec.span, spec.numel) for spec in (problem.x, problem.w, problem.y)) >= 2**31:
        raise Unsupported("a tensor has 2^31 elements or more")


def _with_bias_strides(problem: Problem) -> Problem:
    """The problem whose result is the bias, broadcast."""
    result = problem.result
    broadcast = TensorSpec(result.shape, (0, 1, *[0] * problem.rank), result.dtype)
    return problem.with_specs({ROLES[problem.kind][2]: broadcast})


def _describe(problem: Problem, by_sample: bool) -> dict[Role, _Matrices]:
    x, w, y = problem.x.strides, problem.w.strides, problem.y.strides
    batch, groups, channels, filters = (
        problem.batch,
        problem.groups,
        problem.group_channels,
        problem.group_filters,
    )
    outputs, patch = problem.y.shape[2:], problem.w.shape[1:]
    x_patch = (x[1], *(step * d for step, d in zip(x[2:], problem.dilation, strict=True)))
    order = sorted(range(len(patch)), key=lambda axis: -w[1 + axis])  # so that w needs no copy
    x_columns = [(patch[axis], x_patch[axis]) for axis in order]
    w_columns = [(patch[axis], w[1 + axis]) for axis in order]
    x_rows = [(size, step * s) for size, step, s in zip(outputs, x[2:], problem.stride, strict=True)]
    y_rows = list(zip(outputs, y[2:], strict=True))
    if by_sample:
        x_batch, w_batch, y_batch = (batch, x[0]), (batch, 0), (batch, y[0])
    else:
        x_batch, w_batch, y_batch = (
            (groups, channels * x[1]),
            (groups, filters * w[0]),
            (groups, filters * y[1]),
        )
        x_rows, y_rows = [(batch, x[0]), *x_rows], [(batch, y[0]), *y_rows]
    return {
        "x": _Matrices([x_batch], x_rows, x_columns),
        "w": _Matrices([w_batch], [(filters, w[0])], w_columns),
        "y": _Matrices([y_batch], y_rows, [(filters, y[1])]),
    }
