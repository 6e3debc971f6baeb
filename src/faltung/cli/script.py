"""Run a script or a module in this process as the `python` command would."""

import builtins
import io
import os
import pkgutil
import runpy
import sys
import types
from collections.abc import Sequence
from importlib.machinery import SourceFileLoader

# Python itself calls this for `-m`. The public `run_module` takes `__main__` away again when the module's
# last line has run, while its threads and exit handlers may still need it.
_run_module_as_main = runpy._run_module_as_main  # type: ignore[attr-defined]


def _put_first_on_path(folder: str) -> None:
    """In place of the entry that Python made for our own command."""
    if not sys.flags.safe_path:
        sys.path[0] = folder


def _hide_own_frames(error: BaseException) -> None:
    """Python goes on to report the error and choose the exit code, as it would have."""
    frames = error.__traceback__
    while frames and frames.tb_frame.f_globals is globals():
        frames = frames.tb_next
    report = sys.excepthook
    sys.excepthook = lambda kind, value, _: report(kind, value.with_traceback(frames), frames)


def run_as_main(target: str, arguments: Sequence[str], is_module: bool) -> None:
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    vars(main).update(__builtins__=builtins, __annotations__={})
    sys.argv = ["-m" if is_module else target, *arguments]
    path = os.path.join(os.getcwd(), target)
    try:
        if is_module:
            _put_first_on_path(os.getcwd())
            _run_module_as_main(target)
        elif pkgutil.get_importer(path):  # a folder or a zip file with a __main__.py
            sys.path[: 0 if sys.flags.safe_path else 1] = [path]
            _run_module_as_main("__main__", alter_argv=False)
        else:
            _put_first_on_path(os.path.dirname(os.path.realpath(path)))
            vars(main).update(__file__=path, __cached__=None, __loader__=SourceFileLoader("__main__", path))
            with io.open_code(path) as file:
                code = compile(file.read(), path, "exec", dont_inherit=True)
            exec(code, vars(main))
    except BaseException as error:
        _hide_own_frames(error)
        raise
