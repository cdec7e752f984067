"""The scenario within a result that `--json` printed."""

import json
from pathlib import Path

import msgspec

from fleetfit.errors import InputError, unreadable_format
from fleetfit.scenario.settings import FORMAT, Scenario
from fleetfit.text import decode_text

_SNIFFED_BYTES = 64


def is_stored_result(path: Path) -> bool:
    """No TOML file starts with a brace. A pipe is left unread, for the TOML reader."""
    try:
        if not path.is_file():
            return False
        with path.open("rb") as handle:
            return handle.read(_SNIFFED_BYTES).lstrip(b"\xef\xbb\xbf\xff\xfe\0 \t\r\n").startswith(b"{")
    except OSError:
        return False


def read_stored_scenario(path: Path) -> Scenario:
    try:
        document = json.loads(decode_text(path.read_bytes()))
    except (ValueError, RecursionError) as error:
        raise InputError(
            f"{path} is not valid JSON: {error}. Give a scenario in TOML, or what --json printed."
        ) from None
    if (version := document.get("format", FORMAT)) != FORMAT:
        raise unreadable_format(path, version, FORMAT)
    if "scenario" not in document:
        raise InputError(f"{path} has no scenario. Give the result of a replay or a plan, or that of one point.")
    try:
        return msgspec.convert(document["scenario"], Scenario)
    except msgspec.ValidationError as error:
        raise InputError(f"{path}, scenario: {error}. Give the result as --json printed it.") from None
