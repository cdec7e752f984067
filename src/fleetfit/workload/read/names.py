"""Finding values by name: columns as people spell them, and dotted paths into nested records.

It also tells which names and cells a message may show, as a log may hold its users' prompts.
"""

import ast
import json
import re
import warnings
from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase
from functools import lru_cache
from itertools import chain
from typing import Any

import msgspec

Record = dict[str, Any]

_IGNORED_IN_NAMES = re.compile(r"[\s_\-#()\[\]\ufeff\u200b]+")
_MAX_DEPTH = 6
# A prompt may itself be JSON, with keys such as `model`. Nothing within these keys is taken for a field.
_CONTENT_KEYS = ("prompt", "messages", "content", "text", "completion", "choices", "arguments")
_CONTENT_KEYS_IF_TEXT = ("input", "output")
# A phone or a GPU has a model too. Such a path is found only by its whole name.
_MODEL_OF_A_DEVICE = re.compile(
    r"(?:device|phone|mobile|handset|hardware|gpu|cpu|machine|vehicle|car|camera|browser|useragent)"
    r"(?:info|details|context)?\.model[^.]*$"
)
# Both decoders leave fractions as text, so that no time passes through a float.
_FAST_DECODER = msgspec.json.Decoder(float_hook=str)
LENIENT_DECODER = json.JSONDecoder(parse_float=str, parse_constant=str, strict=False)

_WORDS_IN_VALUES = (
    "e|t|z|k|[mun]?s|m|min|h|d|days?|tokens?|st|nd|rd|th|[ap]m|utc|gmt|(?-i:[A-Z]{1,2}[SD]T)|[cew]et|"
    "jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec|mon|tue|wed|thu|fri|sat|sun"
)
_VALUE = re.compile(rf"""(?=.*[0-9])(?:[0-9\s.,:;|+\-/_%='"()\[\]]|(?:{_WORDS_IN_VALUES})(?![a-z]))*+""", re.I | re.S)
_PLACEHOLDERS = ("", "{...}", "true", "false", "null", "none", "nan", "inf", "-inf", "n/a", "\\n", "-")
# Sixteen letters are more than a typing error has.
_PROSE = re.compile(r"(?:[^\W\d_][\W_]*){16}")


class Names:
    """The columns of a table, and the paths into them that a sample of its rows has."""

    def __init__(self, columns: Iterable[str], sample: Iterable[Record] = (), known_paths: Iterable[str] = ()) -> None:
        self.columns = list(columns)
        nested = (path for record in sample for path in _paths_in(record))
        self.paths = list(dict.fromkeys(chain(self.columns, known_paths, nested)))
        self._by_key: dict[str, str] = {}
        self._by_ending: dict[str, str] = {}
        for path in sorted(self.paths, key=lambda path: path.count(".")):
            key = column_key(path)
            self._by_key.setdefault(key, path)
            if not _MODEL_OF_A_DEVICE.search(key):
                parts = key.split(".")
                for start in range(1, min(len(parts), 2 * _MAX_DEPTH)):
                    self._by_ending.setdefault(".".join(parts[start:]), path)

    def find(self, name: str, *, anywhere: bool = False) -> str | None:
        """Return the path that spells this name, or with `anywhere` the shallowest that ends in it."""
        key = column_key(name)
        return self._by_key.get(key) or (self._by_ending.get(key) if anywhere else None)

    def find_possible(self, name: str, *, anywhere: bool = False) -> list[str]:
        """Like `find`, but `*` matches anything, and a path may lead further into a column than the sample shows."""
        if "*" in name:
            pattern = column_key(name)
            if flat := [column for column in self.columns if fnmatchcase(column_key(column), pattern)]:
                return flat
        elif path := self.find(name, anywhere=anywhere):
            return [path]
        parts = name.split(".")
        for end in range(len(parts) - 1, 0, -1):
            if parent := self.find(".".join(parts[:end]), anywhere=anywhere):
                return [".".join([parent, *parts[end:]])]
        return []

    def shown(self) -> list[str]:
        """Return the paths for a message. Where a file has no header, its first row may hold a prompt."""
        if len(self.paths) == 1 or any(name[:1].isdigit() and is_value(name) for name in self.paths):
            return [name if is_value(name) else "..." for name in self.paths]
        return ["..." if len(name) > 80 or name.count(" ") > 2 else name for name in self.paths]


@lru_cache(maxsize=4_096)
def column_key(name: str) -> str:
    """Return a column's name without what people vary: case, spacing, separators and brackets."""
    return _IGNORED_IN_NAMES.sub("", name).casefold()


def _paths_in(record: Record, prefix: str = "", depth: int = 1) -> Iterator[str]:
    """Yield the record's keys, and the dotted paths into the objects within it."""
    for key, value in record.items():
        yield f"{prefix}{key}"
        is_content = key in _CONTENT_KEYS or (isinstance(value, str) and key in _CONTENT_KEYS_IF_TEXT)
        if depth < _MAX_DEPTH and not is_content and (inner := as_object(value)):
            yield from _paths_in(inner, f"{prefix}{key}.", depth + 1)


def value_at(value: Any, path: str) -> Any:
    """Follow a dotted path, whose keys may have dots of their own. A last part with `*` sums the keys that match."""
    record = as_object(value)
    if record is None:
        return None
    if path in record:
        return record[path]
    dot = path.find(".")
    if dot < 0 and "*" in path:
        counts = [str(count) for key, count in record.items() if count is not None and fnmatchcase(str(key), path)]
        if wrong := [count for count in counts if not re.fullmatch(r"[0-9]{1,18}(\.0*)?", count)]:
            return wrong[0]
        return sum(int(count.partition(".")[0]) for count in counts) if counts else None
    while dot >= 0:
        if path[:dot] in record:
            return value_at(record[path[:dot]], path[dot + 1 :])
        dot = path.find(".", dot + 1)
    return None


def as_object(value: Any) -> Record | None:
    """Return the object that a cell holds, also as JSON text or as the key and value pairs of Parquet and OTLP."""
    if isinstance(value, dict):
        return value
    if isinstance(value, str) and value.startswith("{"):
        try:
            return as_object(decode_json(value))
        except (ValueError, RecursionError):
            return _python_dict(value)
    if isinstance(value, list) and value and all(isinstance(pair, dict) and "key" in pair for pair in value):
        return {str(pair["key"]): _otlp_value(pair.get("value")) for pair in value}
    return None


def decode_json(text: str | bytes) -> Any:
    """Decode one JSON value, or raise `ValueError` or `RecursionError`."""
    try:
        return _FAST_DECODER.decode(text)
    except (msgspec.DecodeError, UnicodeError):
        # Python programs write NaN, and cut prompts within a surrogate pair.
        return LENIENT_DECODER.decode(text if isinstance(text, str) else text.decode())


def is_value(cell: str) -> bool:
    """Return whether the cell is made of what numbers and dates are made of, and so is no prompt."""
    return cell.lower() in _PLACEHOLDERS or _VALUE.fullmatch(cell[:200]) is not None


def may_show(cell: str, *, beside_prompts: bool) -> bool:
    """Return whether a message may quote the cell. A word is shown only from a table with no column for prompts."""
    return is_value(cell) or not (beside_prompts or _PROSE.search(cell[:200]))


def _otlp_value(value: Any) -> Any:
    """OTLP wraps a value in an object that names its type, such as `intValue`."""
    if isinstance(value, dict) and all(str(key).lower().endswith("value") for key in value):
        return next((inner for inner in value.values() if inner is not None), None)
    return value


def _python_dict(text: str) -> Record | None:
    """pandas writes a dictionary into a CSV as Python would print it."""
    if not text.startswith("{'") or len(text) > 100_000:
        return None
    try:
        with warnings.catch_warnings(action="ignore"):
            value = ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return None
    return value if isinstance(value, dict) else None
