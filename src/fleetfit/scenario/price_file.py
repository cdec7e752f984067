"""Reads a price list."""

import re
from pathlib import Path

import msgspec

from fleetfit.errors import InputError
from fleetfit.scenario.prices import Prices
from fleetfit.scenario.toml_files import read_toml


def read_prices(path: str) -> Prices:
    document, text = read_toml(Path(path))
    try:
        return msgspec.convert(document, Prices)
    except msgspec.ValidationError as error:
        problem, _, key = str(error).replace("`", "").partition(" - at $.")
        raise InputError(f"{_place(path, text, key)}: {problem}. docs/costs.md lists the fields.") from None


def _place(path: str, text: str, key: str) -> str:
    if not (match := re.fullmatch(r"(\w+)(?:\[(\d+)\])?\.?(\w*)", key)):
        return path
    lines = text.splitlines()
    headers = [number for number, line in enumerate(lines) if re.match(rf"\s*\[+\s*{match[1]}\s*\]", line)]
    if len(headers) <= int(match[2] or 0):
        return f"{path}, {key}"
    start = headers[int(match[2] or 0)]
    found = (number for number in range(start, len(lines)) if re.match(rf"\s*{match[3]}\s*=", lines[number]))
    return f"{path}, line {next(found, start) + 1}, {match[3] or match[1]}"
