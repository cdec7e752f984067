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
    """As a matrix of bytes. Neighbours mostly share their minute, so only those that do not are parsed whole."""
    end = length - len(zone)
    if not (end == _SECOND_BYTES or 2 <= end - _SECOND_BYTES <= 10):
        return None
    matrix = cells.cast(pl.Binary).bin.reinterpret(dtype=pl.Array(pl.UInt8, length)).to_numpy()
    words = np.ascontiguousarray(matrix)[:, :_MINUTE_BYTES].view(np.uint64)
    starts = np.flatnonzero(np.append(True, (words[1:, 0] != words[:-1, 0]) | (words[1:, 1] != words[:-1, 1])))
    minutes = np.ascontiguousarray(matrix[starts, :_MINUTE_BYTES])
    seconds = _digits(matrix[:, _MINUTE_BYTES:], b":5#.#########"[: end - _MINUTE_BYTES], zone)
    if seconds is None or _digits(minutes, b"####-##-##%s##:##" % separator.encode(), b"") is None:
        return None
    try:
        minute_s = minutes.view(f"S{_MINUTE_BYTES}")[:, 0].astype("datetime64[m]").astype(np.int64) * 60
    except ValueError:
        return None
    if minute_s.min() < 0 or minute_s.max() > MAX_CLOCK_S:
        return None
    seconds *= 10 ** (9 - max(0, end - _SECOND_BYTES - 1))
    seconds += np.repeat(minute_s * NS_PER_S, np.diff(starts, append=len(cells)))
    return seconds


def _digits(matrix: NDArray[np.uint8], shape: bytes, ending: bytes) -> Ints | None:
    """Each row's digits as one number, if all rows have this shape: `#` is any digit, and `5` one up to five."""
    number: NDArray[np.signedinteger] = np.zeros(len(matrix), np.int32 if shape.count(b"#") < 9 else np.int64)
    greatest = [{ord("#"): 9, ord("5"): 5}.get(byte, 0) for byte in shape] + [0] * len(ending)
    for place, (byte, most) in enumerate(zip(shape + ending, greatest, strict=True)):
        column = matrix[:, place] - (ord("0") if most else byte)
        if column.max() > most:
            return None
        if most:
            number *= 10
            number += column
    return number.astype(np.int64, copy=False)


def zone_offset_s(zone: str) -> int | None:
    if match := _OFFSET.fullmatch(zone.upper()):
        sign, hours, minutes = match.groups("0")
        return (-60 if sign == "-" else 60) * (60 * int(hours) + int(minutes))
    named_hours = _ZONE_HOURS.get(zone.upper())
    return None if named_hours is None else named_hours * 3_600
