"""A compiler process: it reads requests from its parent and answers with binaries.

Triton's front end holds the interpreter lock, so only processes compile in parallel. Nothing here
imports torch.
"""

from __future__ import annotations

import importlib
import os
import pickle
import sys
from typing import Any, NamedTuple

from faltung import compat

Path = tuple[int, ...]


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
    source = (compat.GluonASTSource if kernel.is_gluon() else triton.compiler.ASTSource)(
        kernel,
        dict(request.signature),
        dict(request.constants),
        {path: [["tt.divisibility", factor]] for path, factor in request.multiples},
    )
    return triton.compile(source, GPUTarget("cuda", request.architecture, 32), dict(request.options))


def _answer(request: Request) -> Binary | str:
    try:
        compiled = _compile(request)
    except Exception as error:
        causes: list[BaseException] = [error]
        while causes[-1].__cause__:
            causes.append(causes[-1].__cause__)
        return "\n".join(f"{type(cause).__name__}: {cause}" for cause in causes)
    about = compiled.metadata
    if about.global_scratch_size:
        return "the kernel needs Triton's scratch allocator, which no workspace bound covers"
    return Binary(about.name, compiled.kernel, 32 * about.num_warps, about.shared)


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
