"""Honour FALTUNG_ENABLE as soon as a process has imported both torch and Faltung, in either order.

A process that imports only torch gets here through `_faltung_autoload` or, under `faltung run`, through
`path/sitecustomize.py`. Nothing here imports torch before the process itself does.
"""

import os
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_pending = True
_open_imports = 0


def repeat_if_asked() -> None:
    """By FALTUNG_REPEATABLE and FALTUNG_SEED."""
    import faltung
    from faltung.policy import switch_is_set

    if switch_is_set("FALTUNG_REPEATABLE"):
        seed = os.environ.get("FALTUNG_SEED", "").strip()
        if seed and not seed.isdecimal():
            raise ValueError(f"FALTUNG_SEED: expected a whole number, 0 or more, not {seed!r}")
        faltung.repeatable(int(seed) if seed else None)


def _enable() -> None:
    global _pending
    if not (_pending and os.environ.get("FALTUNG_ENABLE")):
        return
    _pending = False

    import faltung
    from faltung.policy import switch_is_set

    try:
        if not switch_is_set("FALTUNG_ENABLE"):
            return
        if os.environ.get("FALTUNG_RUN"):
            from faltung.cli.session import Session

            Session.inherited().start()
        else:
            faltung.enable()
        repeat_if_asked()
    except (ValueError, faltung.FaltungError) as error:
        # PyTorch would bury an exception under its advice to turn autoloading off.
        print(f"error: FALTUNG_ENABLE is set, but Faltung can't start: {error}", file=sys.stderr)
        raise SystemExit(2) from None


class _Loader:
    """Enables Faltung once torch is there and none of our modules is half imported, waiting for it."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        global _open_imports
        module.__loader__ = module.__spec__.loader = self._loader
        _open_imports += 1
        try:
            self._loader.exec_module(module)
        finally:
            _open_imports -= 1
        if not _open_imports and "torch" in sys.modules:
            _enable()


class _Finder:
    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        awaited = _pending and "torch" not in sys.modules and os.environ.get("FALTUNG_ENABLE")
        if not (awaited and (name == "torch" or name.startswith("faltung."))):
            return None
        others = [finder for finder in sys.meta_path if finder is not self]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec and spec.loader:
            spec.loader = _Loader(spec.loader)  # type: ignore[assignment]
        return spec


def install() -> None:
    if "torch" in sys.modules:
        _enable()
    else:
        sys.meta_path.insert(0, _Finder())


def cancel() -> None:
    """Leave this process alone, whatever the variable says."""
    global _pending
    _pending = False


def variables_for_children() -> dict[str, str]:
    """They enable a child also where PyTorch skips the entry point, or Faltung isn't installed."""
    folder = os.path.join(os.path.dirname(__file__), "path")
    path = os.environ.get("PYTHONPATH", "")
    if not path.startswith(folder):
        path = os.pathsep.join(filter(None, (folder, path)))
    return {"FALTUNG_ENABLE": "1", "PYTHONPATH": path}
