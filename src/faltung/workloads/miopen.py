"""MIOpenDriver command lines, bare or as MIOpen logs them, among any other lines."""

import itertools
import logging
import re
from collections import Counter, defaultdict, deque
from collections.abc import Iterator
from dataclasses import replace

from faltung.workloads.layer import Ints, Layer, same_padding
from faltung.workloads.text import lines_of, located, printable, quoted, whole_number

_DRIVER = r"conv(?:fp16|bfp16|int8|fp8|bfp8)?"
_COMMAND = re.compile(rf"(?:MIOpenDriver(?:\.exe)?\"?\s+{_DRIVER}(?=\s|$)|^\s*{_DRIVER}(?=\s+-))")
_LOGGED = re.compile(r"LogCmd\w|miopen\w{0,40}Convolution")
_FLAG = re.compile(r"-[^\d.]")  # -1 is a value
_END = re.compile(r"[#|;&]|\d?>")  # a remark, or the shell's part of the line
_DIRECTIONS = {"Forward": 1, "BackwardData": 2, "BackwardWeights": 4}
_ALL_DIRECTIONS = 7


def _per_axis(name: str, letters: str, default: str) -> dict[str, tuple[str, str]]:
    return {f"{name}_{axis}": (letter, default) for axis, letter in zip("dhw", letters, strict=True)}


# Long name: (short name, default). Other flags don't change the geometry.
_FLAGS = {
    "batchsize": ("n", "100"),
    "in_channels": ("c", "3"),
    "out_channels": ("k", "32"),
    **_per_axis("in", "!HW", "32"),
    **_per_axis("fil", "@yx", "3"),
    **_per_axis("pad", "$pq", "0"),
    **_per_axis("conv_stride", "#uv", "1"),
    **_per_axis("dilation", "^lj", "1"),
    **_per_axis("trans_output_pad", "%YX", "0"),
    "spatial_dim": ("_", "2"),
    "group_count": ("g", "1"),
    "mode": ("m", "conv"),
    "pad_mode": ("z", "default"),
    "forw": ("F", "0"),
    "bias": ("b", "0"),
}
_IGNORED_SHORT = "IfOtiVwsSPorZLGURTdeaDC"
_LONG_NAMES = {f"-{short}": name for name, (short, _) in _FLAGS.items()} | {
    f"--{name}": name for name in _FLAGS
}


def _commands(text: str) -> Iterator[tuple[int, str, str]]:
    """Each command's line number, what comes before it, and its flags."""
    lines = enumerate(lines_of(text), 1)
    for number, line in lines:
        if "conv" in line and not line.lstrip().startswith("#") and (command := _COMMAND.search(line)):
            parts = [line[command.end() :].rstrip()]
            while parts[-1].endswith("\\"):
                parts[-1:] = parts[-1][:-1], next(lines, (0, ""))[1].rstrip()
            yield number, line[: command.start()], " ".join(parts)


def has_commands(text: str) -> bool:
    return next(_commands(text), None) is not None


def _parse_flags(text: str, unknown: set[str]) -> dict[str, str]:
    """Only a flag that describes the layer can be an error. Unfamiliar short ones are added to `unknown`."""
    values = {name: default for name, (_, default) in _FLAGS.items()}
    words = deque(itertools.takewhile(lambda word: not _END.match(word), text.split()))
    while words:
        flag = words.popleft()
        name = _LONG_NAMES.get(flag)
        if name and name != "forw":
            if not words:
                raise ValueError(f"{flag} has no value")
            values[name] = words.popleft()
            continue
        # As in -n8 or --batchsize=8, which MIOpenDriver doesn't take either.
        joined = _LONG_NAMES.get(flag.partition("=")[0] if flag.startswith("--") else flag[:2])
        if not _FLAG.match(flag) or joined not in (None, "forw"):
            raise ValueError(
                f"expected a flag of MIOpenDriver's, then a space and its value, not {quoted(flag)}"
            )
        value = words.popleft() if words and not _FLAG.match(words[0]) else ""
        if name and re.fullmatch("[0-7]", value):
            values[name] = value
        elif flag[1] not in f"-{_IGNORED_SHORT}":
            unknown.add(f"{flag} {value}".strip() if joined else flag)
    return values


def _layer(flags: dict[str, str], model: str, logged: bool) -> Layer:
    def number(name: str) -> int:
        return whole_number(flags[name], f"-{_FLAGS[name][0]} (--{name})")

    def choice(name: str, *allowed: str) -> str:
        if flags[name] not in allowed:
            raise ValueError(f"--{name} must be {' or '.join(allowed)}, not {quoted(flags[name])}")
        return flags[name]

    def axes(name: str) -> Ints:
        return tuple(number(f"{name}_{axis}") for axis in "dhw"[-rank:])

    rank = int(choice("spatial_dim", "2", "3"))
    transposed = choice("mode", "conv", "trans") == "trans"
    pad_mode = choice("pad_mode", "default", "same", "valid")
    size, kernel, stride, dilation, padding = map(axes, ("in", "fil", "conv_stride", "dilation", "pad"))
    if pad_mode != "default" and not transposed and (max(dilation) == 1 or max(kernel) == 1):
        padding = tuple(
            same_padding(n, k, max(s, 1), 1) // 2 if pad_mode == "same" else 0  # Layer refuses a stride of 0
            for n, k, s in zip(size, kernel, stride, strict=True)
        )
    groups = number("group_count")
    return Layer(
        model=model,
        name="",
        count=1,
        batch=number("batchsize"),
        in_channels=number("in_channels"),
        # The logger prints a transposed layer's -k for one group; the driver reads it as the total.
        out_channels=number("out_channels") * (groups if transposed and logged else 1),
        size=size,
        kernel=kernel,
        stride=stride,
        padding=tuple(zip(padding, padding, strict=True)),
        dilation=dilation,
        groups=groups,
        transposed=transposed,
        output_padding=axes("trans_output_pad") if transposed else (0,) * rank,
        bias=number("bias") != 0,
    )


def read_commands(text: str, source: str, model: str) -> list[Layer]:
    """A layer's three passes are three commands, so its count is that of its most frequent pass."""
    calls: defaultdict[Layer, Counter[int]] = defaultdict(Counter)
    unknown: set[str] = set()
    for line, prefix, arguments in _commands(text):
        with located(source, line):
            flags = _parse_flags(arguments, unknown)
            passes = calls[_layer(flags, model, logged=bool(_LOGGED.search(prefix)))]
            named = sum(bit for name, bit in _DIRECTIONS.items() if f"Convolution{name}" in prefix)
            directions = int(flags["forw"]) or named or _ALL_DIRECTIONS
        if "FindConvolution" not in prefix:  # a search, not a call
            passes.update(bit for bit in _DIRECTIONS.values() if directions & bit)
    if unknown:  # -K for -k would leave a default in its place
        names = quoted(" ".join(sorted(unknown)))
        logging.getLogger("faltung").warning("%s: ignoring unknown flags: %s", printable(source), names)
    return [
        replace(layer, name=f"layer{index + 1}", count=max(passes.values(), default=1))
        for index, (layer, passes) in enumerate(calls.items())
    ]
