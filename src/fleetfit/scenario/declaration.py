"""What the declaration of a setting holds: its help, its check, and what it is on each real server.

settings.py declares each field with `setting(...)`. Flags, TOML keys, keyword arguments, the reference page and launch
commands all derive from those declarations.
"""

from collections.abc import Callable
from enum import Enum
from typing import Any, ClassVar, Literal, NamedTuple

import msgspec

from fleetfit.errors import InputError, unknown_name

# The job of a pool. A colocated pool both prefills and decodes, and a disaggregated fleet has a pool for each.
Role = Literal["colocated", "prefill", "decode"]
# These are the real servers, in the order of a setting's `flags`.
_SERVERS = ("vllm", "sglang", "trtllm")

_KIND_NAMES = {int: "a whole number", float: "a number", bool: "true or false", str: "text"}


class Flag(NamedTuple):
    """A real server's flag for a setting.

    A name without dashes is an environment variable, or for TensorRT-LLM a dotted key in its file of options.
    """

    name: str
    # The first release that has the flag. A plan for an earlier one cannot change the setting.
    since: str = "0.0"
    # For a switch that has no --no- form, this is the value that it stands for.
    means: bool | None = None


class NoFlag(Enum):
    """Why a real server has no flag for a setting."""

    FACT = "it describes the machine or the model, and the server is not told"
    FIXED = "the server has one behaviour, and a plan for any other is refused"
    RESEARCH = "no release does this, and the plan says so"
    GATEWAY = "it is the job of a gateway before the servers, and the plan says so"


class Setting(NamedTuple):
    """All that is known about one setting."""

    metavar: str
    description: str
    # This raises InputError on a bad value.
    check: Callable[[Any], object] | None = None
    default: Any = None
    # The keyword argument, and with dashes the flag. It is the field's name unless the declaration gives another.
    # In the table of settings, it is empty where only the dotted key reaches the setting.
    name: str = ""
    # This turns a value of another form into one that the setting takes.
    translate: Callable[[object], object] | None = None
    # This finds other settings within such a value, and returns them by name.
    unpack: Callable[[object], dict[str, object]] | None = None

    # A setting of a `ServedSection` must say what it is on each real server. A text stands for a plain `Flag`.
    flags: tuple[str | Flag | NoFlag, ...] = ()
    # This says it for all of them at once.
    no_flag: NoFlag | None = None

    # For a setting of one pool, these are its role and the key of the setting that it overrides for that pool.
    pool: Role | None = None
    overrides: str | None = None
    # Whether it describes generated traffic, and so cannot be used with a trace.
    is_synthetic: bool = False
    # Whether one value may hold commas, which then do not separate the values of a sweep or a comparison.
    has_commas: bool = False
    # When the value is a path, which in a scenario file starts at that file's folder.
    is_path: Literal["always", "if-it-exists", "if-a-user-policy"] | None = None

    # keys.py fills in the rest from the field.
    key: str = ""
    # This is int, float, bool, str, or tuple for a list of texts.
    kind: type = str
    choices: tuple[str, ...] = ()

    @property
    def flag(self) -> str:
        return "--" + self.name.replace("_", "-")

    @property
    def off_flag(self) -> str:
        return "--no-" + self.name.replace("_", "-")

    def flag_on(self, server: str) -> Flag | NoFlag | None:
        """Returns what the setting is on a real server, or None if the declaration does not say."""
        flag = dict(zip(_SERVERS, self.flags, strict=False)).get(server, self.no_flag)
        return Flag(flag) if isinstance(flag, str) else flag

    def read(self, raw: object) -> Any:
        """Checks a value from a flag, a file or Python, and returns it with the setting's type."""
        if self.translate is not None:
            raw = self.translate(raw)
        if hasattr(raw, "item"):
            raw = raw.item()  # It is a NumPy scalar.
        value: Any = _as_texts(raw) if self.kind is tuple else _as_scalar(raw, self.kind)
        if self.choices and value not in self.choices:
            if value.strip().lower() not in self.choices:
                raise unknown_name("value", value, self.choices)
            value = value.strip().lower()
        if self.check is not None:
            self.check(value)
        return value


# In a class body this is written where a default would stand, so type checkers must take it for any type.
setting: Callable[..., Any] = Setting


class _SectionMeta(msgspec.StructMeta):
    """Moves each field's `Setting` to the class's `declared`, and leaves the setting's default in its place."""

    def __new__(cls, name: str, bases: tuple[type, ...], body: dict[str, Any], **options: Any) -> Any:
        own = {field: value for field, value in body.items() if isinstance(value, Setting)}
        inherited = getattr(bases[0], "declared", {})
        body |= {field: each.default for field, each in own.items()} | {"declared": inherited | own}
        return super().__new__(cls, name, bases, body, **options)


class Section(msgspec.Struct, metaclass=_SectionMeta, frozen=True, kw_only=True):
    """A table of a scenario, whose fields are declared with `setting(...)`."""

    declared: ClassVar[dict[str, Setting]]


class ServedSection(Section, frozen=True, kw_only=True):
    """A section that launch commands have to account for, so that no setting is left out of them by oversight."""

    def __init_subclass__(cls) -> None:
        for field, declared in cls.declared.items():
            if silent := [server for server in _SERVERS if declared.flag_on(server) is None]:
                raise TypeError(f"{cls.__name__}.{field} needs a Flag or a NoFlag for {' and '.join(silent)}")


def _as_texts(raw: object) -> tuple[str, ...]:
    """Takes one text, a list of texts, or a mapping that stands for a list of KEY=VALUE."""
    texts = [raw] if isinstance(raw, str) else raw
    if isinstance(raw, dict):
        listed = {key: value if isinstance(value, list | tuple) else [value] for key, value in raw.items()}
        texts = [f"{key}={value}" for key, values in listed.items() for value in values]
    if isinstance(texts, list | tuple) and all(isinstance(text, str) for text in texts):
        return tuple(dict.fromkeys(texts))
    raise InputError(f"{raw!r} is not text or a list of texts.")


def _as_scalar(raw: object, kind: type) -> Any:
    try:
        if kind is not str or isinstance(raw, bool | list | tuple | dict):
            is_number_as_text = kind in (int, float) and isinstance(raw, str)
            return msgspec.convert(_as_number(str(raw)) if is_number_as_text else raw, kind, strict=False)
        if text := str(raw):
            return text
    except (ValueError, OverflowError, msgspec.ValidationError):
        pass
    hint = " Write one, with no comma, as in 1250.5." if kind is float and "," in str(raw) else ""
    raise InputError(f"{raw!r} is not {_KIND_NAMES[kind]}.{hint}")


def _as_number(text: str) -> float:
    """Python reads more spellings than msgspec does, such as `.5` and `1_000`. A whole number stays exact."""
    try:
        return int(text)
    except ValueError:
        return float(text)


def between(low: float, high: float) -> Callable[[float], None]:
    def check(value: float) -> None:
        if not low <= value <= high:
            raise InputError(f"{value:,} is out of range. Use {low:,} to {high:,}.")

    return check
