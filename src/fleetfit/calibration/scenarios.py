"""The scenario that a measurement describes, with the user's settings filling its gaps."""

from functools import lru_cache
from typing import Any

from fleetfit.calibration.deployment_columns import apply_columns
from fleetfit.calibration.formats.measured import LoadPoint, Measured, RequestRun
from fleetfit.errors import InputError
from fleetfit.hardware import Model, Profile, engine_for_version, load_gpu, load_model
from fleetfit.hardware.model_loader import is_hub_id
from fleetfit.scenario.catalogue import find_setting, flatten, unflatten
from fleetfit.scenario.layers import Given, is_split, merge
from fleetfit.scenario.settings import Scenario
from fleetfit.simulation.resolving.profile_use import local_model
from fleetfit.units import format_count

# Long enough for a percentile, where a summary gives a rate and no end.
_DEFAULT_COUNT = 1_000
_LOAD_KEYS = ("workload.rate", "workload.concurrency")
_KEPT_FOR_A_RUN = ("workload.concurrency", "workload.warmup")


def scenario_of(measured: Measured, given: Scenario, profile: Profile | None = None) -> tuple[Scenario, list[str]]:
    """With notes on what was assumed. A model or GPU that we cannot find is left open."""
    flags = {key: value for key, value in flatten(given).items() if key != "workload.trace"}
    stated, notes = _usable_hardware(dict(measured.settings), flags)
    stated |= _engine(measured, flags, profile)
    notes += [
        f"{find_setting(key).flag} {flags[key]} is not used where a file states its own."
        for key, value in stated.items()
        if flags.get(key, value) != value and not key.startswith("workload.") and not _same_model(key, flags, value)
    ]
    if not isinstance(measured, LoadPoint):
        flags = {
            key: value for key, value in flags.items() if not key.startswith("workload.") or key in _KEPT_FOR_A_RUN
        }
        stated["workload.trace"] = measured.origin
        notes += _complete_fleet(measured, stated, flags)
        stated |= {key: flags[key] for key in _KEPT_FOR_A_RUN if key in flags}
    elif any(key in stated for key in _LOAD_KEYS):
        flags = {key: value for key, value in flags.items() if key not in _LOAD_KEYS}
    layers = ({key: Given(value, key) for key, value in layer.items()} for layer in (flags, stated))
    values = merge(layers)
    if isinstance(measured, LoadPoint):
        notes += _complete_workload(values)
    apply_columns(measured, values, _model(values.get("hardware.model")))
    return unflatten(values), notes


def _usable_hardware(stated: dict[str, Any], flags: dict[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """A file often has the name that a model was served under, which says nothing of its shape."""
    notes = []
    for key, load in (("hardware.model", _stated_model), ("hardware.gpu", _gpu_name)):
        if key in stated and stated[key] != flags.get(key) and load(stated[key]) is None:
            name, flag = stated.pop(key), find_setting(key).flag
            remedy = f"{flag} is used" if key in flags else f"give {flag} if you know it"
            if key == "hardware.model" and key not in flags and is_hub_id(name):
                remedy = f"give {flag} {name} to fetch it from Hugging Face"
            notes.append(f"The file's {flag.removeprefix('--')} {name!r} is not in the catalogue or on disk: {remedy}.")
    return stated, notes


def _engine(measured: Measured, flags: dict[str, Any], profile: Profile | None) -> dict[str, Any]:
    engine, version = measured.tags.get("engine", ""), measured.tags.get("version")
    if (engine or flags.get("server.engine", "")).strip().lower() == "sglang":
        # A profile's step costs hold under the scheduler that they were fitted with.
        is_settled = profile is not None or (not version and "server.engine" in flags)
        return {} if is_settled else {"server.engine": "sglang"}
    # Only a table says that a blank version is an old one. Other files just do not record it.
    is_silent = not version and ("server.engine" in flags or not engine or not isinstance(measured, LoadPoint))
    try:
        return {} if is_silent else {"server.engine": engine_for_version(engine, version)}
    except InputError:
        return {}


def _complete_fleet(run: RequestRun, stated: dict[str, Any], flags: dict[str, Any]) -> list[str]:
    """Several replicas would otherwise be fitted as one fast one. Flags come first: the column hides a split."""
    if run.replicas is None or any(is_split(key, value) for key, value in flags.items()):
        return []
    named = f"The replica column names {format_count(run.replicas, 'replica')}"
    if given := flags.get("fleet.replicas"):
        return [] if given == run.replicas else [f"{named}, but --replicas {given} is used."]
    if run.replicas == 1:
        return []
    stated["fleet.replicas"] = run.replicas
    return [f"{named}, so that many are simulated. For a split fleet, give --prefill and --decode."]


def _complete_workload(values: dict[str, Any]) -> list[str]:
    for key in ("workload.prompt_tokens", "workload.output_tokens"):
        if key not in values and not any(name.startswith("workload.classes.") for name in values):
            setting = find_setting(key)
            raise InputError(f"{setting.name} is not stated. Add that column, or give {setting.flag}.")
    if not any(key in values for key in _LOAD_KEYS):
        # A count alone would be simulated as one burst.
        raise InputError("the load is not stated. Give --concurrency or --rate, or add that column to a table.")
    notes = []
    if "workload.rate" in values and "workload.arrival" not in values:
        notes.append("Arrivals are taken to be Poisson (--arrival).")
    if "workload.count" in values or "workload.duration" in values:
        return notes
    values["workload.count"] = max(_DEFAULT_COUNT, 10 * values.get("workload.concurrency", 0))
    return [*notes, f"With no count or duration, a load is taken to last {_DEFAULT_COUNT:,} requests or more."]


def _same_model(key: str, flags: dict[str, Any], stated: Any) -> bool:
    models = (_model(flags[key]), _model(stated)) if key == "hardware.model" else (None, None)
    return models[0] is not None and models[1] is not None and models[0].parameters == models[1].parameters


_stated_model = lru_cache(maxsize=64)(local_model)


@lru_cache(maxsize=64)
def _model(name: str | None) -> Model | None:
    try:
        return None if name is None else load_model(name)
    except InputError:
        return None


def _gpu_name(name: str) -> str | None:
    try:
        return load_gpu(name).name
    except InputError:
        return None
