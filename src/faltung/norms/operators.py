"""Group norm with an activation, as operators for compiled graphs. Their arguments are the call path's."""

from typing import Any

import torch
from torch import Tensor

from faltung.api.packed import TAGS
from faltung.calls import replay
from faltung.calls.call import Operator
from faltung.calls.serving import serve
from faltung.compat import hidden_from_dynamo
from faltung.norms import grouped

_ENDING = "bool channels_last, str activation, float alpha"
_PARAMETERS = "Tensor? weight, Tensor? bias, int groups, float eps"
_SCHEMAS = {
    "group_norm": f"Tensor x, {_PARAMETERS}, ScalarType dtype, {_ENDING}",
    "group_norm_backward": (
        f"Tensor dy, Tensor x, Tensor mean, Tensor rstd, {_PARAMETERS}, bool[] wanted, {_ENDING}"
    ),
}
_library = torch.library.Library("faltung", "FRAGMENT")


def _empty_results(*values: Any) -> tuple[Tensor, ...]:
    a = grouped.FORWARD.arguments(*values)
    statistics = (a.x.new_empty(a.x.shape[0], a.groups, dtype=torch.float32) for _ in range(2))
    return grouped.empty_like_x(a, a.dtype), *statistics


def _empty_gradients(*values: Any) -> tuple[Tensor | None, ...]:
    a = grouped.BACKWARD.arguments(*values)
    of_parameters = (a.weight.new_empty(a.x.shape[1]) if wanted else None for wanted in a.wanted[1:])
    return grouped.empty_like_x(a, a.x.dtype) if a.wanted[0] else None, *of_parameters


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    a = grouped.FORWARD.arguments(*inputs)
    ctx.save_for_backward(a.x, *output[1:], a.weight, a.bias)
    ctx.mark_non_differentiable(*output[1:])
    ctx.settings, ctx.ending = (a.groups, a.eps), (a.channels_last, a.activation, a.alpha)


def _gradients(ctx: Any, dy: Tensor, *_: Any) -> tuple[Tensor | None, ...]:
    wanted = list(ctx.needs_input_grad[:3])
    return *BACKWARD(dy, *ctx.saved_tensors, *ctx.settings, wanted, *ctx.ending), *[None] * 6


def _define(name: str, operator: Operator, fake: Any) -> Any:
    _library.define(f"{name}({_SCHEMAS[name]}) -> (Tensor, Tensor, Tensor)", tags=TAGS)
    for key in ("CPU", "CUDA"):
        _library.impl(name, hidden_from_dynamo(lambda *values: serve(operator, values)), key)
    torch.library.register_fake(f"faltung::{name}", fake, lib=_library)
    replay.replayer.cover(f"faltung::{name}", operator)
    return getattr(torch.ops.faltung, name).default


FORWARD = _define("group_norm", grouped.FORWARD, _empty_results)
BACKWARD = _define("group_norm_backward", grouped.BACKWARD, _empty_gradients)
torch.library.register_autograd(FORWARD, _gradients, setup_context=_save, lib=_library)
replay.replayer.cover("faltung::group_norm", grouped.FORWARD, above_autograd=True)
