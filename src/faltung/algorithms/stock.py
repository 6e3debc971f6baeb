"""The algorithm `torch`: PyTorch's own kernels, called past any override in the dispatcher."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from faltung import compat, recording
from faltung.algorithms.base import NO_EXTRAS, Candidate, Extras, Runner, Unsupported
from faltung.algorithms.shared.finish import Finished, raw_problem
from faltung.algorithms.shared.windows import copy_window
from faltung.devices import allocate, tf32_is_overridden
from faltung.policy import ATTRIBUTES
from faltung.problem import Problem, TensorSpec, dense_strides

OPERATORS = ("convolution", "_convolution", "convolution_backward")
_CACHE_LINE = 64
_ONEDNN_BLOCK = 16  # channels
HEAP_CORRUPTION = "oneDNN corrupts the heap in this weight gradient"
_TF32_CONFLICT = "PyTorch's gradients follow torch.backends.cudnn.conv.fp32_precision, which allows TF32"
_ON_GPU = Candidate("torch", None, unknown=frozenset(ATTRIBUTES))
_ON_CPU = Candidate(
    "torch",
    None,
    frozenset({"deterministic"}),
    frozenset(ATTRIBUTES) - {"deterministic", "tensor_core"},
    any_alignment=True,
)


class _Guard(threading.local):
    """Counts open `with inside_stock:` blocks. The stock `convolution` dispatches to `_convolution`."""

    depth = 0

    def __enter__(self) -> None:
        self.depth += 1

    def __exit__(self, *_: object) -> None:
        self.depth -= 1


inside_stock = _Guard()


@functools.cache
def stock_kernels() -> dict[str, dict[str, Any]]:
    """By dispatch key and operator. Call it before overriding them."""
    return {
        key: {name: torch.library.get_kernel(f"aten::{name}", key) for name in OPERATORS}
        for key in ("CPU", "CUDA")
    }


@functools.cache
def stock_kernel(name: str, on_gpu: bool) -> Callable[..., Any]:
    key = "CUDA" if on_gpu else "CPU"
    keyset = compat.DispatchKeySet(getattr(compat.DispatchKey, key))
    return functools.partial(stock_kernels()[key][name].call_boxed, keyset)


class _Arguments(NamedTuple):
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    transposed: bool
    output_padding: tuple[int, ...]
    groups: int


def _is_transposed_call(problem: Problem) -> bool:
    if problem.kind == "dgrad":
        return problem.transposed or problem.epilogue.bias is not None
    return problem.kind == "wgrad" and problem.transposed


def _is_backward_call(problem: Problem) -> bool:
    return problem.kind == "wgrad" or (problem.kind == "dgrad" and not _is_transposed_call(problem))


def _arguments(problem: Problem) -> _Arguments | None:
    """The geometry in PyTorch's terms, or None where it has no words for it."""
    p, transposed, spare = problem, _is_transposed_call(problem), []
    for i, after in enumerate(p.padding_after):
        spare.append(p.padding[i] - after)
        if p.padding[i] < 0 or not 0 <= spare[i] < (
            max(p.stride[i], p.dilation[i]) if transposed else p.stride[i]
        ):
            return None
    output_padding = tuple(spare) if transposed else (0,) * len(spare)
    return (
        None if p.flip else _Arguments(p.stride, p.padding, p.dilation, transposed, output_padding, p.groups)
    )


def _one_call(problem: Problem) -> _Arguments | None:
    """The arguments of the call that does all of a problem, if there is one."""
    epilogue, dtype = problem.epilogue, problem.dtype
    is_plain = epilogue.at_most_bias and epilogue.bias in (None, dtype) and problem.result.dtype == dtype
    return _arguments(problem) if is_plain else None


def _must_refuse_tf32(problem: Problem) -> bool:
    return problem.device.is_gpu and problem.dtype == torch.float32 and not problem.tf32


def _cudnn_allows_tf32() -> bool:
    return compat.fp32_precision("cuda", "conv") == "tf32" and not tf32_is_overridden()


def corrupts_heap(problem: Problem) -> bool:
    """oneDNN overruns its scratch memory in the weight gradient of a narrow, strided, pointwise layer.

    Only tensors that PyTorch can't take for channels-last are safe. The bound is that of AVX-512.
    """
    p = problem
    if p.kind != "wgrad" or p.device.is_gpu or p.dtype not in (torch.float32, torch.bfloat16):
        return False
    if p.taps > 1 or max(p.stride) == 1 or p.rank == 3 or p.groups > 1 or p.group_channels >= _ONEDNN_BLOCK:
        return False
    # The layer's input and weight decide the layout, but in 1D PyTorch makes the input contiguous.
    specs = [p.w] if p.rank == 1 else [p.w, p.y if p.transposed else p.x]
    return any(spec.strides != dense_strides(spec.shape) for spec in specs)


def _on_cache_line(tensor: Tensor) -> Tensor:
    """The order of a CPU matrix product's sums depends on addresses. PyTorch copies sparse views itself."""
    if tensor.data_ptr() % _CACHE_LINE and TensorSpec.of(tensor).span == tensor.numel():
        return tensor.clone()
    return tensor


class _OneCall(Runner):
    """Neither `_convolution` nor `convolution_backward` comes back through the dispatcher's overrides."""

    def __init__(self, problem: Problem, arguments: _Arguments | None) -> None:
        super().__init__(problem)
        self._is_backward = _is_backward_call(problem)
        self._name = "convolution_backward" if self._is_backward else "_convolution"
        self._kernel = stock_kernel(self._name, problem.device.is_gpu)
        assert arguments is not None
        self._arguments = arguments
        self._result = problem.result
        self._on_cpu = not problem.device.is_gpu
        self._refuses_tf32 = _must_refuse_tf32(problem)

    def _call(self, results: tuple[TensorSpec | None, ...], *arguments: Any) -> Any:
        """`results` describes what the kernel returns, for a recording."""
        if not (tape := recording.thread.tape):
            return self._kernel(*arguments)
        made = tape.call(stock_kernels()[tape.dispatch_key][self._name], arguments, results)
        return made if self._is_backward else made[0]

    def _forward(self, first: Tensor, second: Tensor, extras: Extras) -> Tensor:
        deterministic = compat.cudnn_deterministic() or compat.deterministic_algorithms()
        flags = compat.cudnn_benchmark(), deterministic, compat.cudnn_enabled(), not self._refuses_tf32
        return self._call((self._result,), first, second, extras.bias, *self._arguments, *flags)

    def _backward(self, first: Tensor, second: Tensor, extras: Extras) -> Tensor:
        if self._refuses_tf32 and _cudnn_allows_tf32():
            raise Unsupported(_TF32_CONFLICT)
        problem = self.problem
        # PyTorch takes the gradient's shape and layout from the tensor that it belongs to.
        like = self._allocate()
        if problem.kind == "dgrad":
            return self._call(
                (self._result,), first, like, second, None, *self._arguments, (True, False, False)
            )[0]
        gradient, source = (first, second) if problem.transposed else (second, first)
        bias = (
            TensorSpec.dense(problem.output_gradient.shape[1:2], problem.dtype) if problem.bias_grad else None
        )
        arguments = (
            gradient,
            source,
            like,
            bias and bias.shape,
            *self._arguments,
            (False, True, problem.bias_grad),
        )
        _, result, bias_grad = self._call((None, self._result, bias), *arguments)
        if extras.bias_grad is not None:
            extras.bias_grad.copy_(bias_grad)
        return result

    def _run(self, first: Tensor, second: Tensor, extras: Extras) -> Tensor:
        if self._on_cpu:
            first, second = _on_cache_line(first), _on_cache_line(second)
        return (self._backward if self._is_backward else self._forward)(first, second, extras)

    def __call__(self, first: Tensor, second: Tensor, extras: Extras = NO_EXTRAS) -> Tensor:
        result = self._run(first, second, extras)
        if result.stride() == self._result.strides:
            return result
        if TensorSpec.of(result).live_strides == self._result.live_strides:
            return result.as_strided_(result.shape, self._result.strides)
        return self._allocate().copy_(result)

    def write(self, first: Tensor, second: Tensor, result: Tensor, extras: Extras) -> None:
        result.copy_(self._run(first, second, extras))


class _Padded(Runner):
    """Any geometry, as an unpadded one over a copy of x that covers exactly what the taps reach."""

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        x = problem.x
        size = map(sum, zip(x.shape[2:], problem.padding, problem.padding_after, strict=True))
        self._x = TensorSpec.dense(
            (*x.shape[:2], *size), x.dtype, not x.is_channels_first and x.is_channels_last
        )
        w = problem.w
        w = TensorSpec.dense(w.shape, w.dtype, not w.is_channels_first and w.is_channels_last)
        inner = replace(problem, x=self._x, w=w, padding=(0,) * problem.rank, flip=False)
        self._inner = _OneCall(inner, _arguments(inner))
        self._flipped = tuple(range(2, 2 + problem.rank)) if problem.flip else ()

    def _flip(self, weight: Tensor) -> Tensor:
        return weight.flip(self._flipped) if self._flipped else weight

    def write(self, first: Tensor, second: Tensor, result: Tensor, extras: Extras) -> None:
        problem, x = self.problem, self._x
        if problem.kind == "dgrad":
            copy_window(self._inner(first, self._flip(second)), result, problem.padding)
            return
        padded = allocate(x.shape, x.strides, x.dtype, problem.device)
        copy_window(first, padded, tuple(-before for before in problem.padding))
        if problem.kind == "forward":
            self._inner.write(padded, self._flip(second), result, NO_EXTRAS)
        else:
            result.copy_(self._flip(self._inner(padded, second)))


class Stock:
    name = "torch"

    def candidates(self, problem: Problem, limit: int | None) -> Iterator[Candidate]:
        yield self.candidate(problem, self.name)

    def candidate(self, problem: Problem, candidate_id: str) -> Candidate:
        if candidate_id != self.name:
            raise Unsupported(f"{candidate_id!r} is not a candidate of torch, whose only id is 'torch'")
        if problem.is_integer:
            raise Unsupported("PyTorch has no integer convolution with int32 sums")
        if max(problem.stride + problem.dilation + problem.padding) >= 2**31:
            raise Unsupported("PyTorch's kernels cut strides, dilations and paddings to 32 bits")
        if corrupts_heap(problem):
            raise Unsupported(HEAP_CORRUPTION)
        if not problem.device.is_gpu:
            return _ON_CPU
        if _must_refuse_tf32(problem) and _cudnn_allows_tf32():
            called = problem if _one_call(problem) else raw_problem(problem)
            if _is_backward_call(called):
                raise Unsupported(_TF32_CONFLICT)
        return _ON_GPU

    def build(self, problem: Problem, candidate: Candidate) -> Runner:
        if arguments := _one_call(problem):
            return _OneCall(problem, arguments)
        raw = raw_problem(problem)
        arguments = _one_call(raw)
        return Finished(problem, _OneCall(raw, arguments) if arguments else _Padded(raw))


ALGORITHM = Stock()
