"""A call of any operator, and its key. native/call.h reads the same arguments by the same rules."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from faltung.calls.state import settings_for
from faltung.problem import ALIGNMENT, TensorSpec
from faltung.recording import Tape
from faltung.selection import Plan

_AS_THEY_ARE = frozenset({int, str, type(None), torch.dtype})
_numbers = itertools.count()


class Unkeyable(Exception):
    """An argument of a type whose equal values need not make equal calls."""


class Planned(NamedTuple):
    run: Callable[[Any], Any]  # takes any arguments that have the call's key, and gives a tensor or several
    plans: Sequence[Plan] = ()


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
    """

    def __init__(
        self,
        arguments: Any,
        plan: Callable[[Call], Planned | None],
        otherwise: Callable[[Call], Any],
        scalars: Sequence[str] = (),
        screened: bool = False,
    ) -> None:
        self.arguments, self.plan, self.otherwise = arguments, plan, otherwise
        self.number = next(_numbers)
        self.is_scalar = [name in scalars for name in arguments._fields]
        self.native = (self.number, sum(1 << arguments._fields.index(name) for name in scalars), screened)


class Call:
    __slots__ = ("arguments", "earlier", "operator", "settings")

    def __init__(self, operator: Operator, values: Sequence[Any]) -> None:
        self.operator, self.arguments = operator, operator.arguments._make(values)
        self.settings = settings_for(values[0].dtype, values[0].is_cuda)
        self.earlier = 0  # how many calls with its key the table has counted

    def key(self) -> Hashable:
        signatures = map(_signature, self.arguments, self.operator.is_scalar)
        return (self.operator.number, *self.settings, *signatures)

    def placeholders(self, tape: Tape) -> Any:
        """The arguments, with the tape's inputs in place of their tensors and scalars."""
        values = map(_placeholder, self.arguments, self.operator.is_scalar, itertools.repeat(tape))
        return self.arguments._make(values)


def _signature(value: Any, is_scalar: bool) -> Any:
    kind = type(value)
    if is_scalar and (kind is int or kind is float):
        return kind, value == 0, value == 1
    if kind in _AS_THEY_ARE:
        return value
    if isinstance(value, (list, tuple)):
        return tuple(
            [item if type(item) is int and not is_scalar else _signature(item, is_scalar) for item in value]
        )
    if kind is bool or kind is float:
        return kind, repr(value)  # in Python, True and 1.0 equal 1, and NaN nothing
    if isinstance(value, Tensor):
        return *value.shape, *value.stride(), value.dtype, value.get_device(), value.data_ptr() % ALIGNMENT
    if hasattr(kind, "__dataclass_fields__"):
        return kind, _signature(tuple(vars(value).values()), is_scalar)
    raise Unkeyable


def _placeholder(value: Any, is_scalar: bool, tape: Tape) -> Any:
    kind = type(value)
    if kind is int or kind is float:
        return tape.number(value) if is_scalar else value
    if value is None or kind is bool:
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
