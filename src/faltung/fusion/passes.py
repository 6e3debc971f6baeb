"""The two passes that Inductor runs: one surveys forward and backward together, and one rewrites each."""

import copy
import functools
import hashlib
import operator
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

import faltung
from faltung import compat
from faltung.calls.convolution import Tail
from faltung.fusion import demands, layout, parameters, quantized
from faltung.fusion.graphs import (
    arguments,
    calls,
    erase_unused_views,
    evaluate,
    is_operator,
    is_tensor,
    outputs,
    value,
)
from faltung.fusion.layers import BACKWARD, FORWARD, is_ordinary, layer_of, operands
from faltung.fusion.rewriting import Refused, Rewriter, log
from faltung.policy import Policy
from faltung.selection.store import holdings
from faltung.selection.store.environment import source_hash

_OPERATOR_FILES = ("api/packed.py", "norms/operators.py")
_TAKES_LISTS = torch.__version__ >= "2.14"


@functools.cache
def _release() -> str:
    """The algorithms count, because they decide what a policy can serve."""
    folder = Path(__file__).parent
    files = [*sorted(folder.glob("*.py")), *(folder.parent / name for name in _OPERATOR_FILES)]
    digest = hashlib.sha256(b"".join(file.read_bytes() for file in files))
    return f"{faltung.__version__} {source_hash()} {digest.hexdigest()}"


def _is_opaque(node: Node) -> bool:
    """Such as control flow, a user's Triton kernel, or a pattern that Inductor has lowered already."""
    if node.op != "call_function" or is_operator(node) or calls(node, operator.getitem):
        return False
    return any(source.op == "get_attr" or is_tensor(source) for source in node.all_input_nodes)


def _obstacle(graph: Graph) -> str | None:
    for node in graph.nodes:
        if _is_opaque(node):
            return f"it calls {getattr(node.target, '__name__', node.target)}"
        if node.op == "call_function" and "val" not in node.meta and node.users:
            evaluate(node)
        is_sized = isinstance(value(node), torch.Tensor | torch.SymInt)
        if node.meta.get("unbacked_bindings") or (is_sized and free_unbacked_symbols(value(node))):
            return "a size in it depends on data"
        if is_tensor(node) and value(node).layout != torch.strided:
            return f"it has a tensor of layout {value(node).layout}"
        if calls(node, FORWARD, BACKWARD) and not is_ordinary(node):
            return f"Faltung has no algorithm for {node.name}"
    return None


def _refusal(node: Node, policy: Policy) -> str | None:
    """Why a pass can't even be made channels-last."""
    (x, w, other), layer = operands(node), layer_of(node)
    if holdings.is_tuned_ahead(policy):
        return _unstored_gradient(node, policy) if calls(node, BACKWARD) else None
    if calls(node, BACKWARD):
        return demands.backward_refusal(policy, layer, value(x), arguments(node)[-1])
    return demands.forward_refusal(policy, layer, Tail(value(x).dtype), [x, w, other, None, None])


def _unstored_gradient(node: Node, policy: Policy) -> str | None:
    """A run that fused has stored its gradients with their sums, and not without."""
    x, layer, (wants_x, wants_w, wants_bias) = value(operands(node)[0]), layer_of(node), arguments(node)[-1]
    refusal = functools.partial(demands.backward_refusal, policy, layer, x)
    if (
        wants_x
        and demands.summed_gradient_refusal(policy, layer, x, 1.0)
        and (reason := refusal([True, False, False]))
    ):
        return reason
    return refusal([False, True, True]) and refusal([False, True, wants_bias]) if wants_w else None


def _unstored_forward(graph: Graph, free: list[int], policy: Policy) -> str | None:
    """What a layer is fused with depends on the layers after it, so a copy of the graph is rewritten."""
    twin = copy.deepcopy(graph)
    layout.Layout(twin, free).pin()
    try:
        Rewriter(twin, policy, is_trial=True).run()
    except Refused as refusal:
        return str(refusal)
    return None


def _convolutions(graph: Graph) -> list[Node]:
    return [node for node in graph.nodes if calls(node, FORWARD, BACKWARD)]


class Fusion:
    """The state of one compilation. A forward graph's layouts reach backward, so both change or neither."""

    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._is_surveyed = self._keeps_saved_strides = False
        self._objection: str | None = None
        self._holdings = holdings.fingerprint(policy)

    def key(self) -> str:
        """For Inductor's caches. The survey counts, as one forward graph can have several backward ones."""
        flags = compat.deterministic_algorithms(), compat.cudnn_deterministic(), compat.cudnn_enabled()
        surveyed = bool(self._objection), self._keeps_saved_strides
        return repr((_release(), self._policy, self._holdings, flags, surveyed))

    def survey(self, graph: Graph) -> None:
        nodes = _convolutions(graph)
        self._is_surveyed = True
        self._objection = (
            self._objection
            or _obstacle(graph)
            or demands.objection(self._policy, [value(operands(node)[0]) for node in nodes])
            or next(filter(None, (_refusal(node, self._policy) for node in nodes)), None)
        )
        if nodes and not self._objection:
            quantized.stay_in_bytes(graph)
            self._keeps_saved_strides |= not layout.free_saved_strides(graph)

    def rewrite(self, graph: Graph) -> None:
        if not _convolutions(graph):
            return
        reason = self._objection if self._is_surveyed else "Inductor's joint passes are off"
        if not reason:
            compat.topological_sort(graph)
            erase_unused_views(graph)
            reason = _obstacle(graph)
        free = self._free_outputs(graph)
        if not reason and not (strides := layout.Layout(graph, free)).can_restore():
            reason = "a tensor whose strides must stay has gaps"
        if not reason and holdings.is_tuned_ahead(self._policy):
            reason = _unstored_forward(graph, free, self._policy)
        if reason:
            log.info("a graph stays as it is: %s", reason)
            return
        strides.pin()
        strides.settle(rewritten := set(Rewriter(graph, self._policy).run()))
        parameters.batch_small_kernels(graph, rewritten)
        graph.lint()

    def _free_outputs(self, graph: Graph) -> list[int]:
        """The places of those that a forward graph only saves for backward. They come last."""
        context, visible = (
            compat.TracingContext.try_get(),
            graph.output_node().meta.get("user_visible_output_idxs"),
        )
        if self._keeps_saved_strides or visible is None or context is None or context.fw_metadata is None:
            return []
        places = range(context.fw_metadata.num_forward, len(outputs(graph)))
        return [place for place in places if place not in visible]


class _Pass(compat.CustomGraphPass):
    """One of a `Fusion`'s two steps, after the user's own pass if there is one."""

    def __init__(self, fusion: Fusion, step: Callable[[Graph], None], theirs: Any = None) -> None:
        self._fusion, self._step, self._theirs = fusion, step, theirs

    def __call__(self, graph: Graph) -> None:
        if self._theirs:
            self._theirs(graph)
        self._step(graph)

    def uuid(self) -> Any:
        """None turns the caches off, as the user's pass would on its own."""
        if not self._theirs:
            return self._fusion.key()
        theirs = isinstance(self._theirs, compat.CustomGraphPass) and self._theirs.uuid()
        return (self._fusion.key(), theirs) if theirs else None


def options(policy: Policy, option: Callable[[str], Any]) -> dict[str, Any]:
    """The options that add the passes to one compilation, given a way to read the user's."""
    fusion = Fusion(policy)
    if torch.__version__ < "2.14":
        layout.allow_symbolic_strides()

    def after(theirs: Any, step: Callable[[Graph], None]) -> Any:
        if not _TAKES_LISTS:
            return _Pass(fusion, step, theirs)
        others = theirs if isinstance(theirs, list | tuple) else [theirs] if theirs else []
        return [*others, _Pass(fusion, step)]

    steps = {"joint_custom_post_pass": fusion.survey, "post_grad_custom_post_pass": fusion.rewrite}
    return {name: after(option(name), step) for name, step in steps.items()}
