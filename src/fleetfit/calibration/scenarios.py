"""The scenario that a measurement describes, with the user's settings filling its gaps."""

import math
import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import numpy as np

from fleetfit.calibration.formats.document import Fields
from fleetfit.calibration.measurements import (
    DEPLOYMENT_COLUMNS,
    PARALLELISM_COLUMNS,
    LoadPoint,
    Measurement,
    RequestRun,
)
from fleetfit.errors import InputError
from fleetfit.hardware import Model, Profile, engine_for_version, load_gpu, load_model
from fleetfit.hardware.model_loader import is_hub_id
from fleetfit.hardware.quantization import FORMAT_ALIASES
from fleetfit.scenario.keys import find_setting, flatten, unflatten
from fleetfit.scenario.overrides import Given, is_split, merge
from fleetfit.scenario.parsing import ROUTERS, parse_lengths
from fleetfit.scenario.settings import Scenario
from fleetfit.simulation.policies import tokens_a_step
from fleetfit.simulation.profiles import local_model
from fleetfit.units import format_count

# Long enough for a percentile, where a summary gives a rate and no end.
_DEFAULT_COUNT = 1_000
_LOAD_KEYS = ("workload.rate", "workload.concurrency")
_KEPT_FOR_A_RUN = ("workload.concurrency", "workload.warmup")


def scenario_of(measured: Measurement, given: Scenario, profile: Profile | None = None) -> tuple[Scenario, list[str]]:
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


def _engine(measured: Measurement, flags: dict[str, Any], profile: Profile | None) -> dict[str, Any]:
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


# Words in the name of any other column that show it to describe the server or its cache.
_DEPLOYMENT_WORD = re.compile(
    r"(^| )(tp|dp|pp|ep|cp|dcp|pcp|mtp|spec|nodes|nnodes|workers|replicas|gpus|kv)( |$)"
    r"|parallel|specul|draft|eagle|medusa|lora|prefix|cache|offload|disagg|quant(?!ile)|eager|rout(er|ing)"
)
# Those that name an outcome, such as kv_cache_usage, change nothing.
_OUTCOME_WORD = re.compile(r"(^| )(usage|used|throughput|per|ms|s|latency|time)( |$)")
_OFF = ("0", "0.0", "no", "none", "null", "off", "false", "disabled", "auto", "default", "n/a", "-")
# In llm-d's benchmarks, `precise` scores by the real contents of each cache.
_ROUTERS = {"precise": "llm-d", "load": "least-loaded"} | {name: name for name in ROUTERS}
_LEAVE_OUT = "Remove such rows, or select others with --filter."


def apply_columns(measured: Measurement, values: dict[str, Any], model: Model | None) -> None:
    """Adds to the settings in `values` what the columns say. Raises `InputError` for what cannot be simulated."""
    row = Fields("the row", dict(measured.tags), "column ")
    for name, value in measured.tags.items():
        if name not in DEPLOYMENT_COLUMNS and _changes_deployment(name, value):
            raise _refusal(row, name, "that is not simulated", "Remove the column if it changed nothing.")
    gpus = sum(_parallelism(row, pool, values, model) for pool in _pools(values))
    _expert_parallelism(row, values, model)
    if _count(row, "gpus", gpus) != gpus:
        raise _refusal(row, "gpus", f"tp and the replicas come to {gpus}", "State tp and replicas.")
    _speculation(row, values)
    _routing(row, values)
    if isinstance(measured, LoadPoint):
        _shared_prefixes(row, values)
    if row.text("checkpoint") not in ("", measured.settings.get("hardware.model"), values.get("hardware.model")):
        _checkpoint(row, values)


def _changes_deployment(name: str, value: str) -> bool:
    words = " ".join(re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()))
    is_degree = re.search(r"parallel|size|nodes|workers|replicas|gpus|\b[a-z]{1,2}p$", words)
    is_off = value.lower() in _OFF or (is_degree and value in ("1", "1.0"))
    return bool(_DEPLOYMENT_WORD.search(words) and not _OUTCOME_WORD.search(words) and not is_off)


def _refusal(row: Fields, name: str, reason: str, remedy: str = _LEAVE_OUT) -> InputError:
    return InputError(f"{name} is {row.text(name)}, but {reason}. {remedy}")


def _count(row: Fields, name: str, default: int = 1) -> int:
    """0 is a way to say that there is none."""
    try:
        return (row.integer(name) if name in row else 0) or default
    except InputError:
        raise _refusal(row, name, "must be a whole number", "Correct it, or leave it blank.") from None


def _pools(values: Mapping[str, Any]) -> tuple[str, ...]:
    """The start of the names of each pool's columns."""
    return ("prefill_", "decode_") if any(is_split(key, value) for key, value in values.items()) else ("",)


def _column(row: Fields, pool: str, name: str) -> str:
    return pool + name if pool + name in row else name


def _tp(values: Mapping[str, Any], pool: str) -> int:
    return int(values.get(f"fleet.{pool}tp") or values.get("hardware.tp") or 1)


def _parallelism(row: Fields, pool: str, values: dict[str, Any], model: Model | None) -> int:
    """The pool's GPUs. Without experts, data-parallel ranks share nothing, and so are replicas."""
    for name in () if pool else PARALLELISM_COLUMNS:
        if "_" in name and _count(row, name) > 1:
            raise _refusal(row, name, "the fleet has no such pool", "State prefill_workers and decode_workers.")
    if _count(row, pp := _column(row, pool, "pp")) > 1:
        raise _refusal(row, pp, "pipeline parallelism is not simulated")
    key = f"fleet.{pool.removesuffix('_') or 'replicas'}"
    if (ranks := _count(row, dp := _column(row, pool, "dp"))) > 1:
        if model is None or model.experts:
            raise _refusal(row, dp, "data parallelism is simulated only for a known model without experts")
        values[key] = ranks * values.get(key, 1)
    return int(values.get(key, 1)) * _tp(values, pool)


def _expert_parallelism(row: Fields, values: dict[str, Any], model: Model | None) -> None:
    if model is None or not model.experts:
        return
    spread = {}
    for pool in _pools(values):
        name, tp = _column(row, pool, "ep"), _tp(values, pool)
        if _count(row, name) not in (1, tp):
            raise _refusal(row, name, f"experts are simulated as spread over all of tp {tp}, or not at all")
        if tp > 1:
            spread[_count(row, name) > 1] = name
    if len(spread) > 1:
        raise _refusal(row, spread[True], "expert parallelism in one pool alone is not simulated")
    if True in spread:
        values["hardware.enable_expert_parallel"] = True


def _speculation(row: Fields, values: dict[str, Any]) -> None:
    if row.text("speculative").lower() in _OFF:
        values.pop("server.draft_tokens", None)
        return
    stated = [name for name in ("speculative", "speculative_tokens", "accept_length") if name in row]
    if not (stated := [name for name in stated if row.text(name) not in _OFF]):
        return
    if not (drafts := _count(row, "speculative_tokens", values.get("server.draft_tokens", 0))):
        remedy = "Add a speculative_tokens column, or give --draft-tokens."
        raise _refusal(row, stated[0], "the draft tokens per step are not stated", remedy)
    values |= row.checked_setting("speculative_tokens", "server.draft_tokens", drafts)
    if "accept_length" in stated:
        chances = np.linspace(0, 1, 101)
        lengths = [tokens_a_step(drafts, chance) for chance in chances]
        acceptance = np.interp(row.number("accept_length", 1, drafts + 1), lengths, chances)
        values["server.draft_acceptance"] = round(float(acceptance), 3)
    if "server.draft_acceptance" not in values:
        remedy = "Add a draft_acceptance column, or give --draft-acceptance."
        raise _refusal(row, stated[0], "the share of drafts accepted is not stated", remedy)


def _routing(row: Fields, values: dict[str, Any]) -> None:
    has_choice = any(values.get(f"fleet.{pool}", 1) > 1 for pool in ("replicas", "prefill", "decode"))
    if "routing" in row and has_choice:
        name = re.sub(r"[\s_]+", "-", row.text("routing").lower())
        if name not in _ROUTERS:
            raise _refusal(row, "routing", "that router is not simulated", f"These are: {', '.join(_ROUTERS)}.")
        values["fleet.router"] = _ROUTERS[name]


def _shared_prefixes(row: Fields, values: dict[str, Any]) -> None:
    """A benchmark counts the shared start as part of the prompt, where our system prompt comes before it."""
    shared_tokens, groups = _count(row, "shared_prefix_tokens", 0), _count(row, "prefix_groups")
    if values.get("server.enable_prefix_caching") is False:
        return
    if 0 < groups * _count(row, "prompts_per_group", 0) < values.get("workload.count", math.inf):
        raise _refusal(row, "prompts_per_group", "whole prompts then repeat, which is not simulated")
    if not shared_tokens:
        if groups > 1:
            raise _refusal(row, "prefix_groups", "the length of a prefix is not stated", "Add shared_prefix_tokens.")
        return
    mix = parse_lengths(values.get("workload.prompt_tokens", "1"))
    if min(part.low for part in mix) <= shared_tokens:
        raise _refusal(row, "shared_prefix_tokens", "some prompts are no longer", "Count it in prompt_tokens too.")
    values["workload.system_prompt_tokens"], values["workload.system_prompts"] = shared_tokens, groups
    values["workload.prompt_tokens"] = ",".join(
        f"{part.low - shared_tokens}..{part.high - shared_tokens}:{part.share:.6g}" for part in mix
    )


def _checkpoint(row: Fields, values: dict[str, Any]) -> None:
    """A copy that we do not have is the row's model in the copy's weight format."""
    name = row.text("checkpoint")
    if local_model(name):
        values["hardware.model"] = name
    elif "hardware.quantization" not in values:
        formats = {FORMAT_ALIASES.get(word) for word in re.split(r"[^a-z\d]", name.lower())} - {None}
        if len(formats) != 1:
            raise _refusal(row, "checkpoint", "its weight format is not stated", "Add dtype, or give --quantization.")
        values["hardware.quantization"] = formats.pop()
