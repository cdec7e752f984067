"""From an example, a file and flags to one scenario."""

import json
import os
import re
import tomllib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from os import PathLike
from pathlib import Path
from typing import Any

import msgspec

from fleetfit.errors import InputError, unknown_name, unreadable_format
from fleetfit.files import PATH_SEPARATOR
from fleetfit.limits import MAX_NESTING, MAX_SCENARIO_BYTES
from fleetfit.scenario.keys import TRACE_KEY, find_setting, flatten, unflatten
from fleetfit.scenario.overrides import Given, Layer, as_stored, is_synthetic, merge, read_layer
from fleetfit.scenario.parsing import RECORDED_THINK_TIME, is_user_policy, plain_number
from fleetfit.scenario.settings import FILE_SETTINGS, FORMAT, NO_THINKING_NOTE, THINK_TIME_REMEDY, Scenario, Workload
from fleetfit.scenario.trace_source import TraceSource, is_at_hand, trace_name
from fleetfit.text import decode_text
from fleetfit.units import format_binary_size

_EXAMPLES = Path(__file__).with_name("examples")
# `[workload.column]` stands for a list of FIELD=COLUMN.
_LISTED_TABLES = ("workload.column", "workload.filter")
_POLICY_KEYS = (".scheduler", "router", "admission.policy")
_PATH_KEYS = ("workload.trace", "hardware.profile", "cost.prices")
_NAME_OR_PATH_KEYS = ("hardware.model", "hardware.gpu", "fleet.prefill_gpu", "fleet.decode_gpu")
# What a word processor or a web page makes of spaces and quotes.
_TYPOGRAPHY = str.maketrans("\u00a0\u202f\u201c\u201d\u201e\u2018\u2019", '  """\'\'')
_TOML_REMEDY = "Put text in quotes, and a Windows path in single ones; write numbers as in 1250.5."
_TABLE_HEADER = re.compile(r"\s*(\[\[?)([^\]]+)\]")


def example_names() -> list[str]:
    return sorted(path.stem for path in _EXAMPLES.glob("*.toml"))


def example_path(name: str) -> Path:
    if name not in example_names():
        raise unknown_name("example", name, example_names())
    return _EXAMPLES / f"{name}.toml"


class TomlFile:
    """A user's file. `tables` lacks its `format`, which is checked."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            with path.open("rb") as handle:
                content = handle.read(MAX_SCENARIO_BYTES + 1)
            if len(content) > MAX_SCENARIO_BYTES:
                raise OSError(0, f"it has over {format_binary_size(MAX_SCENARIO_BYTES)}, the limit for such a file")
            self._text = re.sub(r"\r+\n?", "\n", decode_text(content))
            tables = _parsed(self._text)
        except OSError as error:
            raise InputError(f"cannot read {path}: {str(error.strerror).lower()}. Check the path.") from None
        except UnicodeError:
            raise InputError(f"{path} is not text. Save it as UTF-8.") from None
        except (ValueError, RecursionError) as error:
            raise InputError(f"{path} is not valid TOML: {error}. {_TOML_REMEDY}") from None
        self.tables = {key.lower() if key.lower() in ("format", "replay") else key: tables[key] for key in tables}
        self.states_format = "format" in self.tables
        if (version := self.tables.pop("format", FORMAT)) not in (FORMAT, str(FORMAT)):
            raise unreadable_format(path, version, FORMAT)

    def layer(self, tables: dict[str, Any], prefix: str = "") -> Layer:
        """Relative paths start at the file."""
        values = {key: _plain(key, value) for key, value in _leaves(tables, "")}
        layer, folder = read_layer(values, lambda key: self.place(prefix + key)), self.path.parent
        for key, raw in values.items():
            setting = find_setting(key)
            if (last := layer[setting.key]).value != setting.read(raw):
                raise InputError(f"{last.origin}: it is also given as {key}. Keep one.")
        for key, (value, origin, _) in layer.items():
            is_there = key in _NAME_OR_PATH_KEYS and os.path.exists(folder / value)  # noqa: PTH110 (it never raises)
            if key in _PATH_KEYS or is_there or (key.endswith(_POLICY_KEYS) and is_user_policy(value)):
                paths = [name if name == "-" else str(folder / name) for name in value.split(PATH_SEPARATOR)]
                layer[key] = Given(PATH_SEPARATOR.join(paths), origin)
        return layer

    @contextmanager
    def at(self, *key: str) -> Iterator[None]:
        """Errors within are those of this key."""
        try:
            yield
        except InputError as error:
            raise InputError(f"{self.place(*key)}: {error}") from None

    def place(self, *key: str) -> str:
        """tomllib keeps no positions, so find the line that spells out most of this key. Arrays count from 1."""
        wanted, table, items = ".".join(key), "", 0
        found, longest = "", 0
        for number, line in enumerate(self._text.splitlines(), start=1):
            bare = line.replace('"', "").replace("'", "")
            if header := _TABLE_HEADER.match(bare):
                items += header[1] == "[["
                name = table = header[2].strip() + (f"[{items}]" if header[1] == "[[" else "")
            else:
                name = f"{table}.{bare.partition('=')[0].strip()}".lstrip(".")
            if len(name) > longest and wanted.startswith(name) and wanted[len(name) :][:1] in ("", ".", "["):
                found, longest = f", line {number}", len(name)
        return f"{self.path}{found}, {wanted}"


def read_scenario_file(path: Path, *, planning: bool) -> list[Layer]:
    """The file's settings, then those of its `[replay]` table, which `plan` leaves open."""
    file = TomlFile(path)
    replay_only = file.tables.pop("replay", {})
    if not isinstance(replay_only, dict):
        raise InputError(f"{path}: replay must be a table, such as [replay.fleet].")
    layers = [file.layer(file.tables), file.layer(replay_only, "replay.")]
    layers = layers[:1] if planning else layers
    return [as_stored(layer) for layer in layers] if file.states_format else layers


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


Source = Scenario | TraceSource | None

DEFAULT_EXAMPLE = "chat"
DEFAULT_MODEL_NOTE = "model (--model)"


def load_scenario(
    source: Source = None,
    *,
    example: str | None = None,
    config: str | PathLike[str] | None = None,
    settings: Mapping[str, object] | None = None,
    planning: bool = False,
) -> Scenario:
    """Layer an example, a file, a scenario and `settings`. Any other `source` is the trace."""
    layers: list[Layer] = []
    if example is not None:
        layers += read_scenario_file(example_path(example), planning=planning)
    if config is not None and is_stored_result(Path(config)):
        stored = flatten(read_stored_scenario(Path(config)))
        layers.append(as_stored(read_layer(stored, lambda key: f"{config}, {key}")))
    elif config is not None:
        layers += read_scenario_file(Path(config), planning=planning)
    values = dict(settings or {})
    if isinstance(source, Scenario):
        layers.append(as_stored(read_layer(flatten(source), str)))
    elif source is not None:
        if (name := trace_name(source)).lower().endswith(".toml"):
            raise InputError(f"{name} is given as a trace. If it is a scenario, put -c before it.")
        # The argument wins, so that a plan's flags can be tried on another log.
        values = {"trace": source} | {key: value for key, value in values.items() if key not in ("trace", TRACE_KEY)}
    if values.get("rate") is not None and "arrival_rate" not in values and is_at_hand(values.get("trace")):
        # Whether the file has arrivals of its own is found when it is read.
        values["arrival_rate"] = read_layer({"rate": values.pop("rate")}, flag_of)["workload.rate"].value
    layers.append(read_layer(values, flag_of))
    merged = merge(layers)
    users = [layer["workload.users"] for layer in layers if "workload.users" in layer]
    if "workload.users" in merged and users[-1].is_stored and _lacking_think_time(unflatten(merged).workload):
        merged["workload.think_time"] = RECORDED_THINK_TIME
    return unflatten(merged)


def with_defaults(scenario: Scenario, *, planning: bool) -> tuple[Scenario, list[str]]:
    """Fill in from the bundled default whichever of traffic, model and SLO is missing, and say so."""
    values = flatten(scenario)
    workload, hardware = scenario.workload, scenario.hardware
    missing: dict[str, str] = {}
    if not (workload.trace or workload.rate or workload.concurrency or workload.count or workload.users):
        missing["workload."] = "traffic (give a trace or --rate)"
    if not (hardware.model or hardware.step_time):
        if any(condition.lower().replace(" ", "").startswith("model=") for condition in workload.filter):
            raise InputError("--filter model=NAME only picks rows of the log. Say what to simulate with --model too.")
        missing["hardware."] = DEFAULT_MODEL_NOTE
    if planning and not scenario.slo.limits:
        missing["slo."] = "SLO (--slo)"
    has_one_price = hardware.gpu_price or scenario.cost.reserved_price
    if planning and has_one_price and hardware.model and not (hardware.gpu or hardware.step_time):
        # One price for every type would always pick the fastest.
        missing["hardware.gpu"] = "GPU type for --gpu-price (--gpu)"
    unused = [] if workload.trace else [flag_of(name) for name in FILE_SETTINGS if f"workload.{name}" in values]
    notes = [f"Without a trace, these have no effect: {', '.join(unused)}."] if unused else []
    if workload.users and not workload.trace:
        notes += _think_time_notes(workload)
    if not missing:
        return scenario, notes
    bundled: dict[str, Any] = merge(read_scenario_file(example_path(DEFAULT_EXAMPLE), planning=True))
    defaults = {key: value for key, value in bundled.items() if key.startswith(tuple(missing))}
    if scenario.cost.prices and not has_one_price:
        defaults.pop("hardware.gpu", None)
    if workload.classes:
        defaults = {key: value for key, value in defaults.items() if not is_synthetic(key) or key.endswith(".rate")}
    return unflatten(defaults | values), [f"Using the bundled default {', '.join(missing.values())}.", *notes]


def _lacking_think_time(workload: Workload) -> str | None:
    """Who has none, for a message."""
    if workload.think_time is not None:
        return None
    used = {name: kind for name, kind in workload.classes.items() if kind.share}
    lacking = [name for name, kind in used.items() if kind.think_time is None]
    if len(lacking) == len(used):
        return "none is given"
    return f"the class {lacking[0]} has none" if lacking else None


def _think_time_notes(workload: Workload) -> list[str]:
    """Of generated users. Those who never pause need many times the GPUs of real ones, so that is no default."""
    if lacking := _lacking_think_time(workload):
        raise InputError(f"--users needs a think time, and {lacking}. {THINK_TIME_REMEDY}")
    return [NO_THINKING_NOTE] if workload.think_time == RECORDED_THINK_TIME else []


def flag_of(key: str) -> str:
    if "." in key:
        return key
    try:
        return "a trace" if key == "trace" else find_setting(key).flag
    except InputError:
        return key
