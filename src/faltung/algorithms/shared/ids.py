"""Read an id whose details are all numbers."""

from __future__ import annotations

import re
from typing import Any

from faltung.algorithms.base import Unsupported


def parse_numbers(kind: type, pattern: re.Pattern[str], candidate_id: str) -> Any:
    """The `kind` whose fields are the pattern's groups, if it spells its own id the same way."""
    match = pattern.fullmatch(candidate_id)
    config = match and kind(**{name: int(text) for name, text in match.groupdict().items() if text})
    if not config or config.id != candidate_id:
        raise Unsupported(f"{candidate_id!r} is not an id of {pattern.pattern.partition(':')[0]}")
    return config
