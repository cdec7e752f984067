"""Files, folders and pipes as bytes with compression undone, and those bytes as UTF-8 text.

Both come in pieces, so that a log of any size is read in little memory.
"""

import codecs
import io
import os
import stat
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from functools import lru_cache, partial
from itertools import chain, dropwhile, islice, pairwise
from pathlib import Path
from typing import IO

import numpy as np

from fleetfit.errors import MAX_EXPANSION, MAX_FILES, MAX_HELD_BYTES, MAX_LINE_BYTES, MAX_ROWS, InputError
from fleetfit.files import PATH_SEPARATOR
from fleetfit.scenario.objects import Frame, named_frame
from fleetfit.text import encoding_of
from fleetfit.units import format_binary_size

CHUNK_BYTES = 8 << 20
# This is enough to find a header in, and little to read twice.
SAMPLE_BYTES = 256 << 10
_PAGE_BYTES = 4_096
# Titles and a header come on top of the rows.
MAX_LINES = MAX_ROWS + 1_000

_STANDARD_INPUT = "-"
# The user is told the compression, which a file's first bytes show. xopen would trust its name, and does not tell.
_COMPRESSIONS = {
    b"\x1f\x8b": "gzip",
    b"\x28\xb5\x2f\xfd": "zstd",
    b"\x50\x2a\x4d\x18": "zstd",
    b"\xfd7zXZ\x00": "xz",
    **{b"BZh%d1AY&SY" % level: "bzip2" for level in range(1, 10)},
}
_XOPEN_FORMATS = {"gzip": "gz", "zstd": "zst", "xz": "xz", "bzip2": "bz2"}
# In a folder, files whose names start like this are passed over.
_NOT_DATA = (".", "_", "~$", "readme", "license", "licence", "thumbs.db", "desktop.ini")


class Input:
    """The content of a file or a pipe, which can be read any number of times."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.name = "standard input" if path == _STANDARD_INPUT else path
        try:
            self._piped = _piped_content(path)
            with self._open() as handle:
                start = handle.read(16)
                self._stored_bytes = handle.seek(0, os.SEEK_END)
        except FileNotFoundError:
            raise InputError(f"{path}: no such file. Check the path.") from None
        except IsADirectoryError:
            raise InputError(f"{path} is a folder. Give the files in it.") from None
        except InputError:
            raise
        except (OSError, ValueError) as error:
            reason = getattr(error, "strerror", None) or error
            raise InputError(f"cannot read {self.name}: {reason}. Check the path and its permissions.") from None
        self.compression = next((name for mark, name in _COMPRESSIONS.items() if start.startswith(mark)), None)
        self.is_plain_file = self._piped is None and self.compression is None

    def start(self) -> bytes:
        """Return the first bytes of the content."""
        return next(self.chunks(_PAGE_BYTES), b"")

    def whole(self) -> bytes:
        return _held(self.chunks(), self.name)

    def chunks(self, size: int | None = None) -> Iterator[bytes]:
        limit, total = max(MAX_HELD_BYTES, MAX_EXPANSION * self._stored_bytes), 0
        fault = f"its {self.compression or 'stored'} data is damaged or cut short"
        errors = library_errors(self.name, fault, "Copy the file again.")
        with errors, self._open() as handle, self._decompressed(handle) as stream:
            while total <= limit and (chunk := stream.read(size or CHUNK_BYTES)):
                total += len(chunk)
                yield chunk
        if total > limit:
            raise InputError(
                f"{self.name} grows to over {format_binary_size(limit)} when decompressed, the limit for a file of "
                "its size. If it is a real log, decompress it first."
            )

    def _open(self) -> IO[bytes]:
        return Path(self.path).open("rb") if self._piped is None else io.BytesIO(self._piped)

    def _decompressed(self, handle: IO[bytes]) -> IO[bytes]:
        if self.compression is None:
            return handle
        from xopen import xopen

        return xopen(handle, "rb", threads=0, format=_XOPEN_FORMATS[self.compression])


class Text:
    """The content of an input as UTF-8, with no byte-order mark."""

    def __init__(self, source: Input, encoding: str | None = None) -> None:
        self._source, self.name = source, source.name
        self._stated_encoding = encoding
        # Unless it is stated, it stays unknown for as long as the text is ASCII.
        self._encoding = encoding

    def format_name(self, kind: str) -> str:
        """Name this kind of table with the file's encoding and compression, as in "CSV, utf-16, gzip"."""
        encoding = self._stated_encoding if self._encoding == "utf-8" else self._encoding
        return ", ".join(filter(None, [kind, encoding, self._source.compression]))

    def head(self) -> bytes:
        """Return the start of the text, from the first character that is not white space."""
        return next((head for chunk in self.chunks(SAMPLE_BYTES) if (head := chunk.lstrip())), b"")

    def chunks(self, size: int | None = None) -> Iterator[bytes]:
        """Yield pieces that end between characters. Lines that end in a carriage return alone get a line feed."""
        ends_lines_with_return = None
        for chunk in self._recoded(size):
            if ends_lines_with_return is None:
                chunk = chunk.removeprefix(codecs.BOM_UTF8)
                ends_lines_with_return = b"\n" not in chunk and b"\r" in chunk[:-1]
                if b"\0" in chunk[:_PAGE_BYTES].partition(b"\n")[0] or chunk.count(b"\0", 0, _PAGE_BYTES) > 100:
                    raise InputError(
                        f"{self.name} starts with zero bytes, so it is damaged or not text. Give CSV, JSON, Parquet "
                        "or xlsx, plain or compressed. For UTF-16 with no byte-order mark, add --encoding utf-16-le."
                    )
            yield chunk.replace(b"\r", b"\n") if ends_lines_with_return else chunk

    def blocks(self, size: int | None = None) -> Iterator[tuple[int, bytes]]:
        """Yield pieces that hold whole lines, each after the number of its first line."""
        line, pending, pending_bytes = 1, list[bytes](), 0
        for chunk, following in pairwise(chain(filter(None, self.chunks(size)), [b""])):
            if not (following or chunk.endswith(b"\n")):
                chunk += b"\n"
            end = chunk.rfind(b"\n") + 1
            if pending_bytes + (chunk.find(b"\n") if end else len(chunk)) > MAX_LINE_BYTES:
                raise self.row_too_long(line)
            if end:
                block = b"".join([*pending, memoryview(chunk)[:end]])
                first_line, line = line, line + count_bytes(block, b"\n")
                if line > MAX_LINES:
                    raise InputError(f"{self.name} has over {MAX_ROWS:,} lines, the limit. Give a part of it.")
                pending, pending_bytes = [], 0
                yield first_line, block
            pending.append(chunk[end:])
            pending_bytes += len(chunk) - end

    def count_lines(self) -> int:
        return sum(count_bytes(block, b"\n") for _, block in self.blocks())

    def row_too_long(self, line: int) -> InputError:
        return InputError(
            f"{self.name}, line {line}: the row is over {format_binary_size(MAX_LINE_BYTES)} long, the limit. "
            "Write one request a line, and close every quote."
        )

    def _recoded(self, size: int | None) -> Iterator[bytes]:
        decoder = None
        for number, chunk in enumerate(chain(self._source.chunks(size), [b""])):
            if decoder is None and self._stated_encoding is None and chunk.isascii():
                yield chunk
                continue
            self._encoding = self._encoding or self._find_encoding()
            decoder = decoder or codecs.getincrementaldecoder(self._encoding)()
            try:
                yield decoder.decode(chunk, final=not chunk).encode()
            except UnicodeError as error:
                valid = error.object[: error.start] if isinstance(error, UnicodeDecodeError) else b""
                before = chain(islice(self._source.chunks(size), number), [valid])
                line = 1 + sum(count_bytes(part, b"\n") for part in before)
                raise InputError(
                    f"{self.name}, line {line}: the text is not valid {self._encoding}. "
                    "Save the whole file as UTF-8, or give its --encoding."
                ) from None

    def _find_encoding(self) -> str:
        """Judge by a sample that starts where the text stops being ASCII. It ends in ASCII, to cut no character."""
        sample = bytearray()
        for page in dropwhile(bytes.isascii, self._source.chunks(_PAGE_BYTES)):
            sample += page
            if (len(sample) >= SAMPLE_BYTES and page[-4:].isascii()) or len(sample) >= MAX_LINE_BYTES:
                break
        try:
            return encoding_of(bytes(sample))
        except UnicodeError:
            return "utf-8"  # Decoding will then fail, and name the first line that is wrong.


def open_sources(trace: str) -> list[Input | Frame]:
    """Return the data frame that a trace's name stands for, or its files. Those of a folder come in order of name."""
    if (frame := named_frame(trace)) is not None:
        return [frame]
    paths = [file for path in trace.split(PATH_SEPARATOR) for file in _files_of(path)]
    seen: dict[str, int] = {}
    for number, path in enumerate(paths if len(paths) > 1 else ()):
        if seen.setdefault(os.path.realpath(path), number) != number:
            raise InputError(f"{path} is given twice, which would double its traffic. Give it once.")
    return list(map(Input, paths))


def and_more(first: str, count: int) -> str:
    """Name so many files by the first of them."""
    return first + (f" and {count - 1:,} more" if count > 1 else "")


@contextmanager
def library_errors(name: str, fault: str, remedy: str) -> Iterator[None]:
    """Refuse a file that a library cannot read. Each library has errors of its own, and a panic is no Exception."""
    try:
        yield
    except (InputError, MemoryError, KeyboardInterrupt, SystemExit, GeneratorExit):
        raise
    except BaseException as error:
        reason = str(error).partition("\n")[0][:120]
        raise InputError(f"cannot read {name}: {fault} ({reason}). {remedy}") from None


def joined(chunks: Iterable[bytes], limit: int, too_long: InputError) -> bytes:
    content = io.BytesIO()
    for chunk in chunks:
        if content.tell() + len(chunk) > limit:
            raise too_long
        content.write(chunk)
    return content.getvalue()


def count_bytes(content: bytes, byte: bytes) -> int:
    """Count a byte, twice as quickly as `bytes.count` does."""
    return int(np.count_nonzero(np.frombuffer(content, np.uint8) == byte[0]))


def _files_of(path: str) -> list[str]:
    if path == _STANDARD_INPUT or not os.path.isdir(path):  # noqa: PTH112 (it never raises)
        return [path]
    files = sorted(islice(_walk(path), MAX_FILES + 1))
    if not files:
        raise InputError(f"the folder {path} has no files. Give one that holds a trace.")
    if len(files) > MAX_FILES:
        raise InputError(f"the folder {path} has over {MAX_FILES:,} files. Give a part of it.")
    return files


def _walk(folder: str) -> Iterator[str]:
    def refuse(error: OSError) -> None:
        raise InputError(f"cannot read {error.filename}: {error.strerror}. Check its permissions.")

    for parent, folders, names in os.walk(folder, onerror=refuse):
        folders[:] = [name for name in folders if not name.startswith((".", "_"))]
        yield from (str(Path(parent, name)) for name in names if not name.lower().startswith(_NOT_DATA))


def _piped_content(path: str) -> bytes | None:
    """Return all that a pipe holds, or None for a file. It is cached, as a sweep reads its trace several times."""
    if path == _STANDARD_INPUT:
        if sys.stdin is None or sys.stdin.isatty():
            raise InputError("nothing is piped to standard input. Pipe a trace in, or give its path.")
        return _read_pipe(path, sys.stdin)
    status = Path(path).stat()
    if stat.S_ISREG(status.st_mode):
        return None
    # A named pipe may have new content each time, so it bypasses the cache.
    return (_read_pipe if path.startswith(("/dev/", "/proc/")) else _read_pipe.__wrapped__)(path, status.st_ino)


@lru_cache(maxsize=16)
def _read_pipe(path: str, _identity: object) -> bytes:
    is_standard = path == _STANDARD_INPUT
    with nullcontext(sys.stdin.buffer) if is_standard else Path(path).open("rb") as handle:
        return _held(iter(partial(handle.read, CHUNK_BYTES), b""), "standard input" if is_standard else path)


def _held(chunks: Iterable[bytes], name: str) -> bytes:
    too_long = InputError(
        f"{name} has over {format_binary_size(MAX_HELD_BYTES)}, the limit for input that is read whole. "
        "Save it as a CSV, JSON Lines or plain Parquet file, or give a part of it."
    )
    return joined(chunks, MAX_HELD_BYTES, too_long)
