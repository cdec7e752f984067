"""Files, folders and pipes as bytes, with compression undone."""

import codecs
import io
import os
import stat
import sys
from collections.abc import Iterable, Iterator
from functools import lru_cache, partial
from itertools import chain, islice, pairwise
from pathlib import Path
from typing import IO, Any

import numpy as np

from fleetfit.errors import InputError
from fleetfit.files import PATH_SEPARATOR
from fleetfit.limits import MAX_EXPANSION, MAX_FILES, MAX_HELD_BYTES, MAX_LINE_BYTES, MAX_ROWS
from fleetfit.text import wide_encoding, with_windows_letters
from fleetfit.units import format_binary_size

CHUNK_BYTES = 8 << 20
_STANDARD_INPUT = "-"
_COMPRESSIONS = {
    b"\x1f\x8b": "gzip",
    b"\x28\xb5\x2f\xfd": "zstd",
    b"\x50\x2a\x4d\x18": "zstd",
    b"\xfd7zXZ\x00": "xz",
    **{b"BZh%d1AY&SY" % level: "bzip2" for level in range(1, 10)},
}
# The decoder cannot bound what it returns, and four bytes may stand for 128 KiB.
_ZSTD_FEED_BYTES = 2_048
_NOT_DATA = (".", "_", "~$", "readme", "license", "licence", "thumbs.db", "desktop.ini")


class Input:
    """Bytes that can be read any number of times."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.name = "standard input" if path == _STANDARD_INPUT else path
        try:
            self._held = _held_content(path)
            with self._open() as handle:
                start = handle.read(16)
                self._size = handle.seek(0, os.SEEK_END)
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

    @property
    def is_plain_file(self) -> bool:
        return self._held is None and self.compression is None

    def start(self) -> bytes:
        """The first bytes of the content."""
        return next(self.chunks(4_096), b"")[:4_096]

    def whole(self) -> bytes:
        return _joined(self.chunks(), self.name)

    def chunks(self, size: int = CHUNK_BYTES) -> Iterator[bytes]:
        try:
            with self._open() as handle:
                if self.compression is None:
                    yield from iter(partial(handle.read, size), b"")
                else:
                    yield from self._bounded(_decompressed(handle, self.compression, size))
        except (InputError, MemoryError):
            raise
        except Exception as error:  # Each decompressor has errors of its own.
            raise InputError(
                f"cannot read {self.name}: its {self.compression or 'stored'} data is damaged or cut short ({error}). "
                "Copy the file again."
            ) from None

    def _bounded(self, chunks: Iterable[bytes]) -> Iterator[bytes]:
        limit, total = max(MAX_HELD_BYTES, MAX_EXPANSION * self._size), 0
        for chunk in chunks:
            total += len(chunk)
            if total > limit:
                raise InputError(
                    f"{self.name} grows to over {format_binary_size(limit)} when decompressed, the limit for a file of "
                    "its size. If it is a real log, decompress it first."
                )
            yield chunk

    def _open(self) -> IO[bytes]:
        return Path(self.path).open("rb") if self._held is None else io.BytesIO(self._held)


def list_paths(trace: str) -> list[str]:
    """The files of a trace. Those of a folder come in order of name."""
    paths = [file for path in trace.split(PATH_SEPARATOR) for file in _files_of(path)]
    seen: dict[str, int] = {}
    for number, path in enumerate(paths if len(paths) > 1 else ()):
        if seen.setdefault(os.path.realpath(path), number) != number:
            raise InputError(f"{path} is given twice, which would double its traffic. Give it once.")
    return paths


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


def _held_content(path: str) -> bytes | None:
    """A pipe can be read only once, and a sweep may want it again."""
    if path == _STANDARD_INPUT:
        if sys.stdin is None or sys.stdin.isatty():
            raise InputError("nothing is piped to standard input. Pipe a trace in, or give its path.")
        return _standard_input(sys.stdin)
    status = Path(path).stat()
    if stat.S_ISREG(status.st_mode):
        return None
    # A named pipe may have new content each time.
    return (_pipe if path.startswith(("/dev/", "/proc/")) else _pipe.__wrapped__)(path, status.st_ino)


@lru_cache(maxsize=1)
def _standard_input(stream: Any) -> bytes:
    return _joined(iter(partial(stream.buffer.read, CHUNK_BYTES), b""), "standard input")


@lru_cache(maxsize=16)
def _pipe(path: str, _identity: int) -> bytes:
    with Path(path).open("rb") as handle:
        return _joined(iter(partial(handle.read, CHUNK_BYTES), b""), path)


def _joined(chunks: Iterable[bytes], name: str) -> bytes:
    content = io.BytesIO()
    for chunk in chunks:
        if content.tell() + len(chunk) > MAX_HELD_BYTES:
            raise InputError(
                f"{name} has over {format_binary_size(MAX_HELD_BYTES)}, the limit for input that is read whole. "
                "Save it as a CSV, JSON Lines or plain Parquet file, or give a part of it."
            )
        content.write(chunk)
    return content.getvalue()


def _decompressed(handle: IO[bytes], compression: str, size: int) -> Iterator[bytes]:
    if compression == "zstd":
        yield from _zstd_chunks(handle, size)
        return
    from importlib import import_module

    with import_module({"gzip": "gzip", "bzip2": "bz2", "xz": "lzma"}[compression]).open(handle) as stream:
        yield from iter(partial(stream.read, size), b"")


def _zstd_chunks(handle: IO[bytes], size: int) -> Iterator[bytes]:
    """Frame by frame, as the library's stream takes a file that was cut short for a whole one."""
    import zstandard

    decompressor = zstandard.ZstdDecompressor(max_window_size=1 << 30)
    frame, content = decompressor.decompressobj(), bytearray()
    for feed in iter(partial(handle.read, _ZSTD_FEED_BYTES), b""):
        while feed:
            if frame.eof:
                frame = decompressor.decompressobj()
            content += frame.decompress(feed)
            feed = frame.unused_data if frame.eof else b""
        while len(content) >= size:
            yield bytes(content[:size])
            del content[:size]
    if not frame.eof:
        raise EOFError("it ends within a frame")
    if content:
        yield bytes(content)


# Enough to find a header in, and little to read twice.
SAMPLE_BYTES = 256 << 10
# Titles and a header come on top of the rows.
_MAX_LINES = MAX_ROWS + 1_000


class Text:
    def __init__(self, source: Input, encoding: str | None = None) -> None:
        self.source = source
        self.name = source.name
        # None is UTF-8, until a byte shows it to be Windows-1252.
        self.encoding = self._declared = wide_encoding(source.start()) or encoding

    def head(self) -> bytes:
        """The start of the text, from the first character that is not white space."""
        return next((head for chunk in self.chunks(SAMPLE_BYTES) if (head := chunk.lstrip())), b"")

    def chunks(self, size: int | None = None) -> Iterator[bytes]:
        """Pieces that end between characters, with no byte-order mark."""
        ends_lines_with_return = None
        for chunk in self._decoded(size or CHUNK_BYTES):
            if ends_lines_with_return is None:
                chunk = chunk.removeprefix(codecs.BOM_UTF8)
                ends_lines_with_return = b"\n" not in chunk and b"\r" in chunk[:-1]
                if b"\0" in chunk[:4_096].partition(b"\n")[0] or chunk.count(b"\0", 0, 4_096) > 100:
                    raise InputError(
                        f"{self.name} starts with zero bytes, so it is damaged or not text. "
                        "Give CSV, JSON, Parquet or xlsx, plain or compressed with gzip or zstd."
                    )
            yield chunk.replace(b"\r", b"\n") if ends_lines_with_return else chunk

    def blocks(self, size: int | None = None) -> Iterator[tuple[int, bytes]]:
        """Whole lines, after the number of the first."""
        line, pending, pending_bytes = 1, list[bytes](), 0
        for chunk, following in pairwise(chain(filter(None, self.chunks(size)), [b""])):
            if not (following or chunk.endswith(b"\n")):
                chunk += b"\n"
            end = chunk.rfind(b"\n") + 1
            if pending_bytes + (chunk.find(b"\n") if end else len(chunk)) > MAX_LINE_BYTES:
                raise self.too_long(line)
            if end:
                block = b"".join([*pending, memoryview(chunk)[:end]])
                first_line, line = line, line + count_bytes(block, b"\n")
                if line > _MAX_LINES:
                    raise InputError(f"{self.name} has over {MAX_ROWS:,} lines, the limit. Give a part of it.")
                pending, pending_bytes = [], 0
                yield first_line, block
            pending.append(chunk[end:])
            pending_bytes += len(chunk) - end

    def count_lines(self) -> int:
        return sum(count_bytes(block, b"\n") for _, block in self.blocks())

    def too_long(self, line: int) -> InputError:
        return InputError(
            f"{self.name}, line {line}: the row is over {format_binary_size(MAX_LINE_BYTES)} long, the limit. "
            "Write one request a line, and close every quote."
        )

    def _decoded(self, size: int) -> Iterator[bytes]:
        errors = "strict" if self._declared else "surrogateescape"
        decoder = codecs.getincrementaldecoder(self._declared or "utf-8")(errors)
        for chunk in chain(self.source.chunks(size), [b""]):
            if not self._declared and chunk.isascii() and not decoder.getstate()[0]:
                yield chunk
                continue
            try:
                yield self._encoded(decoder.decode(chunk, final=not chunk))
            except UnicodeError:
                raise InputError(
                    f"{self.name} is not valid {self._declared} text. Save it as UTF-8, or give its --encoding."
                ) from None

    def _encoded(self, text: str) -> bytes:
        try:
            return text.encode()
        except UnicodeEncodeError:
            self.encoding = self._declared or "Windows-1252"
            return with_windows_letters(text).encode()


def count_bytes(content: bytes, byte: bytes) -> int:
    """Twice as quick as `bytes.count`."""
    return int(np.count_nonzero(np.frombuffer(content, np.uint8) == byte[0]))
