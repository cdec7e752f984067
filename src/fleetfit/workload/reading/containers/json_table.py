"""JSON Lines, a JSON array, or objects one after another; none is held whole."""

from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Any

from fleetfit.errors import InputError
from fleetfit.limits import MAX_NESTING
from fleetfit.workload.reading.containers.json_values import BATCH_BYTES, ValueStream, excess_of, reason_of
from fleetfit.workload.reading.names import decode_json
from fleetfit.workload.reading.table import NONE_LIKELY, Batch, Likely, OnBadRow, RecordBatch, Table
from fleetfit.workload.reading.text_blocks import Text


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
