"""The flags of one command. Most are derived from the settings, so a new setting needs no code here."""

import argparse
import re
from collections.abc import Sequence
from typing import Any

from fleetfit.cli.commands import COMMANDS, Command, Parser
from fleetfit.errors import InputError, unknown_name
from fleetfit.scenario.declaration import Setting
from fleetfit.scenario.keys import NAMED_SETTINGS, VLLM_NAMES, find_setting
from fleetfit.scenario.settings import FILE_SETTINGS, METRICS_SETTINGS, TABLE_SETTINGS

_SECTION_TITLES = {
    "slo": "more on the target",
    "workload": "traffic",
    "hardware": "model and GPU",
    "fleet": "pools and routing",
    "server": "server, under vLLM's names",
    "admission": "admission control",
    "scaling": "scaling and failures",
    "cost": "prices",
}
# In the help, these settings have a group of their own, after the rest of their section.
_TOPICS = {
    "traffic with no log": "preset daily_users requests_per_user peak_hour_share",
    "sessions and shared prefixes": (
        "turns think_time fan_out system_prompt_tokens system_prompts distinct_prompts warm_cache users "
        "prefix_source prefix_hit_rate"
    ),
    "timeouts and retries": "timeout retries retry_backoff",
    "schedulers and swapping": (
        "scheduler quantum mlfq_quanta mlfq_skip_join mlfq_boost "
        "preemption_mode swap_space swap_link swap_watermark swap_delay"
    ),
    "speculation and SGLang": "draft_tokens draft_acceptance draft_cost prefill_first reserved_output_tokens",
}
_TOPIC_OF = {name: title for title, names in _TOPICS.items() for name in names.split()}
# These flags of a printed `vllm serve` change no figure, but may be pasted back.
_IGNORED_OPTIONS = ("--port", "--nnodes", "--node-rank", "--master-addr", "--distributed-executor-backend")
_IGNORED_SWITCHES = ("--headless", "--trust-remote-code", "--no-disable-hybrid-kv-cache-manager")
# By what a command reads: the name of its files, how many it takes, and their help.
_SOURCES = {
    "trace": ("TRACE", "*", NAMED_SETTINGS["trace"].description),
    "measurements": ("FILE", "*", "Benchmark results, per request or per load."),
    "regions": ("FILE", "?", "A scenario with regions and offers, in TOML."),
}
# `--help` shows a command's common settings, its own options and these, but not the rare ones. `--help-all` shows all.
_ALWAYS_SHOWN = ("help", "source", "config", "json")
_RARE = ("--model-map", "--savings", "--timeline", "--perfetto", "--perfetto-window", "--overwrite", "--resume")
# These parsed arguments are not passed to the command's function as keywords.
_NOT_KEYWORDS = ("command", "source", "settings", "set", "json", "jobs", "ignored")


def parse(words: Sequence[str]) -> argparse.Namespace:
    """Parse a command's name and flags into `command`, `source`, `settings` and the command's own options."""
    name, *rest = words
    parser = command_parser(name)
    arguments = argparse.Namespace(command=name, settings=[])
    _, unknown = parser.parse_known_intermixed_args(rest, arguments)
    if unknown and unknown[0].startswith("-"):
        raise unknown_name("flag", unknown[0].partition("=")[0], parser._option_string_actions)
    if unknown:
        raise InputError(f"unexpected {unknown[0]!r}. Quote values that have spaces.")
    if COMMANDS[name].reads != "measurements":
        arguments.source = arguments.source or None
    return arguments


def keyword_arguments(arguments: argparse.Namespace) -> dict[str, Any]:
    """Return the keyword arguments for the command's public function.

    A repeated flag replaces its earlier value, unless its setting is a list or the command is `compare`.
    """
    given: dict[str, list[Any]] = {}
    for name, value in arguments.settings:
        setting = find_setting(name)
        given.setdefault(setting.name or setting.key, []).append(value)
    keywords = {key: value for key, value in vars(arguments).items() if value is not None and key not in _NOT_KEYWORDS}
    for name, values in given.items():
        is_list = find_setting(name).kind is tuple or (arguments.command == "compare" and len(set(values)) > 1)
        keywords[name] = values if is_list and None not in values else values[-1]
    return keywords


def command_parser(name: str) -> argparse.ArgumentParser:
    """Build the parser of one command. Its help lists the groups in the order in which they are added."""
    command = COMMANDS[name]
    files, how_many, files_help = _SOURCES[command.reads]
    parser = Parser(
        prog=f"fleetfit {name}",
        usage=f"fleetfit {name} [{files}{' ...' if how_many == '*' else ''}] [flags]",
        description=f"{command.summary}. For example:\n\n  fleetfit {name} {command.example}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
        add_help=False,
    )
    # argparse would take `-5ms` for a flag, where the error should be about the value.
    parser._negative_number_matcher = re.compile(r"-\d")
    role = "fill what it leaves out" if command.reads == "measurements" else "override it"
    group = parser.add_argument_group(f"source (flags {role})")
    group.add_argument("source", nargs=how_many, metavar=files, help=files_help)
    group.add_argument("--example", action=_Once, metavar="NAME", help="A bundled scenario.")
    if command.reads != "regions":
        text = "A scenario file in TOML, or a result that --json printed."
        group.add_argument("-c", "--config", action=_Once, metavar="FILE", help=text)
    group.add_argument("--set", action=_Record, metavar="KEY=VALUE", help="Any setting, by its dotted key.")
    _add_group(parser, "common flags", command.common.split(), command)
    group = parser.add_argument_group("question and output")
    for flags, keywords in command.options:
        group.add_argument(*flags, **keywords)
    group.add_argument("--json", action="store_true", help="Print one JSON object.")
    group.add_argument("-h", "--help", action=_Help, nargs=0, help="Show the common flags.")
    group.add_argument("--help-all", dest="help", action=_Help, nargs=0, help="Show every flag.")
    use = "Default: all, once the work proves long." if command.parallel else "Only reading files uses several."
    group.add_argument("--jobs", type=_cores, metavar="N", help=f"The most cores to use. {use}")
    if command.parallel:
        group.add_argument("--cluster", metavar="ADDRESS", help="Run on this Dask scheduler, such as tcp://HOST:8786.")
    for title, names in _other_groups(command).items():
        _add_group(parser, title, names, command)
    return parser


def _other_groups(command: Command) -> dict[str, list[str]]:
    """Return the names of the settings that are not among the command's common ones, by the title of their group."""
    rest = {name: setting for name, setting in NAMED_SETTINGS.items() if name not in command.common.split()}
    groups: dict[str, list[str]] = {}
    for section in command.sections or _SECTION_TITLES:
        groups[_SECTION_TITLES[section]] = []
        for name, setting in rest.items():
            if setting.key.startswith(f"{section}.") and name not in FILE_SETTINGS:
                groups.setdefault(_TOPIC_OF.get(name, _SECTION_TITLES[section]), []).append(name)
    # `validate` may be given a trace to send, but `calibrate` reads only measurements.
    file_settings = (*TABLE_SETTINGS, *METRICS_SETTINGS) if command is COMMANDS["calibrate"] else FILE_SETTINGS
    own = {flags[-1] for flags, _ in command.options}
    return groups | {"reading a file": [name for name in file_settings if name in rest and rest[name].flag not in own]}


def _add_group(parser: argparse.ArgumentParser, title: str, names: Sequence[str], command: Command) -> None:
    group = parser.add_argument_group(title)
    for name in names:
        _add_setting(group, NAMED_SETTINGS[name], listed=name not in command.unlisted.split())


def _add_setting(group: argparse._ArgumentGroup, setting: Setting, *, listed: bool) -> None:
    text = setting.description
    if setting.choices:
        text += f" One of: {', '.join(setting.choices)}."
    if setting.default not in (None, ()) and setting.default is not False:
        text += f" Default: {setting.default}."
    text = text.replace("%", "%%") if listed else argparse.SUPPRESS
    if setting.kind is bool:
        group.add_argument(setting.flag, setting.off_flag, action=_Record, nargs=0, help=text)
    else:
        group.add_argument(setting.flag, action=_Record, metavar=setting.metavar or "NAME", help=text)
    for name, same in VLLM_NAMES.items():
        if same.key == setting.key:
            text = f"vLLM's name for {setting.flag}." if same == setting else same.description
            flag = "--" + name.replace("_", "-")
            group.add_argument(flag, action=_Record, metavar=same.metavar, help=text if listed else argparse.SUPPRESS)
    if setting.key == "server.engine":
        for flag in _IGNORED_OPTIONS:
            group.add_argument(flag, dest="ignored", nargs=1, help=argparse.SUPPRESS)
        group.add_argument(*_IGNORED_SWITCHES, dest="ignored", action="store_true", help=argparse.SUPPRESS)


def _cores(text: str) -> int:
    if not (text.isascii() and text.isdigit() and 0 < len(text) < 5 and int(text) > 0):
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of cores. Use 1 to 9999")
    return int(text)


class _Help(argparse.Action):
    """Prints the help. Unless it is for `--help-all`, the flags that few questions need are left out."""

    def __call__(self, parser: Any, namespace: argparse.Namespace, _: object, flag: str | None = None) -> None:
        command = COMMANDS[namespace.command]
        shown = {*_ALWAYS_SHOWN, *command.common.split()}
        own = {flags[-1] for flags, _ in command.options}.difference(_RARE)
        if flag != "--help-all":
            for action in parser._actions:
                if action.dest not in shown and own.isdisjoint(action.option_strings):
                    action.help = argparse.SUPPRESS
        parser.print_help()
        parser.exit()


class _Record(argparse.Action):
    """Appends a setting's name and value to `settings`, which so keeps the order in which they were given."""

    def __call__(self, _: object, namespace: argparse.Namespace, value: Any, flag: str | None = None) -> None:
        if self.dest == "set":
            key, equals, text = value.partition("=")
            if not equals:
                raise InputError(f"--set {value}: write it as KEY=VALUE, such as decode_server.max_num_seqs=64.")
            find_setting(key.strip())
            namespace.settings.append((key.strip(), text or None))
        else:
            namespace.settings.append((self.dest, not str(flag).startswith("--no-") if self.nargs == 0 else value))


class _Once(argparse.Action):
    """Refuses a second scenario, which would silently replace the first."""

    def __call__(self, _: object, namespace: argparse.Namespace, value: Any, flag: str | None = None) -> None:
        if (earlier := getattr(namespace, self.dest, None)) not in (None, value):
            raise InputError(f"{flag} is given twice, as {earlier} and {value}. Keep one, and change it with flags.")
        setattr(namespace, self.dest, value)
