"""A setting and the values that `sweep` or `compare` gives it."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from decimal import Decimal
from itertools import islice
from typing import Any, NamedTuple

from fleetfit.errors import MAX_POINTS, InputError, explaining
from fleetfit.scenario.declaration import Setting
from fleetfit.scenario.keys import TRACE_KEY, as_text, changed, find_setting
from fleetfit.scenario.parsing import METRICS, SESSION, parse_limit
from fleetfit.scenario.settings import Scenario

_NUMBER = r"(\d{1,15}(?:\.\d{1,15})?|\.\d{1,15})"
_RANGE = re.compile(rf"{_NUMBER}([a-zA-Z/]*):{_NUMBER}\2:{_NUMBER}\2", re.ASCII)
_WHOLE_RANGE = re.compile(r"(\d{1,15})(?:\.\.|:)(\d{1,15})", re.ASCII)
_LIMIT_NAME = re.compile(rf"(.+:)?({'|'.join((*METRICS, SESSION))})\.[\w.]+")

# A loader returns the user's scenario, with these settings added to their flags.
Loader = Callable[[dict[str, Any]], Scenario]


class Variation(NamedTuple):
    """`key` is as the user wrote it: a flag's name, a dotted key, or the name of a limit such as `ttft.p99`."""

    key: str
    values: tuple[Any, ...]

    @property
    def setting(self) -> Setting:
        return _setting_of(self.key)

    @property
    def text(self) -> str:
        """As `--vary` takes it. A semicolon anywhere makes that the separator, so a lone value may end in one."""
        texts = list(map(as_text, self.values))
        listed = ";".join(texts) + ";" * (len(texts) == 1) if any("," in text for text in texts) else ",".join(texts)
        return f"{self.key}={listed}"


def varied_scenario(load: Loader, variations: Sequence[Variation], values: Sequence[Any]) -> Scenario:
    """Returns the scenario with one value of each variation.

    Each value is loaded as one more flag, so it meets the same checks. A limit replaces the one of the same name.
    """
    chosen = list(zip(variations, values, strict=True))
    scenario = load({variation.key: value for variation, value in chosen if not _is_limits(variation.setting)})
    if any(variation.setting.key == TRACE_KEY and value != scenario.workload.trace for variation, value in chosen):
        raise InputError("the trace is varied, and also named as the argument. List every file among its values.")
    texts = [_limit_text(variation.key, value) for variation, value in chosen if _is_limits(variation.setting)]
    names = {parse_limit(text).name for text in texts}
    kept = [text for text in scenario.slo.limits if parse_limit(text).name not in names]
    return changed(scenario, {"slo.limits": (*kept, *texts)})


def read_variation(key: str, values: object) -> Variation:
    """Checks the values of one setting, given as text (`20:120:10`, `0,0.1,0.3`) or as a collection."""
    with explaining(f"{key}:"):
        setting = _setting_of(key)
        if not isinstance(values, Iterable):
            raise InputError(f"{values!r} is not a list of values.")
        raw = list(islice(_split(values, setting) if isinstance(values, str) else values, MAX_POINTS + 1))
        if len(raw) > MAX_POINTS:
            raise InputError(f"there are over {MAX_POINTS:,} values, the limit. Use fewer.")
        if _is_limits(setting):
            read = [str(value) for value in raw if parse_limit(_limit_text(key, value))]
        elif setting.kind is tuple:
            read = [value for value in raw if setting.read([value])]
        else:
            read = [setting.read(value) for value in raw]
    if not read:
        raise InputError(f"{key} has no values. Write them as 20:120:10 or 0,0.1,0.3.")
    return Variation(key, tuple(dict.fromkeys(read)))


def read_vary(vary: Mapping[str, object] | Iterable[str] | str) -> list[Variation]:
    """Reads the one or two variations of a sweep from `KEY=VALUES` texts or a mapping."""
    if isinstance(vary, Mapping):
        pairs = list(vary.items())
    else:
        parts = [text.partition("=") for text in ([vary] if isinstance(vary, str) else vary)]
        pairs = [(key.strip(), values) for key, _, values in parts]
    if not 1 <= len(pairs) <= 2:
        raise InputError("a sweep varies one or two settings. Give --vary KEY=VALUES, such as rate=20:120:10.")
    with explaining("--vary"):
        variations = [read_variation(*pair) for pair in pairs]
    first, last = variations[0], variations[-1]
    if len(variations) == 2 and (
        first.key == last.key or (first.setting == last.setting and not _is_limits(first.setting))
    ):
        raise InputError(f"--vary names {first.key} twice. List all its values once.")
    if len(variations) == 2 and len(first.values) * len(last.values) > MAX_POINTS:
        raise InputError(f"--vary makes over {MAX_POINTS:,} points. Use fewer values.")
    return variations


def pick_compared(settings: Mapping[str, object]) -> tuple[Variation, dict[str, object]]:
    """Finds the one setting that has several values. Returns its variation, and the other settings."""
    lists = {key: values for key, value in settings.items() if len(values := _alternatives(key, value)) > 1}
    if len(lists) != 1:
        found = f"{' and '.join(lists)} each have several" if lists else "none has"
        raise InputError(f"compare needs one setting with several values, and {found}. Try --scheduler fcfs,mlfq.")
    ((key, values),) = lists.items()
    return read_variation(key, values), {other: value for other, value in settings.items() if other != key}


def _alternatives(key: str, value: object) -> list[object]:
    """Returns the values that `compare` was given for a setting, as a list or between commas."""
    setting = find_setting(key)
    values = list(value) if isinstance(value, list | tuple) and setting.kind is not tuple else [value]
    if setting.kind is tuple or setting.has_commas:
        return values
    return [part for item in values for part in (map(str.strip, item.split(",")) if isinstance(item, str) else [item])]


def _is_limits(setting: Setting) -> bool:
    return setting.key == "slo.limits"


def _setting_of(key: str) -> Setting:
    return find_setting("slo" if _LIMIT_NAME.fullmatch(key) else key)


def _limit_text(key: str, value: object) -> str:
    return f"{key}<={value}" if _LIMIT_NAME.fullmatch(key) else str(value)


def _split(text: str, setting: Setting) -> Iterable[str]:
    """Semicolons, where there are any, separate values that have commas of their own."""
    if ";" in text:
        return [part.strip() for part in text.split(";") if part.strip()]
    if setting.has_commas and "," in text and ("=" in text or re.search(r"\d:[\d.]+,", text)):
        raise InputError(f"{text!r} could be one value or several. Separate values with ';', in quotes.")
    return (value for part in text.split(",") if part.strip() for value in _expand(part.strip(), setting))


def _expand(part: str, setting: Setting) -> list[str]:
    """Returns each value of a range such as `20:120:10` or `1..4`. Anything else is one value."""
    if match := _RANGE.fullmatch(part):
        start, stop, step, unit = Decimal(match[1]), Decimal(match[3]), Decimal(match[4]), match[2]
    elif setting.kind is int and (match := _WHOLE_RANGE.fullmatch(part)):
        start, stop, step, unit = Decimal(match[1]), Decimal(match[2]), Decimal(1), ""
    elif setting.kind in (int, float) and (":" in part or ".." in part):
        raise InputError(f"{part!r} is not a range. Write FIRST:LAST:STEP, such as 20:120:10.")
    else:
        return [part]
    if step == 0 or stop < start:
        raise InputError(f"{part!r} never reaches its end. Write FIRST:LAST:STEP, rising by a step above 0.")
    if (stop - start) / step >= MAX_POINTS:
        raise InputError(f"{part!r} makes over {MAX_POINTS:,} points. Use a larger step.")
    return [f"{start + index * step:f}{unit}" for index in range(int((stop - start) / step) + 1)]
