"""A compiler process: it reads requests from its parent and answers with binaries.

Triton's front end holds the interpreter lock, so only processes compile in parallel. Nothing here
imports torch.
"""

from __future__ import annotations

import functools
import hashlib
import importlib
import inspect
import os
import pickle
import re
import struct
import sys
from typing import Any, NamedTuple

from faltung import compat

Path = tuple[int, ...]

_PARAMETER = re.compile(r"\.param\s+(?:\.align\s+\d+\s+)?\.[a-z](\d+)[^,\[]*(?:\[(\d+)\])?")
_OWN_OPTIONS = ("cluster", "mailbox")
_REGISTER_COUNT = 0x2F  # an attribute in a cubin's `.nv.info` section


class Request(NamedTuple):
    module: str
    kernel: str
    signature: tuple[tuple[str, Any], ...]
    constants: tuple[tuple[Path, Any], ...]
    multiples: tuple[tuple[Path, int], ...]
    options: tuple[tuple[str, Any], ...]
    architecture: int


class Binary(NamedTuple):
    name: str
    cubin: bytes
    threads: int
    shared_memory: int
    parameters: tuple[int, ...] = ()  # the bytes of each
    registers: int = 0  # of a thread
    tensor_memory: int = 0  # columns
    scratch: int = 0  # bytes of device memory for each program
    launches_plainly: bool = (
        True  # without Triton's clusters, a cooperative grid or an overlap with the kernel before
    )
    only_traps: bool = False
    cluster: int = 0  # programs along the grid's second axis that run together

    def __hash__(self) -> int:
        return hash(self.cubin)  # which Python remembers


def _optimise_for_a_gpu() -> None:
    """Tell LLVM's optimiser its target, which Triton leaves out.

    Without one it packs index arithmetic into vectors, and Triton 3.6 miscompiles some of those.
    """
    ir, llvm, translate, optimise = compat.ir, compat.llvm, compat.to_module, compat.optimize_module

    def translate_with_target(module: Any, context: Any) -> Any:
        module.set_attr(
            "llvm.target_triple", ir.builder(module.context).get_string_attr("nvptx64-nvidia-cuda")
        )
        return translate(module, context)

    llvm.to_module = translate_with_target
    # The oldest GPU that the kernels serve. Code generation still gets the real one.
    llvm.optimize_module = lambda module, level, **options: optimise(
        module, level, "sm_80", "", [], True, **options
    )


@functools.cache
def _patch_text() -> str:
    return inspect.getsource(_optimise_for_a_gpu)


def _make_cache_keys_repeatable() -> None:
    """Triton 3.6 puts a callee's constants in a kernel's cache key only if it hashed that callee before.

    The key then depends on what this process compiled earlier, and the next one compiles the kernel again.
    """
    add_callee = compat.update_hash

    def add_hashed_callee(finder: Any, callee: Any) -> None:
        _ = callee.cache_key
        add_callee(finder, callee)

    setattr(compat.DependenciesFinder, add_callee.__name__, add_hashed_callee)


def _compile(request: Request) -> Any:
    import triton
    from triton.backends.compiler import GPUTarget

    kernel = getattr(importlib.import_module(request.module), request.kernel)
    source: Any = (compat.GluonASTSource if kernel.is_gluon() else triton.compiler.ASTSource)(
        kernel,
        dict(request.signature),
        dict(request.constants),
        {path: [["tt.divisibility", factor]] for path, factor in request.multiples},
    )
    # Triton can't see the patch, and would serve kernels that an earlier one compiled.
    key = hashlib.sha256((source.hash() + _patch_text()).encode()).hexdigest()
    source.hash = lambda: key
    options = {name: value for name, value in request.options if name not in _OWN_OPTIONS}
    return triton.compile(source, GPUTarget("cuda", request.architecture, 32), options)


def _registers(cubin: bytes) -> int:
    (table,), (entry_size, count, names_at) = (
        struct.unpack_from("<Q", cubin, 0x28),
        struct.unpack_from("<3H", cubin, 0x3A),
    )
    sections = [struct.unpack_from("<I20xQQ", cubin, table + i * entry_size) for i in range(count)]
    names = sections[names_at][1]
    at, size = next(
        (at, size) for name, at, size in sections if cubin.startswith(b".nv.info\0", names + name)
    )
    end = at + size
    while at < end:
        form, attribute, length = struct.unpack_from("<BBH", cubin, at)
        if attribute == _REGISTER_COUNT:
            return struct.unpack_from("<I", cubin, at + 8)[0]  # after the function's symbol
        at += 4 + length * (form == 4)  # the other forms hold their value in place of a length
    raise ValueError("the cubin doesn't say how many registers it uses")


def _describe(compiled: Any, options: dict[str, Any]) -> Binary:
    about = compiled.metadata
    entry, _, body = compiled.asm["ptx"].partition(f".entry {about.name}(")[2].partition(")")
    return Binary(
        about.name,
        compiled.kernel,
        threads=32 * about.num_warps,
        shared_memory=about.shared + (-about.shared % 16 + options["mailbox"] if "mailbox" in options else 0),
        parameters=tuple(int(bits) // 8 * int(count or 1) for bits, count in _PARAMETER.findall(entry)),
        registers=_registers(compiled.kernel),
        tensor_memory=about.tmem_size or 0,
        scratch=(about.global_scratch_size or 0) + about.profile_scratch_size,
        launches_plainly=about.num_ctas == 1 and not (about.launch_cooperative_grid or about.launch_pdl),
        only_traps="trap;" in body and not re.search(r"\b(st|atom|red)\.", body),
        cluster=options.get("cluster", 0),
    )


def _answer(request: Request) -> Binary | str:
    try:
        return _describe(_compile(request), dict(request.options))
    except Exception as error:
        causes: list[BaseException] = [error]
        while causes[-1].__cause__:
            causes.append(causes[-1].__cause__)
        return "\n".join(f"{type(cause).__name__}: {cause}" for cause in causes)


def serve() -> None:
    _optimise_for_a_gpu()
    _make_cache_keys_repeatable()
    # The compiler prints to standard output, so answers take a descriptor of their own.
    with os.fdopen(os.dup(1), "wb", buffering=0) as answers:
        os.dup2(2, 1)
        try:
            while True:
                pickle.dump(_answer(pickle.load(sys.stdin.buffer)), answers)
        except (EOFError, BrokenPipeError):
            return
