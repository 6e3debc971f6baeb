"""Makes `import torch` import Faltung. `faltung run` puts this folder on its children's PYTHONPATH.

Any Python on the machine may run this file, so it keeps to old syntax, and waits until torch is asked for.
"""

import importlib.util
import os
import sys


class _Finder:
    def find_spec(self, name: str, path: object = None, target: object = None) -> object:
        if name != "torch":
            return None
        sys.meta_path.remove(self)  # type: ignore[arg-type]
        if os.environ.get("FALTUNG_ENABLE", "") not in ("", "0") and importlib.util.find_spec(name):
            try:
                importlib.import_module("faltung.autoload")
            except ImportError as error:
                sys.stderr.write(
                    f"faltung[pid{os.getpid()}]: this process runs without Faltung and its policy,"
                    f" because {sys.executable} can't import it: {error}\n"
                )
        return importlib.util.find_spec(name)


sys.meta_path.insert(0, _Finder())  # type: ignore[arg-type]

# Give way to the sitecustomize that this one hides. If there is none, `site` expects the ImportError.
sys.path[:] = [entry for entry in sys.path if entry != os.path.dirname(__file__)]
del sys.modules[__name__]
importlib.import_module(__name__)
