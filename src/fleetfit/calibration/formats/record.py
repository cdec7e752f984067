"""One record of a measurement file, which is a JSON object or a row of a table, with checked access to its fields.

A reader declares the fields that its tool writes as a msgspec `Struct`, and gets one from `Record.parse`. A field's
name in the file may be a path, such as `failures.count`. Where the names are not known in advance, as in a table that
people make, the reader takes one field at a time. Either way a field that is null or blank counts as absent, and an
error names the file, the field and a remedy.
"""

import json
import math
import re
from dataclasses import dataclass
from functools import cache
from typing import Annotated, Any, Generic, TypeVar

import msgspec
from msgspec import Meta, Struct, structs

from fleetfit.calibration.measurements import Statistics
from fleetfit.errors import InputError
from fleetfit.limits import MAX_REQUESTS
from fleetfit.scenario.keys import SETTINGS
from fleetfit.scenario.parsing import MARK_FAULT, MARK_REMEDY, plain_number
from fleetfit.text import quoted
from fleetfit.workload.read.names import may_show

AS_WRITTEN = "Use the file as the tool wrote it."

# This is above any count or time, nanosecond clocks included, and far from overflowing a float.
MAX_NUMBER = 1e19
Number = Annotated[float, Meta(ge=0, le=MAX_NUMBER)]
Count = Annotated[int, Meta(ge=0, le=MAX_REQUESTS)]
# A nanosecond clock has more digits than a float, so it stays an integer where the file has one.
ClockNs = Annotated[int, Meta(ge=0, le=2**63 - 1)] | Number
_CLOCK_DIGITS = 19

_DECIMAL = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?", re.ASCII)
_TEXT_FIELD = re.compile(r"(.*_)?(prompt|input|output|completion|response|messages?|content|texts?)", re.IGNORECASE)

_T = TypeVar("_T")
_Layout = TypeVar("_Layout", bound=Struct)
_Value = TypeVar("_Value", bound=float)


class Distribution(Struct, Generic[_Value], frozen=True):
    """The statistics that a tool gives of one metric. A subclass renames those that its tool names otherwise."""

    mean: _Value | None = None
    p50: _Value | None = None
    p90: _Value | None = None
    p95: _Value | None = None
    p99: _Value | None = None
    min: _Value | None = None
    max: _Value | None = None

    def statistics(self, scale: float = 1) -> Statistics:
        values = {name: getattr(self, name) for name in Distribution.__struct_fields__}
        return {name: value * scale for name, value in values.items() if value is not None}


@dataclass(frozen=True)
class Record:
    # The file, and the line or item within it.
    place: str
    values: dict[str, Any]
    # What comes before a field's name in an error.
    prefix: str = "field "
    # The mark in numbers that are written as text. It is None where the table does not show which it uses.
    decimal_mark: str | None = "."

    def parse(self, layout: type[_Layout]) -> _Layout:
        """Check the record against a layout. Fields that the layout does not declare are ignored."""
        values = {}
        for path, is_text in _fields_of(layout):
            parents, _, name = ("", "", path) if path in self.values else path.rpartition(".")
            if name in (owner := self.section(parents) if parents else self):
                values[path] = owner.text(name) if is_text else owner._with_number(name)
        return self.convert("", values, layout)

    def convert(self, name: str, value: object, kind: type[_T]) -> _T:
        """Check a value that came from the field `name`. A number may be written as text."""
        try:
            return msgspec.convert(_without_blanks(value), kind, strict=False)
        except (msgspec.ValidationError, UnicodeError, RecursionError) as error:
            fault, _, path = str(error).partition(" - at `$")
            name += path.removesuffix("`")
            if missing := re.fullmatch(r"Object missing required field `(.*)`", fault):
                name, fault = f"{name}.{missing[1]}", "the value is missing"
            raise self.refusal(name.removeprefix("."), f"{fault}. {AS_WRITTEN}") from None

    def required(self, name: str, value: _T | None) -> _T:
        """Return the value of a field that the layout leaves optional, but that this record must have."""
        if value is None:
            raise self.refusal(name, f"the value is missing. {AS_WRITTEN}")
        return value

    def section(self, path: str) -> "Record":
        """Return the object at a dotted path, which is empty if it is absent."""
        name, _, rest = path.partition(".")
        section = self.inner(name, self.get(name))
        return section.section(rest) if rest else section

    def inner(self, name: str, value: object) -> "Record":
        """Wrap an object that came from the field `name`, such as an item of a list."""
        if value is not None and not isinstance(value, dict):
            raise self.refusal(name, f"the value is not an object. {AS_WRITTEN}")
        return Record(self.place, value or {}, f"{self.prefix}{name}.")

    def settings(self, values: dict[str, Any]) -> dict[str, Any]:
        """Check scenario settings that the record states, by dotted key, and leave out those that are None."""
        checked: dict[str, Any] = {}
        for key, value in values.items():
            try:
                checked |= {} if value is None else {key: SETTINGS[key].read(value)}
            except InputError as error:
                raise InputError(f"{self.place}, {SETTINGS[key].name or key}: {error}") from None
        return checked

    # One field at a time

    def __contains__(self, name: str) -> bool:
        return self.get(name) is not None

    def get(self, name: str) -> Any:
        value = self.values.get(name)
        return (value.strip() or None) if isinstance(value, str) else value

    def text(self, name: str) -> str:
        value = self.get(name)
        if isinstance(value, dict | list):
            raise self.error(name, "is not text", AS_WRITTEN)
        return "" if value is None else str(value)

    def number(self, name: str, low: float = 0, high: float = MAX_NUMBER) -> float:
        value = self._with_number(name)
        if type(value) not in (int, float) or (type(value) is float and math.isnan(value)):
            raise self.error(name, "is not a number", "Use plain digits with a decimal point, as in 1250.5.")
        if not low <= value <= high:
            bounds = f"{low:,} or more" if value < low else f"at most {high:,.0f}"
            raise self.error(name, "is out of range", f"Use {bounds}.")
        return float(value)

    def setting(self, name: str, key: str, value: object = None) -> dict[str, Any]:
        """Read a field as the scenario setting `key`, or check a `value` worked out from it. It may be empty."""
        if value is None:
            value = self._plain(name) if SETTINGS[key].kind in (int, float) else self.get(name)
        try:
            return {} if value is None else {key: SETTINGS[key].read(value)}
        except InputError as error:
            raise self.refusal(name, str(error)) from None

    def _plain(self, name: str) -> Any:
        """Return the field. If it is a number written as text, it gets a decimal point and no separators."""
        value = self.get(name)
        if isinstance(value, str) and (value := plain_number(value, self.decimal_mark)) is None:
            raise self.error(name, MARK_FAULT, MARK_REMEDY)
        return value

    def _with_number(self, name: str) -> Any:
        """Return the field, as a number if it is one written as text."""
        value = self._plain(name)
        if not isinstance(value, str) or not _DECIMAL.fullmatch(value):
            return value
        return int(value) if value.isdigit() and len(value) <= _CLOCK_DIGITS else float(value)

    # Errors

    def at(self, name: str) -> str:
        return f"{self.place}, {self.prefix}{name}"

    def refusal(self, name: str, message: str) -> InputError:
        return InputError(f"{self.at(name)}: {message}")

    def error(self, name: str, fault: str, remedy: str) -> InputError:
        """Say that the field's value has this fault. The value is shown unless it may be part of a prompt."""
        value = self.get(name)
        if value is None:
            return self.refusal(name, f"the value is missing. {remedy}")
        text = value if isinstance(value, str) else json.dumps(value)
        # Benchmark tools save prompts and replies beside their figures.
        beside_prompts = any(isinstance(cell, str) and _TEXT_FIELD.fullmatch(key) for key, cell in self.values.items())
        shown = quoted(text) if may_show(text, beside_prompts=beside_prompts) else "the value"
        return self.refusal(name, f"{shown} {fault}. {remedy}")


@cache
def _fields_of(layout: type[Struct]) -> list[tuple[str, bool]]:
    """Return each field's name in the file, and whether it holds text."""
    return [(field.encode_name, field.type in (str, str | None)) for field in structs.fields(layout)]


def _without_blanks(value: object) -> object:
    """Drop null and blank fields at every depth, so that a layout's defaults apply to them."""
    if isinstance(value, dict):
        stripped = ((name, item.strip() if isinstance(item, str) else item) for name, item in value.items())
        return {name: _without_blanks(item) for name, item in stripped if item is not None and item != ""}
    if isinstance(value, list):
        return [_without_blanks(item) if isinstance(item, dict) else item for item in value]
    return value
