"""Faster, memory-bounded and repeatable convolutions for PyTorch."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from faltung.errors import FaltungError as FaltungError
    from faltung.errors import NoCandidateError as NoCandidateError
    from faltung.errors import PlanFileError as PlanFileError
    from faltung.frontend.explaining import explain as explain
    from faltung.frontend.functions import conv as conv
    from faltung.frontend.functions import conv_input_grad as conv_input_grad
    from faltung.frontend.functions import conv_weight_grad as conv_weight_grad
    from faltung.frontend.pooling import avg_pool as avg_pool
    from faltung.frontend.pooling import max_pool as max_pool
    from faltung.frontend.post_ops import Activation as Activation
    from faltung.frontend.post_ops import Sum as Sum
    from faltung.frontend.switch import disable as disable
    from faltung.frontend.switch import enable as enable
    from faltung.frontend.switch import enabled as enabled
    from faltung.policy import Policy as Policy
    from faltung.selection import stats as stats

__version__ = "0.1.0"

# Each name is imported when first used, so that `--help` and the compiler processes never load torch.
_MODULES = {
    "Activation": "frontend.post_ops",
    "FaltungError": "errors",
    "NoCandidateError": "errors",
    "PlanFileError": "errors",
    "Policy": "policy",
    "Sum": "frontend.post_ops",
    "avg_pool": "frontend.pooling",
    "conv": "frontend.functions",
    "conv_input_grad": "frontend.functions",
    "conv_weight_grad": "frontend.functions",
    "disable": "frontend.switch",
    "enable": "frontend.switch",
    "enabled": "frontend.switch",
    "explain": "frontend.explaining",
    "max_pool": "frontend.pooling",
    "stats": "selection",
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *_MODULES})
