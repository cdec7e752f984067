"""The settings as a flat table of dotted keys, such as `server.max_num_seqs`, and scenarios in that form."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from operator import attrgetter
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

import msgspec
from msgspec.structs import replace

from fleetfit.errors import InputError, unknown_name
from fleetfit.files import PATH_SEPARATOR
from fleetfit.scenario.declaration import Role, Section, Setting
from fleetfit.scenario.settings import RequestClass, Scenario
from fleetfit.units import GIB

TRACE_KEY = "workload.trace"
CLASS_PREFIX = "workload.classes."
# Each of these sections has the keys of `server`, and overrides them for the pool of this role.
POOL_SECTIONS: dict[str, Role] = {"prefill_server": "prefill", "decode_server": "decode"}


def _settings_of(section: str, struct: type[Section]) -> Iterator[Setting]:
    """Yields the declaration of each field of a section, completed with the field's key and type."""
    hints = get_type_hints(struct)
    for field, setting in struct.declared.items():
        kind = hints[field]
        if get_origin(kind) in (Union, UnionType):
            (kind,) = (option for option in get_args(kind) if option is not NoneType)
        choices = get_args(kind) if get_origin(kind) is Literal else ()
        typed = setting._replace(
            key=f"{section}.{field}", kind=str if choices else get_origin(kind) or kind, choices=choices
        )
        if section in POOL_SECTIONS:
            yield typed._replace(name="", pool=POOL_SECTIONS[section], overrides=f"server.{field}")
        else:
            yield typed._replace(name=setting.name or field)


_SECTIONS = get_type_hints(Scenario)
SETTINGS = {setting.key: setting for section in _SECTIONS.items() for setting in _settings_of(*section)}
# The same settings by the names of their flags.
NAMED_SETTINGS = {setting.name: setting for setting in SETTINGS.values() if setting.name}
# The settings of a class of request, by field. They have no flags.
CLASS_SETTINGS = {
    setting.name: setting._replace(key=setting.name, name="") for setting in _settings_of("class", RequestClass)
}

_values_of = attrgetter(*SETTINGS)
_DEFAULTS = _values_of(Scenario())
_POOL_KEYS = {(setting.pool, setting.overrides): key for key, setting in SETTINGS.items() if setting.pool}
_POOL_VALUES = [(pool, str(shared), attrgetter(key)) for (pool, shared), key in _POOL_KEYS.items()]


def find_setting(key: str) -> Setting:
    """Returns the setting with this dotted key, flag name or vLLM name."""
    if key.startswith(CLASS_PREFIX):
        class_name, field = _class_and_field(key)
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


def _class_and_field(key: str) -> tuple[str, str]:
    class_name, _, field = key.removeprefix(CLASS_PREFIX).rpartition(".")
    return class_name, field


def flatten(scenario: Scenario) -> dict[str, Any]:
    """Returns the settings that differ from their defaults, by dotted key."""
    values = {
        key: value
        for key, value, default in zip(SETTINGS, _values_of(scenario), _DEFAULTS, strict=True)
        if value != default
    }
    if scenario.workload.daily_users:
        values.pop("workload.rate", None)  # It follows from the others.
    for class_name, request_class in scenario.workload.classes.items():
        for field, setting in CLASS_SETTINGS.items():
            # The share is always kept, so that a class of nothing but defaults is not lost.
            if (value := getattr(request_class, field)) != setting.default or field == "share":
                values[f"{CLASS_PREFIX}{class_name}.{field}"] = value
    return values


def unflatten(values: dict[str, Any]) -> Scenario:
    sections: dict[str, dict[str, Any]] = {section: {} for section in _SECTIONS}
    for key, value in values.items():
        if key.startswith(CLASS_PREFIX):
            class_name, field = _class_and_field(key)
            sections["workload"].setdefault("classes", {}).setdefault(class_name, {})[field] = value
        else:
            section, field = key.split(".")
            sections[section][field] = value
    return msgspec.convert(sections, Scenario)


def changed(scenario: Scenario, values: dict[str, Any]) -> Scenario:
    """Returns a copy with these dotted keys replaced. The values are not checked."""
    return unflatten(flatten(scenario) | values)


def pool_key(role: Role, key: str) -> str:
    """Returns the key that sets `key` for the pool of this role: `hardware.tp` may become `fleet.decode_tp`."""
    return _POOL_KEYS.get((role, key), key)


def for_pool(scenario: Scenario, role: Role) -> Scenario:
    """Returns the scenario as one pool sees it, with that pool's own settings in the place of the shared ones."""
    own = ((shared, value_in(scenario)) for pool, shared, value_in in _POOL_VALUES if pool == role)
    return _with_fields(scenario, {shared: value for shared, value in own if value is not None})


def with_pool_values(scenario: Scenario, role: Role, values: dict[str, Any]) -> Scenario:
    """Returns a copy in which the pool of this role has these values, which are given by their shared keys."""
    return _with_fields(scenario, {pool_key(role, key): value for key, value in values.items()})


def _with_fields(scenario: Scenario, values: dict[str, Any]) -> Scenario:
    sections: defaultdict[str, dict[str, Any]] = defaultdict(dict)
    for key, value in values.items():
        section, field = key.split(".")
        sections[section][field] = value
    return replace(scenario, **{name: replace(getattr(scenario, name), **fields) for name, fields in sections.items()})


def as_flags(values: dict[str, Any]) -> list[str]:
    """Returns the command-line words that give these settings."""
    words: list[str] = []
    for key, value in values.items():
        setting = find_setting(key)
        if key == TRACE_KEY and PATH_SEPARATOR in value:
            paths = value.split(PATH_SEPARATOR)
            words += [f"./{path}" if path.startswith("-") and path != "-" else path for path in paths]
        elif not setting.name:
            words += ["--set", f"{key}={as_text(value)}"]
        elif setting.kind is bool:
            words.append(setting.flag if value else setting.off_flag)
        else:
            for text in value if setting.kind is tuple else [as_text(value)]:
                words += [f"{setting.flag}={text}"] if text.startswith("-") else [setting.flag, text]
    return words


def as_text(value: object) -> str:
    """Writes a setting's value as a user would type it, with every digit."""
    if isinstance(value, bool):
        return str(value).lower()
    return str(value).removesuffix(".0") if isinstance(value, float) else str(value)


# The flags of a printed `vllm serve` command can be given to fleetfit as they are. Two of them hold JSON.


def _connector_settings(config: object) -> dict[str, object]:
    if not re.search(r"""kv_connector['"]\s*:\s*['"]NixlConnector['"]""", str(config)):
        raise InputError(
            "only JSON that names NixlConnector is read. For prefill and decode pools, give --layout split."
        )
    size = re.search(r"""cpu_bytes_to_use['"]\s*:\s*(\d+)""", str(config))
    return {"layout": "split"} | ({"kv_offloading_size": f"{float(size[1]) / GIB:.12g}"} if size else {})


def _draft_settings(config: object) -> dict[str, object]:
    try:
        fields = config if isinstance(config, dict) else msgspec.json.decode(str(config), type=dict)
    except msgspec.DecodeError:
        fields = {}
    if "num_speculative_tokens" not in fields:
        raise InputError("only JSON with num_speculative_tokens is read. Give that, or --draft-tokens.")
    names = {"num_speculative_tokens": "draft_tokens", "method": "draft_method", "model": "draft_model"}
    return {name: fields[field] for field, name in names.items() if field in fields}


def _json_flag(name: str, of: str, unpack: Callable[[object], dict[str, object]], meaning: str) -> Setting:
    """Returns a flag of vLLM whose JSON holds the setting `of`, and perhaps others."""
    flag = NAMED_SETTINGS[of]._replace(name=name, metavar="JSON", description=f"vLLM's flag. {meaning}")
    return flag._replace(translate=lambda config: unpack(config)[of], unpack=unpack)


VLLM_NAMES = {
    "tensor_parallel_size": NAMED_SETTINGS["tp"],
    "data_parallel_size": NAMED_SETTINGS["dp"],
    "pipeline_parallel_size": NAMED_SETTINGS["pp"],
    "scheduling_policy": NAMED_SETTINGS["scheduler"],
    "kv_transfer_config": _json_flag(
        "kv_transfer_config", "layout", _connector_settings, "With NixlConnector it means --layout split."
    ),
    "speculative_config": _json_flag(
        "speculative_config",
        "draft_tokens",
        _draft_settings,
        "It gives --draft-tokens, --draft-method and --draft-model.",
    ),
}
