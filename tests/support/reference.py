"""The definition of each pass in float64, tap by tap. It shares no code with the algorithms."""

import itertools

import torch
import torch.nn.functional as F

from faltung.problem import SumStep

ACTIVATIONS = {
    "relu": lambda v, _: F.relu(v),
    "leaky_relu": F.leaky_relu,
    "clipped_relu": lambda v, alpha: v.clamp(0, alpha),
    "elu": F.elu,
    "tanh": lambda v, _: v.tanh(),
    "sigmoid": lambda v, _: v.sigmoid(),
    "silu": lambda v, _: F.silu(v),
    "gelu": lambda v, _: F.gelu(v),
}


def _windows(problem):
    """For each tap: its index in w, and the positions of x and of y that it joins."""
    for tap in itertools.product(*map(range, problem.kernel)):
        in_x, in_y = [...], [...]
        for axis, t in enumerate(tap):
            stride, shift = problem.stride[axis], t * problem.dilation[axis] - problem.padding[axis]
            start = max(0, -(shift // stride))
            stop = min(problem.y.shape[2 + axis], (problem.x.shape[2 + axis] - 1 - shift) // stride + 1)
            if start >= stop:
                break
            in_y.append(slice(start, stop))
            in_x.append(slice(start * stride + shift, (stop - 1) * stride + shift + 1, stride))
        else:
            in_w = [k - 1 - t for k, t in zip(problem.kernel, tap, strict=True)] if problem.flip else tap
            yield (..., *in_w), tuple(in_x), tuple(in_y)


def convolve(problem, first, second):
    """The sums of a pass, with no epilogue."""
    result = torch.zeros(problem.result.shape, dtype=torch.float64, device=first.device)
    first, second = first.double(), second.double()
    x, w, y = {
        "forward": (first, second, result),
        "dgrad": (result, second, first),
        "wgrad": (first, result, second),
    }[problem.kind]
    groups = (problem.groups, -1)
    x, w, y = x.unflatten(1, groups), w.unflatten(0, groups), y.unflatten(1, groups)
    for in_w, in_x, in_y in _windows(problem):
        if problem.kind == "forward":
            y[in_y] += torch.einsum("ngc...,gkc->ngk...", x[in_x], w[in_w])
        elif problem.kind == "dgrad":
            x[in_x] += torch.einsum("ngk...,gkc->ngc...", y[in_y], w[in_w])
        else:
            w[in_w] += torch.einsum("ngcp,ngkp->gkc", x[in_x].flatten(3), y[in_y].flatten(3))
    return result


def per_channel(problem, value):
    return value.double().view(-1, *[1] * problem.rank) if torch.is_tensor(value) else value


def without_zero_points(problem, first, second, extras):
    zero_point = extras.weight_zero_point
    if torch.is_tensor(zero_point):
        if problem.kind == "forward":
            zero_point = zero_point.view(-1, 1)
        else:
            zero_point = zero_point.view(problem.groups, -1).repeat_interleave(problem.group_filters, 0)
        zero_point = zero_point.view(*zero_point.shape, *[1] * problem.rank)
    return first.double() - extras.input_zero_point, second.double() - zero_point


def apply_epilogue(problem, value, extras):
    """Everything up to, but not including, the rounding to the result's dtype."""
    if extras.bias is not None:
        value = value + per_channel(problem, extras.bias)
    value = value * per_channel(problem, extras.scale)
    sums = zip(extras.sums, extras.sum_scales, strict=True)
    for step in problem.epilogue.steps:
        if isinstance(step, SumStep):
            tensor, scale = next(sums)
            value = value + scale * tensor.double()
        else:
            value = ACTIVATIONS[step.name](value, step.alpha)
    return value


def rounded_to_tf32(tensor):
    """To 11 significant bits, half to even."""
    fraction, exponent = torch.frexp(tensor.double())
    return torch.ldexp((fraction * 2**11).round() / 2**11, exponent).float()
