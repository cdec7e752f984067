"""What the command line writes to standard error: messages, and a line of progress while long work runs."""

import os
import shutil
import sys
import time
from typing import TextIO

from fleetfit.text import printable

_QUIET_S = 1.0
_TERMINAL_INTERVAL_S = 0.1
_LOG_INTERVAL_S = 5.0


def tell(message: str) -> None:
    """Write one line to standard error."""
    _write(f"fleetfit: {printable(message)}\n")


def _write(text: str) -> None:
    """If standard error cannot be written, there is nobody to tell, and the result and exit status still stand."""
    try:
        print(text, end="", file=sys.stderr, flush=True)
    except OSError:
        discard(sys.stderr)


def discard(stream: TextIO) -> None:
    """Send a standard stream nowhere, as Python flushes it once more on its way out."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


class ProgressLine:
    """In a terminal it rewrites one line, and in a log it adds a line now and then. A short run shows nothing."""

    def __init__(self) -> None:
        self._in_terminal = sys.stderr.isatty()
        self._next_s = time.monotonic() + (_QUIET_S if self._in_terminal else _LOG_INTERVAL_S)
        self._width = 0

    def __call__(self, line: str) -> None:
        if time.monotonic() < self._next_s:
            return
        self._next_s = time.monotonic() + (_TERMINAL_INTERVAL_S if self._in_terminal else _LOG_INTERVAL_S)
        if self._in_terminal:
            self._rewrite(f"fleetfit: {printable(line)}"[: shutil.get_terminal_size().columns - 1])
        else:
            tell(line)

    def tell(self, message: str) -> None:
        """Write a line that the next report of progress does not replace."""
        self._erase()
        tell(message)

    def __enter__(self) -> "ProgressLine":
        return self

    def __exit__(self, *_: object) -> None:
        self._erase()

    def _erase(self) -> None:
        if self._width:
            self._rewrite("")

    def _rewrite(self, line: str) -> None:
        _write(f"{line:<{self._width}}\r")
        self._width = len(line)
