"""Users' text: reading it, showing it, and saying what is wrong with it."""

import re
import unicodedata
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO

TEXT_LIMIT = 32 << 20
FORMATS = (
    "Faltung reads ONNX models, and UTF-8 text with a CSV table, benchdnn descriptors, a oneDNN log or"
    " MIOpenDriver commands. For a PyTorch model, give package.module:factory or use `faltung run --record`"
)
_LINE_END = re.compile(r"\r\n?|\n")


class WorkloadError(ValueError):
    """A workload can't be read. The message is `source:line: cause`."""

    def __init__(self, source: str, cause: str, line: int | None = None) -> None:
        super().__init__(f"{source}: {cause}" if line is None else f"{source}:{line}: {cause}")


@contextmanager
def located(source: str, line: int | None = None) -> Iterator[None]:
    """Give a place to the ValueError or OSError of a step that doesn't know where it is."""
    try:
        yield
    except WorkloadError:
        raise
    except OSError as error:
        raise WorkloadError(source, error.strerror or str(error), line) from None
    except ValueError as error:
        raise WorkloadError(source, str(error), line) from None


def _is_inert(letter: str) -> bool:
    # Wide and no-break spaces, and the two joiners, are ordinary writing in many scripts.
    return letter.isprintable() or letter in "\u200c\u200d" or unicodedata.category(letter) == "Zs"


def printable(text: str) -> str:
    """The text with control characters, line ends among them, spelled out as in Python."""
    if text.isprintable():
        return text
    return "".join(letter if _is_inert(letter) else ascii(letter)[1:-1] for letter in text)


def quoted(text: str) -> str:
    """A value for an error message."""
    return repr(text if len(text) <= 80 else text[:77] + "...")


def read_text(stream: IO[bytes], source: str) -> str:
    data = stream.read(TEXT_LIMIT + 1)
    if len(data) > TEXT_LIMIT:
        raise WorkloadError(source, f"a text workload may have at most {TEXT_LIMIT >> 20} MiB. {FORMATS}")
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise WorkloadError(source, f"this is not UTF-8 text. {FORMATS}", line) from None


def lines_of(text: str) -> list[str]:
    """Lines as an editor counts them: `str.splitlines` also breaks at form feeds and the like."""
    return _LINE_END.split(text)


def whole_number(text: str, what: str) -> int:
    if not re.fullmatch(r"[+-]?\d{1,18}", text):
        raise ValueError(f"{what} must be a whole number of at most 18 digits, not {quoted(text)}")
    return int(text)
