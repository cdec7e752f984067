"""The settings as a flat table of dotted keys, derived from their fields."""

import re
from collections.abc import Callable
from operator import attrgetter
from types import NoneType, UnionType
from typing import Any, Literal, NamedTuple, Union, get_args, get_origin

import msgspec

from fleetfit.errors import InputError, unknown_name
from fleetfit.files import PATH_SEPARATOR
from fleetfit.scenario.settings import RequestClass, Scenario, ServerFlags
from fleetfit.scenario.trace_source import trace_name
from fleetfit.units import GIB

TRACE_KEY = "workload.trace"
CLASS_PREFIX = "workload.classes."
POOL_SECTIONS = ("prefill_server", "decode_server")

_EXPECTED = {int: "a whole number", float: "a number", bool: "true or false", str: "text"}


class Setting(NamedTuple):
    key: str
    # The keyword argument, and with dashes the flag. Empty where only the dotted key reaches the setting.
    name: str
    # int, float, bool, str, or tuple for a list of text.
    kind: type
    choices: tuple[str, ...]
    default: Any
    metavar: str
    description: str
    check: Callable[[Any], object] | None
    server_flags: ServerFlags | None = None
    # Under vLLM's name, a value may have to be put into our terms.
    translate: Callable[[object], object] | None = None
    # And it may hold other settings, by their names.
    unpack: Callable[[object], dict[str, object]] | None = None

    @property
    def flag(self) -> str:
        return "--" + self.name.replace("_", "-")

    def read(self, raw: object) -> Any:
        """Check a value from a flag, a file or Python, and give it the setting's type."""
        if self.key == TRACE_KEY:
            return trace_name(raw)
        if hasattr(raw, "item"):
            raw = raw.item()  # a NumPy scalar
        value = self._convert(raw if self.translate is None else self.translate(raw))
        if self.choices and value not in self.choices and value.strip().lower() in self.choices:
            value = value.strip().lower()
        if self.choices and value not in self.choices:
            raise unknown_name("value", value, self.choices)
        if self.check is not None:
            self.check(value)
        return value

    def _convert(self, raw: object) -> Any:
        if self.kind is tuple:
            texts = [raw] if isinstance(raw, str) else raw
            if isinstance(raw, dict):
                listed = {key: value if isinstance(value, list | tuple) else [value] for key, value in raw.items()}
                texts = [f"{key}={value}" for key, values in listed.items() for value in values]
            if isinstance(texts, list | tuple) and all(isinstance(text, str) for text in texts):
                return tuple(dict.fromkeys(texts))
            raise InputError(f"{raw!r} is not text or a list of texts.")
        try:
            if self.kind is str and not isinstance(raw, bool | list | tuple | dict):
                if text := str(raw):
                    return text
            elif self.kind in (int, float) and isinstance(raw, str):
                return msgspec.convert(_number(raw), self.kind, strict=False)
            else:
                return msgspec.convert(raw, self.kind, strict=False)
        except (ValueError, OverflowError, msgspec.ValidationError):
            pass
        hint = " Write one, with no comma, as in 1250.5." if self.kind is float and "," in str(raw) else ""
        raise InputError(f"{raw!r} is not {_EXPECTED[self.kind]}.{hint}")


def _number(text: str) -> float:
    try:
        return int(text)
    except ValueError:
        return float(text)


def _settings_of(struct: type[msgspec.Struct], prefix: str, *, named: bool) -> dict[str, Setting]:
    settings = {}
    defaults = struct()
    annotations = {
        name: hint for base in reversed(struct.__mro__) for name, hint in getattr(base, "__annotations__", {}).items()
    }
    for field, annotation in annotations.items():
        if not hasattr(annotation, "__metadata__"):
            continue
        kind, meta = get_args(annotation)
        if get_origin(kind) in (Union, UnionType):
            (kind,) = (option for option in get_args(kind) if option is not NoneType)
        choices = get_args(kind) if get_origin(kind) is Literal else ()
        settings[prefix + field] = Setting(
            key=prefix + field,
            name=(meta.extra["name"] or field) if named else "",
            kind=str if choices else get_origin(kind) or kind,
            choices=choices,
            default=getattr(defaults, field),
            metavar=meta.extra["metavar"],
            description=meta.description,
            check=meta.extra["check"],
            server_flags=meta.extra["flags"],
        )
    return settings


def _layout_of_connector(config: object) -> str:
    if re.search(r"""kv_connector['"]\s*:\s*['"]NixlConnector['"]""", str(config)):
        return "split"
    raise InputError("only JSON that names NixlConnector is read. For prefill and decode pools, give --layout split.")


def _host_cache_of_connector(config: object) -> dict[str, object]:
    size = re.search(r"""cpu_bytes_to_use['"]\s*:\s*(\d+)""", str(config))
    return {"kv_offloading_size": f"{float(size[1]) / GIB:.12g}"} if size else {}


def _drafter(config: object) -> dict[str, object]:
    try:
        fields = config if isinstance(config, dict) else msgspec.json.decode(str(config), type=dict)
    except msgspec.DecodeError:
        fields = {}
    if "num_speculative_tokens" not in fields:
        raise InputError("only JSON with num_speculative_tokens is read. Give that, or --draft-tokens.")
    names = {"num_speculative_tokens": "draft_tokens", "method": "draft_method", "model": "draft_model"}
    return {name: fields[field] for field, name in names.items() if field in fields}


SETTINGS = {
    key: setting
    for section, struct in Scenario.__annotations__.items()
    for key, setting in _settings_of(struct, f"{section}.", named=section not in POOL_SECTIONS).items()
}
CLASS_SETTINGS = _settings_of(RequestClass, "", named=False)
NAMED_SETTINGS = {setting.name: setting for setting in SETTINGS.values() if setting.name}
# The flags of `vllm serve` that a plan prints, where our name is another.
VLLM_NAMES = {
    "tensor_parallel_size": NAMED_SETTINGS["tp"],
    "scheduling_policy": NAMED_SETTINGS["scheduler"],
    "kv_transfer_config": NAMED_SETTINGS["layout"]._replace(
        name="kv_transfer_config",
        metavar="JSON",
        description="vLLM's flag. With NixlConnector it means --layout split.",
        translate=_layout_of_connector,
        unpack=_host_cache_of_connector,
    ),
    "speculative_config": NAMED_SETTINGS["draft_tokens"]._replace(
        name="speculative_config",
        metavar="JSON",
        description="vLLM's flag. It gives --draft-tokens, --draft-method and --draft-model.",
        translate=lambda config: _drafter(config)["draft_tokens"],
        unpack=_drafter,
    ),
}
_values_of = attrgetter(*SETTINGS)
_DEFAULTS = _values_of(Scenario())


def find_setting(key: str) -> Setting:
    """By dotted key, or by the name of its flag."""
    if key.startswith(CLASS_PREFIX):
        class_name, _, field = key.removeprefix(CLASS_PREFIX).rpartition(".")
        if not class_name:
            raise InputError(f"{key!r} is not a whole key. Write {CLASS_PREFIX}NAME.share, for example.")
        if field not in CLASS_SETTINGS:
            raise unknown_name("class setting", field, CLASS_SETTINGS)
        return CLASS_SETTINGS[field]._replace(key=key)
    plain = re.sub(r"[\s-]+", "_", key.strip().lower())
    section, _, name = plain.rpartition(".")
    if section and name in VLLM_NAMES:
        plain = f"{section}.{VLLM_NAMES[name].name}"
    setting = SETTINGS.get(plain) or NAMED_SETTINGS.get(plain) or VLLM_NAMES.get(plain)
    if setting is None:
        raise unknown_name("setting", key, SETTINGS if "." in key else NAMED_SETTINGS)
    return setting


def flatten(scenario: Scenario) -> dict[str, Any]:
    """The settings that differ from their defaults, by dotted key."""
    values = {
        key: value
        for key, value, default in zip(SETTINGS, _values_of(scenario), _DEFAULTS, strict=True)
        if value != default
    }
    for class_name, request_class in scenario.workload.classes.items():
        for field, setting in CLASS_SETTINGS.items():
            # The share is always kept, so that a class of nothing but defaults is not lost.
            if (value := getattr(request_class, field)) != setting.default or field == "share":
                values[f"{CLASS_PREFIX}{class_name}.{field}"] = value
    return values


def unflatten(values: dict[str, Any]) -> Scenario:
    sections: dict[str, dict[str, Any]] = {section: {} for section in Scenario.__annotations__}
    for key, value in values.items():
        if key.startswith(CLASS_PREFIX):
            class_name, _, field = key.removeprefix(CLASS_PREFIX).rpartition(".")
            sections["workload"].setdefault("classes", {}).setdefault(class_name, {})[field] = value
        else:
            section, field = key.split(".")
            sections[section][field] = value
    return msgspec.convert(sections, Scenario)


def changed(scenario: Scenario, values: dict[str, Any]) -> Scenario:
    """A copy with these dotted keys replaced. The values are trusted."""
    return unflatten(flatten(scenario) | values)


def as_flags(values: dict[str, Any]) -> list[str]:
    """The command-line words that give these settings."""
    words: list[str] = []
    for key, value in values.items():
        setting = find_setting(key)
        if key == TRACE_KEY and PATH_SEPARATOR in value:
            words += [
                f"./{path}" if path.startswith("-") and path != "-" else path for path in value.split(PATH_SEPARATOR)
            ]
        elif not setting.name:
            words += ["--set", f"{key}={_as_text(value)}"]
        elif setting.kind is bool:
            words.append(setting.flag if value else "--no-" + setting.flag.removeprefix("--"))
        else:
            for text in value if setting.kind is tuple else [_as_text(value)]:
                words += [f"{setting.flag}={text}"] if text.startswith("-") else [setting.flag, text]
    return words


def _as_text(value: object) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    return str(value).removesuffix(".0") if isinstance(value, float) else str(value)
