"""JSON Lines, a JSON array, or JSON values one after another. No file is held whole.

msgspec decodes JSON Lines. The other forms go through the standard library's decoder, which can take one value from a
stream and say where it ends, and which accepts the NaN and Infinity that Python programs write.
"""

import json
import re
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from fleetfit.errors import MAX_JSON_BRACKETS, MAX_JSON_VALUE_BYTES, MAX_NESTING, InputError
from fleetfit.units import format_binary_size
from fleetfit.workload.inputs import Text
from fleetfit.workload.read.table import (
    LENIENT_DECODER,
    Batch,
    NumberTypes,
    OnBadRow,
    Record,
    RecordBatch,
    Table,
    decode_json,
)

# A batch is small enough that its objects stay in the processor's cache.
_BATCH_BYTES = 1 << 20
_SPACE = re.compile(r"[\s\ufeff]*")
_STRINGS = re.compile(rb'"[^"\\]*+(?:\\.[^"\\]*+)*+"?', re.DOTALL)
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))
_TOO_DEEP = f"is nested over {MAX_NESTING} deep, the limit"
_TOO_MANY = f"has over {MAX_JSON_BRACKETS:,} objects and arrays, the limit"


class JsonTable(Table):
    """Each object of the file, or of a top-level array, is a row."""

    text: Text
    has_varying_keys = True
    counts_after_rows = 100_000

    def __init__(self, text: Text, head: bytes) -> None:
        self.text, self.name, self.header_place = text, text.name, text.name
        lines = [line.rstrip() for line in head.split(b"\n", 20)[:20] if line.strip()]
        # The first line may be cut, or longer than the head.
        self._is_lines = not head.startswith(b"[") and any(map(_is_object, lines[:2]))
        self.kind = "JSON Lines" if self._is_lines else "JSON"

    def count_rows(self) -> int:
        if self._is_lines:
            return self.text.count_lines()
        deque(self.text.chunks(), 0)  # Items cannot be counted quickly, but this meets the limit on decompression.
        return 0

    def batches(self, on_bad_row: OnBadRow, number_types: NumberTypes | None = None) -> Iterator[Batch]:
        # A row that shares its line with the one before is known by its number, negated.
        lines, records, size, last_line = list[int](), list[Record](), 0, 0
        values = self._line_values(on_bad_row) if self._is_lines else _Stream(self.text, LENIENT_DECODER).items()
        for number, (line, value, length) in enumerate(values, start=1):
            if not isinstance(value, dict):
                on_bad_row(self._error(line if line > last_line else -number, "is not a JSON object"))
            else:
                lines.append(line if line > last_line else -number)
                records.append(value)
                size += length
            last_line = line
            if size > _BATCH_BYTES:
                yield RecordBatch(records, partial(self._place, lines))
                lines, records, size = [], [], 0
        if records:
            yield RecordBatch(records, partial(self._place, lines))

    def _line_values(self, on_bad_row: OnBadRow) -> Iterator[tuple[int, Any, int]]:
        for first_line, block in self.text.blocks(_BATCH_BYTES):
            for line, text in enumerate(() if block.isspace() else block.split(b"\n"), first_line):
                if not text or text.isspace():
                    continue
                if (length := len(text)) > 2 * MAX_NESTING and (excess := _exceeded_limit(text)):
                    on_bad_row(self._error(line, excess))
                    continue
                try:
                    yield line, decode_json(text.removeprefix(b"\xef\xbb\xbf")), length
                except (ValueError, RecursionError) as error:
                    on_bad_row(self._error(line, f"is not a JSON object ({_reason(error)})"))

    def _place(self, lines: list[int], row: int) -> str:
        line = lines[row]
        return f"{self.name}, line {line}" if line > 0 else f"{self.name}, item {-line}"

    def _error(self, line: int, fault: str) -> InputError:
        # The text is not shown, as it may hold a prompt.
        return InputError(f"{self._place([line], 0)}: the row {fault}. Write one whole object for each request.")


def is_json(head: bytes) -> bool:
    """Return whether a text that starts like this is JSON."""
    if head.startswith(b"["):
        # A CSV may have a title in brackets.
        return head[1:].lstrip()[:1] in (b"", *(bytes([char]) for char in b'{["]0123456789'))
    # A log that was cut may start within a line.
    lines = head.split(b"\n", 2)
    return head.startswith(b"{") or (len(lines) > 1 and lines[1].startswith(b'{"') and lines[1].rstrip().endswith(b"}"))


def json_values(text: Text) -> Iterator[tuple[int, Any]]:
    """Yield each top-level value whole, with floats as floats, after its line. The caller must bound the text."""
    return _Stream(text, json.JSONDecoder(), has_limits=False).values()


class _Stream:
    """Decodes values one by one from a buffer, which is refilled when a value runs past its end."""

    def __init__(self, text: Text, decoder: json.JSONDecoder, *, has_limits: bool = True) -> None:
        self._name, self._chunks, self._decoder, self._has_limits = text.name, text.chunks(), decoder, has_limits
        self._buffer, self._at = "", 0
        # `_line` is the line of the buffer's character at `_counted`.
        self._line, self._counted = 1, 0

    def values(self) -> Iterator[tuple[int, Any]]:
        while self._peek():
            yield self._decode()[:2]

    def items(self) -> Iterator[tuple[int, Any, int]]:
        """Decode the items of top-level arrays, and any other top-level values."""
        while first := self._peek():
            if first != "[":
                yield self._decode()
                continue
            self._at += 1
            while self._peek() != "]":
                yield self._decode()
                if (following := self._peek()) not in (",", "]"):
                    raise self._error(self._at, "the array is cut short or lacks a comma")
                self._at += following == ","
            self._at += 1

    def _peek(self) -> str:
        """Skip white space and return the next character, or nothing at the end of the text."""
        while True:
            self._at = space.end() if (space := _SPACE.match(self._buffer, self._at)) else self._at
            if self._at < len(self._buffer) or not self._refill():
                return self._buffer[self._at : self._at + 1]

    def _decode(self) -> tuple[int, Any, int]:
        """Return the line of the next value, the value and the length of its text."""
        line = self._line_at(self._at)
        while True:
            try:
                value, end = self._decoder.raw_decode(self._buffer, self._at)
            except RecursionError:
                raise self._error(self._at, f"it {_TOO_DEEP}") from None
            except ValueError as error:
                fault_at = getattr(error, "pos", self._at)
                may_go_on = fault_at > len(self._buffer) - 16 or "Unterminated" in _reason(error)
                if not (may_go_on and self._refill()):
                    raise self._error(fault_at, _reason(error)) from None
                continue
            start, self._at = self._at, end
            is_checked = self._has_limits and end - start > 2 * MAX_NESTING
            if is_checked and (excess := _exceeded_limit(self._buffer[start:end].encode())):
                raise self._error(start, f"it {excess}")
            return line, value, end - start

    def _refill(self) -> bool:
        """Drop what has been read and make the rest twice as long. Return False at the end of the text."""
        wanted = unread = len(self._buffer) - self._at
        if self._has_limits:
            if unread > MAX_JSON_VALUE_BYTES:
                raise InputError(
                    f"{self._name}, line {self._line_at(self._at)}: one JSON value is over "
                    f"{format_binary_size(MAX_JSON_VALUE_BYTES)} long, the limit. Write an array, or one object a line."
                )
            if self._buffer.count("{", self._at) + self._buffer.count("[", self._at) > MAX_JSON_BRACKETS:
                raise self._error(self._at, f"one value {_TOO_MANY}")
            wanted = min(unread, MAX_JSON_VALUE_BYTES - unread)
        more, size = [], 0
        for chunk in self._chunks:
            more.append(chunk.decode())
            size += len(chunk)
            if size > wanted:
                break
        if size:
            self._line_at(self._at)
            self._buffer, self._at, self._counted = "".join([self._buffer[self._at :], *more]), 0, 0
        return size > 0

    def _line_at(self, place: int) -> int:
        self._line += self._buffer.count("\n", self._counted, place)
        self._counted = place
        return self._line

    def _error(self, place: int, reason: str) -> InputError:
        return InputError(f"{self._name}, line {self._line_at(place)}: not valid JSON ({reason}). Export it again.")


def _is_object(line: bytes) -> bool:
    with suppress(ValueError, RecursionError):
        return line.startswith(b"{") and not _exceeded_limit(line) and isinstance(decode_json(line), dict)
    return False


def _exceeded_limit(text: bytes) -> str | None:
    """Say which limit on its objects and arrays the text of one value is over, if any."""
    opened = text.count(b"{") + text.count(b"[")
    if opened <= MAX_NESTING:
        return None
    if opened > MAX_JSON_BRACKETS:
        return _TOO_MANY
    brackets = np.frombuffer(_STRINGS.sub(b"", text).translate(None, _NOT_BRACKETS), np.uint8)
    # The bit of value 2 is set in both opening brackets, and in neither closing one.
    depths = np.cumsum((brackets & 2).astype(np.int8) - 1, dtype=np.int32)
    return _TOO_DEEP if depths.max(initial=0) > MAX_NESTING else None


def _reason(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        return error.msg.removesuffix(" at").removesuffix(" starting")
    return "a value is too large"
