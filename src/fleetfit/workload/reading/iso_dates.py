"""The quick way to read a batch of nothing but ISO dates with one zone."""

import re

import numpy as np
import polars as pl
from numpy.typing import NDArray

from fleetfit.units import NS_PER_S

Ints = NDArray[np.int64]

# The year 2255. 64-bit nanoseconds end soon after.
MAX_CLOCK_S = 9 * 10**9

_ISO = re.compile(r"\d{4}-\d\d-\d\d[T ]\d\d:\d\d:\d\d(\.\d{1,9})?(\D.*)?", re.ASCII)
_MINUTE_BYTES = len("2024-05-10 18:15")
_SECOND_BYTES = len("2024-05-10 18:15:46")
_OFFSET = re.compile(r"(?:UTC|GMT)?([+-])(1[0-4]|0?\d)(?::?([0-5]\d))?", re.ASCII)
# Those with one meaning; CST, IST and BST have several.
_ZONE_HOURS = {"Z": 0, "UTC": 0, "GMT": 0, "CET": 1, "CEST": 2, "EET": 2, "EEST": 3, "JST": 9, "KST": 9}
_ZONE_HOURS |= {"EST": -5, "EDT": -4, "MST": -7, "MDT": -6, "PST": -8, "PDT": -7}


def iso_times_ns(cells: pl.Series) -> tuple[Ints, bool] | None:
    """Since 1970, and whether they state a zone. None unless every cell is of the first one's kind."""
    first = _ISO.fullmatch(cells[0] or "")
    if first is None or cells.has_nulls():
        return None
    zone = first[2] or ""
    offset_s = zone_offset_s(zone.strip()) if zone else 0
    if offset_s is None:
        return None
    lengths = cells.str.len_bytes().to_numpy()
    time_ns = np.empty(len(cells), dtype=np.int64)
    # Some writers leave out a fraction's last zeros.
    for length in np.flatnonzero(np.bincount(np.minimum(lengths, 64))).tolist():
        rows = lengths == length
        is_all = rows.all()
        found = _of_one_length(cells if is_all else cells.filter(rows), length, first[0][10], zone.encode())
        if found is None:
            return None
        time_ns[slice(None) if is_all else rows] = found
    time_ns -= offset_s * NS_PER_S
    return time_ns, bool(zone)


def _of_one_length(cells: pl.Series, length: int, separator: str, zone: bytes) -> Ints | None:
    """As a matrix of bytes. Neighbours mostly share their minute, so Polars parses only those that do not."""
    end = length - len(zone)
    if not (end == _SECOND_BYTES or 2 <= end - _SECOND_BYTES <= 10):
        return None
    matrix = np.frombuffer(cells.str.join("").cast(pl.Binary).item(), np.uint8).reshape(-1, length)
    # From here, each row holds one place of every cell.
    tail = matrix[:, _MINUTE_BYTES:].T.copy()
    shape = (b":00." + b"0" * 9)[: end - _MINUTE_BYTES] + zone
    within_minute = np.zeros(len(cells), dtype=np.int64)
    for place, (column, byte) in enumerate(zip(tail, shape, strict=True)):
        is_digit = byte == ord("0") and place < end - _MINUTE_BYTES
        column -= byte
        if column.max() > (0 if not is_digit else 5 if place == 1 else 9):
            return None
        if is_digit:
            within_minute *= 10
            within_minute += column
    words = matrix[:, :_MINUTE_BYTES].view(np.uint64)
    starts = np.flatnonzero(np.append(True, (words[1:, 0] != words[:-1, 0]) | (words[1:, 1] != words[:-1, 1])))
    text = cells.gather(starts).str.head(_MINUTE_BYTES)
    minutes_ms = text.str.to_datetime(f"%Y-%m-%d{separator}%H:%M", time_unit="ms", strict=False).to_physical()
    if minutes_ms.has_nulls() or not minutes_ms.is_between(0, MAX_CLOCK_S * 1_000).all():
        return None
    within_minute *= 10 ** (9 - max(0, end - _SECOND_BYTES - 1))
    within_minute += np.repeat(minutes_ms.to_numpy() * 1_000_000, np.diff(starts, append=len(cells)))
    return within_minute


def zone_offset_s(zone: str) -> int | None:
    if match := _OFFSET.fullmatch(zone.upper()):
        sign, hours, minutes = match.groups("0")
        return (-60 if sign == "-" else 60) * (60 * int(hours) + int(minutes))
    named_hours = _ZONE_HOURS.get(zone.upper())
    return None if named_hours is None else named_hours * 3_600
