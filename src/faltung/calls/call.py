"""A call of any operator, and its key. native/call.h reads the same arguments by the same rules."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from faltung.calls.state import settings_for
from faltung.problem import ALIGNMENT, TensorSpec
from faltung.recording import Tape
from faltung.selection import Plan

_ONLY_INT = frozenset({int})
_PLAIN = frozenset({bool, str, torch.dtype})
_NO_INPUTS = _ONLY_INT | _PLAIN
_numbers = itertools.count()


class Unkeyable(Exception):
    """An argument of a type whose equal values need not make equal calls."""


class Planned(NamedTuple):
    run: Callable[[Any], Any]  # takes any arguments that have the call's key, and gives a tensor or several
    plans: Sequence[Plan] = ()
    # Takes any arguments that have the call's sizeless key, and gives None for those that need a plan.
    nearby: Callable[[Any], Any] | None = None


class Operator:
    """One way into the call path.

    Args:
        arguments: A named tuple. Its first field is a tensor.
        plan: Plans a call that is not in the table, or gives None.
        otherwise: Serves a call that `plan` declines, or that has no key.
        scalars: The fields whose numbers each call supplies. The key holds only whether each is 0, 1 or
            neither. All other numbers are part of the key.
        screened: Its tensors have not been through the dispatcher, so native code takes only plain ones
            that need no gradient.
        activations: How many of its first tensors have a batch and image size, if it has `Planned.nearby`.
    """

    def __init__(
        self,
        arguments: Any,
        plan: Callable[[Call], Planned | None],
        otherwise: Callable[[Call], Any],
        scalars: Sequence[str] = (),
        screened: bool = False,
        activations: int = 0,
    ) -> None:
        self.arguments, self.plan, self.otherwise = arguments, plan, otherwise
        self.number, self.activations = next(_numbers), activations
        self.is_scalar = [name in scalars for name in arguments._fields]
        self.native = (self.number, sum(1 << arguments._fields.index(name) for name in scalars), screened)


class Call:
    __slots__ = ("_fixed_words", "arguments", "earlier", "operator", "settings")

    def __init__(self, operator: Operator, values: Sequence[Any]) -> None:
        self.operator, self.arguments = operator, operator.arguments._make(values)
        self.settings = settings_for(values[0].dtype, values[0].is_cuda)
        self.earlier = 0  # how many calls with its key the table has counted

    def key(self) -> Hashable:
        """It is flat and holds only plain values, so the garbage collector soon stops looking at it."""
        enabled, *flags = self.settings
        words, count = [self.operator.number, int(enabled), *flags], self.operator.activations
        _spell(self.arguments[count:], self.operator.is_scalar[count:], words)
        self._fixed_words = tuple(words)
        _spell(self.arguments[:count], self.operator.is_scalar, words)
        return tuple(words)

    def sizeless_key(self) -> Hashable:
        """After `key`: the same without the activations' sizes, but with which of their axes is innermost."""
        key = self._fixed_words
        for tensor in self.arguments[: self.operator.activations]:
            strides = tensor.stride()
            key += (
                tensor.dtype,
                tensor.get_device(),
                len(strides),
                strides[1:2] == (1,),
                strides[-1:] == (1,),
            )
        return key

    def placeholders(self, tape: Tape) -> Any:
        """The arguments, with the tape's inputs in place of their tensors and scalars."""
        values = map(_placeholder, self.arguments, self.operator.is_scalar, itertools.repeat(tape))
        return self.arguments._make(values)


def _spell(values: Iterable[Any], are_scalars: Iterable[bool], words: list[Any]) -> None:
    """Only an int or None stands for itself. The rest starts with a text that says what follows."""
    for value, is_scalar in zip(values, are_scalars, strict=False):
        kind = type(value)
        if value is None or (kind is int and not is_scalar):
            words.append(value)
        elif kind in _PLAIN:
            words += (kind.__name__, value)
        elif kind is list or isinstance(value, tuple):
            if not is_scalar and _ONLY_INT.issuperset(map(type, value)):
                words += ("list", len(value), *value)
            else:
                words += ("list", len(value))
                _spell(value, itertools.repeat(is_scalar), words)
        elif isinstance(value, Tensor):
            words += ("tensor", *value.shape, *value.stride(), value.dtype, value.get_device())
            words.append(value.data_ptr() % ALIGNMENT)
        elif is_scalar and (kind is int or kind is float):
            words += (kind.__name__, "scalar", value == 0, value == 1)
        elif kind is float:
            words += ("float", value.hex())  # as numbers, NaN would equal nothing and -0.0 would equal 0.0
        elif hasattr(kind, "__dataclass_fields__"):
            words += ("record", kind)
            _spell([tuple(vars(value).values())], [is_scalar], words)
        else:
            raise Unkeyable


def _placeholder(value: Any, is_scalar: bool, tape: Tape) -> Any:
    kind = type(value)
    if kind is int or kind is float:
        return tape.number(value) if is_scalar else value
    if value is None or kind is bool:
        return value
    if kind is list and not is_scalar and _NO_INPUTS.issuperset(map(type, value)):
        return value
    if isinstance(value, (list, tuple)):
        return [_placeholder(item, is_scalar, tape) for item in value]
    if isinstance(value, Tensor):
        return tape.placeholder(TensorSpec.of(value))
    if hasattr(kind, "__dataclass_fields__"):
        twin = object.__new__(kind)  # its constructor would refuse a placeholder
        vars(twin).update({name: _placeholder(item, is_scalar, tape) for name, item in vars(value).items()})
        return twin
    return value
