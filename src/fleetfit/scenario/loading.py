"""From a bundled example, a file and flags to one scenario. Each is a layer, which overrides those below it.

A higher layer does more than replace values. It also displaces what cannot stand beside its own settings, so that
`--replicas 4` can be tried on a file that describes prefill and decode pools.
"""

import json
import os
import re
import tomllib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from fleetfit.errors import MAX_NESTING, MAX_SCENARIO_BYTES, InputError, explaining, unknown_name, unreadable_format
from fleetfit.files import PATH_SEPARATOR, FilePath
from fleetfit.scenario.keys import (
    CLASS_PREFIX,
    NAMED_SETTINGS,
    SETTINGS,
    TRACE_KEY,
    find_setting,
    flatten,
    pool_key,
    unflatten,
)
from fleetfit.scenario.objects import TraceSource, is_at_hand, is_url, trace_name
from fleetfit.scenario.parsing import RECORDED_THINK_TIME, is_user_policy, plain_number
from fleetfit.scenario.settings import (
    FILE_SETTINGS,
    FORMAT,
    NO_THINKING_NOTE,
    PARALLEL_SIZES,
    THINK_TIME_REMEDY,
    Scenario,
    Workload,
)
from fleetfit.text import decode_text
from fleetfit.units import format_binary_size

Source = Scenario | TraceSource | None

DEFAULT_MODEL_NOTE = "model (--model)"
_DEFAULT_EXAMPLE = "chat"
_EXAMPLES = Path(__file__).with_name("examples")
_SNIFFED_BYTES = 64
# This undoes what a word processor or a web page makes of spaces and quotes.
_TYPOGRAPHY = str.maketrans("\u00a0\u202f\u201c\u201d\u201e\u2018\u2019", '  """\'\'')
_TOML_REMEDY = "Put text in quotes, and a Windows path in single ones; write numbers as in 1250.5."
_TABLE_HEADER = re.compile(r"\s*(\[\[?)([^\]]+)\]")


class Given(NamedTuple):
    """A checked value, and where the user wrote it. A value of None takes away that of a lower layer."""

    value: Any
    origin: str
    # Whether it comes from a stored file or result, which has to go on opening as it did when it was saved.
    is_stored: bool = False


Layer = dict[str, Given]
# A test of one setting, given its dotted key and its value.
_Test = Callable[[str, Any], bool]


def load_scenario(
    source: Source = None,
    *,
    example: str | None = None,
    config: FilePath | None = None,
    settings: Mapping[str, object] | None = None,
    planning: bool = False,
) -> Scenario:
    return unflatten(load_settings(source, example, config, settings or {}, planning=planning))


def load_settings(
    source: Source, example: str | None, config: FilePath | None, settings: Mapping[str, object], *, planning: bool
) -> dict[str, Any]:
    """Layers an example, a file, a scenario and `settings`, in that order. Any other `source` is the trace.

    Unlike a scenario, the result tells a setting that was given its default from one that was left open.
    """
    layers: list[Layer] = []
    if example is not None:
        layers += _file_layers(example_path(example), planning=planning)
    if config is not None and _is_stored_result(Path(config)):
        stored = flatten(_stored_scenario(Path(config)))
        layers.append(read_layer(stored, lambda key: f"{config}, {key}", is_stored=True))
    elif config is not None:
        layers += _file_layers(Path(config), planning=planning)
    if isinstance(source, Scenario):
        layers.append(read_layer(flatten(source), str, is_stored=True))
        source = None
    layers.append(_flag_layer(source, dict(settings)))
    merged = merge(layers)
    if "workload.preset" in merged:
        presets = tomllib.loads(Path(__file__).with_name("presets.toml").read_text("utf-8"))
        merged = {f"workload.{key}": value for key, value in presets[merged["workload.preset"]].items()} | merged
    # Users once needed no think time. A scenario that was stored without one keeps its meaning.
    users = [layer["workload.users"] for layer in layers if "workload.users" in layer]
    if "workload.users" in merged and users[-1].is_stored and _missing_think_time(unflatten(merged).workload):
        merged["workload.think_time"] = RECORDED_THINK_TIME
    return merged


def check_daily_users(workload: Workload) -> None:
    """Neither figure has a default, as one service differs from the next a hundredfold."""
    if workload.daily_users and not workload.requests_per_user:
        raise InputError("--daily-users needs --requests-per-user: the model calls that each causes in a day.")
    if workload.daily_users:
        read_layer({"rate": workload.rate}, lambda _: "the rate that --daily-users gives")
    elif workload.requests_per_user or workload.peak_hour_share != Workload().peak_hour_share:
        raise InputError("--requests-per-user and --peak-hour-share describe daily users. Give --daily-users too.")


def with_defaults(scenario: Scenario, *, planning: bool) -> tuple[Scenario, list[str]]:
    """Takes whichever of traffic, model and SLO is missing from the default example. Returns notes that say so."""
    values = flatten(scenario)
    workload, hardware = scenario.workload, scenario.hardware
    check_daily_users(workload)
    # The keys that start with each of these are taken, and the note calls them by its words.
    missing: dict[str, str] = {}
    if not (workload.trace or workload.rate or workload.concurrency or workload.count or workload.users):
        if workload.preset:
            raise InputError("--preset says what requests are like, not how many come. Add --daily-users or --rate.")
        missing["workload."] = "traffic (give a trace or --rate)"
    if not (hardware.model or hardware.step_time):
        if any(condition.lower().replace(" ", "").startswith("model=") for condition in workload.filter):
            raise InputError("--filter model=NAME only picks rows of the log. Say what to simulate with --model too.")
        missing["hardware."] = DEFAULT_MODEL_NOTE
    if planning and not scenario.slo.limits:
        missing["slo."] = "SLO (--slo)"
    has_one_price = hardware.gpu_price or scenario.cost.reserved_price
    if planning and hardware.model and not (hardware.gpu or hardware.step_time):
        if has_one_price:
            # With one price for every type of GPU, a search would always pick the fastest.
            missing["hardware.gpu"] = "GPU type for --gpu-price (--gpu)"
        elif scenario.fleet.gpus and not scenario.cost.prices:
            missing["hardware.gpu"] = "GPU type for --gpus (--gpu)"
    if scenario.fleet.gpus and not planning:
        raise InputError("--gpus is a question for `plan`. To replay a fleet, give its --replicas and --tp.")
    unused = [] if workload.trace else [flag_of(name) for name in FILE_SETTINGS if f"workload.{name}" in values]
    notes = [f"Without a trace, these have no effect: {', '.join(unused)}."] if unused else []
    if workload.daily_users and not (workload.trace or workload.classes or workload.prompt_tokens):
        notes.append("Nothing says how long these users' prompts are. Give a --preset, or --prompt-tokens.")
    if workload.users and not workload.trace:
        # Users who never pause need many times the GPUs of real ones, so that is not a default.
        if who := _missing_think_time(workload):
            raise InputError(f"--users needs a think time, and {who}. {THINK_TIME_REMEDY}")
        if workload.think_time == RECORDED_THINK_TIME:
            notes.append(NO_THINKING_NOTE)
    if not missing:
        return scenario, notes
    bundled = merge(_file_layers(example_path(_DEFAULT_EXAMPLE), planning=True))
    defaults = {key: value for key, value in bundled.items() if key.startswith(tuple(missing))}
    if scenario.cost.prices and not has_one_price:
        defaults.pop("hardware.gpu", None)
    if workload.classes:
        defaults = {key: value for key, value in defaults.items() if not is_synthetic(key) or key.endswith(".rate")}
    return unflatten(defaults | values), [f"Using the bundled default {', '.join(missing.values())}.", *notes]


def _missing_think_time(workload: Workload) -> str | None:
    """Says who has no think time, in words for an error. Returns None if everyone has one."""
    if workload.think_time is not None:
        return None
    used = {name: kind for name, kind in workload.classes.items() if kind.share}
    lacking = [name for name, kind in used.items() if kind.think_time is None]
    if len(lacking) == len(used):
        return "none is given"
    return f"the class {lacking[0]} has none" if lacking else None


def example_names(folder: str = "") -> list[str]:
    return sorted(path.stem for path in (_EXAMPLES / folder).glob("*.toml"))


def example_path(name: str, folder: str = "") -> Path:
    """Returns the file of a bundled example. Those of the `regions` command are in a folder of that name."""
    if name not in example_names(folder):
        raise unknown_name(f"{folder} example".lstrip(), name, example_names(folder))
    return _EXAMPLES / folder / f"{name}.toml"


# Reading flags and files


class TomlFile:
    """A user's file of a scenario, prices, regions or a GPU. Its errors name the line at fault.

    `tables` holds all of the file but its `format`, which is checked.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            with path.open("rb") as handle:
                content = handle.read(MAX_SCENARIO_BYTES + 1)
            if len(content) > MAX_SCENARIO_BYTES:
                raise OSError(0, f"it has over {format_binary_size(MAX_SCENARIO_BYTES)}, the limit for such a file")
            self._text = re.sub(r"\r+\n?", "\n", decode_text(content))
            try:
                tables = tomllib.loads(self._text)
            except tomllib.TOMLDecodeError:
                tables = tomllib.loads(self._text.translate(_TYPOGRAPHY))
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

    def error(self, key: str, problem: object) -> InputError:
        return InputError(f"{self.place(key)}: {problem}")

    @contextmanager
    def at(self, key: str) -> Iterator[None]:
        """Puts the place of this key before any InputError that is raised within."""
        try:
            yield
        except InputError as error:
            raise self.error(key, error) from None

    def check_fields(self, key: str, table: Iterable[str], known: Sequence[str]) -> None:
        for field in table:
            if field not in known:
                raise self.error(f"{key}.{field}", unknown_name("field", field, known))

    def place(self, key: str) -> str:
        """Returns the file, line and name of a dotted key. Tables of an array count from 1, as in `offers[2]`.

        tomllib keeps no positions, so this looks for the line that spells out most of the key.
        """
        table, items, found, longest = "", 0, "", 0
        for number, line in enumerate(self._text.splitlines(), start=1):
            bare = line.replace('"', "").replace("'", "")
            if header := _TABLE_HEADER.match(bare):
                items += header[1] == "[["
                name = table = header[2].strip() + (f"[{items}]" if header[1] == "[[" else "")
            else:
                name = f"{table}.{bare.partition('=')[0].strip()}".lstrip(".")
            if len(name) > longest and key.startswith(name) and key[len(name) :][:1] in ("", ".", "["):
                found, longest = f", line {number}", len(name)
        return f"{self.path}{found}, {key}"


def flag_of(name: str) -> str:
    """Returns what an error calls a setting that was given under this name, as a flag or a keyword argument."""
    if "." in name:
        return name
    try:
        return "a trace" if name == "trace" else find_setting(name).flag
    except InputError:
        return name


def _flag_layer(trace: TraceSource | None, values: dict[str, object]) -> Layer:
    if trace is not None:
        if (name := trace_name(trace)).lower().endswith(".toml"):
            raise InputError(f"{name} is given as a trace. If it is a scenario, put -c before it.")
        # The argument wins over --trace, so that a plan's flags can be tried on another log.
        values = {"trace": trace} | {key: value for key, value in values.items() if key not in ("trace", TRACE_KEY)}
    if values.get("rate") is not None and "arrival_rate" not in values and is_at_hand(values.get("trace")):
        # Beside a trace, --rate means --arrival-rate. The reader refuses it if the file has arrivals of its own.
        values["arrival_rate"] = read_layer({"rate": values.pop("rate")}, flag_of)["workload.rate"].value
    return read_layer(values, flag_of)


def _file_layers(path: Path, *, planning: bool) -> list[Layer]:
    """Returns a scenario file's settings, and then those of its `[replay]` table, which `plan` leaves open."""
    file = TomlFile(path)
    replay_only = file.tables.pop("replay", {})
    if not isinstance(replay_only, dict):
        raise InputError(f"{path}: replay must be a table, such as [replay.fleet].")
    layers = [table_layer(file, file.tables), table_layer(file, replay_only, "replay.")]
    return layers[:1] if planning else layers


def table_layer(file: TomlFile, tables: dict[str, Any], prefix: str = "") -> Layer:
    """Reads some of a file's tables as settings. `prefix` is the table that they are within, with a dot."""
    values = {key: _with_plain_number(key, value) for key, value in _leaves(tables, "")}
    layer = read_layer(values, lambda key: file.place(prefix + key), is_stored=file.states_format)
    for name, raw in values.items():
        setting = find_setting(name)
        if (last := layer[setting.key]).value != setting.read(raw):
            raise InputError(f"{last.origin}: it is also given as {name}. Keep one.")
    return {key: given._replace(value=_from_folder(file.path.parent, key, given.value)) for key, given in layer.items()}


def _leaves(table: dict[str, Any], prefix: str) -> Iterator[tuple[str, object]]:
    """Yields the dotted key and the value of everything within nested tables."""
    if prefix.count(".") > MAX_NESTING:
        yield prefix, None  # No setting is this deep, so the key will be refused.
        return
    if not table and prefix.count(".") == 3:
        yield prefix + "share", 1  # The empty table `[workload.classes.NAME]` still declares a class.
    for name, value in table.items():
        # Each of these two tables is one setting, and stands for a list of KEY=VALUE.
        if isinstance(value, dict) and prefix + name not in ("workload.column", "workload.filter"):
            yield from _leaves(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value


def _with_plain_number(key: str, value: object) -> object:
    """A number in quotes may have a decimal comma or thousands separators. A whole one has no decimal mark."""
    with suppress(InputError):
        if isinstance(value, str) and (kind := find_setting(key).kind) in (int, float):
            return plain_number(value.strip(), "." if "," not in value or kind is int else None) or value
    return value


def _from_folder(folder: Path, key: str, value: Any) -> Any:
    """Makes a relative path start at this folder. Any other value is returned as it is."""
    when = find_setting(key).is_path
    if (
        when == "always"
        or (when == "if-it-exists" and os.path.exists(folder / value))  # noqa: PTH110 (it never raises)
        or (when == "if-a-user-policy" and is_user_policy(value))
    ):
        names = value.split(PATH_SEPARATOR)
        return PATH_SEPARATOR.join(name if name == "-" or is_url(name) else str(folder / name) for name in names)
    return value


def _is_stored_result(path: Path) -> bool:
    """No TOML file starts with a brace. A pipe is left unread, for the TOML reader."""
    with suppress(OSError):
        if path.is_file():
            with path.open("rb") as handle:
                return handle.read(_SNIFFED_BYTES).lstrip(b"\xef\xbb\xbf\xff\xfe\0 \t\r\n").startswith(b"{")
    return False


def _stored_scenario(path: Path) -> Scenario:
    """Returns the scenario within a result that `--json` printed."""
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


# Layers, and what each displaces


def read_layer(values: Mapping[str, object], origin_of: Callable[[str], str], *, is_stored: bool = False) -> Layer:
    """Checks raw values, given under any of their names. `origin_of` says where the user wrote each, for errors."""
    layer: Layer = {}
    for name, raw in values.items():
        origin = origin_of(name)
        with explaining(f"{origin}:"):
            setting = find_setting(name)
            layer[setting.key] = Given(None if raw is None else setting.read(raw), origin, is_stored)
            if setting.unpack and raw is not None:
                for inner_name, value in setting.unpack(raw).items():
                    inner = find_setting(inner_name)
                    layer[inner.key] = Given(inner.read(value), origin, is_stored)
    return layer


def merge(layers: Iterable[Layer]) -> dict[str, Any]:
    """Returns the values that stand once each layer has been laid over those before it."""
    merged: dict[str, Any] = {}
    for layer in layers:
        if TRACE_KEY in merged and TRACE_KEY not in layer and (synthetic := _origins(layer, is_synthetic)):
            raise InputError(
                f"{synthetic[0]} cannot be used with the trace {merged[TRACE_KEY]}. "
                "Scale it with --load-scale, or drop it with --set trace=."
            )
        values = {key: given.value for key, given in layer.items() if given.value is not None}
        gone = (layer.keys() - values.keys()).union(*map(_displaced_by, values))
        rivals = _rivals_of(layer)
        merged = {
            key: value
            for key, value in merged.items()
            if key not in gone and not any(is_rival(key, value) for is_rival in rivals)
        } | values
    return _with_dtype(merged)


def is_synthetic(key: str, _value: Any = None) -> bool:
    """Whether the setting describes generated traffic."""
    return key.startswith(CLASS_PREFIX) or (key in SETTINGS and SETTINGS[key].is_synthetic)


def is_split(key: str, value: Any) -> bool:
    """Whether the setting asks for a disaggregated fleet."""
    return (key in SETTINGS and SETTINGS[key].pool is not None) or (key, value) == ("fleet.layout", "split")


def wants_split(scenario: Scenario) -> bool:
    return any(is_split(key, value) for key, value in flatten(scenario).items())


def _is_colocated(key: str, value: Any) -> bool:
    return key == "fleet.replicas" or (key, value) == ("fleet.layout", "colocated")


def _needs_real_gpus(key: str, value: Any) -> bool:
    return value != 1 and (key in _SIZES or (key in SETTINGS and SETTINGS[key].overrides in (*_SIZES, "hardware.gpu")))


def _keys(*names: str) -> list[str]:
    return [NAMED_SETTINGS[name].key for name in names]


def _one_of(*names: str) -> _Test:
    keys = _keys(*names)
    return lambda key, _: key in keys


_SIZES = _keys(*PARALLEL_SIZES)
_DAILY = ("daily_users", "requests_per_user", "peak_hour_share")
# Pairs of kinds of setting that cannot stand together, and why. A higher layer's kind displaces the other.
_RIVALS: tuple[tuple[_Test, _Test, str], ...] = (
    (_one_of("trace"), is_synthetic, "A trace has its own arrivals and lengths; --load-scale changes its rate."),
    (_one_of("users"), _one_of("rate", "hourly_rates"), "Users set their own pace."),
    (_one_of(*_DAILY), _one_of("rate", "hourly_rates", "users"), "The rate follows from the daily users."),
    (_one_of("prefix_hit_rate"), _one_of("prefix_source"), "Hits are either assumed or found."),
    (_one_of("schedule"), _one_of("autoscale"), "A pool follows a schedule or a target."),
    (_is_colocated, is_split, "A fleet is either --replicas N, or --prefill P --decode D."),
    (_one_of("step_time"), _needs_real_gpus, "--step-time describes one GPU per replica."),
)

# Each of these settings also displaces some from lower layers that it could stand beside in one layer.
_DISPLACES = {
    TRACE_KEY: _keys("count", "duration", "concurrency", "users", "think_time", "one_off"),
    "workload.hourly_rates": _keys("rate", "count", "duration"),
    "workload.preset": _keys("prompt_tokens", "output_tokens", "turns", "think_time", "system_prompt_tokens"),
    "workload.count": _keys("duration"),
    "workload.duration": _keys("count"),
    "hardware.model": _keys("step_time"),
    "hardware.profile": _keys("step_time"),
    "hardware.step_time": _keys("profile"),
    "hardware.gpu_price": _keys("reserved_price"),
    "cost.prices": _keys("gpu_price", "reserved_price", "region"),
}


def _rivals_of(layer: Layer) -> list[_Test]:
    """Returns the kinds of setting that this layer displaces. Refuses a layer that holds both kinds of a pair."""
    rivals = []
    for is_first, is_second, reason in _RIVALS:
        first, second = _origins(layer, is_first), _origins(layer, is_second)
        if first and second:
            raise InputError(f"{first[0]} cannot be used with {second[0]}. {reason}")
        if first or second:
            rivals.append(is_second if first else is_first)
    return rivals


def _displaced_by(key: str) -> set[str]:
    """A setting for all pools displaces what lower layers gave to one pool."""
    return {pool_key("prefill", key), pool_key("decode", key), *_DISPLACES.get(key, ())} - {key}


def _origins(layer: Layer, matches: _Test) -> list[str]:
    return [given.origin for key, given in layer.items() if given.value is not None and matches(key, given.value)]


def _with_dtype(values: dict[str, Any]) -> dict[str, Any]:
    """Of all dtypes only the 32-bit one changes what a model costs, and it is modelled as a weight format."""
    if (dtype := values.get("hardware.dtype")) not in ("float32", "float"):
        return values
    if (quantization := values.get("hardware.quantization", "auto")).lower() not in ("auto", "fp32", "float32"):
        raise InputError(f"--dtype {dtype} is not modelled with --quantization {quantization}. Leave one out.")
    return values | {"hardware.quantization": "fp32"}
