"""Plan a convolution's passes, for whichever operator asks."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from faltung import selection
from faltung.algorithms.base import NO_EXTRAS, Extras, quick_extras
from faltung.algorithms.shared.bias_gradient import BiasGradient, bias_gradient_workspace
from faltung.calls.geometry import Geometry
from faltung.calls.problems import gradient_problems, pass_problem
from faltung.devices import allocator_of, describe
from faltung.policy import Policy
from faltung.problem import ActivationStep, Device, Epilogue, Pass, Problem, SumStep, TensorSpec
from faltung.selection.plan import on_device

MaybeTensor = Tensor | None
Gradients = tuple[MaybeTensor, MaybeTensor, MaybeTensor]
# ("sum", its scale), or an activation's name and its alpha.
Step = tuple[str, float]


class Convolution(NamedTuple):
    geometry: Geometry
    channels_last: bool  # the layout of the output and of both gradients
    policy: Policy | None  # resolved, for all that this module does


class Tail(NamedTuple):
    """The parts of a call's epilogue that aren't tensors."""

    out_dtype: torch.dtype
    steps: tuple[Step, ...] = ()
    scale: float = 1.0
    input_zero_point: int = 0
    weight_zero_point: int = 0
    output_zero_point: int = 0


class ForwardTensors(NamedTuple):
    x: Tensor
    w: Tensor
    bias: MaybeTensor = None
    scales: MaybeTensor = None
    zero_points: MaybeTensor = None
    sums: Sequence[Tensor] = ()

    @classmethod
    def of(cls, flat: Sequence[Any]) -> "ForwardTensors":
        """Autograd sees only tensors that are arguments of their own, so there the sums come loose."""
        x, w, bias, scales, zero_points, *sums = flat
        return cls(x, w, bias, scales, zero_points, sums)

    def extras(self, tail: Tail) -> Extras:
        return Extras(
            bias=None if self.bias is None else self.bias.contiguous(),
            scale=tail.scale if self.scales is None else self.scales.contiguous(),
            sums=tuple(self.sums),
            sum_scales=tuple([number for name, number in tail.steps if name == "sum"]),
            input_zero_point=tail.input_zero_point,
            weight_zero_point=tail.weight_zero_point
            if self.zero_points is None
            else self.zero_points.contiguous(),
            output_zero_point=tail.output_zero_point,
        )


_NO_STEPS = Tail(torch.float32)[1:]
_bias_alone = functools.cache(Epilogue)


def _epilogue(tail: Tail, tensors: ForwardTensors) -> Epilogue:
    if tail[1:] == _NO_STEPS and tensors.scales is None and tensors.zero_points is None:
        return _bias_alone(None if tensors.bias is None else tensors.bias.dtype)
    sums = iter(tensors.sums)
    steps = [
        SumStep(TensorSpec.of(next(sums)), number != 1) if name == "sum" else ActivationStep(name, number)
        for name, number in tail.steps
    ]
    by_channel = tensors.zero_points is not None
    return Epilogue(
        bias=None if tensors.bias is None else tensors.bias.dtype,
        scale="channel" if tensors.scales is not None else "tensor" if tail.scale != 1 else None,
        steps=tuple(steps),
        input_zero_point=tail.input_zero_point != 0,
        weight_zero_point="channel" if by_channel else "tensor" if tail.weight_zero_point else None,
        output_zero_point=tail.output_zero_point != 0,
    )


def forward_problem(layer: Convolution, tail: Tail, tensors: ForwardTensors) -> Problem:
    assert layer.policy is not None
    y = TensorSpec.dense(layer.geometry.y_shape, tail.out_dtype, layer.channels_last)
    specs, device = (TensorSpec.of(tensors.x), TensorSpec.of(tensors.w), y), describe(tensors.x.device)
    tf32 = bool(layer.policy.tf32)
    return pass_problem("forward", layer.geometry, *specs, device, tf32, epilogue=_epilogue(tail, tensors))


def expected_gradients(layer: Convolution, forward: Problem, wanted: Sequence[bool]) -> dict[Pass, Problem]:
    """What backward will ask for, given which of the input, weight and bias want gradients."""
    dy = replace(forward.result, dtype=forward.dtype)
    x, w = forward.first if wanted[1] else None, forward.second if wanted[0] else None
    return gradient_problems(
        layer.geometry, layer.channels_last, dy, x, w, forward.device, forward.tf32, wanted[2]
    )


def plan_forward(layer: Convolution, tail: Tail, tensors: ForwardTensors, earlier: int) -> selection.Plan:
    """While a new layer is tuned, the kernels of the gradients that it will need compile."""
    problem, policy = forward_problem(layer, tail, tensors), layer.policy
    assert policy is not None
    is_training = torch.is_grad_enabled()

    def prefetch_gradients() -> None:
        wanted = [
            is_training and t is not None and t.requires_grad for t in (tensors.x, tensors.w, tensors.bias)
        ]
        for gradient in expected_gradients(layer, problem, wanted).values():
            selection.prefetch(gradient, policy)

    return selection.plan_for(problem, policy, earlier=earlier, before_search=prefetch_gradients)


def _allocator_on(spec: TensorSpec, device: Device) -> Callable[[], Tensor]:
    return on_device(allocator_of(spec, device), device)


class Backward:
    """A layer's gradients: the input's if made with w, the weight's if made with x, and the bias's."""

    def __init__(
        self, layer: Convolution, dy: Tensor, x: MaybeTensor, w: MaybeTensor, bias_grad: bool, earlier: int
    ) -> None:
        geometry, channels_last, policy = layer
        assert policy is not None
        device, limit, spec = describe(dy.device), policy.limit, TensorSpec.of(dy)
        self._device_index, self._transposed = dy.get_device(), geometry.transposed
        self._allocate_bias = self._allocate_dense_dy = self._sum_bias = None
        if bias_grad:
            self._allocate_bias = _allocator_on(TensorSpec.dense(spec.shape[1:2], spec.dtype), device)

        # Fast kernels can't read a broadcast gradient, such as that of `sum`.
        if (
            limit is None
            and 0 in spec.strides
            and any(size > 1 and not step for size, step in zip(spec.shape, spec.strides, strict=True))
        ):
            spec = TensorSpec.dense(spec.shape, spec.dtype, channels_last)
            self._allocate_dense_dy = _allocator_on(spec, device)

        x_spec, w_spec = (None if tensor is None else TensorSpec.of(tensor) for tensor in (x, w))
        problems = gradient_problems(
            geometry, channels_last, spec, x_spec, w_spec, device, bool(policy.tf32), bias_grad
        )
        plans = {name: selection.plan_for(each, policy, earlier=earlier) for name, each in problems.items()}
        self.plans, self._dgrad, self._wgrad = list(plans.values()), plans.get("dgrad"), plans.get("wgrad")
        # A copy kept from the first gradient would add to the second's workspace.
        self._shares_copies = len(plans) == 2 and limit is None
        if bias_grad and x is None:
            partial_sums = limit is None or bias_gradient_workspace(spec, device, True) <= limit
            self._sum_bias = BiasGradient(spec, device, partial_sums)

    def __call__(self, dy: Tensor, x: Any, w: Any) -> Gradients:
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
