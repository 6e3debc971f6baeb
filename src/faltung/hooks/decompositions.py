"""Bring to the dispatcher what PyTorch's deterministic switch diverts in Python.

With the switch on, `F.interpolate` and `F.pad` index their input instead of calling their operators, so
backward sorts indices as many as the output has elements. They look those decompositions up at every call.
Traced graphs keep them: they repeat, and a graph may be cached or exported for use without Faltung.
"""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from faltung import compat
from faltung.api.autograd import are_plain
from faltung.calls import state
from faltung.compat import hidden_from_dynamo
from faltung.dtypes import FLOATS
from faltung.errors import FaltungError
from faltung.pooling import passes

_FEWEST_CHANNELS_LAST = 16  # with fewer channels, the decomposition's result is contiguous on a GPU


def _interpolate(x: Tensor, *arguments: Any) -> Tensor:
    """With the decomposition's dtype and strides."""
    operator = {3: "upsample_linear1d", 4: "upsample_bilinear2d", 5: "upsample_trilinear3d"}[x.dim()]
    with compat.no_autocast():
        y = getattr(torch.ops.aten, operator).vec(x, *arguments)
    return y if x.shape[1] >= _FEWEST_CHANNELS_LAST else y.contiguous()


def _pad(x: Tensor, padding: Sequence[int]) -> Tensor:
    return torch.ops.aten.pad(x, padding, "replicate")


def _diverting(
    to_operator: Callable[..., Tensor], decomposition: Callable[..., Tensor]
) -> Callable[..., Tensor]:
    @functools.wraps(decomposition)
    @hidden_from_dynamo
    def diverted(x: Tensor, *arguments: Any, **named: Any) -> Tensor:
        if not (torch.compiler.is_dynamo_compiling() or named) and _has_kernels(x):
            # The decomposition takes some calls that the operator rejects, and words the errors for the rest.
            with contextlib.suppress(RuntimeError):
                return to_operator(x, *arguments)
        return decomposition(x, *arguments, **named)

    return diverted


def _has_kernels(x: Tensor) -> bool:
    is_on = state.enabled_policy() is not None and compat.deterministic_algorithms()
    return is_on and are_plain([x]) and x.dtype in FLOATS and passes.has_kernels(x.device)


def _allowing_unpooling(alert: Callable[[str], None]) -> Callable[[str], None]:
    """`torch.compile` turns `max_unpool` into `index_put`, which the switch makes repeat, yet it refuses."""

    @functools.wraps(alert)
    def alert_of_others(caller: str) -> None:
        if not (caller.startswith("max_unpooling") and state.enabled_policy()):
            alert(caller)

    return alert_of_others


@functools.cache
def install() -> None:
    wrappers: dict[str, Callable[[Any], Any]] = {
        "interpolate_by_indexing": functools.partial(_diverting, _interpolate),
        "replicate_by_indexing": functools.partial(_diverting, _pad),
        "alert_not_deterministic": _allowing_unpooling,
    }
    for name, wrap in wrappers.items():
        with contextlib.suppress(FaltungError):  # PyTorch's own behaviour stays, which repeats or raises
            compat.replace(name, wrap(getattr(compat, name)))
