"""Column names as people spell them, and dotted paths into nested values."""

import json
import re
from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase
from functools import lru_cache
from typing import Any

import msgspec

Record = dict[str, Any]

_IGNORED = re.compile(r"[\s_\-#()\[\]\ufeff\u200b]+")
_MAX_DEPTH = 6
# A prompt may itself be JSON, with keys such as `model`. Nothing within these is taken for a field.
_CONTENT_KEYS = ("prompt", "messages", "content", "text", "completion", "choices", "arguments")
_TEXT_KEYS = ("input", "output")
# A thing has a model too. Only its whole path finds that.
_MODEL_OF_A_THING = re.compile(
    r"(?:device|phone|mobile|handset|hardware|gpu|cpu|machine|vehicle|car|camera|browser|useragent)"
    r"(?:info|details|context)?\.model[^.]*$"
)
# Fractions stay text, so that no time passes through a float.
_DECODER = msgspec.json.Decoder(float_hook=str)
LENIENT_DECODER = json.JSONDecoder(parse_float=str, parse_constant=str, strict=False)


@lru_cache(maxsize=4_096)
def column_key(name: str) -> str:
    """A column's name without what people vary: case, spacing, separators and brackets."""
    return _IGNORED.sub("", name).casefold()


def decode_json(text: str | bytes) -> Any:
    """Raises `ValueError` or `RecursionError`."""
    try:
        return _DECODER.decode(text)
    except (msgspec.DecodeError, UnicodeError):
        # Python programs write NaN, and cut prompts within a surrogate pair.
        return LENIENT_DECODER.decode(text if isinstance(text, str) else text.decode())


def encode_json(value: Any) -> str:
    """For searching. What JSON cannot hold is written as Python prints it."""
    try:
        return msgspec.json.encode(value, enc_hook=str).decode()
    except (TypeError, ValueError, OverflowError):
        return str(value)


def as_object(value: Any) -> Record | None:
    """An object, however it is stored: as JSON text, or as the key and value pairs of Parquet and OTLP."""
    if isinstance(value, dict):
        return value
    if isinstance(value, str) and value.startswith("{"):
        try:
            return as_object(decode_json(value))
        except (ValueError, RecursionError):
            return _python_literal(value)
    if isinstance(value, list) and value and all(isinstance(pair, dict) and "key" in pair for pair in value):
        return {str(pair["key"]): _unwrapped(pair.get("value")) for pair in value}
    return None


def value_at(value: Any, path: str) -> Any:
    """A key may have dots of its own. A last part with `*` sums the numbers whose keys match."""
    record = as_object(value)
    if record is None:
        return None
    if path in record:
        return record[path]
    dot = path.find(".")
    if dot < 0 and "*" in path:
        counts = [str(count) for key, count in record.items() if count is not None and fnmatchcase(str(key), path)]
        wrong = [count for count in counts if not re.fullmatch(r"[0-9]{1,18}(\.0*)?", count)]
        return wrong[0] if wrong else sum(int(count.partition(".")[0]) for count in counts) if counts else None
    while dot >= 0:
        if path[:dot] in record:
            return value_at(record[path[:dot]], path[dot + 1 :])
        dot = path.find(".", dot + 1)
    return None


def nested_paths(record: Record, prefix: str = "", depth: int = 1) -> Iterator[str]:
    for key, value in record.items():
        yield f"{prefix}{key}"
        is_content = key in _CONTENT_KEYS or (isinstance(value, str) and key in _TEXT_KEYS)
        if depth < _MAX_DEPTH and not is_content and (inner := as_object(value)):
            yield from nested_paths(inner, f"{prefix}{key}.", depth + 1)


class Names:
    """The columns of a table, and the paths that a sample of its rows has."""

    def __init__(self, columns: Iterable[str], sample: Iterable[Record] = ()) -> None:
        self._nested = list(dict.fromkeys(path for record in sample for path in nested_paths(record)))
        self.columns = list(columns)  # Taking the sample may have added some.
        self._index()

    def extended(self, columns: list[str]) -> "Names":
        """Later rows of JSON may have new keys."""
        known = set(self.columns)
        if known.issuperset(columns):
            return self
        names = Names([*self.columns, *(name for name in columns if name not in known)])
        names._nested = self._nested
        names._index()
        return names

    def _index(self) -> None:
        self.paths = list(dict.fromkeys([*self.columns, *self._nested]))
        self._by_key: dict[str, str] = {}
        self._by_ending: dict[str, str] = {}
        for path in sorted(self.paths, key=lambda path: path.count(".")):
            parts = column_key(path).split(".")
            self._by_key.setdefault(".".join(parts), path)
            if _MODEL_OF_A_THING.search(column_key(path)):
                continue
            for start in range(1, min(len(parts), 2 * _MAX_DEPTH)):
                self._by_ending.setdefault(".".join(parts[start:]), path)

    def seen(self, name: str, *, anywhere: bool = False) -> str | None:
        """The path that spells this name. With `anywhere`, also the shallowest that ends in it."""
        key = column_key(name)
        return self._by_key.get(key) or (self._by_ending.get(key) if anywhere else None)

    def possible(self, name: str, *, anywhere: bool = False) -> list[str]:
        """As `seen`, and also a path into a column that the sample did not show to have it."""
        if "*" in name:
            pattern = column_key(name)
            if flat := [column for column in self.columns if fnmatchcase(column_key(column), pattern)]:
                return flat
        elif path := self.seen(name, anywhere=anywhere):
            return [path]
        parts = name.split(".")
        for end in range(len(parts) - 1, 0, -1):
            if parent := self.seen(".".join(parts[:end]), anywhere=anywhere):
                return [".".join([parent, *parts[end:]])]
        return []


def _unwrapped(value: Any) -> Any:
    """OTLP wraps a value in an object that names its type."""
    if isinstance(value, dict) and all(str(key).lower().endswith("value") for key in value):
        return next((inner for inner in value.values() if inner is not None), None)
    return value


def _python_literal(text: str) -> Record | None:
    """pandas writes a dictionary into a CSV as Python would print it."""
    if not text.startswith("{'") or len(text) > 100_000:
        return None
    import ast
    import warnings

    try:
        with warnings.catch_warnings(action="ignore"):
            value = ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return None
    return value if isinstance(value, dict) else None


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
