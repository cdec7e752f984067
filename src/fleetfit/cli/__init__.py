"""The command line. It calls a public function, and turns the result or the error into output and a status."""

import argparse
import json
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout, suppress
from typing import Any

import fleetfit
from fleetfit.cli.commands import API_KEY_VARIABLE, COMMANDS, exit_without_command
from fleetfit.cli.progress import ProgressLine, discard, tell
from fleetfit.errors import InputError

_DONE, _MISSED, _BAD_INPUT, _INTERRUPTED, _PIPE_CLOSED = 0, 1, 2, 130, 141
_M_ARENA_MAX = -8  # From malloc.h.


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
        tell(f"error: {error}")
        return _BAD_INPUT
    except MemoryError:
        tell("error: out of memory. Give a part of the log, or lower --count, --duration or --max-requests.")
        return _BAD_INPUT
    except KeyboardInterrupt as interrupt:
        tell(f"interrupted. {interrupt}" if str(interrupt) else "interrupted")
        return _INTERRUPTED
    except BrokenPipeError:
        discard(sys.stdout)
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
    command = COMMANDS[arguments.command]
    if arguments.jobs is not None:
        os.environ["POLARS_MAX_THREADS"] = str(arguments.jobs)
    if command.parallel:
        keywords["jobs"] = arguments.jobs
    if "url" in keywords:
        keywords["api_key"] = os.environ.get(API_KEY_VARIABLE)
    # A user's policy may print, and standard output is for the result alone.
    with ProgressLine() as progress, redirect_stdout(sys.stderr):
        if command.simulates:
            keywords["progress"] = progress
        if arguments.command in ("sweep", "validate"):
            keywords["notice"] = progress.tell
        result = getattr(fleetfit, arguments.command)(arguments.source, **keywords)
    if command.simulates:
        _warn_if_interpreted()
    return result


def _print(result: Any, arguments: argparse.Namespace) -> None:
    """Print the result, as JSON or for a person, and say which files were written."""
    if arguments.json:
        with _writing_output():
            print(json.dumps(result.to_dict(), indent=2, allow_nan=False))
        for warning in getattr(result, "warnings", ()):
            tell(f"warning: {warning}")
    elif arguments.command == "generate":
        tell(f"wrote {result.requests:,} requests to {arguments.output}")
        for note in result.notes:
            tell(note)
    else:
        from fleetfit.report import report_of
        from fleetfit.report.terminal import show

        report = report_of(type(result))
        with _writing_output():
            show(report(result, ticks=arguments.ticks) if "ticks" in arguments else report(result))
    if arguments.command == "plan" and getattr(result, "best", True) is None:
        for path in filter(None, (arguments.requests, arguments.timeline, arguments.perfetto, arguments.deploy)):
            tell(f"{path} was not written, as there is no plan")
    if getattr(arguments, "html", None) is not None:
        tell(f"wrote the report to {arguments.html}")
    if getattr(arguments, "deploy", None) is not None and getattr(result, "best", True) is not None:
        if not result.manifests:
            raise InputError("no platform can run this fleet as it was simulated. The warnings say what to change.")
        tell(f"wrote {', '.join(result.manifests)}. Each begins with how to use it.")


def _misses(result: Any) -> bool:
    """Whether the result misses its limits. A sweep is meant to go past them, so it misses only if every point does."""
    if isinstance(getattr(result, "points", None), tuple):
        return all(_misses(point.result) for point in result.points)
    if getattr(getattr(result, "drift", None), "flagged", 0) or getattr(getattr(result, "sent", None), "stopped", None):
        return True
    return getattr(result, "best", True) is None or getattr(result, "verdict", None) in ("fail", "marginal")


def _warn_if_interpreted() -> None:
    from fleetfit.engine import COMPILED

    if not COMPILED:
        tell(
            "the engine is not compiled, so it runs interpreted: the same numbers, much slower. "
            "Reinstall with a C compiler present, and without --editable."
        )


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
        discard(sys.stdout)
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
