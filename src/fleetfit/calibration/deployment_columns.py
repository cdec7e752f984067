"""Columns that change what was deployed, and are no setting of ours. Each is simulated, or its row is refused."""

import math
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from fleetfit.calibration.formats.fields import Fields
from fleetfit.calibration.formats.measured import DEPLOYMENT_COLUMNS, PARALLELISM_COLUMNS, LoadPoint, Measured
from fleetfit.errors import InputError
from fleetfit.hardware import Model
from fleetfit.hardware.quantization import FORMAT_ALIASES
from fleetfit.scenario.languages.lengths import parse_lengths
from fleetfit.scenario.languages.policy_names import ROUTERS
from fleetfit.scenario.layers import is_split
from fleetfit.simulation.resolving.profile_use import local_model
from fleetfit.simulation.resolving.speculation import tokens_a_step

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


def apply_columns(measured: Measured, values: dict[str, Any], model: Model | None) -> None:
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
