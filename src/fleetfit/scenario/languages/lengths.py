"""Token-length mixes: `512`, `100..500`, `512:0.9,2048:0.1`."""

import math
import re
from typing import NamedTuple

from fleetfit.errors import InputError
from fleetfit.limits import MAX_REQUEST_TOKENS

# After a colon or a point, digits are a weight.
_GROUPED = re.compile(r"(?<![\d:])(?<![^.]\.)(?<!:\s)(?=(\d{1,3}),(\d{3})(?![\d:]))", re.ASCII)
_PART = re.compile(r"\s*(-?\d{1,18})\s*(?:\.\.\s*(-?\d{1,18})\s*)?(?::\s*([\d.eE+-]+)\s*)?", re.ASCII)


class LengthRange(NamedTuple):
    """Uniform whole lengths from `low` to `high` inclusive, drawn with probability `share`."""

    low: int
    high: int
    share: float


def parse_lengths(text: str) -> tuple[LengthRange, ...]:
    """Read a mix into ranges sorted by length. Weights are relative; parts without any are equally likely."""
    if _has_thousands_separator(text):
        raise InputError(
            f"{text!r} may have a thousands separator. Write one length as in 8192, or several as in '8, 192'."
        )
    parts = text.split(",")
    if len({":" in part for part in parts}) > 1:
        raise InputError(f"{text!r} weights only some lengths. Weight them all, as in 512:0.9,2048:0.1.")
    ranges = sorted((_parse_range(part, text) for part in parts), key=lambda part: (part.high, part.low))
    total = sum(part.share for part in ranges)
    if not 0 < total < math.inf:
        raise InputError(f"the weights of {text!r} must add up to more than 0.")
    return tuple(part._replace(share=part.share / total) for part in ranges)


def with_long_fraction(ranges: tuple[LengthRange, ...], fraction: float) -> tuple[LengthRange, ...]:
    """Give the longest range this share; the others keep their ratio."""
    *shorter, longest = ranges
    rest = sum(part.share for part in shorter)
    if rest == 0:
        raise InputError(
            "--long-fraction needs a mix of prompt lengths. Give one, as in --prompt-tokens 512:0.9,2048:0.1."
        )
    scaled = (part._replace(share=part.share * (1 - fraction) / rest) for part in shorter)
    return (*scaled, longest._replace(share=fraction))


def _has_thousands_separator(text: str) -> bool:
    """2,048 and 16,384 are hardly meant as two lengths, while 64,512 is."""
    for match in _GROUPED.finditer(text):
        thousands, rest = match.groups()
        if len(thousands) == 1 or rest.startswith("0") or int(thousands + rest).bit_count() == 1:
            return True
    return False


def _parse_range(part: str, text: str) -> LengthRange:
    unreadable = InputError(f"{text!r} is not a length. Write 512, 100..500 or 512:0.9,2048:0.1.")
    match = _PART.fullmatch(part)
    if match is None:
        raise unreadable
    try:
        weight = float(match[3] or 1)
    except ValueError:
        raise unreadable from None
    low, high = int(match[1]), int(match[2] or match[1])
    if min(low, high) < 1 or max(low, high) > MAX_REQUEST_TOKENS:
        raise InputError(f"{text!r} is out of range. A length is 1 to {MAX_REQUEST_TOKENS:,} tokens.")
    if low > high:
        raise InputError(f"{text!r} runs backwards. Write {high}..{low}.")
    if weight < 0:
        raise InputError(f"{text!r} has a negative weight. Use weights of 0 or more.")
    return LengthRange(low, high, weight)
