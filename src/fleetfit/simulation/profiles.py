"""How a profile bears on a scenario, and when it is being stretched."""

import dataclasses
import math
from pathlib import Path

import numpy as np
from msgspec.structs import asdict, replace
from numpy.typing import NDArray

from fleetfit.analysis.run_log import RunLog
from fleetfit.engine import PoolSpec
from fleetfit.engine.steps.cost import StepTimer
from fleetfit.errors import InputError
from fleetfit.hardware import (
    UNKNOWN,
    Deployment,
    ErrorRange,
    Gpu,
    Model,
    ModelError,
    Parallelism,
    Profile,
    check_parallelism,
    load_engine,
    load_gpu,
    load_model,
    read_profile,
    step_cost,
)
from fleetfit.hardware.catalogue import find_row
from fleetfit.hardware.model_loader import is_hub_id
from fleetfit.scenario.settings import Hardware, Scenario, Server
from fleetfit.units import PS_PER_S
from fleetfit.workload import Trace

# These describe the software. The other settings depend on the hardware too.
_SOFTWARE_SETTINGS = ("engine", "async_scheduling")
# Use is outside a profile's range when this share of requests is beyond it by this factor.
_OUTSIDE_SHARE, _OUTSIDE_FACTOR = 0.05, 1.25
# Twice as quick as the quickest hosted model: a step is shorter only in a wrong unit.
SHORTEST_STEP_MS = 0.15
# Coefficients trade off against each other, so one may pass its peak in a sound fit, but not by this factor.
_MAX_PEAK_SHARE = 3
# What each doubling or halving of the batch, beyond the measured ones, does to the ends of the error. With it, nine in
# ten loads of public sweeps lie within the range of a profile of other loads.
_ERROR_GROWTH = ModelError(tpot=ErrorRange(0.92, 1.09), ttft=ErrorRange(0.74, 1.11))
# A doubling of a length or of the queue counts as this share of one.
_LESSER_WEIGHT = 0.3
_LEAST_DOUBLINGS, _MAX_DOUBLINGS = 0.05, 5
_NOT_OF_SPEED = ("name", "description", "rentable", "price_per_hour")
_REMEDY = "Calibrate again with --model, --gpu and --tp, or leave out --profile."


def with_profile(scenario: Scenario) -> Scenario:
    """Fill what was left open of the hardware from the scenario's profile."""
    if scenario.hardware.profile is None:
        return scenario
    profile = read_profile(scenario.hardware.profile)
    if not profile.carries_over:
        if "," in (scenario.hardware.gpu or ""):
            raise InputError(f"the profile describes only the measured server, so it cannot choose a GPU. {_REMEDY}")
        # A stand-in says nothing of other server settings either, so `plan` must not search them.
        scenario = replace(scenario, server=with_measured_server(scenario.server, profile, unlike_profile=()))
        # Before a search can stumble on those settings and blame them.
        hardware, fleet = with_measured_hardware(scenario, profile).hardware, scenario.fleet
        model, gpu = load_model(str(hardware.model), hardware.quantization), load_gpu(str(hardware.gpu))
        for tp in (fleet.prefill_tp, fleet.decode_tp):
            check_can_follow(profile, model, gpu, tp or hardware.tp or profile.hardware.tp or 1, hardware)
    return with_measured_hardware(scenario, profile)


def with_measured_hardware(scenario: Scenario, profile: Profile) -> Scenario:
    given, measured = scenario.hardware, profile.hardware
    hardware = replace(given, model=given.model or measured.model, gpu=given.gpu or measured.gpu)
    if given.model is None or measured.model == UNKNOWN or _same_model(given, measured):
        hardware = replace(
            hardware,
            tp=given.tp or measured.tp,
            quantization=given.quantization or measured.quantization,
            kv_cache_dtype=measured.kv_cache_dtype if given.kv_cache_dtype == "auto" else given.kv_cache_dtype,
            enable_expert_parallel=(
                measured.enable_expert_parallel
                if given.enable_expert_parallel is None
                else given.enable_expert_parallel
            ),
        )
    return replace(scenario, hardware=hardware)


def local_model(name: str, quantization: str | None = None) -> Model | None:
    """The model if it is in the catalogue or on disk. A name that came from a file is not sent to Hugging Face."""
    if is_hub_id(name) and find_row("models", name) is None and not Path(name).exists():
        return None
    try:
        return load_model(name, quantization)
    except InputError:
        return None


def _model_at_hand(hardware: Hardware) -> Model | None:
    """A profile's model, if it is local or its config was fetched before."""
    name = str(hardware.model)
    if (model := local_model(name, hardware.quantization)) or not is_hub_id(name):
        return model
    try:
        from huggingface_hub import try_to_load_from_cache

        config = try_to_load_from_cache(name, "config.json")
    except (ImportError, ValueError):
        return None
    return local_model(config, hardware.quantization) if isinstance(config, str) else None


def _needs_fetching(hardware: Hardware) -> bool:
    return is_hub_id(str(hardware.model)) and _model_at_hand(hardware) is None


def measured_deployment(profile: Profile) -> Deployment:
    hardware = profile.hardware
    deployment = Deployment(
        model=_model_at_hand(hardware) or load_model(str(hardware.model), hardware.quantization),
        gpu=load_gpu(str(hardware.gpu)),
        parallelism=Parallelism(tp=hardware.tp or 1, ep=bool(hardware.enable_expert_parallel)),
        engine=load_engine(profile.server.engine or "vllm"),
        kv_cache_dtype=hardware.kv_cache_dtype,
    )
    check_parallelism(deployment)
    return deployment


def with_fingerprints(profile: Profile) -> Profile:
    measured = measured_deployment(profile)
    return replace(profile, gpu_figures=_figures(measured.gpu), model_shape=_shape(measured.model))


def check_can_follow(profile: Profile, model: Model, gpu: Gpu, tp: int, hardware: Hardware) -> None:
    """A stand-in has one set of step times. Naming what it did not know may be naming the measured server."""
    if profile.carries_over:
        return
    asked = Deployment(
        model=model,
        gpu=gpu,
        parallelism=Parallelism(tp=tp, ep=bool(hardware.enable_expert_parallel)),
        engine=load_engine(profile.server.engine or "vllm"),
        kv_cache_dtype=hardware.kv_cache_dtype,
    )
    check_parallelism(asked)
    is_known = {"GPU": profile.hardware.gpu != UNKNOWN, "--tp": True}
    if changed := [
        name for name in differences(profile, asked) if is_known.get(name, profile.hardware.model != UNKNOWN)
    ]:
        raise InputError(
            f"the profile describes only the measured server ({_described(profile)}), "
            f"and cannot follow a change of {', '.join(changed)}. {_REMEDY}"
        )


def check_can_plan(profile: Profile) -> None:
    """Such a profile still replays and validates, which is how to find out what is wrong with it."""
    if speed := impossible_speed(profile):
        raise InputError(
            f"the profile {speed}, which no GPU can, so a fleet planned with it would be too small. "
            "Check the units of its measurements, --replicas and --tp, and calibrate again; or leave out --profile."
        )


def impossible_speed(profile: Profile) -> str | None:
    """In words that follow "The profile". A stand-in has no datasheet, and is held to the quickest of all servers."""
    if profile.carries_over:
        return beyond_peak(profile, _MAX_PEAK_SHARE)
    timer = StepTimer(PoolSpec(cost=step_cost(measured_deployment(profile), profile.constants)))
    step_ms = 1e3 * int(timer.token_terms_ps(0, 1) + timer.host_ps(1)) / PS_PER_S
    return f"takes {step_ms:.2g} ms per decode step" if step_ms < SHORTEST_STEP_MS else None


def beyond_peak(profile: Profile, tolerance: float) -> str | None:
    """Where the fitted kernels beat the GPU's datasheet by more than this factor."""
    constants, hardware = profile.constants, profile.hardware
    weights, matmul = constants.memory_efficiency, constants.matmul_efficiency
    # Each factor that may apply is counted, so that these are the least shares of the peak.
    if load_gpu(str(hardware.gpu)).generation == "blackwell":
        weights *= constants.blackwell_memory_efficiency
        matmul *= constants.blackwell_matmul_efficiency
    model = _model_at_hand(hardware)
    if model is None or model.experts:
        matmul *= constants.expert_matmul_efficiency
    if model is None or model.quantization:
        matmul *= constants.widening_efficiency
    share, work = max(
        (weights, "reading weights"),
        (matmul, "matrix products"),
        (constants.kv_read_efficiency, "reading the KV cache"),
    )
    return f"runs at {share:,.1f} times the datasheet's peak in {work}" if share > tolerance else None


def error_at(profile: Profile, error: ModelError, log: RunLog) -> ModelError:
    """The error of this run: the further its batches and lengths are from the measured ones, the wider."""
    # On other hardware, or with no points left out, the error is already that of no calibration.
    if error != profile.error or not log.served.any():
        return error
    seen, trace = profile.seen, log.trace
    batches = _doublings_beyond(running_requests(log).mean(keepdims=True), seen.running_requests)
    # Once memory is full, more load makes only the queue grow.
    in_flight = seen.requests_in_flight or seen.running_requests
    queues = _doublings_beyond(requests_in_flight(log).mean(keepdims=True), (0, in_flight[1]))
    lesser = math.hypot(
        max(0.0, queues - batches),
        # Requests half as long as the measured ones run through the same kernels, and cost less.
        _doublings_beyond(trace.prompt_tokens, (seen.prompt_tokens[0] / 2, seen.prompt_tokens[1])),
        _doublings_beyond(trace.output_tokens, (seen.output_tokens[0] / 2, seen.output_tokens[1])),
    )
    distance = min(batches + _LESSER_WEIGHT * lesser, _MAX_DOUBLINGS)
    if distance < _LEAST_DOUBLINGS:
        return error
    tpot, ttft = (
        ErrorRange(max(round(own.low * growth.low**distance, 3), 0.001), round(own.high * growth.high**distance, 3))
        for own, growth in ((error.tpot, _ERROR_GROWTH.tpot), (error.ttft, _ERROR_GROWTH.ttft))
    )
    return ModelError(tpot=tpot, ttft=ttft)


def _doublings_beyond(values: NDArray[np.number], seen: tuple[float, float]) -> float:
    """The root mean square, so that a tail of long requests counts."""
    ratios = values / np.maximum(np.clip(values, *seen), 1)
    return float(np.sqrt(np.mean(np.log2(ratios) ** 2)))


def differences(profile: Profile, deployment: Deployment) -> list[str]:
    """What of this hardware is not as it was measured."""
    if deployment.model.name != profile.hardware.model and _needs_fetching(profile.hardware):
        # The user named another model, and so did not ask for this one to be looked up.
        return ["model"]
    measured = measured_deployment(profile)
    aspects = {
        # The stand-in has a real model's shape, so naming that one must count too.
        "model": (
            (measured.model.name == UNKNOWN, profile.model_shape or _shape(measured.model)),
            (deployment.model.name == UNKNOWN, _shape(deployment.model)),
        ),
        "GPU": (profile.gpu_figures or _figures(measured.gpu), _figures(deployment.gpu)),
        "--tp": (measured.parallelism.tp, deployment.parallelism.tp),
        "weight format": (measured.model.quantization, deployment.model.quantization),
        "KV format": (measured.kv_cache_dtype, deployment.kv_cache_dtype),
        "expert parallelism": (measured.parallelism.ep, deployment.parallelism.ep),
    }
    return [name for name, (was, now) in aspects.items() if was != now]


def with_measured_server(server: Server, profile: Profile, unlike_profile: tuple[str, ...]) -> Server:
    measured = asdict(profile.server)
    if unlike_profile and profile.carries_over:
        measured = {name: measured[name] for name in _SOFTWARE_SETTINGS}
    if server.engine and load_engine(server.engine) != load_engine(profile.server.engine or "vllm"):
        measured.pop("async_scheduling")
    if server.gpu_memory_utilization not in (None, profile.server.gpu_memory_utilization):
        measured.pop("kv_tokens", None)
    return replace(server, **{name: value for name, value in measured.items() if getattr(server, name) is None})


def hardware_warning(profile: Profile, changed: list[str]) -> str:
    if not profile.carries_over:
        return (
            f"Step times and their error are those of the measured server ({_described(profile)}), "
            f"whatever is named here as its {', '.join(changed)}. For any other server, this answer is wrong."
        )
    is_edited = not _needs_fetching(profile.hardware) and differences(profile, measured_deployment(profile))
    edited = " (its description has changed since)" if is_edited else ""
    return (
        f"The profile measured {_described(profile)}{edited}; here these differ: {', '.join(changed)}. Its corrections "
        "are carried over to the physical model, which is a guess: the error is taken to be that of no calibration."
    )


def doubt_warnings(profile: Profile) -> list[str]:
    if not profile.doubts:
        return []
    return [f"The profile is a poor fit: it {'; it '.join(profile.doubts)}. Calibrate again, and heed the warnings."]


def range_warnings(profile: Profile, traffic: Trace | RunLog) -> list[str]:
    trace = traffic if isinstance(traffic, Trace) else traffic.trace
    seen, beyond = profile.seen, []
    for noun, lengths, (least, most) in (
        ("prompts", trace.prompt_tokens, seen.prompt_tokens),
        ("outputs", trace.output_tokens, seen.output_tokens),
    ):
        # Short requests cost little, so they matter only where they are the rule.
        is_short = np.mean(lengths < least / _OUTSIDE_FACTOR**3) > 0.5
        if is_short or np.mean(lengths > most * _OUTSIDE_FACTOR) > _OUTSIDE_SHARE:
            beyond.append(f"{noun} of {lengths.min():,} to {lengths.max():,} tokens (it saw {least:,} to {most:,})")
    if isinstance(traffic, RunLog):
        running, (fewest, busiest) = running_requests(traffic), seen.running_requests
        if len(running) and not fewest / _OUTSIDE_FACTOR**3 <= running.mean() <= busiest * _OUTSIDE_FACTOR + 1:
            beyond.append(
                f"{running.mean():,.0f} requests at once on a replica (it saw {fewest:,.0f} to {busiest:,.0f})"
            )
    if not beyond:
        return []
    return [
        f"Outside the range that the profile saw: {'; '.join(beyond)}. Measuring such loads would narrow the error."
    ]


def running_requests(log: RunLog) -> NDArray[np.float64]:
    """For each served request, how many its replica was decoding at its first token, itself included."""
    return _present(log, log.first_token_ns)


def requests_in_flight(log: RunLog) -> NDArray[np.float64]:
    """For each served request, how many were waiting or running per replica at its arrival, itself included."""
    return _present(log, log.arrival_ns)


def _present(log: RunLog, since_ns: NDArray[np.int64]) -> NDArray[np.float64]:
    served = log.served
    since_ns, end_ns = since_ns[served], log.end_ns[served]
    begun = np.searchsorted(np.sort(since_ns), since_ns, side="right")
    ended = np.searchsorted(np.sort(end_ns), since_ns, side="left")
    replicas = int(np.count_nonzero(np.bincount(log.replica[served])))
    present: NDArray[np.float64] = np.maximum((begun - ended) / max(replicas, 1), 1.0)
    return present


def _described(profile: Profile) -> str:
    hardware = profile.hardware
    model = "an unknown model" if hardware.model == UNKNOWN else hardware.model
    return f"{model} on {'an unknown GPU' if hardware.gpu == UNKNOWN else hardware.gpu} at --tp {hardware.tp or 1}"


def _figures(gpu: Gpu) -> dict[str, float | bool | str]:
    figures = dataclasses.asdict(gpu).items()
    return {name: value for name, value in figures if name not in _NOT_OF_SPEED and value is not None}


def _shape(model: Model) -> tuple[int, ...]:
    """Fine-tunes and copies in other formats count as the same model."""
    attention = model.attention[0]
    return model.layers, model.hidden_size, attention.heads, attention.kv_heads, round(model.parameters, -8)


def _same_model(given: Hardware, measured: Hardware) -> bool:
    return given.model == measured.model or load_model(str(given.model)) == local_model(str(measured.model))
