"""A file's text as UTF-8, piece by piece."""

import codecs
from collections.abc import Iterator
from itertools import chain, pairwise

import numpy as np

from fleetfit.errors import InputError
from fleetfit.limits import MAX_LINE_BYTES, MAX_ROWS
from fleetfit.text import wide_encoding, with_windows_letters
from fleetfit.units import format_binary_size
from fleetfit.workload.reading.inputs import CHUNK_BYTES, Input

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
