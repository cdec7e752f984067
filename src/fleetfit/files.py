"""Output files that appear whole or not at all, and never replace an input."""

import os
import shutil
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from fleetfit.errors import InputError

FilePath = str | os.PathLike[str]
# This stands between the paths of a trace that has several.
PATH_SEPARATOR = "\n"


def check_output_path(path: str | Path, inputs: Iterable[FilePath | None] = ()) -> None:
    """Refuse a place that cannot be written, or that is one of `inputs`, before any work is done."""
    target = Path(path)
    with write_errors(path):
        if target.is_dir() or str(path).endswith(os.sep):
            raise InputError(f"cannot write {path}: it is a folder. Give a file name.")
        if not target.parent.is_dir():
            raise InputError(f"cannot write {path}: there is no folder {target.parent}. Create it first.")
        for source in (part for paths in inputs if paths for part in os.fspath(paths).split(PATH_SEPARATOR)):
            if target.is_file() and _same_file(target, "/dev/stdin" if source == "-" else source):
                raise InputError(f"cannot write {path}: it is also an input. Choose another name.")
            if _is_within_input_folder(target, source):
                raise InputError(f"cannot write {path}: the files of {source} are an input. Choose another folder.")
        if _standard_stream(target) is not None:
            return
        if not os.access(target if target.exists() else target.parent, os.W_OK):
            raise InputError(f"cannot write {path}: permission denied. Choose another place.")


@contextmanager
def replacing(path: str | Path) -> Iterator[BinaryIO]:
    """Yield a binary handle whose content replaces `path` only if the block ends without an error.

    Devices, pipes and the standard streams cannot be replaced, so they are written directly.
    """
    check_output_path(path)
    target = Path(path)
    with write_errors(path):
        if (descriptor := _standard_stream(target)) is not None:
            # Opening it again by name would truncate a file that the stream is redirected to.
            sys.stdout.flush()
            with os.fdopen(os.dup(descriptor), "wb") as handle:
                yield handle
        elif target.exists() and not target.is_file():
            with target.open("wb") as handle:
                yield handle
        else:
            target = Path(os.path.realpath(target))  # A symbolic link stays one.
            draft = target.with_name(f".fleetfit-{os.urandom(8).hex()}.tmp")
            try:
                with draft.open("xb") as handle:
                    if target.exists():
                        shutil.copymode(target, draft)
                    yield handle
                draft.replace(target)
            finally:
                draft.unlink(missing_ok=True)


@contextmanager
def write_errors(path: str | Path) -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:
        raise  # The reader left, as `head` does: that is not bad input.
    except OSError as error:
        reason = (error.strerror or str(error)).lower()
        raise InputError(f"cannot write {path}: {reason}. Choose another place.") from None


def _same_file(target: Path, other: str | Path) -> bool:
    with suppress(OSError):
        return target.samefile(other)
    return False


def _is_within_input_folder(target: Path, source: str) -> bool:
    """Return whether the file would be read the next time. Of a model's folder, only config.json is read."""
    with suppress(OSError):
        if Path(source).is_dir() and not Path(source, "config.json").is_file():
            places = (Path(os.path.realpath(target)), Path(os.path.realpath(target.parent), target.name))
            is_linked = target.is_file() and any(_same_file(target, file) for file in Path(source).rglob("*"))
            return is_linked or any(place.is_relative_to(os.path.realpath(source)) for place in places)
    return _same_file(target, Path(source, "config.json"))


def _standard_stream(target: Path) -> int | None:
    """Return the descriptor of standard output or standard error, if the path leads to one of them."""
    if str(target) == "-":
        return 1
    for descriptor in (1, 2):
        with suppress(OSError):
            if os.path.samestat(target.stat(), os.fstat(descriptor)):
                return descriptor
    return None
