"""Faster, memory-bounded and repeatable convolutions for PyTorch."""

import importlib
from typing import TYPE_CHECKING, Any

from faltung import aliases, autoload

if TYPE_CHECKING:
    from faltung.api.explaining import explain as explain
    from faltung.api.functions import conv as conv
    from faltung.api.functions import conv_input_grad as conv_input_grad
    from faltung.api.functions import conv_weight_grad as conv_weight_grad
    from faltung.api.post_ops import Activation as Activation
    from faltung.api.post_ops import Sum as Sum
    from faltung.calls.state import enabled_policy as enabled_policy
    from faltung.comparison.function import compare as compare
    from faltung.errors import FaltungError as FaltungError
    from faltung.errors import NoCandidateError as NoCandidateError
    from faltung.errors import PlanFileError as PlanFileError
    from faltung.hooks.repeating import repeatable as repeatable
    from faltung.hooks.switch import disable as disable
    from faltung.hooks.switch import enable as enable
    from faltung.hooks.switch import enabled as enabled
    from faltung.policy import Policy as Policy
    from faltung.pooling.functions import avg_pool as avg_pool
    from faltung.pooling.functions import max_pool as max_pool
    from faltung.selection import stats as stats

__version__ = "0.1.0"

# Each name is imported when first used, so that `--help` and the compiler processes never load torch.
_MODULES = {
    "Activation": "api.post_ops",
    "FaltungError": "errors",
    "NoCandidateError": "errors",
    "PlanFileError": "errors",
    "Policy": "policy",
    "Sum": "api.post_ops",
    "avg_pool": "pooling.functions",
    "compare": "comparison.function",
    "conv": "api.functions",
    "conv_input_grad": "api.functions",
    "conv_weight_grad": "api.functions",
    "disable": "hooks.switch",
    "enable": "hooks.switch",
    "enabled": "hooks.switch",
    "enabled_policy": "calls.state",
    "explain": "api.explaining",
    "max_pool": "pooling.functions",
    "repeatable": "hooks.repeating",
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


aliases.install()
autoload.install()  # last, because it may import the rest of the package
