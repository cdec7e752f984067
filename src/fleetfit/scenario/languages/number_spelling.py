"""The ways to write a number, as patterns that both Polars and `re` understand."""

import re
from collections import Counter
from collections.abc import Iterable

MARKS = {"point": ".", "comma": ","}
MARK_FAULT = "may have a decimal mark or a thousands separator"
MARK_REMEDY = "Say which mark is decimal: --decimal-mark point, or --decimal-mark comma."
# 1,250 may be a thousand and more, or one and a quarter.
AMBIGUOUS = r"^[+-]?[1-9][0-9]{0,2}[.,][0-9]{3}$"
SPACES = r"[\s'\u2019_]"
GROUPED_BY_SPACES = rf"^[+-]?[0-9]{{1,3}}(?:{SPACES}[0-9]{{3}})+(?:[.,][0-9]*)?$"


def _written_with(decimal: str, thousands: str) -> str:
    grouped = rf"[1-9][0-9]{{0,2}}(?:[{thousands}][0-9]{{2,3}})*[{thousands}][0-9]{{3}}"
    return rf"^[+-]?(?:{grouped}|[0-9]*)(?:[{decimal}][0-9]*)?(?:[eE][+-]?[0-9]+)?$"


WITH_POINT, WITH_COMMA = _written_with(".", ","), _written_with(",", ".")


def decimal_mark_of(cells: Iterable[str]) -> str | None:
    """The mark of most of the cells that have only one reading."""
    votes = Counter(marks for cell in cells if len(marks := _possible_marks(_ungrouped(cell.strip()))) == 1)
    return votes.most_common(1)[0][0] if votes else None


def plain_number(text: str, mark: str | None) -> str | None:
    """With a decimal point and no separators; None if that depends on a mark that is not known."""
    text = _ungrouped(text)
    marks = _possible_marks(text)
    if len(marks) == 2 and re.match(AMBIGUOUS, text):
        if mark is None:
            return None
        marks = mark
    if marks == ",":
        return text.replace(".", "").replace(",", ".")
    return text.replace(",", "") if marks else text


def _ungrouped(text: str) -> str:
    return re.sub(SPACES, "", text) if re.match(GROUPED_BY_SPACES, text) else text


def _possible_marks(text: str) -> str:
    return "." * bool(re.match(WITH_POINT, text)) + "," * bool(re.match(WITH_COMMA, text))
