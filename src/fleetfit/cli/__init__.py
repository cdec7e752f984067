"""The command line. It calls a public function, and turns the result or the error into output and a status."""

import argparse
import json
import os
import shutil
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, redirect_stdout, suppress
from typing import Any, TextIO

import fleetfit
from fleetfit.cli.commands import API_KEY_VARIABLE, COMMANDS, exit_without_command
from fleetfit.errors import InputError
from fleetfit.text import printable

_DONE, _MISSED, _BAD_INPUT, _INTERRUPTED, _PIPE_CLOSED = 0, 1, 2, 130, 141
_M_ARENA_MAX = -8  # From malloc.h.
_QUIET_S = 1.0
_TERMINAL_INTERVAL_S = 0.1
_LOG_INTERVAL_S = 5.0


def main(words: Sequence[str] | None = None) -> int:
    """Run the command in `words`, or else in the process's arguments, and return the exit status."""
    # Nothing here multiplies large matrices, and starting a thread for each core costs more than a short run.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    _spare_address_space()
    try:
        if sys.stdout is None:
            raise InputError("cannot write the output: standard output is closed. Redirect it to a file.")
        return _run(sys.argv[1:] if words is None else words)
    except InputError as error:
        _tell(f"error: {error}")
        return _BAD_INPUT
    except MemoryError:
        _tell("error: out of memory. Give a part of the log, or lower --count, --duration or --max-requests.")
        return _BAD_INPUT
    except KeyboardInterrupt as interrupt:
        _tell(f"interrupted. {interrupt}" if str(interrupt) else "interrupted")
        return _INTERRUPTED
    except BrokenPipeError:
        _discard(sys.stdout)
        return _PIPE_CLOSED


def _run(words: Sequence[str]) -> int:
    if words and words[0] == "help":
        words = [*words[1:2], "--help"]
    with _writing_output():
        if not words or words[0] not in COMMANDS:
            exit_without_command(words)
        # The parser loads every setting, which `fleetfit --help` does not need.
        from fleetfit.cli.parser import keyword_arguments, parse

        arguments = parse(words)
    result = _call(arguments, keyword_arguments(arguments))
    _print(result, arguments)
    if getattr(getattr(result, "sent", None), "stopped", None) == "interrupted":
        return _INTERRUPTED
    return _MISSED if _misses(result) else _DONE


def _call(arguments: argparse.Namespace, keywords: dict[str, Any]) -> Any:
    """Call the public function that has the command's name, with its progress on standard error."""
    from inspect import signature

    from fleetfit.engine import COMPILED

    if arguments.jobs is not None:
        os.environ["POLARS_MAX_THREADS"] = str(arguments.jobs)
    function = getattr(fleetfit, arguments.command)
    takes = signature(function).parameters
    # A user's policy may print, and standard output is for the result alone.
    with closing(_ProgressLine()) as progress, redirect_stdout(sys.stderr):
        offered = {"jobs": arguments.jobs, "progress": progress, "notice": progress.tell}
        offered["api_key"] = os.environ.get(API_KEY_VARIABLE)
        result = function(arguments.source, **keywords, **{key: offered[key] for key in offered if key in takes})
    if "progress" in takes and not COMPILED:
        _tell(
            "the engine is not compiled, so it runs interpreted: the same numbers, much slower. "
            "Reinstall with a C compiler present, and without --editable."
        )
    return result


def _print(result: Any, arguments: argparse.Namespace) -> None:
    """Print the result, as JSON or for a person, and say which files were written."""
    if arguments.json:
        with _writing_output():
            print(json.dumps(result.to_dict(), indent=2, allow_nan=False))
        for warning in getattr(result, "warnings", ()):
            _tell(f"warning: {warning}")
    elif arguments.command == "generate":
        _tell(f"wrote {result.requests:,} requests to {arguments.output}")
        for note in result.notes:
            _tell(note)
    else:
        from fleetfit.report import report_of
        from fleetfit.report.terminal import show

        report = report_of(type(result))
        with _writing_output():
            show(report(result, ticks=arguments.ticks) if "ticks" in arguments else report(result))
    if arguments.command == "plan" and getattr(result, "best", True) is None:
        for path in filter(None, (arguments.requests, arguments.timeline, arguments.perfetto, arguments.deploy)):
            _tell(f"{path} was not written, as there is no plan")
    if getattr(arguments, "html", None) is not None:
        _tell(f"wrote the report to {arguments.html}")
    if getattr(arguments, "deploy", None) is not None and getattr(result, "best", True) is not None:
        if not result.manifests:
            raise InputError("no platform can run this fleet as it was simulated. The warnings say what to change.")
        _tell(f"wrote {', '.join(result.manifests)}. Each begins with how to use it.")


def _misses(result: Any) -> bool:
    """Whether the result misses its limits. A sweep is meant to go past them, so it misses only if every point does."""
    if isinstance(getattr(result, "points", None), tuple):
        return all(_misses(point.result) for point in result.points)
    if getattr(getattr(result, "drift", None), "flagged", 0) or getattr(getattr(result, "sent", None), "stopped", None):
        return True
    return getattr(result, "best", True) is None or getattr(result, "verdict", None) in ("fail", "marginal")


@contextmanager
def _writing_output() -> Iterator[None]:
    """Flush standard output at the end, so that a full disk gets our error message and not Python's traceback."""
    try:
        try:
            yield
        finally:
            sys.stdout.flush()
    except SystemExit as exiting:
        # Rich answers a closed pipe with status 1, which would read as a missed limit.
        if isinstance(exiting.__context__, BrokenPipeError):
            raise exiting.__context__ from None
        raise
    except BrokenPipeError:
        raise
    except OSError as error:
        _discard(sys.stdout)
        reason = (error.strerror or str(error)).lower()
        raise InputError(f"cannot write the output: {reason}. Send it to another place.") from None


def _spare_address_space() -> None:
    """Under `ulimit -v`, stop glibc from reserving 64 MiB for each thread of Polars, which counts though unused."""
    if sys.platform == "linux":
        import resource

        if resource.getrlimit(resource.RLIMIT_AS)[0] != resource.RLIM_INFINITY:
            import ctypes

            with suppress(AttributeError, OSError):
                ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)


# Messages and progress, on standard error


def _tell(message: str) -> None:
    """Write one line to standard error."""
    _write(f"fleetfit: {printable(message)}\n")


def _write(text: str) -> None:
    """If standard error cannot be written, there is nobody to tell, and the result and exit status still stand."""
    try:
        print(text, end="", file=sys.stderr, flush=True)
    except OSError:
        _discard(sys.stderr)


def _discard(stream: TextIO) -> None:
    """Send a standard stream nowhere, as Python flushes it once more on its way out."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


class _ProgressLine:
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
            _tell(line)

    def tell(self, message: str) -> None:
        """Write a line that the next report of progress does not replace."""
        self.close()
        _tell(message)

    def close(self) -> None:
        """Erase the line."""
        if self._width:
            self._rewrite("")

    def _rewrite(self, line: str) -> None:
        _write(f"{line:<{self._width}}\r")
        self._width = len(line)
