"""The table of commands, with the flags that each has besides the settings, and `fleetfit --help`, which lists them."""

import argparse
import sys
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, NoReturn

from fleetfit.errors import InputError, unknown_name

# The flags and the keywords of one call of argparse's `add_argument`.
_Option = tuple[list[str], dict[str, Any]]


def _option(flags: str, metavar: str, text: str, **more: Any) -> _Option:
    return flags.split(), {"metavar": metavar, "help": text, **more}


def _switch(flag: str, text: str, *, has_no: bool = False) -> _Option:
    return [flag], {"help": text, "action": argparse.BooleanOptionalAction if has_no else "store_true"}


def _live_options(url_text: str, seconds: int, requests: int) -> list[_Option]:
    return [
        _option("--url", "URL", f"{url_text} Key: ${API_KEY_VARIABLE}."),
        _option("--served-model", "ID", "The model to ask --url for. Default: the one that it lists."),
        _option("--budget-seconds", "S", f"The most time to spend on --url. Default: {seconds}.", type=float),
        _option("--budget-requests", "N", f"The most requests to send it. Default: {requests}.", type=int),
    ]


class Command(NamedTuple):
    summary: str
    example: str
    options: Sequence[_Option] = ()
    # The sections of the settings that it takes as flags. None means all of them.
    sections: tuple[str, ...] | None = None
    # What its files hold: one trace, measurements of real servers, or a scenario with regions.
    reads: Literal["trace", "measurements", "regions"] = "trace"
    # Whether its simulations can run side by side, on several cores or a cluster.
    parallel: bool = False
    # The settings that `--help` shows, and those that even `--help-all` leaves out, as they do nothing for it.
    common: str = ""
    unlisted: str = "trace"


API_KEY_VARIABLE = "FLEETFIT_API_KEY"

_CSV = _option("--csv", "FILE", "Write one CSV row per point.")
_HTML = _option("--html", "FILE", "Write a page that shows why. It opens with no server and no network.")
_TIMELINE = _option("--timeline", "FILE", "Write queues, memory and latency over time, as JSON.")
_FILTER = _option("--filter", "COLUMN=VALUE", "Select rows of a table. Repeatable.", action="append")
_ONE_FLEET = (
    _option("--requests", "FILE", "Write one CSV row per request."),
    _HTML,
    _TIMELINE,
    _option("--perfetto", "FILE", "Write the phases of some requests, as a trace for Perfetto."),
    _option(
        "--perfetto-window",
        "FROM..TO",
        "The arrivals to trace, such as 10m..11m. Default: 1,000 requests around the slowest first token.",
    ),
    _option("--deploy", "DIR", "Write the fleet's manifests for Kubernetes, llm-d, Dynamo and Compose."),
    _switch("--overwrite", "Let --deploy replace the manifests that are there."),
)
_MEASURED_SECTIONS = ("hardware", "server", "fleet", "workload")
_QUESTION = "model gpu tp slo rate prompt_tokens output_tokens load_scale profile"
_ONE_FLEET_QUESTION = f"{_QUESTION} replicas prefill decode"
_ONLY_FOR_PLANS = "trace by sample_above max_gpus gpus api_prompt_price api_output_price"
_CHANGES_SIZE = (
    "schedule prefill_schedule autoscale prefill_autoscale autoscale_period cooldown min_replicas max_replicas "
    "fail replace_failed"
)
_NOT_FOR_REGIONS = (
    "gpus daily_users requests_per_user peak_hour_share "
    "rate hourly_rates users concurrency one_off time_scale gpu_price spare sample_above replicas layout "
    "prefill decode prefill_tp decode_tp prefill_dp decode_dp prefill_pp decode_pp prefill_expert_parallel "
    "decode_expert_parallel prefill_gpu decode_gpu decode_router kv_transfer"
)

COMMANDS = {
    "plan": Command(
        "Find the cheapest fleet that meets the SLO",
        "trace.csv --model llama-3.1-70b --gpu h100 --slo 'ttft.p99<=2s' --slo 'tpot.p99<=60ms'",
        (
            _switch("--per-model", "Plan each model of the log, and add up the bill."),
            _option(
                "--model-map",
                "NAME=MODEL",
                "The open model that serves a name of the log, as in 'gpt-4o*=llama-3.1-70b'. Repeatable.",
                action="append",
            ),
            _switch(
                "--savings",
                "Try what would make it cheaper. Default: on, but a very long trace replays only the likeliest.",
                has_no=True,
            ),
            *_ONE_FLEET,
        ),
        parallel=True,
        common=f"{_QUESTION} gpus gpu_price prices by",
        unlisted=f"trace {_CHANGES_SIZE}",
    ),
    "replay": Command(
        "Show what one fleet does with the traffic",
        "trace.csv --model llama-3.1-8b --gpu h100 --replicas 4",
        _ONE_FLEET,
        common=_ONE_FLEET_QUESTION,
        unlisted=_ONLY_FOR_PLANS,
    ),
    "sweep": Command(
        "Show how a replay or a plan changes with one or two settings",
        "--example split-sizing --prefill 6 --decode 1 --vary rate=20:140:10",
        (
            _option(
                "--vary",
                "KEY=VALUES",
                "A setting and its values, once or twice: rate=20:120:10, prefill=1..6, ttft.p99=500ms,1s.",
                action="append",
                default=[],
            ),
            _switch("--plan", "Find the cheapest fleet at each point."),
            _switch(
                "--resume",
                "Keep the finished points of a long sweep, and go on from them if it was cut short. Default: on.",
                has_no=True,
            ),
            _CSV,
            _HTML,
        ),
        parallel=True,
        common=_ONE_FLEET_QUESTION,
    ),
    "compare": Command(
        "Put the values of one setting side by side, on the same requests",
        "--example mlfq-overload --scheduler fcfs,mlfq --seeds 5 --ticks",
        (_switch("--ticks", "Show times in steps, where a step is constant."), _CSV, _HTML, _TIMELINE),
        parallel=True,
        common=f"scheduler router seeds {_ONE_FLEET_QUESTION}",
        unlisted=_ONLY_FOR_PLANS,
    ),
    "regions": Command(
        "Find the cheapest placement across regions",
        "--example three-regions",
        (
            _switch(
                "--survive-region-loss",
                "Hold the SLO with the GPUs of any one region gone. Default: as the file says.",
                has_no=True,
            ),
            _HTML,
        ),
        sections=("slo", "workload", "hardware", "fleet", "server", "admission"),
        reads="regions",
        parallel=True,
        common="model gpu slo load_scale profile",
        unlisted=_NOT_FOR_REGIONS,
    ),
    "generate": Command(
        "Write a synthetic trace",
        "--rate 20 --duration 10m --prompt-tokens 100..2000 -o trace.csv",
        (_option("-o --output", "FILE", "The trace to write.", required=True),),
        ("workload",),
        common="rate count duration prompt_tokens output_tokens seed",
    ),
    "inspect": Command(
        "Describe a trace", "trace.csv", (), ("workload",), common="column filter skip_bad_rows busiest"
    ),
    "calibrate": Command(
        "Fit step costs to measurements of a real server",
        "bench-*.json --model llama-3.1-70b --gpu h100 --tp 4 -o h100.json",
        (
            _option("-o --output", "PROFILE", "The profile to write."),
            _FILTER,
            *_live_options("Put load on this OpenAI-compatible server, and measure it.", 300, 2000),
            _option("--requests", "FILE", "Where to keep its raw rows. Default: beside the profile."),
        ),
        _MEASURED_SECTIONS,
        reads="measurements",
        common="model gpu tp engine",
    ),
    "validate": Command(
        "Score predictions against measurements of a real server",
        "bench.json --profile h100.json",
        (
            _option("--by", "TIME", "Score each window of this length, and exit 1 if any left its range."),
            *_live_options("Send FILE, a trace, to this OpenAI-compatible server, and judge it.", 900, 100_000),
            _option("--requests", "FILE", "Write one CSV row per request that --url measured."),
            _FILTER,
            _HTML,
        ),
        (*_MEASURED_SECTIONS, "slo"),
        reads="measurements",
        parallel=True,
        common="profile model gpu tp engine replicas slo",
        unlisted="trace spare min_headroom",
    ),
}


def exit_without_command(words: Sequence[str]) -> NoReturn:
    """Handle words that name no command: print the help or the version, or raise an error."""
    if words and not words[0].startswith("-"):
        raise unknown_name("command", words[0], COMMANDS)
    parser = Parser(
        prog="fleetfit",
        usage="fleetfit COMMAND [FILE] [flags]",
        description="Replay LLM traffic on a simulated GPU fleet, and find the cheapest one that is fast enough.\n\n"
        + "commands:\n"
        + "\n".join(f"  {name:<10}  {command.summary}" for name, command in COMMANDS.items()),
        epilog="Start with `fleetfit plan`. `fleetfit COMMAND --help` shows a command's common flags.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="store_true", help="show the version and the kind of engine")
    if not parser.parse_known_args(words)[0].version:
        parser.parse_args(words)  # This refuses any other word.
        parser.print_help(sys.stderr)
        raise SystemExit(2)
    from importlib.metadata import version

    from fleetfit.engine import COMPILED

    print(f"fleetfit {version('fleetfit')} ({'compiled' if COMPILED else 'interpreted'} engine)")
    raise SystemExit(0)


class Parser(argparse.ArgumentParser):
    """A parser whose errors are `InputError`s."""

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. See `{self.prog} --help`.")

    def print_help(self, file: Any = None) -> None:
        """Print directly, because argparse would hide a failure to write."""
        print(self.format_help(), end="", file=file)
