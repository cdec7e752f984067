"""Reads a price list."""

import re
import tomllib
from functools import lru_cache
from pathlib import Path

import msgspec

from fleetfit.errors import InputError
from fleetfit.scenario.prices import Prices
from fleetfit.scenario.settings import FORMAT
from fleetfit.text import decode_text


def read_prices(path: str) -> Prices:
    try:
        return _parse(path, decode_text(Path(path).read_bytes()))
    except OSError as error:
        raise InputError(f"cannot read {path}: {str(error.strerror).lower()}. Check the path.") from None
    except UnicodeError:
        raise InputError(f"{path} is not text. Save it as UTF-8.") from None


@lru_cache(maxsize=8)
def _parse(path: str, text: str) -> Prices:
    try:
        document = tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid TOML: {error}. Mend it; text values need quotes.") from None
    if (version := document.pop("format", FORMAT)) != FORMAT:
        raise InputError(f"{path} has format {version!r}, and this fleetfit reads {FORMAT}. Upgrade fleetfit.")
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
