"""Layers as CSV: read as people save it, and written so that a spreadsheet runs none of it."""

import csv
import difflib
import functools
import io
import logging
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, fields
from fractions import Fraction
from typing import Any

from faltung.workloads.layer import Ints, Layer, Pairs, extent, padding_text, same_padding, sizes_text
from faltung.workloads.layouts import FIRST, LAST, Layout
from faltung.workloads.recorded_layer import (
    DTYPE_NAMES,
    LAYOUT_COLUMNS,
    PASS_NAMES,
    RECORD_COLUMNS,
    RecordedLayer,
)
from faltung.workloads.text import WorkloadError, lines_of, located, printable, quoted, whole_number

COLUMNS = tuple(field.name for field in fields(Layer))
REQUIRED = ("in_channels", "out_channels", "size", "kernel")
_DEFAULTS = {
    **dict.fromkeys(("count", "batch", "stride", "dilation", "groups"), "1"),
    **dict.fromkeys(("padding", "transposed", "output_padding", "bias"), "0"),
}
_SPELLINGS = {column.replace("_", ""): column for column in COLUMNS + RECORD_COLUMNS} | {
    "batchsize": "batch",
    "inputsize": "size",
    "kernelsize": "kernel",
}
_TRUTH = {"1": True, "true": True, "yes": True, "0": False, "false": False, "no": False}
_DTYPES = DTYPE_NAMES | {"half": "float16", "float": "float32", "double": "float64"}
_ORDERS = {"channelsfirst": FIRST, "nchw": FIRST, "channelslast": LAST, "nhwc": LAST}
_HEADER_LINES = 100
# A spreadsheet would run such a cell, unless an apostrophe comes first.
_FORMULA = re.compile(r"'*[=+\-@]")


@dataclass(frozen=True)
class Header:
    line: int
    delimiter: str
    titles: list[str]


def _squeezed(title: str) -> str:
    return re.sub(r"[\W_]", "", title).lower()


def find_header(text: str) -> Header | None:
    """The first line that names three columns. Whatever is above it is a title."""
    for number, line in enumerate(lines_of(text)[:_HEADER_LINES], 1):
        for delimiter in ",;\t|":
            titles = [title.strip().strip('"') for title in line.split(delimiter)]
            if sum(_squeezed(title) in _SPELLINGS for title in titles) >= 3:
                return Header(number, delimiter, titles)
    return None


def _columns(titles: list[str], source: str) -> list[str | None]:
    columns = [_SPELLINGS.get(_squeezed(title)) for title in titles]
    absent = [column for column in COLUMNS if column not in columns]
    for title, column in zip(titles, columns, strict=True):
        if column and columns.count(column) > 1:
            raise ValueError(f"the column {column} is there twice")
        # Passing over a misspelt column would quietly put its default in its place.
        if not column and (close := difflib.get_close_matches(title.lower(), absent, 1, 0.8)):
            raise ValueError(f"unknown column {quoted(title)}; did you mean {close[0]}?")
    if missing := [column for column in REQUIRED if column in absent]:
        raise ValueError(f"the header lacks {', '.join(missing)}; a table needs {', '.join(REQUIRED)}")
    if unknown := [title for title, column in zip(titles, columns, strict=True) if title and not column]:
        names = ", ".join(map(quoted, unknown))
        logging.getLogger("faltung").warning("%s: ignoring unknown columns: %s", printable(source), names)
    return columns


def _number(text: str, column: str) -> int:
    """A whole number, also as pandas and spreadsheets write one: 64.0, 6.4E+01."""
    text = text.strip().replace("−", "-")
    if re.fullmatch(r"-?\d{1,18}([.,]00?|([.,]\d{1,18})?[eE]\+?\d\d?)", text):
        text = str(Fraction(text.replace(",", ".")))
    return whole_number(text, column)


def _scalar(text: str, column: str) -> int:
    """Outside lists of sizes, a separator before three digits can only mark thousands."""
    if re.fullmatch(r"\d{1,3}[.,]000", text):
        raise ValueError(
            f"{column} is {text}, which could be {text[:-4]} or {text[:-4]}000; write one of those"
        )
    if re.fullmatch(r"[1-9]\d{0,2}([,.'’\s]\d{3})+", text):
        text = re.sub(r"\D", "", text)
    return _number(text, column)


def _axes(text: str, rank: int = 1) -> list[str]:
    """Split `3x3` or `(3, 3)`. One value stands for every axis."""
    bracketed = re.fullmatch(r"[(\[](.*?),?[)\]]", text)
    parts = bracketed[1].split(",") if bracketed else re.split("[xX×*]", text)
    return parts * rank if len(parts) == 1 else parts


def parse_sizes(text: str, what: str, rank: int = 1) -> Ints:
    try:
        return tuple(_number(part, what) for part in _axes(text, rank))
    except ValueError:
        raise ValueError(
            f"{what} must be whole numbers joined by x, such as 3x3, not {quoted(text)}"
        ) from None


def _same(values: dict[str, Any]) -> Pairs:
    names = ("size", "kernel", "stride", "dilation", "output_padding")
    totals = [
        extent(k, d) + added - s if values["transposed"] else same_padding(size, k, max(s, 1), d)
        for size, k, s, d, added in zip(*(values[name] for name in names), strict=False)  # Layer checks these
    ]
    return tuple((total // 2, total - total // 2) for total in totals)


def _padding(text: str, values: dict[str, Any]) -> Pairs:
    if text.lower() == "same":
        return _same(values)
    sides = [
        part.split(":", 1) for part in _axes("0" if text.lower() == "valid" else text, len(values["size"]))
    ]
    try:
        return tuple((_number(side[0], "padding"), _number(side[-1], "padding")) for side in sides)
    except ValueError:
        raise ValueError(f"padding must be like 1, 1x1, 3:2x3:2, same or valid, not {quoted(text)}") from None


def _truth(text: str, column: str) -> bool:
    if (value := _TRUTH.get(re.sub(r"[.,]0+$", "", text.lower()))) is None:
        raise ValueError(f"{column} must be 0 or 1, not {quoted(text)}")
    return value


def _dtype(text: str, column: str) -> str:
    name = text.lower().removeprefix("torch.")
    if (name := _DTYPES.get(name, name)) not in _DTYPES.values():
        raise ValueError(f"{column} must be one of {', '.join(DTYPE_NAMES.values())}, not {quoted(text)}")
    return name


def _passes(text: str, column: str) -> tuple[str, ...]:
    names = set(re.findall(r"\w+", text.lower()))
    if not names or not names.issubset(PASS_NAMES):
        raise ValueError(f"{column} must be some of {' '.join(PASS_NAMES)}, not {quoted(text)}")
    return tuple(name for name in PASS_NAMES if name in names)


def _layout(text: str, column: str) -> Layout:
    order = text.lower().removesuffix("unaligned").strip()
    try:
        return Layout(_ORDERS.get(_squeezed(order)) or parse_sizes(order, column), order == text.lower())
    except ValueError:
        raise ValueError(
            f"{column} must be {FIRST}, {LAST} or strides such as 800x100x10x1, not {quoted(text)}"
        ) from None


_RECORD_READERS = {"dtype": _dtype, "tf32": _truth, "passes": _passes} | dict.fromkeys(
    LAYOUT_COLUMNS, _layout
)


def _layer(cells: dict[str, str]) -> Layer:
    if empty := [column for column in REQUIRED if column not in cells]:
        raise ValueError(f"no value for {', '.join(empty)}")
    values: dict[str, Any] = {"model": cells["model"], "name": cells["name"]}
    for column in ("count", "batch", "in_channels", "out_channels", "groups"):
        values[column] = _scalar(cells[column], column)
    for column in ("transposed", "bias"):
        values[column] = _truth(cells[column], column)
    values["size"] = parse_sizes(cells["size"], "size")
    for column in ("kernel", "stride", "dilation", "output_padding"):
        values[column] = parse_sizes(cells[column], column, len(values["size"]))
    values["padding"] = _padding(cells["padding"], values)
    recorded: dict[str, Any] = {
        column: read(cells[column], column) for column, read in _RECORD_READERS.items() if column in cells
    }
    return RecordedLayer(**values, **recorded) if recorded else Layer(**values)


def _cells(row: list[str], columns: list[str | None], needed: int) -> dict[str, str]:
    """The row's non-empty cells, by column."""
    if len(row) < needed or any(row[len(columns) :]):
        raise ValueError(f"this row has {len(row)} cells, but the header has {len(columns)}")
    return {
        column: cell[1:] if cell.startswith("'") and _FORMULA.match(cell) else cell
        for column, cell in zip(columns, row, strict=False)
        if column and cell
    }


def _rows(text: str, header: Header, source: str) -> Iterator[tuple[int, list[str]]]:
    """Each row from the header on, with its first line's number."""
    lines = [line + "\n" for line in lines_of(text)[header.line - 1 :]]
    parse = functools.partial(csv.reader, delimiter=header.delimiter, skipinitialspace=True)
    reader, start = parse(lines), 0
    try:
        for row in reader:
            # A stray quote swallows the rows below it. Strict parsing finds it, but also refuses `"a" ,b`.
            if any("\n" in cell for cell in row):
                next(parse(lines[start : reader.line_num], strict=True))
            yield header.line + start, [cell.strip() for cell in row]
            start = reader.line_num
    except csv.Error as error:
        raise WorkloadError(source, f"{error}; is a closing quote missing?", header.line + start) from None


def read_csv(text: str, source: str, model: str) -> list[Layer]:
    header = find_header(text)
    if header is None:
        raise WorkloadError(source, f"found no header; a table needs the columns {', '.join(REQUIRED)}", 1)
    rows = _rows(text, header, source)
    with located(source, header.line):
        _, titles = next(rows)
        columns = _columns(titles, source)
    needed = max(index for index, column in enumerate(columns) if column in COLUMNS) + 1
    layers: list[Layer] = []
    for line, row in rows:
        comment = bool(row) and row[0].startswith(("#", "```")) and len(row) < len(columns)
        if any(row) and row != titles and not comment:
            with located(source, line):
                names = {"model": model, "name": f"layer{len(layers) + 1}"}
                layers.append(_layer(_DEFAULTS | names | _cells(row, columns, needed)))
    return layers


def _cell(layer: Layer, column: str) -> str:
    value: Any = getattr(layer, column, None)
    if value is None:
        return ""
    if column == "padding":
        value = padding_text(value)
    if column == "passes":
        value = " ".join(value)
    text = (
        sizes_text(value)
        if isinstance(value, tuple)
        else str(int(value) if isinstance(value, bool) else value)
    )
    return "'" + text if _FORMULA.match(text) else text


def to_csv(layers: Iterable[Layer]) -> str:
    layers, output = list(layers), io.StringIO()
    columns = COLUMNS + RECORD_COLUMNS * any(isinstance(layer, RecordedLayer) for layer in layers)
    writer = csv.writer(output, lineterminator="\n")
    writer.writerow(columns)
    writer.writerows([_cell(layer, column) for column in columns] for layer in layers)
    return output.getvalue()
