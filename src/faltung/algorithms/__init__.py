"""The algorithms by name. Each module has one `ALGORITHM`, and is imported when first asked for."""

import functools
import importlib

from faltung.algorithms.base import Algorithm, Unsupported

_MODULES = {
    "torch": "stock",
    "cudnn": "cudnn",
    "implicit_gemm": "implicit_gemm",
    "sliding": "sliding",
    "halo": "halo",
    "depthwise": "depthwise",
    "gemm": "gemm",
    "fft": "fft",
    "winograd": "winograd",
    "per_group": "per_group",
    "split": "split",
}
NAMES = tuple(_MODULES)


@functools.cache
def get(name: str) -> Algorithm:
    if name not in _MODULES:
        raise Unsupported(f"there is no algorithm {name!r}; the names are {', '.join(NAMES)}")
    return importlib.import_module(f"{__name__}.{_MODULES[name]}").ALGORITHM
