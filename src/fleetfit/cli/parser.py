"""The command line, derived from the settings. Only a command loads them, so that `--help` is quick."""

import argparse
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NoReturn

from fleetfit.cli.commands import COMMANDS, Command
from fleetfit.errors import InputError, unknown_name

if TYPE_CHECKING:
    from fleetfit.cli.help_groups import Group
    from fleetfit.scenario.keys import Setting

_NOT_KEYWORDS = ("command", "source", "settings", "set", "json", "jobs")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. See `{self.prog} --help`.")

    def print_help(self, file: Any = None) -> None:
        """argparse would hide a failure to write."""
        print(self.format_help(), end="", file=file)


# Flags of a printed `vllm serve` that change no figure, and how many values each takes. They can be pasted back.
_NOT_SIMULATED = {
    **dict.fromkeys(("--port", "--nnodes", "--node-rank", "--master-addr", "--distributed-executor-backend"), 1),
    **dict.fromkeys(("--headless", "--trust-remote-code", "--no-disable-hybrid-kv-cache-manager"), 0),
}


class _Ignore(argparse.Action):
    def __call__(self, *_: object, **__: object) -> None:
        pass


class _Record(argparse.Action):
    """Keeps every setting in the order given, as (dotted key, text)."""

    def __call__(
        self,
        parser: argparse.ArgumentParser,
        namespace: argparse.Namespace,
        value: Any,
        flag: str | None = None,
    ) -> None:
        if self.dest == "set":
            from fleetfit.scenario.keys import find_setting

            key, equals, text = value.partition("=")
            if not equals:
                raise InputError(f"--set {value}: write it as KEY=VALUE, such as decode_server.max_num_seqs=64.")
            find_setting(key.strip())
            namespace.settings.append((key.strip(), text or None))
        else:
            namespace.settings.append((self.dest, not str(flag).startswith("--no-") if self.nargs == 0 else value))


class _Once(argparse.Action):
    """For a whole scenario, which a second one would silently replace."""

    def __call__(self, _: object, namespace: argparse.Namespace, value: Any, flag: str | None = None) -> None:
        if (earlier := getattr(namespace, self.dest, None)) not in (None, value):
            raise InputError(f"{flag} is given twice, as {earlier} and {value}. Keep one, and change it with flags.")
        setattr(namespace, self.dest, value)


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> None:
        from importlib.metadata import version

        from fleetfit.engine import COMPILED

        print(f"fleetfit {version('fleetfit')} ({'compiled' if COMPILED else 'interpreted'} engine)")
        parser.exit()


def parse(words: Sequence[str]) -> argparse.Namespace:
    """The namespace has `command`, `settings` in the order given, and the command's own options."""
    if words and words[0] == "help":
        words = [*words[1:2], "--help"]
    if words and words[0] in COMMANDS:
        parser = _command_parser(words[0])
        arguments, unknown = parser.parse_known_intermixed_args(
            _join_negatives(words[1:]), argparse.Namespace(command=words[0], settings=[])
        )
        if unknown and unknown[0].startswith("-"):
            raise unknown_name("flag", unknown[0].partition("=")[0], parser._option_string_actions)
        if unknown:
            raise InputError(f"unexpected {unknown[0]!r}. Quote values that have spaces.")
        if not COMMANDS[words[0]].reads_measurements:
            arguments.source = arguments.source or None
        return arguments
    if words and not words[0].startswith("-"):
        raise unknown_name("command", words[0], COMMANDS)
    parser = _Parser(
        prog="fleetfit",
        usage="fleetfit COMMAND [FILE] [flags]",
        description="Replay LLM traffic on a simulated GPU fleet, and find the cheapest one that is fast enough.\n\n"
        + "commands:\n"
        + "\n".join(f"  {name:<10}  {command.summary}" for name, command in COMMANDS.items()),
        epilog="Start with `fleetfit plan`. `fleetfit COMMAND --help` lists a command's flags.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action=_Version, nargs=0, help="show the version and the kind of engine")
    parser.parse_args(words)
    parser.print_help(sys.stderr)
    raise SystemExit(2)


def _join_negatives(words: Sequence[str]) -> list[str]:
    """argparse takes `-5ms` for a flag. Joined to its own flag, it gets an error about the value."""
    joined: list[str] = []
    for word in words:
        if word[:1] == "-" and word[1:2].isdigit() and joined and joined[-1].startswith("--") and "=" not in joined[-1]:
            joined[-1] += f"={word}"
        else:
            joined.append(word)
    return joined


def _command_parser(name: str) -> argparse.ArgumentParser:
    from fleetfit.cli.help_groups import common_group, other_groups
    from fleetfit.scenario.keys import NAMED_SETTINGS

    command = COMMANDS[name]
    files = "FILE" if command.reads_regions else "FILE ..." if command.reads_measurements else "TRACE ..."
    parser = _Parser(
        prog=f"fleetfit {name}",
        usage=f"fleetfit {name} [{files}] [flags]",
        description=f"{command.summary}. For example:\n\n  fleetfit {name} {command.example}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    if command.reads_measurements:
        group = parser.add_argument_group("source (flags fill what it leaves out)")
        group.add_argument("source", nargs="*", metavar="FILE", help="Benchmark results, per request or per load.")
    elif command.reads_regions:
        group = parser.add_argument_group("source (flags override it)")
        group.add_argument("source", nargs="?", metavar="FILE", help="A scenario with regions and offers, in TOML.")
    else:
        group = parser.add_argument_group("source (flags override it)")
        group.add_argument("source", nargs="*", metavar="TRACE", help=NAMED_SETTINGS["trace"].description)
    group.add_argument("--example", action=_Once, metavar="NAME", help="A bundled scenario.")
    if not command.reads_regions:
        group.add_argument(
            "-c",
            "--config",
            action=_Once,
            metavar="FILE",
            help="A scenario file in TOML, or a result that --json printed.",
        )
    group.add_argument("--set", action=_Record, metavar="KEY=VALUE", help="Any setting, by its dotted key.")
    _add_group(parser, common_group(command), command)
    group = parser.add_argument_group("question and output")
    for option in command.options:
        group.add_argument(*option.flags, **option.arguments)
    group.add_argument("--json", action="store_true", help="Print one JSON object.")
    use = "Default: all, once the work proves long." if command.spreads else "Only reading files uses several."
    group.add_argument("--jobs", type=_cores, metavar="N", help=f"The most cores to use. {use}")
    if command.spreads:
        group.add_argument("--cluster", metavar="ADDRESS", help="Run on this Dask scheduler, such as tcp://HOST:8786.")
    for each in other_groups(command):
        _add_group(parser, each, command)
    return parser


def _cores(text: str) -> int:
    if not (text.isascii() and text.isdigit() and 0 < len(text) < 5 and int(text) > 0):
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of cores. Use 1 to 9999")
    return int(text)


def _add_group(parser: argparse.ArgumentParser, settings: "Group", command: Command) -> None:
    group = parser.add_argument_group(settings.title)
    for setting in settings.settings:
        _add_setting(group, setting, listed=setting.name not in command.unlisted.split())


def _add_setting(group: argparse._ArgumentGroup, setting: "Setting", *, listed: bool) -> None:
    from fleetfit.scenario.keys import VLLM_NAMES

    text = setting.description
    if setting.choices:
        text += f" One of: {', '.join(setting.choices)}."
    if setting.default not in (None, ()) and setting.default is not False:
        text += f" Default: {setting.default}."
    options: dict[str, Any] = {
        "dest": setting.name,
        "action": _Record,
        "help": text.replace("%", "%%") if listed else argparse.SUPPRESS,
    }
    if setting.kind is bool:
        group.add_argument(setting.flag, "--no-" + setting.flag.removeprefix("--"), nargs=0, **options)
    else:
        group.add_argument(setting.flag, metavar=setting.metavar or "NAME", **options)
    for name, same in VLLM_NAMES.items():
        if same.key == setting.key:
            text = f"vLLM's name for {setting.flag}." if same == setting else same.description
            options |= {"dest": name, "help": text if listed else argparse.SUPPRESS}
            group.add_argument("--" + name.replace("_", "-"), metavar=same.metavar, **options)
    if setting.key == "server.engine":
        for flag, values in _NOT_SIMULATED.items():
            group.add_argument(flag, nargs=values, action=_Ignore, default=argparse.SUPPRESS, help=argparse.SUPPRESS)


def keyword_arguments(arguments: argparse.Namespace) -> dict[str, Any]:
    """For the command's function. A repeated flag replaces its earlier value, except for limits and in `compare`."""
    from fleetfit.scenario.keys import find_setting

    given: dict[str, list[Any]] = {}
    for name, value in arguments.settings:
        setting = find_setting(name)
        given.setdefault(setting.name or setting.key, []).append(value)
    keywords = {
        name: value for name, value in vars(arguments).items() if value is not None and name not in _NOT_KEYWORDS
    }
    for name, values in given.items():
        is_list = find_setting(name).kind is tuple or (arguments.command == "compare" and len(values) > 1)
        keywords[name] = values if is_list and None not in values else values[-1]
    return keywords
