"""Checked access to one record of a benchmark file: a JSON object or a table row."""

import json
import math
import re
from dataclasses import dataclass, replace
from typing import Any

from fleetfit.errors import InputError
from fleetfit.scenario.catalogue import SETTINGS
from fleetfit.scenario.languages.number_spelling import MARK_FAULT, MARK_REMEDY, plain_number
from fleetfit.text import quoted
from fleetfit.workload.read.names import may_show

_DECIMAL = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?", re.ASCII)
_TEXT_FIELD = re.compile(r"(.*_)?(prompt|input|output|completion|response|messages?|content|texts?)", re.IGNORECASE)
# Above any count or time, nanosecond clocks included, and far from overflowing a float.
_MAX_NUMBER = 1e19


@dataclass(frozen=True)
class Fields:
    """Null and blank count as absent. Errors name the place and the field."""

    place: str
    values: dict[str, Any]
    prefix: str = "field "
    # Of numbers that are text. None where the table does not show it.
    decimal_mark: str | None = "."

    def __contains__(self, name: str) -> bool:
        return self.get(name) is not None

    def get(self, name: str) -> Any:
        value = self.values.get(name)
        return (value.strip() or None) if isinstance(value, str) else value

    def error(self, name: str, fault: str, remedy: str) -> InputError:
        value = self.get(name)
        if value is None:
            return self.refusal(name, f"the value is missing. {remedy}")
        text = value if isinstance(value, str) else json.dumps(value)
        # Benchmark tools save prompts and replies beside their figures.
        beside_prompts = any(isinstance(cell, str) and _TEXT_FIELD.fullmatch(key) for key, cell in self.values.items())
        shown = quoted(text) if may_show(text, beside_prompts=beside_prompts) else "the value"
        return self.refusal(name, f"{shown} {fault}. {remedy}")

    def refusal(self, name: str, message: str) -> InputError:
        return InputError(f"{self.place}, {self.prefix}{name}: {message}")

    def plain(self, name: str) -> Any:
        """A number that is text, with a decimal point and no separators."""
        value = self.get(name)
        if isinstance(value, str) and (value := plain_number(value, self.decimal_mark)) is None:
            raise self.error(name, MARK_FAULT, MARK_REMEDY)
        return value

    def number(self, name: str, low: float = 0, high: float = _MAX_NUMBER) -> float:
        value = self.plain(name)
        if isinstance(value, str) and _DECIMAL.fullmatch(value):
            value = float(value)
        if type(value) not in (int, float) or (type(value) is float and math.isnan(value)):
            raise self.error(name, "is not a number", "Use plain digits with a decimal point, as in 1250.5.")
        if not low <= value <= high:
            bounds = f"{low:,} or more" if value < low else f"at most {high:,.0f}"
            raise self.error(name, "is out of range", f"Use {bounds}.")
        return float(value)

    def optional_number(self, name: str) -> float | None:
        return self.number(name) if name in self else None

    def integer(self, name: str, low: int = 0, high: float = _MAX_NUMBER) -> int:
        number, value = self.number(name, low, high), self.plain(name)
        if not number.is_integer():
            raise self.error(name, "is not a whole number", "Use plain digits.")
        # A nanosecond clock has more digits than a float.
        return int(value if isinstance(value, int) or str(value).isdigit() else number)

    def text(self, name: str) -> str:
        value = self.get(name)
        if isinstance(value, dict | list):
            raise self.error(name, "is not text", "Use the file as the tool wrote it.")
        return "" if value is None else str(value)

    def setting(self, name: str, key: str) -> dict[str, Any]:
        """The field as the scenario setting `key`; empty if it is absent."""
        if name not in self:
            return {}
        return self.checked_setting(
            name, key, self.plain(name) if SETTINGS[key].kind in (int, float) else self.get(name)
        )

    def checked_setting(self, name: str, key: str, value: object) -> dict[str, Any]:
        """A setting that was worked out from the field."""
        try:
            return {key: SETTINGS[key].read(value)}
        except InputError as error:
            raise self.refusal(name, str(error)) from None

    def decoded(self, name: str) -> "Fields":
        """This field alone, with the JSON that it holds as text unpacked."""
        value = self.get(name)
        try:
            return replace(self, values={name: json.loads(value) if isinstance(value, str) else value})
        except (ValueError, RecursionError):
            raise self.error(name, "is not valid JSON", "Use the file as the tool wrote it.") from None

    def section(self, *names: str) -> "Fields":
        """A nested object; empty if it is absent."""
        name, *deeper = names
        value = self.get(name)
        if value is not None and not isinstance(value, dict):
            raise self.error(name, "is not an object", "Use the file as the tool wrote it.")
        section = Fields(self.place, value or {}, f"{self.prefix}{name}.")
        return section.section(*deeper) if deeper else section

    def array(self, name: str) -> "Fields":
        """A list, as the fields `[0]`, `[1]` and so on; empty if it is absent."""
        value = self.get(name)
        if value is not None and not isinstance(value, list):
            raise self.error(name, "is not a list", "Use the file as the tool wrote it.")
        return Fields(self.place, {f"[{index}]": item for index, item in enumerate(value or [])}, self.prefix + name)

    def sections(self, name: str) -> "list[Fields]":
        array = self.array(name)
        return [array.section(index) for index in array.values]
