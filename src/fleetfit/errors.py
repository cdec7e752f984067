"""The errors that a user can mend."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager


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
