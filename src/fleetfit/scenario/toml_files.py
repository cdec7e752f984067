"""Scenario files, and the examples that are bundled as such."""

import os
import re
import tomllib
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from fleetfit.errors import InputError, unknown_name
from fleetfit.files import PATH_SEPARATOR
from fleetfit.limits import MAX_NESTING, MAX_SCENARIO_BYTES
from fleetfit.scenario.catalogue import find_setting
from fleetfit.scenario.languages.number_spelling import plain_number
from fleetfit.scenario.languages.policy_names import is_user_policy
from fleetfit.scenario.layers import Layer, read_layer
from fleetfit.scenario.settings import FORMAT
from fleetfit.text import decode_text
from fleetfit.units import format_binary_size

_EXAMPLES = Path(__file__).with_name("examples")
# `[workload.column]` stands for a list of FIELD=COLUMN.
_LISTED_TABLES = ("workload.column", "workload.filter")
_POLICY_KEYS = (".scheduler", "router", "admission.policy")
_PATH_KEYS = ("workload.trace", "hardware.profile", "cost.prices", "hardware.model", "hardware.gpu")
# What a word processor or a web page makes of spaces and quotes.
_TYPOGRAPHY = str.maketrans("\u00a0\u202f\u201c\u201d\u201e\u2018\u2019", '  """\'\'')
_TOML_REMEDY = "Put text in quotes, and a Windows path in single ones; write numbers as in 1250.5."
_TABLE_HEADER = re.compile(r"\s*\[([^\]]+)\]")


def example_names() -> list[str]:
    return sorted(path.stem for path in _EXAMPLES.glob("*.toml"))


def example_path(name: str) -> Path:
    if name not in example_names():
        raise unknown_name("example", name, example_names())
    return _EXAMPLES / f"{name}.toml"


def read_toml(path: Path) -> tuple[dict[str, Any], str]:
    """A user's file, less its `format`, which is checked; and its text, for finding lines."""
    try:
        with path.open("rb") as handle:
            content = handle.read(MAX_SCENARIO_BYTES + 1)
        if len(content) > MAX_SCENARIO_BYTES:
            raise OSError(0, f"it has over {format_binary_size(MAX_SCENARIO_BYTES)}, the limit for such a file")
        text = re.sub(r"\r+\n?", "\n", decode_text(content))
        document = _parsed(text)
    except OSError as error:
        raise InputError(f"cannot read {path}: {str(error.strerror).lower()}. Check the path.") from None
    except UnicodeError:
        raise InputError(f"{path} is not text. Save it as UTF-8.") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid TOML: {error}. {_TOML_REMEDY}") from None
    document = {key.lower() if key.lower() in ("format", "replay") else key: value for key, value in document.items()}
    if (version := document.pop("format", FORMAT)) not in (FORMAT, str(FORMAT)):
        raise InputError(f"{path} has format {version!r}, and this fleetfit reads {FORMAT}. Upgrade fleetfit.")
    return document, text


def read_scenario_file(path: Path, *, planning: bool) -> list[Layer]:
    """The file's settings, then those of its `[replay]` table, which `plan` leaves open."""
    document, text = read_toml(path)
    replay_only = document.pop("replay", {})
    if not isinstance(replay_only, dict):
        raise InputError(f"{path}: replay must be a table, such as [replay.fleet].")
    layers = [file_layer(document, "", path, text), file_layer(replay_only, "replay.", path, text)]
    return layers[:1] if planning else layers


def _parsed(text: str) -> dict[str, Any]:
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError:
        return tomllib.loads(text.translate(_TYPOGRAPHY))


def _plain(key: str, value: object) -> object:
    """A number in quotes may have a decimal comma or thousands separators. A whole one has no decimal mark."""
    with suppress(InputError):
        if isinstance(value, str) and (kind := find_setting(key).kind) in (int, float):
            mark = "." if "," not in value or kind is int else None
            return plain_number(value.strip(), mark) or value
    return value


def file_layer(table: dict[str, Any], prefix: str, path: Path, text: str) -> Layer:
    values = {key: _plain(key, value) for key, value in _leaves(table, "")}
    layer = read_layer(values, lambda key: _place(prefix + key, path, text))
    for key in _PATH_KEYS:
        # Relative paths start at the file. A model or GPU may also be a name, so it is a path only if it is there.
        if key in layer and (key in _PATH_KEYS[:3] or os.path.exists(path.parent / layer[key].value)):  # noqa: PTH110
            paths = [
                name if name == "-" else str(path.parent / name) for name in layer[key].value.split(PATH_SEPARATOR)
            ]
            layer[key] = layer[key]._replace(value=PATH_SEPARATOR.join(paths))
    for key, given in layer.items():
        if key.endswith(_POLICY_KEYS) and isinstance(given.value, str) and is_user_policy(given.value):
            layer[key] = given._replace(value=str(path.parent / given.value))
    return layer


def _leaves(table: dict[str, Any], prefix: str) -> Iterator[tuple[str, object]]:
    if prefix.count(".") > MAX_NESTING:
        yield prefix, None  # No such setting.
        return
    if not table and prefix.count(".") == 3:
        yield prefix + "share", 1  # a class that only has a name
    for name, value in table.items():
        if isinstance(value, dict) and prefix + name not in _LISTED_TABLES:
            yield from _leaves(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value


def _place(key: str, path: Path, text: str) -> str:
    """tomllib keeps no positions, so find the line that assigns this key."""
    table = ""
    for number, line in enumerate(text.splitlines(), start=1):
        bare = line.replace('"', "").replace("'", "")
        if header := _TABLE_HEADER.match(bare):
            table = header[1].strip() + "."
        elif "=" in bare and f"{key}.".startswith(table + bare.partition("=")[0].strip() + "."):
            return f"{path}, line {number}, {key}"
    return f"{path}, {key}"
