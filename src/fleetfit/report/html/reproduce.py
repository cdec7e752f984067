"""The command and the scenario behind a page."""

import json
import re
import shlex
from collections.abc import Mapping, Sequence
from os import fspath
from typing import Any, cast

from fleetfit.files import PATH_SEPARATOR
from fleetfit.report.html import blocks
from fleetfit.report.html.blocks import Section
from fleetfit.scenario.keys import CLASS_PREFIX, as_flags, find_setting, flatten
from fleetfit.scenario.settings import FORMAT, Scenario
from fleetfit.scenario.trace_source import trace_name


def command_line(command: str, source: object, options: Mapping[str, Any], settings: Mapping[str, object]) -> str:
    """As the call was made. `options` are the command's own: True for a switch, and a list where it is repeated."""
    words = ["fleetfit", command]
    if isinstance(source, Scenario):
        settings = flatten(source) | dict(settings)
    elif source is not None:
        paths = trace_name(source).split(PATH_SEPARATOR)
        words += [f"./{path}" if path.startswith("-") and path != "-" else path for path in paths]
    for name, value in options.items():
        for item in value if isinstance(value, list | tuple) else [value] if value else []:
            words += [f"--{name}"] if item is True else [f"--{name}", fspath(item)]
    for key, value in settings.items():
        setting = find_setting(key)
        # A list of values for a setting that takes one is what `compare` compares.
        is_compared = command == "compare" and isinstance(value, list | tuple) and setting.kind is not tuple
        for item in cast("Sequence[object]", value) if is_compared else [value]:
            words += ["--set", f"{setting.key}="] if item is None else as_flags({setting.key: setting.read(item)})
    return shlex.join([*words, "--html", "report.html"])


def scenario_file(scenario: Scenario) -> str:
    """TOML, for `-c`."""
    tables: dict[str, list[str]] = {}
    for key, value in flatten(scenario).items():
        table, _, field = key.rpartition(".")
        if key.startswith(CLASS_PREFIX):
            name = table.removeprefix(CLASS_PREFIX)
            table = CLASS_PREFIX + (name if re.fullmatch(r"[A-Za-z0-9_-]+", name) else _toml(name))
        tables.setdefault(table, []).append(f"{field} = {_toml(value)}")
    return "\n\n".join([f"format = {FORMAT}", *("\n".join([f"[{name}]", *rows]) for name, rows in tables.items())])


def reproduce_section(command: str, scenario: Scenario | None, title: str = "The scenario") -> Section:
    body = [blocks.card("The command", blocks.code(command))]
    if scenario is not None:
        body.append(blocks.folded(f"{title}, as a file for -c", blocks.code(scenario_file(scenario))))
    finding = "The simulation is deterministic: the same command and files give the same figures."
    return Section("Reproduce", "Reproduce this page", finding, body)


def notes_section(notes: Sequence[str], assumptions: Sequence[str] = ()) -> Section | None:
    cards = [
        blocks.card(title, blocks.bullets(texts))
        for title, texts in (("Assumed", assumptions), ("Notes", notes))
        if texts
    ]
    return Section("Notes", "What the figures rest on", None, blocks.columns(cards)) if cards else None


def _toml(value: object) -> str:
    """JSON's scalars and lists are TOML's too."""
    return json.dumps(value, ensure_ascii=False)
