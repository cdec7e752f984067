"""Works out the scenario that a measurement describes.

What the file states comes first, and the user's flags fill its gaps. A column that changes the deployment without
simply being a setting, such as `ep` or `routing`, is turned into settings, or else the measurement is refused.
"""

import math
import re
from contextlib import suppress
from functools import lru_cache
from typing import Any

import numpy as np

from fleetfit.calibration.formats.document import Record
from fleetfit.calibration.measurements import (
    DEPLOYMENT_COLUMNS,
    PARALLELISM_COLUMNS,
    LoadPoint,
    Measurement,
    RequestRun,
)
from fleetfit.errors import InputError
from fleetfit.hardware import Model, Profile, engine_for_version, load_engine, load_gpu, load_model
from fleetfit.hardware.model import FORMAT_ALIASES
from fleetfit.hardware.model_loader import is_hub_id
from fleetfit.scenario.keys import changed, find_setting, flatten, for_pool, unflatten
from fleetfit.scenario.loading import Given, is_split, merge
from fleetfit.scenario.parsing import ROUTERS, parse_lengths, parse_score_weights
from fleetfit.scenario.settings import DEFAULT_ENGINE, PARALLEL_SIZES, Scenario
from fleetfit.simulation.policies import tokens_per_speculative_step
from fleetfit.simulation.profiles import local_model
from fleetfit.units import format_count

# A load that states no end gets this many requests, which is enough for a percentile.
_DEFAULT_COUNT = 1_000
_NARROW_FLOATS = ("fp8", "nvfp4", "mxfp4")
_LOAD_KEYS = ("workload.rate", "workload.concurrency")
# A run brings its own requests, so these are the only workload flags that apply to it.
_RUN_KEYS = ("workload.concurrency", "workload.warmup")

# Scenario settings by dotted key.
_Settings = dict[str, Any]


def scenario_of(
    measurement: Measurement, given: Scenario, profile: Profile | None = None
) -> tuple[Scenario, list[str]]:
    """Return the scenario, and notes on what was assumed. A model or GPU that cannot be found is left open."""
    flags = {key: value for key, value in flatten(given).items() if key != "workload.trace"}
    notes: list[str] = []
    stated = _without_unknown_hardware(measurement.settings, flags, notes) | _engine(measurement, flags, profile)
    notes += [
        f"{find_setting(key).flag} {flags[key]} is not used where a file states its own."
        for key, value in stated.items()
        if not key.startswith("workload.") and not _agree(key, flags.get(key, value), value)
    ]
    if isinstance(measurement, RequestRun):
        flags_of_runs = {key: flags[key] for key in _RUN_KEYS if key in flags}
        stated |= {"workload.trace": measurement.origin} | _replicas(measurement, flags, notes) | flags_of_runs
        flags = {key: value for key, value in flags.items() if not key.startswith("workload.")} | flags_of_runs
    elif any(key in stated for key in _LOAD_KEYS):
        flags = {key: value for key, value in flags.items() if key not in _LOAD_KEYS}
    settings = merge({key: Given(value, key) for key, value in layer.items()} for layer in (flags, stated))
    if isinstance(measurement, LoadPoint):
        settings |= _load_defaults(settings, notes)
    return unflatten(_DeploymentColumns(measurement, settings, notes).applied()), notes


def uncalibrated_scenario_of(measurement: Measurement, given: Scenario) -> tuple[Scenario, list[str]]:
    """Also guess a KV format that a table says it does not know. A profile must not rest on such a guess.

    Published recipes give FP8 and FP4 weights an FP8 cache on Blackwell, and FP8 weights one under TensorRT-LLM.
    """
    scenario, notes = scenario_of(measurement, given)
    hardware = for_pool(scenario, "decode").hardware
    is_open = isinstance(measurement, LoadPoint) and measurement.has_blank_kv_format
    if not (is_open and hardware.gpu and hardware.model and hardware.step_time is None):
        return scenario, notes
    weights = FORMAT_ALIASES.get(hardware.quantization or "")
    is_trtllm = load_engine(scenario.server.engine or DEFAULT_ENGINE).is_trtllm
    if (weights == "fp8" and is_trtllm) or (weights in _NARROW_FLOATS and load_gpu(hardware.gpu).is_blackwell):
        note = "A blank kv_cache_dtype is taken to be fp8, as is usual for these weights on this GPU and engine."
        return changed(scenario, {"hardware.kv_cache_dtype": "fp8"}), [*notes, f"{note} If it was not, write auto."]
    return scenario, notes


def _without_unknown_hardware(stated: _Settings, flags: _Settings, notes: list[str]) -> _Settings:
    """A file often has the name that a model was served under, which says nothing of its shape."""
    known = dict(stated)
    for key in ("hardware.model", "hardware.gpu"):
        if key in known and known[key] != flags.get(key) and not _is_at_hand(key, known[key]):
            name, flag = known.pop(key), find_setting(key).flag
            remedy = f"{flag} is used" if key in flags else f"give {flag} if you know it"
            if key == "hardware.model" and key not in flags and is_hub_id(name):
                remedy = f"give {flag} {name} to fetch it from Hugging Face"
            notes.append(f"The file's {flag.removeprefix('--')} {name!r} is not in the catalogue or on disk: {remedy}.")
    return known


def _engine(measurement: Measurement, flags: _Settings, profile: Profile | None) -> _Settings:
    """Return the engine that the file's engine and version imply, if it should override the flags."""
    engine, version = measurement.tags.get("engine", ""), measurement.tags.get("version")
    if (engine or flags.get("server.engine", "")).strip().lower() == "sglang":
        # A profile's step costs hold only under the scheduler that they were fitted with.
        is_settled = profile is not None or (not version and "server.engine" in flags)
        return {} if is_settled else {"server.engine": "sglang"}
    # Only in a table of loads does a blank version mean an old one. Other files just do not record it.
    is_silent = not version and ("server.engine" in flags or not engine or isinstance(measurement, RequestRun))
    try:
        return {} if is_silent else {"server.engine": engine_for_version(engine, version)}
    except InputError:
        return {}


def _replicas(run: RequestRun, flags: _Settings, notes: list[str]) -> _Settings:
    """Take the number of replicas from a run's replica column, or several would be fitted as one fast one.

    Flags come first, because the column does not show whether the fleet was disaggregated.
    """
    if run.replicas is None or any(is_split(key, value) for key, value in flags.items()):
        return {}
    count, given = format_count(run.replicas, "replica"), flags.get("fleet.replicas")
    named = f"{'The metrics name' if run.period_ns else 'The replica column names'} {count}"
    if given and given != run.replicas:
        notes.append(f"{named}, but --replicas {given} is used.")
    if given or run.replicas == 1:
        return {}
    notes.append(f"{named}, so that many are simulated. For a split fleet, give --prefill and --decode.")
    return {"fleet.replicas": run.replicas}


def _load_defaults(settings: _Settings, notes: list[str]) -> _Settings:
    """Refuse a load that lacks its lengths or its size, and give it a count if it has no end."""
    for key in ("workload.prompt_tokens", "workload.output_tokens"):
        if key not in settings and not any(name.startswith("workload.classes.") for name in settings):
            setting = find_setting(key)
            raise InputError(f"{setting.name} is not stated. Add that column, or give {setting.flag}.")
    if not any(key in settings for key in _LOAD_KEYS):
        # A count alone would be simulated as one burst.
        raise InputError("the load is not stated. Give --concurrency or --rate, or add that column to a table.")
    if "workload.rate" in settings and "workload.arrival" not in settings:
        notes.append("Arrivals are taken to be Poisson (--arrival).")
    if "workload.count" in settings or "workload.duration" in settings:
        return {}
    notes.append(f"With no count or duration, a load is taken to last {_DEFAULT_COUNT:,} requests or more.")
    return {"workload.count": max(_DEFAULT_COUNT, 10 * settings.get("workload.concurrency", 0))}


def _agree(key: str, flag: Any, stated: Any) -> bool:
    """Two names of a model agree if the models are of one size."""
    if flag == stated or key != "hardware.model":
        return bool(flag == stated)
    one, other = _model(flag), _model(stated)
    return one is not None and other is not None and one.parameters == other.parameters


@lru_cache(maxsize=64)
def _is_at_hand(key: str, name: str) -> bool:
    """A name that comes from a file may be private, so it is never looked up on Hugging Face."""
    with suppress(InputError):
        return (local_model if key == "hardware.model" else load_gpu)(name) is not None
    return False


@lru_cache(maxsize=64)
def _model(name: str | None) -> Model | None:
    with suppress(InputError):
        return None if name is None else load_model(name)
    return None


# Columns that change the deployment

# A column that we do not know describes the server or its cache if its name has one of these words.
_DEPLOYMENT_WORD = re.compile(
    r"(^| )(tp|dp|pp|ep|cp|dcp|pcp|mtp|spec|nodes|nnodes|workers|replicas|gpus|kv)( |$)"
    r"|parallel|specul|draft|eagle|medusa|lora|prefix|cache|offload|disagg|quant(?!ile)|eager|rout(er|ing)"
)
# But one that names an outcome, such as kv_cache_usage, changes nothing.
_OUTCOME_WORD = re.compile(r"(^| )(usage|used|throughput|per|ms|s|latency|time)( |$)")
_OFF = ("0", "0.0", "no", "none", "null", "off", "false", "disabled", "auto", "default", "n/a", "-")
# In llm-d's benchmarks, `precise` routes by the real contents of each cache, and its default router estimates them.
# `load` is the same router with no weight on the prefix.
_ROUTERS = {
    **dict.fromkeys(("precise", "load"), "llm-d"),
    **dict.fromkeys(("default", "estimated"), "llm-d-approximate"),
    **{name: name for name in ROUTERS},
}
# SGLang calls multi-token prediction NEXTN.
_MTP = ("mtp", "nextn")
_LEAVE_OUT = "Remove such rows, or select others with --filter."


class _DeploymentColumns:
    """Turns the deployment columns of one measurement into settings, and adds a note of each assumption."""

    def __init__(self, measurement: Measurement, settings: _Settings, notes: list[str]) -> None:
        self._measurement, self._settings, self._notes = measurement, settings, notes
        self._row = Record("the row", measurement.tags, "column ")
        self._model = _model(settings.get("hardware.model"))
        # The names of each pool's own columns start with one of these.
        self._pools = ("prefill_", "decode_") if any(is_split(*setting) for setting in settings.items()) else ("",)

    def applied(self) -> _Settings:
        """Return the settings with what the columns say. Raises `InputError` for what cannot be simulated."""
        for name, value in self._measurement.tags.items():
            if name not in DEPLOYMENT_COLUMNS and _changes_deployment(name, value):
                raise self._refusal(name, "that is not simulated", "Remove the column if it changed nothing.")
        if self._row.text("enable_dp_attention").lower() not in ("", *_OFF):
            remedy = "In a table of loads without that column, give dp, and the tp and limits of one rank."
            raise self._refusal("enable_dp_attention", "SGLang then counts tp and its limits over all ranks", remedy)
        gpus = sum(self._apply_parallelism(pool) for pool in self._pools)
        self._apply_expert_parallelism()
        if self._count("gpus", gpus) != gpus:
            raise self._refusal("gpus", f"tp x dp x pp x the replicas is {gpus}", "State each of those.")
        self._apply_speculation()
        self._apply_routing()
        if isinstance(self._measurement, LoadPoint):
            self._apply_shared_prefixes()
        self._apply_checkpoint()
        return self._settings

    def _apply_parallelism(self, pool: str) -> int:
        """Return the pool's GPUs. Data-parallel ranks that share nothing count as replicas."""
        for name in () if pool else PARALLELISM_COLUMNS:
            if "_" in name and self._count(name) > 1:
                raise self._refusal(name, "the fleet has no such pool", "State prefill_workers and decode_workers.")
        replicas = f"fleet.{pool.removesuffix('_') or 'replicas'}"
        for size in ("dp", "pp"):
            if (column := self._column(pool, size)) not in self._row:
                continue
            count = self._count(column)
            if size == "dp" and count > 1 and not self._ranks_share_experts(column):
                self._settings[replicas], count = count * self._settings.get(replicas, 1), 1
            if count != self._size(pool, size):
                key = f"fleet.{column}" if "_" in column else f"hardware.{size}"
                self._settings |= self._row.setting(column, key, count)
        return math.prod((self._settings.get(replicas, 1), *(self._size(pool, size) for size in PARALLEL_SIZES)))

    def _ranks_share_experts(self, column: str) -> bool:
        """SGLang's ranks are whole servers, unless its attention is data-parallel."""
        if self._row.text("enable_dp_attention").lower() in _OFF:
            return False
        if self._model is None:
            raise self._refusal(column, "what ranks share depends on the model", "Give --model.")
        return self._model.experts is not None

    def _apply_expert_parallelism(self) -> None:
        if self._model is None or not self._model.experts:
            return
        is_spread = {}
        for pool in self._pools:
            name, gpus = self._column(pool, "ep"), self._size(pool, "tp") * self._size(pool, "dp")
            if self._count(name) not in (1, gpus):
                raise self._refusal(name, f"experts are simulated as spread over all {gpus} GPUs of tp x dp, or none")
            if gpus > 1 and name in self._row:
                is_spread[pool] = self._count(name) > 1
        if len(is_spread) == len(self._pools) and len(set(is_spread.values())) == 1:
            is_spread = {"": is_spread[self._pools[0]]}
        for pool, is_on in is_spread.items():
            key = f"fleet.{pool}expert_parallel" if pool else "hardware.enable_expert_parallel"
            if is_on or self._settings.get(key, self._settings.get("hardware.enable_expert_parallel")):
                self._settings[key] = is_on

    def _apply_speculation(self) -> None:
        row, settings = self._row, self._settings
        if row.text("speculative").lower() in _OFF:
            settings.pop("server.draft_tokens", None)
            return
        names = ("speculative", "speculative_tokens", "accept_length")
        if not (stated := [name for name in names if name in row and row.text(name) not in _OFF]):
            return
        # Any other drafter has neither a usual depth nor a usual acceptance.
        is_mtp = row.text("speculative").lower() in _MTP and self._model is not None and self._model.drafts_itself
        drafts = self._count("speculative_tokens", settings.get("server.draft_tokens", 0))
        if is_mtp and not drafts:
            drafts = 1
            self._notes.append(
                "Multi-token prediction with no speculative_tokens is taken to draft one token per step."
            )
        if not drafts:
            remedy = "Add a speculative_tokens column, or give --draft-tokens."
            raise self._refusal(stated[0], "the draft tokens per step are not stated", remedy)
        settings |= row.setting("speculative_tokens", "server.draft_tokens", drafts)
        if "accept_length" in stated:
            # Find the acceptance rate that gives this many tokens per step.
            rates = np.linspace(0, 1, 101)
            lengths = [tokens_per_speculative_step(drafts, rate) for rate in rates]
            acceptance = np.interp(row.number("accept_length", 1, drafts + 1), lengths, rates)
            settings["server.draft_acceptance"] = round(float(acceptance), 3)
        if "server.draft_acceptance" not in settings:
            remedy = "Add a draft_acceptance column, or give --draft-acceptance."
            if not is_mtp:
                raise self._refusal(stated[0], "the share of drafts accepted is not stated", remedy)
            self._notes.append(f"Multi-token prediction is taken to have the default acceptance. {remedy}")

    def _apply_routing(self) -> None:
        has_choice = any(self._settings.get(f"fleet.{pool}", 1) > 1 for pool in ("replicas", "prefill", "decode"))
        if "routing" in self._row and has_choice:
            name = re.sub(r"[\s_]+", "-", self._row.text("routing").lower())
            if name not in _ROUTERS:
                raise self._refusal("routing", "that router is not simulated", f"These are: {', '.join(_ROUTERS)}.")
            self._settings["fleet.router"] = _ROUTERS[name]
            if name == "load":
                _, queue, memory = parse_score_weights(self._settings.get("fleet.llm_d_weights", "0,1,1"))
                self._settings["fleet.llm_d_weights"] = f"0,{queue},{memory}"

    def _apply_shared_prefixes(self) -> None:
        """A benchmark counts the shared prefix as part of the prompt, whereas our system prompt is added before it."""
        settings = self._settings
        shared_tokens, groups = self._count("shared_prefix_tokens", 0), self._count("prefix_groups")
        if settings.get("server.enable_prefix_caching") is False:
            return
        if prompts := self._count("prompts_per_group", 0):
            settings |= self._row.setting("prompts_per_group", "workload.distinct_prompts", prompts)
        if (shared_tokens or prompts) and "sweep" in self._row and "workload.warm_cache" not in settings:
            settings["workload.warm_cache"] = True
            self._notes.append(
                "The loads of a sweep are taken to have run in turn on one server, so shared prefixes start cached. "
                "If they did not, add a column warm_cache that says false."
            )
        if not shared_tokens:
            if groups > 1:
                remedy = "Add shared_prefix_tokens."
                raise self._refusal("prefix_groups", "the length of a prefix is not stated", remedy)
            return
        mix = parse_lengths(settings.get("workload.prompt_tokens", "1"))
        if min(part.low for part in mix) <= shared_tokens:
            raise self._refusal("shared_prefix_tokens", "some prompts are no longer", "Count it in prompt_tokens too.")
        settings["workload.system_prompt_tokens"], settings["workload.system_prompts"] = shared_tokens, groups
        settings["workload.prompt_tokens"] = ",".join(
            f"{part.low - shared_tokens}..{part.high - shared_tokens}:{part.share:.6g}" for part in mix
        )

    def _apply_checkpoint(self) -> None:
        """A checkpoint that we do not have is taken to be the row's model in the checkpoint's weight format."""
        name, settings = self._row.text("checkpoint"), self._settings
        if name in ("", self._measurement.settings.get("hardware.model"), settings.get("hardware.model")):
            return
        if local_model(name):
            settings["hardware.model"] = name
        elif "hardware.quantization" not in settings:
            formats = {FORMAT_ALIASES.get(word) for word in re.split(r"[^a-z\d]", name.lower())} - {None}
            if len(formats) != 1:
                remedy = "Add dtype, or give --quantization."
                raise self._refusal("checkpoint", "its weight format is not stated", remedy)
            settings["hardware.quantization"] = formats.pop()

    def _column(self, pool: str, name: str) -> str:
        """Return the pool's own column of this name, or else the one for the whole fleet."""
        return pool + name if pool + name in self._row else name

    def _size(self, pool: str, name: str) -> int:
        """Return the pool's tp, dp or pp, as the settings have it so far."""
        return int(self._settings.get(f"fleet.{pool}{name}") or self._settings.get(f"hardware.{name}") or 1)

    def _count(self, name: str, default: int = 1) -> int:
        """Read a whole number. A blank gives the default, and so does 0, which is a way to say that there is none."""
        with suppress(InputError):
            if (number := self._row.number(name) if name in self._row else 0.0).is_integer():
                return int(number) or default
        raise self._refusal(name, "must be a whole number", "Correct it, or leave it blank.")

    def _refusal(self, name: str, reason: str, remedy: str = _LEAVE_OUT) -> InputError:
        return InputError(f"{name} is {self._row.text(name)}, but {reason}. {remedy}")


def _changes_deployment(name: str, value: str) -> bool:
    """Judge a column that we do not know by its name, unless its value says that the feature was off."""
    words = " ".join(re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()))
    is_degree = re.search(r"parallel|size|nodes|workers|replicas|gpus|\b[a-z]{1,2}p$", words)
    is_off = value.lower() in _OFF or (is_degree and value in ("1", "1.0"))
    return bool(_DEPLOYMENT_WORD.search(words) and not _OUTCOME_WORD.search(words) and not is_off)
