"""Tells the cells that a message may show from those that could be a prompt."""

import re

# The words of numbers, units and dates.
_WORDS = (
    "e|t|z|k|[mun]?s|m|min|h|d|days?|tokens?|st|nd|rd|th|[ap]m|utc|gmt|(?-i:[A-Z]{1,2}[SD]T)|[cew]et|"
    "jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec|mon|tue|wed|thu|fri|sat|sun"
)
_VALUE = re.compile(rf"""(?=.*[0-9])(?:[0-9\s.,:;|+\-/_%='"()\[\]]|(?:{_WORDS})(?![a-z]))*+""", re.I | re.S)
_PLACEHOLDERS = ("", "{...}", "true", "false", "null", "none", "nan", "inf", "-inf", "n/a", "\\n", "-")
# More letters than a slip of the hand has.
_PROSE = re.compile(r"(?:[^\W\d_][\W_]*){16}")


def is_value(cell: str) -> bool:
    """Whether it is made of what numbers and dates are made of, well or badly."""
    return cell.lower() in _PLACEHOLDERS or _VALUE.fullmatch(cell[:200]) is not None


def may_show(cell: str, *, beside_prompts: bool) -> bool:
    """A word is shown only from a table that has no column for a prompt to have slipped from."""
    return is_value(cell) or not (beside_prompts or _PROSE.search(cell[:200]))


def shown_names(names: list[str]) -> list[str]:
    """Where a file has no header, its first row may hold a prompt."""
    if len(names) == 1 or any(name[:1].isdigit() and is_value(name) for name in names):
        return [name if is_value(name) else "..." for name in names]
    return ["..." if len(name) > 80 or name.count(" ") > 2 else name for name in names]
