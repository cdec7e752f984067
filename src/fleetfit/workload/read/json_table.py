"""JSON values one after another, from a text that is not held whole."""

import json
import re
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from fleetfit.errors import InputError
from fleetfit.limits import MAX_JSON_BRACKETS, MAX_JSON_VALUE_BYTES, MAX_NESTING
from fleetfit.units import format_binary_size
from fleetfit.workload.read.inputs import Text
from fleetfit.workload.read.names import LENIENT_DECODER, decode_json
from fleetfit.workload.read.table import NONE_LIKELY, Batch, Likely, OnBadRow, RecordBatch, Table

_SPACE = re.compile(r"[\s\ufeff]*")
_STRINGS = re.compile(rb'"[^"\\]*+(?:\\.[^"\\]*+)*+"?', re.DOTALL)
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))
_TOO_DEEP = f"is nested over {MAX_NESTING} deep, the limit"
_TOO_MANY = f"has over {MAX_JSON_BRACKETS:,} objects and arrays, the limit"
# Small enough that the objects of a batch stay in the processor's cache.
BATCH_BYTES = 1 << 20


class ValueStream:
    """The items of top-level arrays, and other top-level values."""

    def __init__(self, text: Text) -> None:
        self._name, self._chunks = text.name, text.chunks()
        self._buffer, self._at = "", 0
        # The line of the buffer's character at `_counted`.
        self._line, self._counted = 1, 0

    def values(self) -> Iterator[tuple[list[int], list[Any]]]:
        """In batches, after their lines. An item that shares its line with the last has minus its number instead."""
        lines: list[int] = []
        values: list[Any] = []
        size = last_line = 0
        for number, _ in enumerate(self._starts(), start=1):
            line = self._line_at(self._at)
            value, length = self._decode()
            lines.append(line if line > last_line else -number)
            values.append(value)
            size, last_line = size + length, line
            if size > BATCH_BYTES:
                yield lines, values
                lines, values, size = [], [], 0
        yield lines, values

    def _starts(self) -> Iterator[None]:
        while first := self._peek():
            if first != "[":
                yield
                continue
            self._at += 1
            while self._peek() != "]":
                yield
                if self._peek() not in (",", "]"):
                    raise self._error(self._at, "the array is cut short or lacks a comma")
                self._at += self._peek() == ","
            self._at += 1

    def _peek(self) -> str:
        while True:
            self._at = space.end() if (space := _SPACE.match(self._buffer, self._at)) else self._at
            if self._at < len(self._buffer) or not self._extend():
                return self._buffer[self._at : self._at + 1]

    def _decode(self) -> tuple[Any, int]:
        while True:
            try:
                value, end = LENIENT_DECODER.raw_decode(self._buffer, self._at)
            except RecursionError:
                raise self._error(self._at, f"it {_TOO_DEEP}") from None
            except ValueError as error:
                fault_at = getattr(error, "pos", self._at)
                may_go_on = fault_at > len(self._buffer) - 16 or "Unterminated" in reason_of(error)
                if not (may_go_on and self._extend()):
                    raise self._error(fault_at, reason_of(error)) from None
                continue
            length, start, self._at = end - self._at, self._at, end
            if length > 2 * MAX_NESTING and (excess := excess_of(self._buffer[start:end].encode())):
                raise self._error(start, f"it {excess}")
            return value, length

    def _extend(self) -> bool:
        """Drop what is read, and make the rest twice as long."""
        unread = len(self._buffer) - self._at
        if unread > MAX_JSON_VALUE_BYTES:
            raise InputError(
                f"{self._name}, line {self._line_at(self._at)}: one JSON value is over "
                f"{format_binary_size(MAX_JSON_VALUE_BYTES)} long, the limit. Write an array, or one object a line."
            )
        if self._buffer.count("{", self._at) + self._buffer.count("[", self._at) > MAX_JSON_BRACKETS:
            raise self._error(self._at, f"one value {_TOO_MANY}")
        more, size = [], 0
        for chunk in self._chunks:
            more.append(chunk.decode())
            size += len(chunk)
            if size > min(unread, MAX_JSON_VALUE_BYTES - unread):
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
        return InputError(
            f"{self._name}, line {self._line_at(place)}: cannot be read as JSON ({reason}). Export it again."
        )


def excess_of(text: bytes) -> str | None:
    """The limit that a value is over."""
    opened = text.count(b"{") + text.count(b"[")
    if not MAX_NESTING < opened <= MAX_JSON_BRACKETS:
        return _TOO_MANY if opened > MAX_JSON_BRACKETS else None
    brackets = np.frombuffer(_STRINGS.sub(b"", text).translate(None, _NOT_BRACKETS), np.uint8)
    # The bit of value 2 is set in both opening brackets, and in neither closing one.
    depths = np.cumsum((brackets & 2).astype(np.int8) - 1, dtype=np.int32)
    return _TOO_DEEP if depths.max(initial=0) > MAX_NESTING else None


def reason_of(error: Exception) -> str:
    return (
        error.msg.removesuffix(" at").removesuffix(" starting")
        if isinstance(error, json.JSONDecodeError)
        else "a value is too large"
    )


class JsonTable(Table):
    has_varying_keys = True
    counts_after_rows = 100_000

    def __init__(self, text: Text, head: bytes) -> None:
        self._text, self.name, self.header_place = text, text.name, text.name
        lines = [line.rstrip() for line in head.split(b"\n", 20)[:20] if line.strip()]
        # The first line may be cut, or longer than the head.
        self._is_lines = not head.startswith(b"[") and any(map(_is_object, lines[:2]))

    @property
    def format(self) -> str:
        kind = "JSON Lines" if self._is_lines else "JSON"
        return ", ".join(filter(None, [kind, self._text.encoding, self._text.source.compression]))

    def count_rows(self) -> int:
        if self._is_lines:
            return self._text.count_lines()
        deque(self._text.chunks(), 0)  # Items cannot be counted quickly, but the limit on decompression is met now.
        return 0

    def batches(self, on_bad_row: OnBadRow, likely: Likely = NONE_LIKELY) -> Iterator[Batch]:
        for lines, values in self._line_values(on_bad_row) if self._is_lines else ValueStream(self._text).values():
            if set(map(type, values)) != {dict}:
                for line, value in zip(lines, values, strict=True):
                    if not isinstance(value, dict):
                        on_bad_row(self._error(line, "is not a JSON object"))
                lines = [line for line, value in zip(lines, values, strict=True) if isinstance(value, dict)]
                values = [value for value in values if isinstance(value, dict)]
            if values:
                yield RecordBatch(values, partial(self._place, lines))

    def _place(self, lines: list[int], row: int) -> str:
        line = lines[row]
        return f"{self.name}, line {line}" if line > 0 else f"{self.name}, item {-line}"

    def _error(self, line: int, fault: str) -> InputError:
        # The text is not shown, as it may hold a prompt.
        return InputError(f"{self._place([line], 0)}: the row {fault}. Write one whole object for each request.")

    def _line_values(self, on_bad_row: OnBadRow) -> Iterator[tuple[list[int], list[Any]]]:
        for first_line, block in self._text.blocks(BATCH_BYTES):
            lines, values = [], []
            for line, text in enumerate(() if block.isspace() else block.split(b"\n"), first_line):
                if not text or text.isspace():
                    continue
                if len(text) > 2 * MAX_NESTING and (excess := excess_of(text)):
                    on_bad_row(self._error(line, excess))
                    continue
                try:
                    values.append(decode_json(text.removeprefix(b"\xef\xbb\xbf")))
                    lines.append(line)
                except (ValueError, RecursionError) as error:
                    on_bad_row(self._error(line, f"is not a JSON object ({reason_of(error)})"))
            yield lines, values


def _is_object(line: bytes) -> bool:
    with suppress(ValueError, RecursionError):
        return line.startswith(b"{") and not excess_of(line) and isinstance(decode_json(line), dict)
    return False
