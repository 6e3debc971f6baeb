"""What follows a convolution's sums: the public steps, their flat form, and their gradients."""

from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Real

from torch import Tensor

from faltung.activations import ACTIVATIONS
from faltung.calls.convolution import Step


def is_number(value: object) -> bool:
    return isinstance(value, (float, int, Real))


@dataclass(frozen=True, eq=False)
class Sum:
    """Add `scale * tensor`. The tensor broadcasts to the output's shape, and may be an integer one."""

    tensor: Tensor
    scale: float = 1.0

    def __post_init__(self) -> None:
        if not isinstance(self.tensor, Tensor):
            raise TypeError(f"Sum's tensor must be a tensor, not {type(self.tensor).__name__}")
        if not is_number(self.scale):
            raise TypeError(f"Sum's scale must be a number, not {self.scale!r}")


@dataclass(frozen=True)
class Activation:
    """Apply relu, leaky_relu, clipped_relu, elu, tanh, sigmoid, silu or gelu.

    `alpha` is leaky_relu's slope (0.01), clipped_relu's ceiling (6) or elu's factor (1).
    """

    name: str
    alpha: float | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or self.name not in ACTIVATIONS:
            raise ValueError(f"Activation's name must be one of {', '.join(ACTIVATIONS)}, not {self.name!r}")
        if self.alpha is None:
            return
        if ACTIVATIONS[self.name].default_alpha is None:
            raise ValueError(f"{self.name} takes no alpha, but got alpha={self.alpha!r}")
        if not is_number(self.alpha):
            raise TypeError(f"{self.name}'s alpha must be a number, not {self.alpha!r}")
        if self.alpha != self.alpha or (self.name == "clipped_relu" and self.alpha < 0):
            raise ValueError(f"{self.name} can't have alpha={self.alpha!r}")


def flat_step(post_op: Sum | Activation) -> Step:
    if isinstance(post_op, Sum):
        return "sum", float(post_op.scale)
    if not isinstance(post_op, Activation):
        raise TypeError(f"post_ops may hold only faltung.Sum and faltung.Activation, not {post_op!r}")
    alpha = (ACTIVATIONS[post_op.name].default_alpha or 0.0) if post_op.alpha is None else post_op.alpha
    return post_op.name, float(alpha)


def has_activation(steps: Sequence[Step]) -> bool:
    return any(name != "sum" for name, _ in steps)


def output_suffices(steps: Sequence[Step]) -> bool:
    """Whether the one activation comes last, and its output can stand in for its input in the gradient."""
    if not steps or has_activation(steps[:-1]):
        return False
    name, alpha = steps[-1]
    return name != "sum" and ACTIVATIONS[name].output_suffices(alpha)


def replay(value: Tensor, steps: Sequence[Step], sums: Sequence[Tensor]) -> list[Tensor]:
    """The value before each step, and after the last."""
    values, addends = [value], iter(sums)
    for name, number in steps:
        if name == "sum":
            value = value.add(next(addends).to(value.dtype), alpha=number)
        else:
            value = ACTIVATIONS[name].value(value, number)
        values.append(value)
    return values


def step_gradients(
    gradient: Tensor, steps: Sequence[Step], values: Sequence[Tensor], wanted_sums: Sequence[bool]
) -> tuple[Tensor, list[Tensor | None]]:
    """The gradients of the first step's input and of the summed tensors. Only activations read `values`."""
    of_sums: list[Tensor | None] = []
    wanted = reversed(wanted_sums)
    for index, (name, number) in reversed(list(enumerate(steps))):
        if name != "sum":
            before, after = values[index], values[index + 1]
            gradient = ACTIVATIONS[name].gradient(gradient.to(after.dtype), before, after, number)
        elif next(wanted):
            of_sums.append(gradient if number == 1 else gradient * number)
        else:
            of_sums.append(None)
    return gradient, of_sums[::-1]
