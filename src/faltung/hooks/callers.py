"""Tell a call that a graph makes from one of eager code, for `channels_last=True`.

A compiled or exported graph was made for PyTorch's strides, and asserts them or takes views that need them.
PyTorch keeps no flag for a graph that is running, so the Python stack tells.
"""

import functools
import inspect
import itertools
import os
from collections.abc import Callable

import torch

from faltung.calls.call import Call, Operator, Planned

_TORCH = os.path.dirname(torch.__file__) + os.sep
_RUN_GRAPHS = tuple(
    _TORCH + os.path.join(*path, "")
    for path in (["_inductor"], ["_functorch", "_aot_autograd"], ["export"], ["fx"])
)
# A checkpoint repeats eager code, even when a compiled backward pass asks it to.
_RUNS_EAGER_CODE = os.path.join(_TORCH, "utils", "checkpoint.py")


@functools.lru_cache(maxsize=4096)
def _runs_a_graph(filename: str) -> bool | None:
    if filename.startswith(_RUN_GRAPHS) or filename.startswith("<eval_with_key>"):
        return True
    return False if filename == _RUNS_EAGER_CODE else None


def is_eager() -> bool:
    """By the nearest caller that tells."""
    frame = inspect.currentframe()
    while frame is not None:
        if (verdict := _runs_a_graph(frame.f_code.co_filename)) is not None:
            return not verdict
        frame = frame.f_back
    return True


def by_caller(
    operator: Operator, plan_channels_last: Callable[[Call], Planned | None]
) -> Callable[[], Operator]:
    """A function that gives the operator for the call at hand.

    Neither is the given one. Native code replays that from inside the dispatcher, whoever calls.
    """
    scalars = list(itertools.compress(operator.arguments._fields, operator.is_scalar))
    for_graphs = Operator(
        operator.arguments, operator.plan, operator.otherwise, scalars, activations=operator.activations
    )
    for_eager = Operator(operator.arguments, plan_channels_last, operator.otherwise, scalars)
    return lambda: for_eager if is_eager() else for_graphs
