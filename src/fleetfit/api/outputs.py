"""The files that a command is asked to write."""

from collections.abc import Mapping
from os import fspath
from os.path import realpath
from typing import TYPE_CHECKING, Any

from fleetfit.errors import InputError
from fleetfit.execution.versions import named_in
from fleetfit.files import FilePath, check_output_path
from fleetfit.planning.sweeps.points import value_text
from fleetfit.scenario.settings import Scenario
from fleetfit.scenario.variations import Variation

if TYPE_CHECKING:
    from fleetfit.report.html.outputs import Outputs

_OTHER_FORMATS = (".parquet", ".xlsx", ".json", ".jsonl", ".gz", ".zst")


def check_outputs(scenario: Scenario, config: FilePath | None, *inputs: str, **outputs: FilePath | None) -> None:
    """Before any work is done. `outputs` are by the names of their flags."""
    read = [
        *inputs,
        scenario.workload.trace,
        *(named.name for named in named_in(scenario)),
        None if config is None else fspath(config),
    ]
    flags: dict[str, str] = {}
    for flag, path in outputs.items():
        if path is not None:
            check_output_path(fspath(path), read)
            if flag in ("requests", "csv"):
                check_csv_name(flag, path)
            if (earlier := flags.setdefault(realpath(path), flag)) != flag:
                raise InputError(f"--{earlier} and --{flag} are both {fspath(path)}. Give them different names.")


def check_csv_name(flag: str, path: FilePath) -> None:
    if fspath(path).lower().endswith(_OTHER_FORMATS):
        raise InputError(f"cannot write {fspath(path)}: --{flag} writes plain CSV. End its name in .csv.")


def recorded_outputs(
    command: str,
    source: object,
    options: dict[str, Any],
    settings: Mapping[str, object],
    html: FilePath | None,
    timeline: FilePath | None = None,
    perfetto: FilePath | None = None,
    perfetto_window: str | None = None,
) -> "Outputs | None":
    """None if there are none, which spares importing the report."""
    if perfetto_window is not None and perfetto is None:
        raise InputError("--perfetto-window chooses the requests of a trace. Give --perfetto FILE too.")
    if html is None and timeline is None and perfetto is None:
        return None
    from fleetfit.report.html.outputs import Outputs
    from fleetfit.report.html.reproduce import command_line
    from fleetfit.simulation.recording import parse_window

    return Outputs(
        command=command_line(command, source, options, settings),
        html=html,
        timeline=timeline,
        perfetto=perfetto,
        perfetto_window=None if perfetto_window is None else parse_window(perfetto_window),
    )


def vary_text(variation: Variation) -> str:
    texts = [value_text(value) for value in variation.values]
    # A semicolon anywhere makes it the separator, so a lone value with commas ends in one.
    listed = ";".join(texts) + ";" * (len(texts) == 1) if any("," in text for text in texts) else ",".join(texts)
    return f"{variation.key}={listed}"
