"""oneDNN's benchdnn: problem descriptors and batch files."""

import logging
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from faltung.workloads.layer import Layer, extent
from faltung.workloads.text import (
    TEXT_LIMIT,
    WorkloadError,
    lines_of,
    located,
    printable,
    quoted,
    read_text,
    whole_number,
)

# Files that include each other twice over grow exponentially without any cycle.
MAX_INCLUDES = 2000
MAX_LAYERS = 50_000

_ENTRY = re.compile(r"(g|mb|ic|oc|[iokspd][dhw])(\d+)_?")
_OTHER_DRIVERS = (
    "binary bnorm brgemm concat eltwise gnorm graph ip lnorm lrn matmul pool prelu reduction reorder"
    " resampling rnn shuffle softmax sum zeropad"
)


class _Axis(NamedTuple):
    size: int
    kernel: int
    stride: int
    padding: tuple[int, int]
    dilation: int
    output_padding: int


def is_descriptor(text: str) -> bool:
    first = _ENTRY.match(text)
    return bool(first and _ENTRY.match(text, first.end()))


def is_batch_file(text: str) -> bool:
    return any(token.startswith("--batch=") or is_descriptor(token) for _, token in _tokens(text))


def _toward_zero(numerator: int, denominator: int) -> int:
    return -(-numerator // denominator) if numerator < 0 else numerator // denominator


def _axis(values: dict[str, int], letter: str, deconv: bool) -> _Axis | None:
    size, out, kernel, gaps = (values.get(key + letter, 0) for key in "iokd")
    stride, before = values.get("s" + letter, 1), values.get("p" + letter)
    if not (size or out or kernel or gaps or before) and stride == 1:
        return None
    for key, value in (("i", size), ("k", kernel), ("s", stride)):
        if not value:
            raise ValueError(f"{key}{letter} is missing or 0, though the descriptor uses axis {letter}")
    dilation = gaps + 1
    span = extent(kernel, dilation)
    if not out:
        before = before or 0
        if deconv:
            out = (size - 1) * stride + span - 2 * before
        else:
            out = _toward_zero(size + 2 * before - span, stride) + 1
        if out < 1:
            raise ValueError(f"the output is empty: o{letter} would be {out}")
    total = (size - 1) * stride + span - out if deconv else (out - 1) * stride + span - size
    if before is None:
        before = _toward_zero(total, 2)
    after = total - before
    if deconv and 0 < before - after < stride:  # PyTorch's way of saying the same
        return _Axis(size, kernel, stride, (before, before), dilation, before - after)
    return _Axis(size, kernel, stride, (before, after), dilation, 0)


def _axes(values: dict[str, int], deconv: bool) -> list[_Axis]:
    given = {letter: axis for letter in "dhw" if (axis := _axis(values, letter, deconv))}
    letters = "".join(given)
    if letters not in ("w", "h", "d", "hw", "dhw"):
        raise ValueError("a descriptor needs the axes w, h, d, h and w, or all three")
    return list(given.values()) * {"h": 2, "d": 3}.get(letters, 1)


def parse_descriptor(
    descriptor: str, model: str, name: str, *, deconv: bool, batch: int = 0, bias: bool = False
) -> Layer:
    values, position = {}, 0
    while entry := _ENTRY.match(descriptor, position):
        values[entry[1]] = whole_number(entry[2], entry[1])
        position = entry.end()
    rest = descriptor[position:]
    if not values or rest[:1] not in ("", "n"):
        raise ValueError(f"can't read {quoted(rest)} in the descriptor {quoted(descriptor)}")
    if "ic" not in values or "oc" not in values:
        hint = "; pooling descriptors are not workloads" if "ic" in values else ""
        raise ValueError(f"{quoted(descriptor)} needs both ic and oc{hint}")
    label, count = rest[1:].strip('"'), 1
    if repeated := re.search(r"\*(\d{1,9})$", label):
        label, count = label[: repeated.start()], int(repeated[1])
    size, kernel, stride, padding, dilation, output_padding = zip(*_axes(values, deconv), strict=True)
    return Layer(
        model=model,
        name=label or name,
        count=count,
        batch=batch or values.get("mb", 2),
        in_channels=values["ic"],
        out_channels=values["oc"],
        size=size,
        kernel=kernel,
        stride=stride,
        padding=padding,
        dilation=dilation,
        groups=values.get("g") or 1,
        transposed=deconv,
        output_padding=output_padding,
        bias=bias,
    )


def _tokens(text: str) -> Iterator[tuple[int, str]]:
    parts: list[str] = []
    for number, line in enumerate(lines_of(text), 1):
        for token in line.split():
            if token.startswith("#"):
                break
            if token.endswith("\\"):
                parts.append(token[:-1])
            else:
                yield number, "".join([*parts, token])
                parts.clear()
    if joined := "".join(parts):
        yield number, joined


class _OpenFile(NamedTuple):
    source: str
    path: Path | None
    tokens: Iterator[tuple[int, str]]


@dataclass
class _Reader:
    """The state that a batch file shares with the files it includes."""

    model: str
    driver: str
    batches: tuple[int, ...] = (0,)
    bias: bool = False
    layers: list[Layer] = field(default_factory=list)
    open_files: list[_OpenFile] = field(default_factory=list)
    folders: dict[Path, None] = field(default_factory=dict)
    includes: int = 0
    characters: int = 0
    skipped: int = 0

    def open(self, text: str, source: str, path: Path | None) -> None:
        self.characters += len(text)
        if self.characters > TEXT_LIMIT:
            raise ValueError(f"a batch file and its includes may have at most {TEXT_LIMIT >> 20} MiB")
        if path:
            self.folders[path.parent] = None
        self.open_files.append(_OpenFile(source, path and path.resolve(), _tokens(text)))

    def include(self, name: str) -> None:
        self.includes += 1
        if self.includes > MAX_INCLUDES:
            raise ValueError(f"a batch file may include at most {MAX_INCLUDES} files in all")
        places = [Path(name), *(folder / name for folder in self.folders)]
        path = next((place for place in places if place.is_file()), None)
        if path is None:
            raise ValueError(f"can't find the batch file {quoted(name)}")
        if path.resolve() in (file.path for file in self.open_files):
            raise ValueError(f"the batch file {quoted(name)} includes itself")
        with path.open("rb") as stream:
            self.open(read_text(stream, str(path)), str(path), path)

    def option(self, name: str, value: str) -> None:
        if name == "batch":
            self.include(value)
        elif name == "mb":
            self.batches = tuple(whole_number(part or "0", "--mb") for part in value.split(","))
        elif name == "dir":
            self.bias = not {"FWD_B", "BWD_WB"}.isdisjoint(value.upper().split(","))
        elif name == "reset":
            self.batches, self.bias = (0,), False
        elif name in ("conv", "deconv", *_OTHER_DRIVERS.split()) and not value:
            self.driver = name

    def descriptor(self, token: str) -> None:
        if self.driver not in ("conv", "deconv"):
            self.skipped += 1
            return
        if len(self.layers) + len(self.batches) > MAX_LAYERS:
            raise ValueError(f"a batch file may describe at most {MAX_LAYERS} layers")
        deconv = self.driver == "deconv"
        for batch in self.batches:
            name = f"layer{len(self.layers) + 1}"
            self.layers.append(
                parse_descriptor(token, self.model, name, deconv=deconv, batch=batch, bias=self.bias)
            )


def read_batch_file(text: str, source: str, model: str, path: Path | None, deconv: bool) -> list[Layer]:
    reader = _Reader(model, "deconv" if deconv else "conv")
    reader.open(text, source, path)
    while reader.open_files:
        file = reader.open_files[-1]
        line, token = next(file.tokens, (0, ""))
        with located(file.source, line):
            if not token:
                reader.open_files.pop()
            elif token.startswith("--"):
                name, _, value = token[2:].partition("=")
                reader.option(name, value)
            elif not re.fullmatch(r"-v\d+", token):  # benchdnn's verbosity
                reader.descriptor(token)
    if reader.skipped and not reader.layers:
        raise WorkloadError(source, "it has only problems of other drivers than --conv and --deconv")
    if reader.skipped:
        message = "%s: skipped %d problems that are not convolutions"
        logging.getLogger("faltung").warning(message, printable(source), reader.skipped)
    return reader.layers
