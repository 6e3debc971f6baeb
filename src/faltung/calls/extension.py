"""Build the C++ in `native/` against the installed PyTorch, once a machine, and load it."""

import hashlib
import importlib.util
import os
import platform
import shlex
import subprocess
import sysconfig
import tempfile
import uuid
from pathlib import Path
from types import ModuleType

import torch

from faltung.launch.compiler import CompileError

_NAME = "faltung_replay"
_SOURCES = Path(__file__).with_name("native")


def binary_path() -> Path:
    """In Triton's cache, beside the kernels: the store holds no code."""
    from triton import knobs

    sources = [path.read_bytes() for path in sorted(_SOURCES.iterdir())]
    versions = (torch.__version__, torch.version.git_version, platform.libc_ver(), sources)
    digest = hashlib.sha256(repr(versions).encode()).hexdigest()[:32]
    return Path(knobs.cache.dir, f"faltung-{digest}", _NAME + sysconfig.get_config_var("EXT_SUFFIX"))


def _command(target: Path) -> str:
    pytorch, draft = Path(torch.__file__).parent, f"{target}.{uuid.uuid4().hex}"
    compile_ = [
        *shlex.split(os.environ.get("CXX") or "c++"),
        *("-std=c++20", "-O2", "-DNDEBUG", "-shared", "-fPIC", "-fvisibility=hidden"),
        *(f"-I{pytorch / 'include'}", f"-I{sysconfig.get_path('include')}", str(_SOURCES / "module.cpp")),
        *(f"-L{pytorch / 'lib'}", "-ltorch_python", "-ltorch_cpu", "-lc10", "-o", draft),
    ]
    return f"{shlex.join(compile_)} && {shlex.join(['mv', draft, str(target)])}"


def is_built() -> bool:
    return importlib.util.find_spec("triton") is not None and binary_path().exists()


class Build:
    """Making one starts the compiler, unless the binary is there. It finishes even if this process ends."""

    def __init__(self) -> None:
        self._path, self._process = binary_path(), None
        if not self._path.exists():
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._messages = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115
            self._process = subprocess.Popen(
                _command(self._path),
                shell=True,
                stdin=subprocess.DEVNULL,
                stdout=self._messages,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )

    @property
    def is_running(self) -> bool:
        return self._process is not None and self._process.poll() is None

    def load(self) -> ModuleType:
        """Import the module, waiting for its build if need be."""
        if self._process:
            with self._messages as messages:
                if status := self._process.wait():
                    messages.seek(0)
                    raise CompileError(f"the C++ compiler ended with status {status}: {messages.read(500)}")
        spec = importlib.util.spec_from_file_location(_NAME, self._path)
        assert spec and spec.loader
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        return module
