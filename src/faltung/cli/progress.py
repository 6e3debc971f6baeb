"""One line that says that a run is tuning, in place of a line for each pass."""

import shutil
import sys

from faltung.workloads.text import printable

_ERASE_LINE = "\r\x1b[K"


class TuningLine:
    """A terminal gets it redrawn, and erased before the script goes on. A file or a pipe gets it once."""

    def __init__(self) -> None:
        self._passes, self._is_shown = 0, False

    def show(self, prefix: str, message: str) -> None:
        self._passes += 1
        if sys.stderr.isatty():
            line = printable(f"{prefix}: pass {self._passes}: {message}")
            # A line that wraps can't be erased.
            print(
                _ERASE_LINE + line[: shutil.get_terminal_size().columns - 1],
                end="",
                file=sys.stderr,
                flush=True,
            )
            self._is_shown = True
        elif self._passes == 1:
            sys.stderr.write(printable(f"{prefix}: {message}, and each new pass after it") + "\n")

    def erase(self) -> None:
        if self._is_shown:
            self._is_shown = False
            print(_ERASE_LINE, end="", file=sys.stderr, flush=True)
