"""Bad input: the bounds that input must keep, and the errors that tell a user what to mend."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

# These lie above real use, and keep the engine's 64-bit integers from overflowing.
MAX_REQUEST_TOKENS = 10_000_000
MAX_REQUESTS = 100_000_000
MAX_RATE = 10_000_000
MAX_REPLICAS = 100_000
MAX_CLASSES = 1_000
MAX_BLOCK_SIZE = 65_536
MAX_SPAN_S = 10 * 365 * 86_400
MAX_POINTS = 10_000

# The rest are limits on files that are read.
MAX_ROWS = MAX_REQUESTS
MAX_FILES = 100_000
MAX_COLUMNS = 16_384
MAX_NESTING = 100
MAX_LINE_BYTES = 64 << 20
# One JSON value that is not a line of JSON Lines.
MAX_JSON_VALUE_BYTES = 256 << 20
# The objects and arrays of one JSON value, counted by their opening brackets.
MAX_JSON_BRACKETS = 4_000_000
# What cannot be read piece by piece: a pipe, a workbook, a compressed Parquet file.
MAX_HELD_BYTES = 1 << 30
MAX_SHEET_CELLS = 25_000_000
# A compressed file may grow to MAX_HELD_BYTES, or to this many times its size if that is more.
MAX_EXPANSION = 500
MAX_MEASUREMENT_BYTES = 512 << 20
# One answer of Prometheus; the samples of all its series; and the periods that they or a dashboard's rows span.
MAX_ANSWER_BYTES = 512 << 20
MAX_SAMPLES = 400_000_000
MAX_PERIODS = 1_000_000
MAX_SCENARIO_BYTES = 4 << 20


class InputError(ValueError):
    """Bad input. The message is whole: it says where, what is wrong and what to do."""


class DoesNotFitError(InputError):
    """A server with these settings could not start on these GPUs."""


@contextmanager
def explaining(before: str = "", after: str = "") -> Iterator[None]:
    """Add a place before, or a remedy after, the message of any `InputError` that the block raises."""
    try:
        yield
    except InputError as error:
        raise InputError(" ".join(filter(None, (before, str(error), after)))) from None


def unreadable_format(path: object, found: object, known: int) -> InputError:
    return InputError(f"{path} has format {found!r}, and this fleetfit reads {known}. Upgrade fleetfit.")


def unknown_name(kind: str, name: str, known: Iterable[str], remedy: str = "") -> InputError:
    """Make the error for a name that is not in `known`. It offers the nearest names, or all of a short list."""
    import difflib

    names = list(known)
    if not names:
        offer = "There is none to choose from."
    elif len(names) <= 8:
        offer = f"Choose from: {', '.join(names)}."
    else:
        nearest = difflib.get_close_matches(name.lower(), names, n=3, cutoff=0.0)
        offer = f"Nearest: {', '.join(nearest)}."
    return InputError(f"unknown {kind} {name!r}. {offer} {remedy}".rstrip())
