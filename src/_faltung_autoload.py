"""Faltung's `torch.backends` entry point, which every `import torch` calls.

It stands outside the package, so that without FALTUNG_ENABLE nothing of Faltung's is even looked for.
"""

import os


def autoload() -> None:
    # No other variable starts with E, so a slip such as FALTUNG_ENABLED gets its warning.
    if any(name.startswith("FALTUNG_E") and os.environ[name] not in ("", "0") for name in os.environ):
        from faltung.policy import warn_of_unknown_variables  # importing the package is what enables it

        warn_of_unknown_variables()
