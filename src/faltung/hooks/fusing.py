"""Add the fusion pass to a compilation, and have Dynamo compile again when the policy changes."""

import functools
from collections.abc import Callable
from typing import Any

from faltung import compat
from faltung.calls import state
from faltung.errors import FaltungError
from faltung.policy import Policy

_PRIVATE_NAMES = (
    *("AttrSource", "CustomGraphPass", "FakeTensor", "GuardBuilder", "ImportSource", "OpOverload"),
    *("TracingContext", "find_schema", "force_stride_order", "inductor_state", "install_guard"),
    *("is_transformed", "layout_constraint", "lowerings", "max_pool_with_offsets", "python_dispatcher"),
    *("topological_sort", "unchecked_index", "unchecked_index_put", "multiply_each"),
)
# What a graph is compiled for: the text of a policy that fuses, or "". It is None until the first such
# policy, and graphs get no guard before then.
guarded: str | None = None


def follow(policy: Policy | None) -> None:
    global guarded
    if policy and policy.fuse:
        guarded = repr(policy)
    elif guarded:
        guarded = ""


def _install_guard() -> None:
    package, *path = f"{__name__}.guarded".split(".")
    source = functools.reduce(compat.AttrSource, path, compat.ImportSource(package))
    compat.install_guard(source.make_guard(compat.GuardBuilder.EQUALS_MATCH))


def prepare(backend: Any, graph: Any, option: Callable[[str], Any]) -> dict[str, Any]:
    """Take the norms of a graph with convolutions, and give the options to add for the rest.

    AOTInductor's must run without Faltung.
    """
    if guarded is None or backend.compiler_name != "inductor":
        return {}
    try:
        for name in _PRIVATE_NAMES:  # now, rather than halfway through a graph
            getattr(compat, name)
    except FaltungError as error:
        compat.warn_once(str(error), "compiled graphs stay as they are")
        return {}
    if not compat.TracingContext.try_get():  # the caller isn't Dynamo, so there can be no guard
        return {}
    _install_guard()
    if not ((policy := state.enabled_policy()) and policy.fuse):
        return {}
    from faltung.fusion import demands, norms, passes, quantized

    if not demands.objection(policy, []):
        quantized.drop_constant_zeros(graph)
        if policy.norms:
            norms.take_norms(graph)
    return passes.options(policy, option)
