"""Run a candidate on dense, aligned, channels-last copies of some of its tensors."""

from __future__ import annotations

from torch import Tensor

from faltung.algorithms.base import Extras, Runner, Unsupported
from faltung.algorithms.shared.finish import Finished, finish_workspace, raw_problem
from faltung.algorithms.shared.finish_pass import KernelPass, make_pass
from faltung.devices import allocator
from faltung.integers import round_up
from faltung.problem import NO_EPILOGUE, ROLES, Device, Problem, Role, TensorSpec


def staged_problem(problem: Problem, roles: str, multiple: int = 1) -> Problem:
    """Each of `roles`, letters of "xwy", becomes dense, aligned and channels-last.

    A channel count is padded to `multiple` where both tensors that have it are named. If that pads the
    result or the bias gradient, the staged problem is a raw one, and `Staged` does the rest.
    """
    if not roles:
        return problem

    def padded(count: int, owners: str) -> int:
        return round_up(count, multiple) if owners[0] in roles and owners[1] in roles else count

    x, w, y = problem.x.shape, problem.w.shape, problem.y.shape
    channels, filters = padded(x[1], "xw"), padded(y[1], "wy")
    if (channels, filters) != (x[1], y[1]) and (problem.groups > 1 or problem.epilogue.weight_zero_point):
        raise Unsupported("channels can't be padded with groups or a weight zero point")
    shapes: dict[Role, tuple[int, ...]] = {
        "x": (x[0], channels, *x[2:]),
        "w": (filters, channels // problem.groups, *w[2:]),
        "y": (y[0], filters, *y[2:]),
    }
    per_channel = ("x" if problem.transposed else "y") if problem.kind == "wgrad" else ROLES[problem.kind][2]
    if shapes[per_channel] != problem.spec(per_channel).shape:
        problem = raw_problem(problem)
    specs = {}
    for role, shape in shapes.items():
        spec = problem.spec(role)
        if role in roles and not (spec.shape == shape and spec.aligned and spec.is_channels_last):
            specs[role] = TensorSpec.dense(shape, spec.dtype, channels_last=True)
    return problem.with_specs(specs)


def staging_bytes(problem: Problem, staged: Problem, partial_sums: bool = True) -> int:
    """What `Staged` needs beside its inner runner."""
    if staged is problem:
        return 0
    operands = ((problem.first, staged.first), (problem.second, staged.second))
    # A copy's rows may be padded, so it can span more than its elements.
    copies = [copy for original, copy in operands if copy is not original and copy != original]
    return sum([copy.span * copy.dtype.itemsize for copy in copies]) + finish_workspace(
        problem, partial_sums, staged
    )


class LayoutCopy:
    """Copy between any strides, with no workspace. The first two axes are cropped or padded with zeros."""

    def __init__(self, source: TensorSpec, target: TensorSpec, device: Device, to_tf32: bool = False) -> None:
        self._pass = (
            KernelPass(source, target, NO_EPILOGUE, device, to_tf32)
            if to_tf32
            else make_pass(source, target, NO_EPILOGUE, device)
        )
        self._allocate = allocator(target.shape, target.strides, target.dtype, device)
        self.target, self.to_tf32 = target, to_tf32

    def __call__(self, source: Tensor, target: Tensor) -> None:
        self._pass(source, target)

    def fresh(self, source: Tensor) -> Tensor:
        target = self._allocate()
        self._pass(source, target)
        return target


def _gradient_operand(problem: Problem) -> int:
    """Which operand of a backward pass is the layer's output gradient."""
    return int(problem.kind == "wgrad" and not problem.transposed)


class _OnCopies(Runner):
    """The inner runner, fed from operands laid out as `problem`'s."""

    def __init__(self, problem: Problem, inner: Runner, rounded: str) -> None:
        super().__init__(inner.problem)
        self._write = inner.write
        self._copies: list[LayoutCopy | None] = []
        for role in ROLES[problem.kind][:2]:
            original, copy = problem.spec(role), inner.problem.spec(role)
            is_copied = role in rounded or (copy is not original and copy != original)
            self._copies.append(
                LayoutCopy(original, copy, problem.device, role in rounded) if is_copied else None
            )
        self._gradient = _gradient_operand(problem)

    def write(self, first: Tensor, second: Tensor, result: Tensor, extras: Extras) -> None:
        operands, shared = [first, second], extras.shared_copies
        for i, copy in enumerate(self._copies):
            if copy and shared is not None and i == self._gradient:
                key = (operands[i].data_ptr(), copy.target, copy.to_tf32)
                if key not in shared:
                    shared[key] = copy.fresh(operands[i])
                operands[i] = shared[key]
            elif copy:
                operands[i] = copy.fresh(operands[i])
        self._write(operands[0], operands[1], result, extras)


class Staged(Finished):
    """Copies in the operands whose specs differ from the inner runner's, and copies the result back.

    If the inner runner's problem is a raw one, the copy back applies the epilogue. The operands named
    in `rounded` are always copied, and rounded to TF32 on the way.
    """

    def __init__(
        self, problem: Problem, inner_runner: Runner, partial_sums: bool = True, rounded: str = ""
    ) -> None:
        super().__init__(problem, _OnCopies(problem, inner_runner, rounded), partial_sums)
        gradient = ROLES[problem.kind][_gradient_operand(problem)]
        self._gradient_copy = (inner_runner.problem.spec(gradient), gradient in rounded)

    def write(self, first: Tensor, second: Tensor, result: Tensor, extras: Extras) -> None:
        shared = extras.shared_copies
        # A copy that this pass can't use would come on top of its stated workspace.
        if shared and any(key[1:] != self._gradient_copy for key in shared):
            shared.clear()
        super().write(first, second, result, extras)
