"""Released import paths of modules that have moved. Pickles hold such paths too."""

import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

MOVED = {
    "algorithms.bias_gradient": "algorithms.shared.bias_gradient",
    "algorithms.depthwise.geometry": "algorithms.depthwise.tiling",
    "algorithms.finish": "algorithms.shared.finish",
    "algorithms.finish_pass": "algorithms.shared.finish_pass",
    "algorithms.finish_tiles": "algorithms.shared.finish_tiles",
    "algorithms.fused_epilogue": "algorithms.shared.epilogue",
    "algorithms.partial_sums": "algorithms.shared.partial_sums",
    "algorithms.parts": "algorithms.shared.parts",
    "algorithms.products": "algorithms.shared.products",
    "algorithms.staging": "algorithms.shared.staging",
    "algorithms.tiled.budgets": "algorithms.shared.tiled.budgets",
    "algorithms.tiled.correlations": "algorithms.shared.tiled.correlations",
    "algorithms.tiled.epilogue": "algorithms.shared.tiled.epilogue",
    "algorithms.tiled.method": "algorithms.shared.tiled.method",
    "algorithms.tiled.runner": "algorithms.shared.tiled.runner",
    "algorithms.windows": "algorithms.shared.windows",
    "dynamo": "compat",
    "frontend.arguments": "api.arguments",
    "frontend.autograd": "api.autograd",
    "frontend.eager": "api.eager",
    "frontend.explaining": "api.explaining",
    "frontend.functions": "api.functions",
    "frontend.geometry": "calls.geometry",
    "frontend.layouts": "calls.layouts",
    "frontend.operators": "api.operators",
    "frontend.overrides": "hooks.convolution",
    "frontend.planning": "calls.convolution",
    "frontend.pooling": "pooling.functions",
    "frontend.pooling_aten": "pooling.aten",
    "frontend.pooling_autograd": "pooling.autograd",
    "frontend.pooling_ops": "pooling.operators",
    "frontend.pooling_overrides": "hooks.pooling",
    "frontend.post_ops": "api.post_ops",
    "frontend.problems": "calls.problems",
    "frontend.replays": "calls.replay",
    "frontend.running": "api.packed",
    "frontend.state": "calls.state",
    "frontend.switch": "hooks.switch",
    "kernels.bias_gradient": "kernels.shared.bias_gradient",
    "kernels.common": "kernels.shared.common",
    "kernels.depthwise": "kernels.depthwise.convolve",
    "kernels.depthwise_rows": "kernels.depthwise.rows",
    "kernels.depthwise_tables": "kernels.depthwise.tables",
    "kernels.depthwise_wgrad": "kernels.depthwise.wgrad",
    "kernels.epilogue": "kernels.shared.epilogue",
    "kernels.finish": "kernels.shared.finish_pass",
    "kernels.implicit_gemm": "kernels.implicit_gemm.convolve",
    "kernels.implicit_gemm_wgrad": "kernels.implicit_gemm.wgrad",
    "kernels.padded_rows": "kernels.sliding.folding",
    "kernels.pool_forward": "kernels.pooling.forward",
    "kernels.pool_gradient": "kernels.pooling.gradient",
    "kernels.pool_tiles": "kernels.pooling.tiles",
    "kernels.ranges": "kernels.implicit_gemm.fields",
    "kernels.sliding": "kernels.sliding.convolve",
    "kernels.sliding_parts": "kernels.sliding.walk",
    "kernels.sliding_wgrad": "kernels.sliding.wgrad",
    "launch.native": "calls.programs",
    "launch.extension": "calls.extension",
    "selection.encoding": "selection.store.encoding",
    "selection.environment": "selection.store.environment",
    "selection.evidence": "selection.measure.evidence",
    "selection.operands": "selection.measure.operands",
    "selection.plans": "selection.store.plan_files",
    "selection.records": "selection.store.records",
    "selection.sampling": "selection.measure.sampling",
    "selection.store": "selection.store.folder",
    "selection.timing": "selection.measure.timing",
    "selection.trial": "selection.measure.trial",
    "selection.verification": "selection.measure.verification",
}
_TARGETS = {f"faltung.{old}": f"faltung.{new}" for old, new in MOVED.items()}
_DISSOLVED_PACKAGES = ("faltung.algorithms.tiled", "faltung.frontend")


class _Importer:
    """An old path gives the very module that the new one does."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name in _DISSOLVED_PACKAGES:
            return ModuleSpec(name, None, is_package=True)
        new = _TARGETS.get(name)
        return None if new is None or new.startswith(f"{name}.") else ModuleSpec(name, self)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(_TARGETS[module.__name__])


def install() -> None:
    sys.meta_path.insert(0, _Importer())  # first, since an old folder may linger with its __pycache__


def former_names(package: str) -> Callable[[str], Any]:
    """The `__getattr__` of a package that has taken a module's path."""

    def forward(name: str) -> Any:
        if name.startswith("__") or importlib.util.find_spec(f"{package}.{name}"):
            raise AttributeError(name)
        return getattr(importlib.import_module(_TARGETS[package]), name)

    return forward
