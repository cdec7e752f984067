"""Quantities with units: reading them from text, and writing them for people."""

import re
from decimal import Decimal

from fleetfit.errors import MAX_SPAN_S, InputError

PS_PER_NS = 1_000
MS_PER_S = 1_000
NS_PER_MS = 1_000_000
NS_PER_S = 1_000_000_000
PS_PER_S = PS_PER_NS * NS_PER_S
HOURS_PER_MONTH = 730
GIB = 1 << 30

_QUANTITY = re.compile(r"\s*((?:\d{1,20}\.?\d{0,30}|\.\d{1,30})(?:[eE][+-]?\d{1,2})?)\s*(\S*)\s*", re.ASCII)
_PS_PER_UNIT = {
    "ps": 1,
    "ns": 10**3,
    "us": 10**6,
    "\N{MICRO SIGN}s": 10**6,
    "\N{GREEK SMALL LETTER MU}s": 10**6,
    "ms": 10**9,
    "s": PS_PER_S,
    "m": 60 * PS_PER_S,
    "min": 60 * PS_PER_S,
    "h": 3_600 * PS_PER_S,
    "d": 86_400 * PS_PER_S,
}
_BYTES_PER_UNIT = {"MB": 10**6, "GB": 10**9, "TB": 10**12, "MiB": 1 << 20, "GiB": GIB, "TiB": 1 << 40}
# Case matters here: GB/s is eight times Gb/s.
_BYTES_PER_S_PER_UNIT = {f"{unit}/s": size for unit, size in _BYTES_PER_UNIT.items()} | {
    f"{prefix}{bits}": size // 8 for prefix, size in (("M", 10**6), ("G", 10**9)) for bits in ("bit/s", "b/s", "bps")
}


def _quantity(text: str, units: dict[str, int], kind: str, hint: str) -> int:
    match = _QUANTITY.fullmatch(text.replace("\N{NO-BREAK SPACE}", " "))
    if "," in text:
        raise InputError(f"{text!r} has a comma. Write one {kind}, with a decimal point and no thousands separator.")
    if match is None:
        raise InputError(f"{text!r} is not a {kind}. Write a number of zero or more and a unit: {hint}.")
    number, unit = match.groups()
    if unit not in units:
        fault = f"the unknown unit {unit!r}" if unit else "no unit"
        raise InputError(f"{text!r} has {fault}. Use {hint}.")
    return round(Decimal(number) * units[unit])


def parse_duration_ps(text: str, *, bare_seconds: bool = False) -> int:
    """Read `250ms` or `5m`. A bare number is refused unless `bare_seconds`: latencies are too easily 1000x off."""
    units = _PS_PER_UNIT | {"": PS_PER_S} if bare_seconds else _PS_PER_UNIT
    duration_ps = _quantity(text, units, "duration", "ns, us, ms, s, m, h or d, as in 500ms")
    if duration_ps > MAX_SPAN_S * PS_PER_S:
        raise InputError(f"{text!r} is over ten years. Use a shorter duration.")
    return duration_ps


def parse_duration_ns(text: str) -> int:
    """Read a span of simulated time; a bare number is seconds."""
    return parse_duration_ps(text, bare_seconds=True) // PS_PER_NS


def parse_bytes(text: str) -> int:
    return _quantity(text, _BYTES_PER_UNIT, "size", "MB, GB, TB, MiB, GiB or TiB, as in 64GiB")


def parse_bytes_per_s(text: str) -> int:
    speed = _quantity(text, _BYTES_PER_S_PER_UNIT, "bandwidth", "MB/s, GB/s, GiB/s or Gbit/s, as in 64GB/s")
    if speed < 10**6:
        raise InputError(f"{text!r} is too slow for a link. Use 1MB/s or more.")
    return speed


def format_ms(duration_ms: float | None) -> str:
    """Write three significant digits, in the unit that a person would pick."""
    if duration_ms is None:
        return "no samples"
    for unit, size_ms, from_ms in (("h", 3.6e6, 7.2e6), ("min", 6e4, 1.2e5), ("s", 1e3, 999.5)):
        if duration_ms >= from_ms:
            return f"{format_number(duration_ms / size_ms)} {unit}"
    return f"{format_number(duration_ms)} ms"


def format_number(value: float) -> str:
    """Write three significant digits, with no exponent for large values."""
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_binary_size(size: int) -> str:
    return f"{format_number(size / GIB)} GiB" if size >= GIB else f"{format_number(size / (1 << 20))} MiB"


def format_bytes(size: float) -> str:
    for unit, unit_size in (("PB", 1e15), ("TB", 1e12), ("GB", 1e9), ("MB", 1e6)):
        if size >= unit_size:
            return f"{format_number(size / unit_size)} {unit}"
    return f"{size:,.0f} B"
