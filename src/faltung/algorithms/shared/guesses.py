"""What the models of time share: how limits combine, and how guesses become a varied short list."""

from __future__ import annotations

import collections
from collections.abc import Callable, Hashable, Iterable
from typing import TypeVar

Config = TypeVar("Config")


def overlapped(*limits: float) -> float:
    """A little more than the largest, since a pipeline never overlaps its parts perfectly."""
    return sum(limit**6 for limit in limits) ** (1 / 6)


def varied(
    best_first: Iterable[tuple[Config, float]], kinds: Callable[[Config], list[Hashable]], penalty: float
) -> list[Config]:
    """The order once each guess has been multiplied by `penalty` for every better one of its kinds."""
    seen: collections.Counter[Hashable] = collections.Counter()
    guesses = {}
    for config, guess in best_first:
        own = kinds(config)
        guesses[config] = guess * penalty ** sum(seen[kind] for kind in own)
        seen.update(own)
    return sorted(guesses, key=guesses.__getitem__)
