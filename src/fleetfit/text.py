"""Users' text: decoding it as their programs saved it, matching its names, and showing only what is safe to show."""

import math
import re
from functools import lru_cache

# The library's name for each encoding that is recognised, and the name that users know. Python accepts both.
_ENCODINGS = {"utf_8": "utf-8", "utf_16": "utf-16", "utf_32": "utf-32", "cp1252": "Windows-1252"}
# Nearly any bytes are valid Windows-1252, but these are UTF-8's byte-order mark, accented letters and punctuation.
_SURELY_UTF8 = re.compile(rb"\xef\xbb\xbf|\xc3[\x80-\xbf]|\xe2\x80[\x80-\xbf]")

_IGNORED_IN_NAMES = re.compile(r"[\s_\-#()\[\]\ufeff\u200b]+")

_WORDS_IN_VALUES = (
    "e|t|z|k|[mun]?s|m|min|h|d|days?|tokens?|st|nd|rd|th|[ap]m|utc|gmt|(?-i:[A-Z]{1,2}[SD]T)|[cew]et|"
    "jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec|mon|tue|wed|thu|fri|sat|sun"
)
_VALUE = re.compile(rf"""(?=.*[0-9])(?:[0-9\s.,:;|+\-/_%='"()\[\]]|(?:{_WORDS_IN_VALUES})(?![a-z]))*+""", re.I | re.S)
_PLACEHOLDERS = ("", "{...}", "true", "false", "null", "none", "nan", "inf", "-inf", "n/a", "\\n", "-")
# Sixteen letters are more than a typing error has.
_PROSE = re.compile(r"(?:[^\W\d_][\W_]*){16}")


def encoding_of(content: bytes) -> str:
    """Return the encoding of this text, or raise `UnicodeError`. UTF-16 and UTF-32 need their byte-order mark."""
    from charset_normalizer import from_bytes

    # A table of numbers does not look like prose, so all that counts is whether the bytes are valid in an encoding.
    match = from_bytes(
        content, cp_isolation=list(_ENCODINGS), steps=1, chunk_size=1, threshold=math.inf, preemptive_behaviour=False
    ).best()
    if match is None or (match.encoding == "cp1252" and _SURELY_UTF8.search(content)):
        raise UnicodeError("the text is in another encoding, or in a mix of two")
    return _ENCODINGS[match.encoding]


def decode_text(content: bytes) -> str:
    """Return the text without its byte-order mark, or raise `UnicodeError`."""
    return content.decode(encoding_of(content)).removeprefix("\ufeff")


@lru_cache(maxsize=4_096)
def column_key(name: str) -> str:
    """Return a column's name without what people vary: case, spacing, separators and brackets."""
    return _IGNORED_IN_NAMES.sub("", name).casefold()


def printable(text: str) -> str:
    """Spell out control characters, which could otherwise move a terminal's cursor."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def quoted(text: str, max_length: int = 40) -> str:
    """Quote a user's text for a message, short and on one line."""
    return repr(text if len(text) <= max_length else f"{text[:max_length]}...")


def is_value(cell: str) -> bool:
    """Return whether the cell is made of what numbers and dates are made of, and so is no prompt."""
    return cell.lower() in _PLACEHOLDERS or _VALUE.fullmatch(cell[:200]) is not None


def may_show(cell: str, *, beside_prompts: bool) -> bool:
    """Return whether a message may quote the cell. A word is shown only from a table with no column for prompts."""
    return is_value(cell) or not (beside_prompts or _PROSE.search(cell[:200]))
