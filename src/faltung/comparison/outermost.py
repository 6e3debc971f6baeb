"""Find the outermost modules that run convolutions, and stand round their calls.

PyTorch's global module hooks would cost every module host time and make Dynamo compile again, and a module's
own hooks would be saved with it. So the modules are found on the stack, and their classes are wrapped.
"""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from weakref import ref

import torch
from torch import nn

_MODULE_CALL = nn.Module.__call__.__code__
# Given the module and a function that makes its call.
Around = Callable[[nn.Module, Callable[[], Any]], Any]


def outermost_module() -> nn.Module | None:
    """Of those whose calls this thread is in."""
    frame, found = inspect.currentframe(), None
    while frame is not None:
        found = frame if frame.f_code is _MODULE_CALL else found
        frame = frame.f_back
    return found.f_locals["self"] if found else None


@dataclass
class _Known:
    module: ref[nn.Module]
    parameters: int
    calls: int = 1


class OutermostModules:
    def __init__(self, around: Around) -> None:
        self._around = around
        self._known: dict[int, _Known] = {}
        self._own_calls: dict[type, Any] = {}  # by wrapped class; None where it inherits `__call__`

    def note(self) -> None:
        """Call it from inside an operator."""
        module = outermost_module()
        if module is None or self._is_known(module):
            return
        self._known[id(module)] = _Known(ref(module), sum(each.numel() for each in module.parameters()))
        if type(module) not in self._own_calls:
            self._wrap(type(module))

    def is_the_main_one(self, module: nn.Module) -> bool:
        """Counts a call. The main one is the largest, unless that runs once while a smaller one repeats."""
        own = self._known[id(module)]
        own.calls += 1
        rivals = [
            each for each in self._known.values() if each.module() and (own.calls == 2 or each.calls > 1)
        ]
        return own.parameters == max(each.parameters for each in rivals)

    def release(self) -> None:
        self._known.clear()
        while self._own_calls:
            kind, own = self._own_calls.popitem()
            if own is None:
                del kind.__call__
            else:
                kind.__call__ = own  # type: ignore[method-assign]

    def _is_known(self, module: nn.Module) -> bool:
        return (known := self._known.get(id(module))) is not None and known.module() is module

    def _wrap(self, kind: type) -> None:
        self._own_calls[kind], inner = vars(kind).get("__call__"), kind.__call__

        def call(module: nn.Module, /, *arguments: Any, **named: Any) -> Any:
            is_traced = torch.compiler.is_compiling() or torch.jit.is_tracing()
            if is_traced or type(module) is not kind or not self._is_known(module):
                return inner(module, *arguments, **named)
            return self._around(module, functools.partial(inner, module, *arguments, **named))

        kind.__call__ = call  # type: ignore[method-assign]
