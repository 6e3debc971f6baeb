"""Whether the policy can serve a rewritten call. What it can't serve must stay as it was."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from faltung import compat
from faltung.calls import state
from faltung.calls.convolution import Convolution, ForwardTensors, Tail, forward_problem
from faltung.calls.geometry import Geometry
from faltung.calls.problems import gradient_problems
from faltung.devices import describe
from faltung.fusion.graphs import hints, is_static, value
from faltung.fusion.layers import BROADCAST, Layer
from faltung.launch.kernel import triton_unavailable
from faltung.policy import Policy
from faltung.problem import Problem, TensorSpec, changed, dense_strides
from faltung.selection.listing import Listing
from faltung.selection.store import holdings
from faltung.selection.text import describe_pass


def objection(policy: Policy, inputs: Sequence[Tensor]) -> str | None:
    """Why a graph whose convolutions have these inputs must stay as it is."""
    for device in {x.device for x in inputs}:
        # An epilogue would be a row of PyTorch's operators, which is slower than Inductor's one loop.
        if reason := triton_unavailable(describe(device)):
            return f"Faltung's kernels don't run on {device} ({reason})"
    if policy.batch_invariant:
        return "the batch's size could decide what is fused, and so the bits"
    if narrows(policy) and not all(map(is_static, inputs)):
        return "its sizes are dynamic, and the policy's limit or filters may refuse a later one"
    return None


def narrows(policy: Policy) -> bool:
    return bool(policy.force or policy.allow or policy.deny or policy.require or policy.limit is not None)


def _refusal(problems: Iterable[Problem], policy: Policy) -> str | None:
    for problem in problems:
        if holdings.is_tuned_ahead(policy) and not holdings.has_choice(problem, policy):
            return f"no choice is stored for the {describe_pass(problem)}"
        # Otherwise PyTorch's kernel is the last resort, and it takes any epilogue.
        if narrows(policy) or policy.deterministic or problem.is_integer:
            with compat.no_dispatch_modes():
                if next(Listing(problem, policy).eligible(), None) is None:
                    return f"the policy has no candidate for the {describe_pass(problem)}"
    return None


def _resolved(policy: Policy, x: Tensor) -> Policy:
    return state.resolve(policy, state.settings_for(x.dtype, x.is_cuda))


def _stand_in(source: Any) -> Tensor | None:
    """With the strides that the call will get."""
    if (tensor := value(source)) is None:
        return None
    shape, strides = hints(tensor.shape), hints(tensor.stride())
    if tensor.dim() > 1 and not source.meta.get(BROADCAST):
        strides = dense_strides(shape, channels_last=True)
    return torch.empty_strided(shape, strides, dtype=tensor.dtype, device="meta")


def _forward_refusal(
    policy: Policy, x: Tensor, g: Geometry, tail: Tail, stand_ins: Sequence[Any]
) -> str | None:
    policy, device = _resolved(policy, x), describe(x.device)
    problem = forward_problem(Convolution(g, True, policy), tail, ForwardTensors.of(stand_ins))
    tf32 = bool(policy.tf32) and device.is_gpu and x.dtype == torch.float32
    return _refusal([changed(problem, device=device, tf32=tf32)], policy)


def forward_refusal(policy: Policy, layer: Layer, tail: Tail, tensors: Sequence[Any]) -> str | None:
    """The tensors are the nodes for `ForwardTensors.of`."""
    x = value(tensors[0])
    with compat.no_dispatch_modes():
        return _forward_refusal(
            policy, x, layer.geometry(hints(x.shape)), tail, list(map(_stand_in, tensors))
        )


def summed_gradient_refusal(policy: Policy, layer: Layer, x: Tensor, factor: float) -> str | None:
    """Of the input gradient with a sum."""
    if narrows(policy) or policy.deterministic:
        return "the policy's candidates are for a gradient"
    g = layer.reversed_geometry(hints(x.shape))
    with compat.no_dispatch_modes():
        dy, w, addend = (
            torch.empty_strided(shape, dense_strides(shape, channels_last=True), dtype=x.dtype, device="meta")
            for shape in (g.x_shape, g.w_shape, g.y_shape)
        )
        tail = Tail(x.dtype, (("sum", factor),))
        return _forward_refusal(policy, x, g, tail, [dy, w, None, None, None, addend])


def backward_refusal(policy: Policy, layer: Layer, x: Tensor, wanted: Sequence[bool]) -> str | None:
    policy, g = _resolved(policy, x), layer.geometry(hints(x.shape))
    x_spec, w, dy = (TensorSpec.dense(shape, x.dtype, True) for shape in (g.x_shape, g.w_shape, g.y_shape))
    read = x_spec if wanted[1] else None, w if wanted[0] else None
    problems = gradient_problems(g, True, dy, *read, describe(x.device), bool(policy.tf32), wanted[2])
    return _refusal(problems.values(), policy)
