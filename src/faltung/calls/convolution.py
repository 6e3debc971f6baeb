"""The first call of a layer: turn its tensors into problems, get their plans, and keep them for the next."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from faltung import recording, selection
from faltung.algorithms.base import NO_EXTRAS, quick_extras
from faltung.algorithms.shared.bias_gradient import BiasGradient, bias_gradient_workspace
from faltung.api.post_ops import Tail
from faltung.calls.geometry import Geometry
from faltung.calls.problems import gradient_problems, pass_problem
from faltung.devices import allocator, describe
from faltung.policy import Policy
from faltung.problem import ActivationStep, Device, Epilogue, Pass, Problem, SumStep, TensorSpec

MOST_CALLS = 4096

# A call's cheap key -> what serves it. Every entry has `provisional`, and is planned again while that is set.
calls: dict[Hashable, Any] = {}

Entry = TypeVar("Entry")
MaybeTensor = Tensor | None


class Layer(NamedTuple):
    geometry: Geometry
    channels_last: bool  # the layout of the output and of both gradients
    policy: Policy | None


def remember(key: Hashable, entry: Entry) -> Entry:
    if len(calls) >= MOST_CALLS:
        calls.clear()  # safe among threads without a lock; selection still holds the plans in use
        recording.outdate()  # which bounds the replays too
    calls[key] = entry
    return entry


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


def _allocator_on(spec: TensorSpec, device: Device) -> Callable[[], Tensor]:
    allocate = allocator(spec.shape, spec.strides, spec.dtype, device)

    def switch_and_allocate() -> Tensor:
        with torch.cuda.device(device.index):
            return allocate()

    return switch_and_allocate if device.is_gpu and torch.cuda.device_count() > 1 else allocate


class Backward:
    """A layer's gradients: the input's if made with w, the weight's if made with x, and the bias's."""

    def __init__(self, layer: Layer, dy: Tensor, x: MaybeTensor, w: MaybeTensor, bias_grad: bool) -> None:
        geometry, channels_last, policy = layer
        assert policy is not None
        device, limit, spec = describe(dy.device), policy.limit, TensorSpec.of(dy)
        self._device_index, self._transposed = dy.get_device(), geometry.transposed
        bias = TensorSpec.dense(spec.shape[1:2], spec.dtype)
        self._allocate_bias = _allocator_on(bias, device) if bias_grad else None

        # Fast kernels can't read a broadcast gradient, such as that of `sum`.
        broadcast = any(size > 1 and stride == 0 for size, stride in zip(dy.shape, dy.stride(), strict=True))
        self._allocate_dense_dy = None
        if broadcast and limit is None:
            spec = TensorSpec.dense(spec.shape, spec.dtype, channels_last)
            self._allocate_dense_dy = _allocator_on(spec, device)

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
        if self._allocate_dense_dy is not None:
            dy = self._allocate_dense_dy().copy_(dy)
        db = None if self._allocate_bias is None else self._allocate_bias()
        extras = quick_extras(None, None, {}) if self._shares_copies else NO_EXTRAS
        if self._dgrad is not None:
            dx = self._dgrad(dy, w, extras)
        if self._wgrad is not None:
            if db is not None:
                extras = quick_extras(None, db, extras.shared_copies)
            dw = self._wgrad(dy, x, extras) if self._transposed else self._wgrad(x, dy, extras)
        elif self._sum_bias is not None and db is not None:
            with torch.cuda.device(self._device_index):
                self._sum_bias(dy, db)
        return dx, dw, db
