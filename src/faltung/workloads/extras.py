"""Packages that only some workloads need."""

import importlib
from types import ModuleType


def import_extra(package: str) -> ModuleType:
    try:
        return importlib.import_module(package)
    except ImportError as error:
        if error.name != package:
            raise ValueError(f"{package} is installed, but importing it failed: {error}") from None
        raise ValueError(f"this workload needs {package}; install it with: pip install {package}") from None
