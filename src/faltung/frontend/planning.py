"""The first call of a layer: turn its tensors into problems, get their plans, and keep them for the next."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from faltung import selection
from faltung.algorithms.base import NO_EXTRAS, Extras
from faltung.algorithms.bias_gradient import BiasGradient, bias_gradient_workspace
from faltung.devices import allocate, describe
from faltung.frontend.geometry import Geometry
from faltung.frontend.post_ops import Tail
from faltung.frontend.problems import gradient_problems, pass_problem
from faltung.policy import Policy
from faltung.problem import ActivationStep, Device, Epilogue, Pass, Problem, SumStep, TensorSpec

MOST_CALLS = 4096
_new_tuple = tuple.__new__
_NO_VALUES = NO_EXTRAS[:-1]

# A call's cheap key -> what serves it. Every entry has `provisional`, and is planned again while that is set.
calls: dict[Hashable, Any] = {}

Entry = TypeVar("Entry")
Function = TypeVar("Function", bound=Callable[..., Any])
MaybeTensor = Tensor | None


class Layer(NamedTuple):
    geometry: Geometry
    channels_last: bool  # the layout of the output and of both gradients
    policy: Policy | None


def remember(key: Hashable, entry: Entry) -> Entry:
    if len(calls) >= MOST_CALLS:
        calls.clear()  # safe among threads without a lock; selection still holds the plans in use
    calls[key] = entry
    return entry


def hidden_from_dynamo(function: Function) -> Function:
    """Keep Dynamo out of a function and all it calls, without `torch.compiler.disable`'s cost a call."""
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


def forward_problem(
    layer: Layer,
    tail: Tail,
    x: Tensor,
    w: Tensor,
    bias: MaybeTensor = None,
    scales: MaybeTensor = None,
    zero_points: MaybeTensor = None,
    *sums: Tensor,
) -> Problem:
    """The layer's policy must be resolved, here and below."""
    assert layer.policy is not None
    addends = iter(sums)
    epilogue = Epilogue(
        bias=None if bias is None else bias.dtype,
        scale="channel" if scales is not None else "tensor" if tail.scale != 1 else None,
        steps=tuple(
            SumStep(TensorSpec.of(next(addends)), number != 1)
            if name == "sum"
            else ActivationStep(name, number)
            for name, number in tail.steps
        ),
        input_zero_point=tail.input_zero_point != 0,
        weight_zero_point="channel"
        if zero_points is not None
        else "tensor"
        if tail.weight_zero_point
        else None,
        output_zero_point=tail.output_zero_point != 0,
    )
    y = TensorSpec.dense(layer.geometry.y_shape, tail.out_dtype, layer.channels_last)
    specs = TensorSpec.of(x), TensorSpec.of(w), y
    tf32 = bool(layer.policy.tf32)
    return pass_problem("forward", layer.geometry, *specs, describe(x.device), tf32, epilogue=epilogue)


def expected_gradients(layer: Layer, forward: Problem, wanted: Sequence[bool]) -> dict[Pass, Problem]:
    """What backward will ask for, given which of the input, weight and bias want gradients."""
    dy = replace(forward.result, dtype=forward.dtype)
    x, w = forward.first if wanted[1] else None, forward.second if wanted[0] else None
    return gradient_problems(
        layer.geometry, layer.channels_last, dy, x, w, forward.device, forward.tf32, wanted[2]
    )


def plan_forward(layer: Layer, tail: Tail, tensors: Sequence[Any], training: bool) -> selection.Plan:
    assert layer.policy is not None
    problem = forward_problem(layer, tail, *tensors)
    if training:
        wanted = [tensor is not None and tensor.requires_grad for tensor in tensors[:3]]
        for gradient in expected_gradients(layer, problem, wanted).values():
            selection.prefetch(gradient, layer.policy)
    return selection.plan_for(problem, layer.policy)


def _allocate_on(spec: TensorSpec, device: Device) -> Tensor:
    if device.index is None or device.index == torch._C._cuda_getDevice():
        return allocate(spec.shape, spec.strides, spec.dtype, device)
    with torch.cuda.device(device.index):
        return allocate(spec.shape, spec.strides, spec.dtype, device)


class Backward:
    """A layer's gradients: the input's if made with w, the weight's if made with x, and the bias's."""

    def __init__(self, layer: Layer, dy: Tensor, x: MaybeTensor, w: MaybeTensor, bias_grad: bool) -> None:
        geometry, channels_last, policy = layer
        assert policy is not None
        device, limit, spec = describe(dy.device), policy.limit, TensorSpec.of(dy)
        self._device, self._transposed = device, geometry.transposed
        self._bias = TensorSpec.dense(spec.shape[1:2], spec.dtype) if bias_grad else None

        # Fast kernels can't read a broadcast gradient, such as that of `sum`.
        broadcast = any(size > 1 and stride == 0 for size, stride in zip(dy.shape, dy.stride(), strict=True))
        self._dense_dy = None
        if broadcast and limit is None:
            self._dense_dy = spec = TensorSpec.dense(spec.shape, spec.dtype, channels_last)

        x_spec, w_spec = (None if tensor is None else TensorSpec.of(tensor) for tensor in (x, w))
        problems = gradient_problems(
            geometry, channels_last, spec, x_spec, w_spec, device, bool(policy.tf32), bias_grad
        )
        plans = {name: selection.plan_for(problem, policy) for name, problem in problems.items()}
        self._dgrad, self._wgrad = plans.get("dgrad"), plans.get("wgrad")
        # A copy kept from the first gradient would add to the second's workspace.
        self._shares_copies = len(plans) == 2 and limit is None
        self._sum_bias = None
        if bias_grad and x is None:
            partial_sums = limit is None or bias_gradient_workspace(spec, device, True) <= limit
            self._sum_bias = BiasGradient(spec, device, partial_sums)

    @property
    def provisional(self) -> bool:
        dgrad, wgrad = self._dgrad, self._wgrad
        return (dgrad is not None and dgrad.provisional) or (wgrad is not None and wgrad.provisional)

    def __call__(self, dy: Tensor, x: Any, w: Any) -> tuple[MaybeTensor, MaybeTensor, MaybeTensor]:
        dx = dw = None
        if self._dense_dy is not None:
            dy = _allocate_on(self._dense_dy, self._device).copy_(dy)
        db = None if self._bias is None else _allocate_on(self._bias, self._device)
        # Extras' own constructor takes three times as long.
        extras = _new_tuple(Extras, (*_NO_VALUES, {})) if self._shares_copies else NO_EXTRAS
        if self._dgrad is not None:
            dx = self._dgrad(dy, w, extras)
        if self._wgrad is not None:
            if db is not None:
                extras = _new_tuple(Extras, (None, db, *extras[2:]))
            dw = self._wgrad(dy, x, extras) if self._transposed else self._wgrad(x, dy, extras)
        elif self._sum_bias is not None and db is not None:
            with torch.cuda.device(dy.get_device()):
                self._sum_bias(dy, db)
        return dx, dw, db
