"""Lists the interface that the manual shows, and records additions to it in format_1/interface.txt.

A name that the manual does not show is not recorded, and may change freely.
"""

import argparse
import inspect
import json
import re
from contextlib import chdir
from pathlib import Path
from types import NoneType, UnionType
from typing import Literal, Union, get_args, get_origin, get_type_hints

from paths import ROOT

import fleetfit
from fleetfit.cli.commands import COMMANDS
from fleetfit.cli.parser import command_parser
from fleetfit.scenario.keys import CLASS_PREFIX, CLASS_SETTINGS, SETTINGS
from fleetfit.scenario.loading import example_names
from fleetfit.scenario.parsing import ROUTERS, SCHEDULERS
from fleetfit.scenario.prices import Prices

FIXTURES = ROOT / "tests" / "format_1"
RECORD = FIXTURES / "interface.txt"
PUBLIC = {name: getattr(fleetfit, name) for name in fleetfit.__all__}
USER_PAGES = [page for page in (ROOT / "docs").glob("*.md") if page.stem not in ("contributing", "architecture")]
MANUAL = "".join(page.read_text("utf-8") for page in [ROOT / "README.md", *USER_PAGES])
# A profile must go on opening, but these may change with the cost model.
COST_MODEL = ("profile.constants", "profile.gpu_figures", "profile.model_shape")


def parameters(name, function):
    listed = [each for each in inspect.signature(function).parameters.values() if each.name != "self"]
    required = [each.name for each in listed if each.default is each.empty and "VAR" not in each.kind.name]
    yield f"python {name}()", f"requires {' '.join(required) or 'nothing'}"
    for position, each in enumerate(listed):
        subject = f"python {name}({each.name})"
        yield subject, each.kind.description + (f" {position}" if each.kind < each.VAR_POSITIONAL else "")
        if each.default is not each.empty and not callable(each.default):
            yield subject, f"default {each.default!r}"


def field_names(kind):
    return [name for name in getattr(kind, "__struct_fields__", getattr(kind, "_fields", ())) if name[0] != "_"]


def fields(path, kind):
    hints = get_type_hints(kind)
    for name in field_names(kind):
        if not f"{path}.{name}".endswith(COST_MODEL):
            yield from shape(f"{path}.{name}", hints[name])


def shape(path, hint):
    """The names of private classes are left out, as they may change."""
    options = get_args(hint) if get_origin(hint) in (Union, UnionType) else (hint,)
    yield path, " or ".join(sorted({kind_name(option) for option in options}))
    for option in options:
        origin, arguments = get_origin(option), get_args(option)
        if origin is Literal:
            yield from ((path, repr(value)) for value in arguments)
        elif origin is dict:
            yield from shape(f"{path}.*", arguments[1])
        elif origin in (tuple, list):
            for item in set(arguments) - {...}:
                yield from shape(f"{path}[]", item)
        elif field_names(option) and option not in PUBLIC.values():
            yield from fields(path, option)


def kind_name(hint):
    if hint in PUBLIC.values():
        return hint.__name__
    kind = type(get_args(hint)[0]) if get_origin(hint) is Literal else get_origin(hint) or hint
    return "object" if field_names(kind) else {NoneType: "null", tuple: "list", dict: "map"}.get(kind, kind.__name__)


def python_and_json():
    for name, value in PUBLIC.items():
        if not inspect.isclass(value):
            yield from parameters(name, value)
            continue
        yield f"python {name}", "class"
        if value is not fleetfit.Scenario:
            yield from fields(f"field {name}", value)
        for method, function in inspect.getmembers(value, inspect.isfunction):
            if re.search(rf"[.`]{method}\(", MANUAL):
                yield from parameters(f"{name}.{method}", function)


def command_line():
    for command in COMMANDS:
        for flag, action in command_parser(command)._option_string_actions.items():
            yield f"flag {flag}{'' if action.nargs == 0 else ' VALUE'}", command
    for subject, names in {"examples": example_names(), "schedulers": SCHEDULERS, "routers": ROUTERS}.items():
        yield from ((subject, name) for name in names)


def files():
    for key, setting in (SETTINGS | {f"{CLASS_PREFIX}*.{key}": each for key, each in CLASS_SETTINGS.items()}).items():
        facts = [setting.kind.__name__, f"default {setting.default!r}", *map(repr, setting.choices)]
        yield from ((f"setting {key}", fact) for fact in facts + [f"keyword {setting.name}"] * bool(setting.name))
    yield from fields("file prices", Prices)


def existing():
    """Pairs of a subject and one fact about it. The fields of a result are also its JSON keys."""
    return {*python_and_json(), *command_line(), *files()}


def documented(pairs):
    """Keep the pairs whose subject the manual shows as code, name by name. A flag also shows its Python keyword."""
    code = " ".join(re.findall(r"(?s:```.*?```)|`[^`]+`|^    .*", MANUAL, re.MULTILINE))
    flags = set(re.findall(r"(?<![\w-])--?(?:\[no-\]|no-)?([a-z][\w-]*)", MANUAL))
    shown = {*PUBLIC, *flags, *re.findall(r"\w+", code), *(flag.replace("-", "_") for flag in flags)}

    def names(subject):
        return set(re.findall(r"\w[\w-]*", subject.replace("--no-", "--").removesuffix(" VALUE"))[1:])

    return {(subject, fact) for subject, fact in pairs if names(subject) <= shown}


def recorded():
    lines = (line.split(": ", 1) for line in RECORD.read_text("utf-8").splitlines())
    return {(subject, fact) for subject, facts in lines for fact in facts.split("; ")}


def as_text(pairs):
    facts = {}
    for subject, fact in sorted(pairs):
        facts.setdefault(subject, []).append(fact)
    return "".join(f"{subject}: {'; '.join(listed)}\n" for subject, listed in facts.items())


def write_outputs():
    with chdir(FIXTURES):
        fleetfit.calibrate("measurements.csv", model="llama-3.1-8b", gpu="h100", tp=1, output="profile.json")
        for command in ("replay", "plan"):
            result = PUBLIC[command](config="scenario.toml").to_dict()
            Path(f"{command}.json").write_text(json.dumps(result, indent=1) + "\n", "utf-8")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--afresh", action="store_true", help="Only for an unreleased format: rewrite every record.")
    if afresh := parser.parse_args().afresh:
        write_outputs()
    elif lost := recorded() - existing():
        raise SystemExit(f"These are released, and must come back:\n{as_text(lost)}")
    RECORD.write_text(as_text(documented(existing()) | (set() if afresh else recorded())), "utf-8")
