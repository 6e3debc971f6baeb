"""What a user demands of every choice: frozen, hashable, and checked when made. Imports no torch."""

from __future__ import annotations

import difflib
import logging
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from numbers import Integral, Real
from typing import Any

ALGORITHMS = (
    "torch",
    "cudnn",
    "implicit_gemm",
    "sliding",
    "halo",
    "depthwise",
    "gemm",
    "fft",
    "winograd",
    "per_group",
    "split",
)
ATTRIBUTES = (
    "deterministic",
    "batch_invariant",
    "tensor_core",
    "direct",
    "winograd",
    "fft",
    "rounds_twice",
    "spreads_nan",
)
SEARCH_MODES = ("heuristic", "measure", "background", "exhaustive", "stored")

_PASSES = ("forward", "dgrad", "wgrad")
_UNITS = {"": 1, "b": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgt", 1)
    for suffix, base in (("", 1024), ("ib", 1024), ("b", 1000))
}
_SWITCH_WORDS = dict.fromkeys(("1", "true", "yes", "on"), True) | dict.fromkeys(
    ("0", "false", "no", "off"), False
)
_PREFIX = "FALTUNG_"
_OTHER_VARIABLES = ("enable", "repeatable", "replay", "run", "seed")  # beside the fields'
reported_variables: set[str] = set()


@dataclass(frozen=True)
class Policy:
    """Limits and demands on the choice of an algorithm. Each field also takes its variable's text.

    Args:
        workspace_limit: Bytes, or text such as "64MiB": the most that a call requests beyond its outputs.
        deterministic: Give the same bits on every run. None follows PyTorch's switches.
        batch_invariant: A sample's output and input gradient don't depend on its batch. Sets `deterministic`.
        search: "heuristic", "measure", "background", "exhaustive" or "stored".
        tune_budget: Seconds that a process may spend timing, after which the rules decide. None is no limit.
        allow: Algorithm names, candidate ids or attributes, of which a candidate must match one.
        deny: The same, of which it must match none.
        require: Attributes that a candidate must all have.
        force: An algorithm name or candidate id, or a mapping from "forward", "dgrad" and "wgrad" to one.
        tf32: Whether a GPU may multiply float32 as TF32. None follows PyTorch's switch for convolutions.
        plans: An exported file whose choices win over rules and timing.
        cache_dir: Where measurements are stored. None is FALTUNG_CACHE_DIR, or the user's cache folder.
        norms: Whether `enable` also serves group, instance and batch norm on a GPU.
        fuse: Whether `enable` rewrites `torch.compile`'s graphs: their layout, post-ops and padding.
        channels_last: Whether, under `enable`, eager results are channels-last even where PyTorch's are not.
    """

    workspace_limit: int | str | None = None
    deterministic: bool | None = None
    batch_invariant: bool = False
    search: str = "measure"
    tune_budget: float | None = 300.0
    allow: Sequence[str] | None = None
    deny: Sequence[str] = ()
    require: Sequence[str] = ()
    force: str | Mapping[str, str] | tuple[tuple[str, str], ...] | None = None
    tf32: bool | None = None
    plans: str | os.PathLike[str] | None = None
    cache_dir: str | os.PathLike[str] | None = None
    # New fields go last: saved exports hold the fields by position, and older pickles get the default.
    norms: bool = True
    fuse: bool = True
    channels_last: bool = False

    def __post_init__(self) -> None:
        for name in _READERS:
            object.__setattr__(self, name, _read(name, getattr(self, name), label=name))
        if self.batch_invariant:
            object.__setattr__(self, "deterministic", True)

    def __hash__(self) -> int:
        """Every new size pays for it, and a process has few policies."""
        return hash((self.workspace_limit, self.search, self.force))

    @property
    def limit(self) -> int | None:
        """`workspace_limit`, which is held as a number of bytes."""
        assert not isinstance(self.workspace_limit, str)
        return self.workspace_limit

    def forced(self, layer_pass: str) -> str | None:
        """The algorithm name or candidate id that `force` gives for a pass."""
        if self.force is None or isinstance(self.force, str):
            return self.force
        return dict(self.force).get(layer_pass)


def policy_from_environment(**overrides: Any) -> Policy:
    """The FALTUNG_<FIELD> variables that are set and not empty, then the overrides."""
    for name in overrides.keys() - _READERS.keys():
        raise TypeError(f"a policy has no field {name!r}{_choices(name, _READERS)}")
    warn_of_unknown_variables()
    fields = {}
    for name in _READERS.keys() - overrides.keys():
        if text := os.environ.get(variable_of(name), "").strip():
            fields[name] = _read(name, text, label=variable_of(name))
    return Policy(**fields, **overrides)


def changed_fields(policy: Policy) -> dict[str, Any]:
    """Those that differ from their defaults."""
    return {name: value for name, value in vars(policy).items() if value != getattr(Policy, name)}


def variable_of(name: str) -> str:
    return _PREFIX + name.upper()


def switch_is_set(variable: str) -> bool:
    try:
        return _switch(os.environ.get(variable, "").strip() or False)
    except ValueError as error:
        raise ValueError(f"{variable}: {error}") from None


def warn_of_unknown_variables() -> None:
    """Once for each, since a misspelt demand would otherwise be dropped without a word."""
    known = [name.upper() for name in (*_READERS, *_OTHER_VARIABLES)]
    for variable in sorted(name for name in os.environ if name.upper().startswith(_PREFIX)):
        if variable.removeprefix(_PREFIX) in known or variable in reported_variables:
            continue
        reported_variables.add(variable)
        close = difflib.get_close_matches(variable.upper().removeprefix(_PREFIX), known, n=1)
        hint = f"; did you mean {variable_of(close[0])}?" if close else ""
        logging.getLogger("faltung").warning("Faltung ignores the unknown variable %r%s", variable, hint)


def parse_bytes(size: int | float | str) -> int:
    """A number of bytes from a number or text. KiB and K are 1024 bytes, and kB is 1000."""
    if isinstance(size, str):
        match = re.fullmatch(r"\s*(\d+\.?\d*|\.\d+)\s*([a-z]*)\s*", size.lower())
        if match and match[2] in _UNITS:
            return int(Fraction(match[1]) * _UNITS[match[2]])
    elif isinstance(size, bool) or not isinstance(size, Real):
        raise TypeError(f"expected a number of bytes or text such as '64MiB', not {size!r}")
    elif not size < 0 and (isinstance(size, Integral) or float(size).is_integer()):
        return int(size)
    raise ValueError(f"expected a whole number of bytes, 0 or more, or text such as '64MiB', not {size!r}")


def _read(name: str, value: Any, label: str) -> Any:
    try:
        return _READERS[name](value)
    except (TypeError, ValueError) as error:
        kind = TypeError if isinstance(error, TypeError) else ValueError
        raise kind(f"{label}: {error}") from None


def _choices(word: object, known: Iterable[str]) -> str:
    names = list(dict.fromkeys(known))
    close = difflib.get_close_matches(str(word), names, n=1)
    return f"; did you mean {close[0]!r}?" if close else f"; choose from {', '.join(names)}"


def _optional(read: Callable[[Any], Any]) -> Callable[[Any], Any]:
    def read_or_none(value: Any) -> Any:
        return None if value is None or (isinstance(value, str) and value.lower() == "none") else read(value)

    return read_or_none


def _switch(value: Any) -> bool:
    word = str(value).strip().lower()
    if word not in _SWITCH_WORDS:
        raise ValueError(f"expected true or false (or 1, 0, yes, no, on, off), not {value!r}")
    return _SWITCH_WORDS[word]


def _one_of(word: Any, known: Sequence[str], what: str) -> str:
    if word not in known:
        raise ValueError(f"{word!r} is not {what}{_choices(word, known)}")
    return word


def _seconds(value: Any) -> float:
    try:
        if not isinstance(value, bool) and float(value) >= 0:
            return float(value)
    except (TypeError, ValueError):
        pass
    raise ValueError(f"expected a number of seconds, 0 or more, not {value!r}")


def _entries(value: Any) -> tuple[str, ...]:
    """Commas and spaces separate entries, as no name or id holds one."""
    items = list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    if not all(isinstance(item, str) for item in items):
        raise TypeError(f"expected a name or a list of names, not {value!r}")
    return tuple(sorted({entry for item in items for entry in item.replace(",", " ").split()}))


def _name_or_id(entry: Any) -> str:
    if len(_entries(entry)) != 1 or not isinstance(entry, str):
        raise ValueError(f"expected one algorithm name or candidate id, not {entry!r}")
    (entry,) = _entries(entry)
    _one_of(entry.partition(":")[0], ALGORITHMS, "an algorithm")
    return entry


def _patterns(value: Any) -> tuple[str, ...]:
    return tuple(
        _name_or_id(entry)
        if ":" in entry
        else _one_of(entry, ALGORITHMS + ATTRIBUTES, "an algorithm or attribute")
        for entry in _entries(value)
    )


def _allow(value: Any) -> tuple[str, ...]:
    if not (entries := _patterns(value)):
        raise ValueError("an empty list allows nothing; None allows all")
    return entries


def _attributes(value: Any) -> tuple[str, ...]:
    return tuple(_one_of(entry, ATTRIBUTES, "an attribute") for entry in _entries(value))


def _force(value: Any) -> str | tuple[tuple[str, str], ...] | None:
    if isinstance(value, str):
        if not re.match(r"\s*\w+=", value):
            return _name_or_id(value)
        value = [entry.partition("=")[::2] for entry in _entries(value)]
    try:
        by_pass = dict(value)
    except (TypeError, ValueError):
        raise TypeError(f"expected a name, an id, or a mapping from passes to them, not {value!r}") from None
    if len(by_pass) != len(value):
        raise ValueError(f"a pass is named twice in {value!r}")
    pairs = [(_one_of(name, _PASSES, "a pass"), _name_or_id(entry)) for name, entry in by_pass.items()]
    return tuple(sorted(pairs)) or None


def _path(value: Any) -> str | None:
    """Absolute, so that it means the same after the script changes its folder."""
    if value is None:
        return None
    if not os.fspath(value):
        raise ValueError("the path is empty")
    return os.path.abspath(os.path.expanduser(os.fsdecode(value)))


_READERS: dict[str, Callable[[Any], Any]] = {
    "workspace_limit": _optional(parse_bytes),
    "deterministic": _optional(_switch),
    "batch_invariant": _switch,
    "search": lambda value: _one_of(value, SEARCH_MODES, "a search mode"),
    "tune_budget": _optional(_seconds),
    "allow": _optional(_allow),
    "deny": lambda value: _optional(_patterns)(value) or (),
    "require": lambda value: _optional(_attributes)(value) or (),
    "force": _optional(_force),
    "tf32": _optional(_switch),
    "plans": _path,
    "cache_dir": _path,
    "norms": _switch,
    "fuse": _switch,
    "channels_last": _switch,
}
