"""How a calibrated profile bears on a scenario, and when it is being stretched.

A profile that knew its model and GPU "carries over": its corrections can be applied to other hardware. One that did
not is a stand-in, which has one set of step times and describes only the server that was measured.
"""

import dataclasses
import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from msgspec.structs import asdict, replace
from numpy.typing import NDArray

from fleetfit.analysis.run_log import RunLog
from fleetfit.engine import PoolSpec
from fleetfit.engine.step_time import StepTimer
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
    largest_share_of_peak,
    load_engine,
    load_gpu,
    load_model,
    read_profile,
    step_cost,
)
from fleetfit.hardware.gpus import find_row
from fleetfit.hardware.model_loader import is_hub_id
from fleetfit.hardware.servers import USUAL_GRAPH_TOKENS
from fleetfit.scenario.keys import for_pool
from fleetfit.scenario.settings import DEFAULT_ENGINE, PARALLEL_SIZES, Hardware, Scenario, Server
from fleetfit.units import PS_PER_S
from fleetfit.workload import Trace

# These settings describe the software, and so hold on other hardware too.
_SOFTWARE_SETTINGS = ("engine", "async_scheduling")
# Use is outside a profile's range when this share of requests is beyond it by this factor.
_OUTSIDE_SHARE, _OUTSIDE_FACTOR = 0.05, 1.25
# This is twice as quick as the quickest hosted model, so a shorter step must have been given in a wrong unit.
SHORTEST_STEP_MS = 0.15
# Coefficients trade off against each other, so one may pass its peak in a sound fit, but not by this factor.
_MAX_PEAK_SHARE = 3
# Each doubling or halving of the batch beyond the measured ones multiplies the ends of the error by this. Then nine in
# ten loads of public sweeps lie within the range of a profile of other loads.
_ERROR_GROWTH = ModelError(tpot=ErrorRange(0.92, 1.09), ttft=ErrorRange(0.74, 1.11))
# A doubling of a length or of the queue counts as this share of one.
_LESSER_WEIGHT = 0.3
# The public measurements that the built-in constants were fitted to have no longer request than this.
_LONGEST_MEASURED_TOKENS = 16_384
_LEAST_DOUBLINGS, _MAX_DOUBLINGS = 0.05, 5
# These fields of a GPU have no bearing on its speed.
_NOT_OF_SPEED = ("name", "description", "rentable", "price_per_hour")
# A profile that does not record these was made on a GPU that had them.
_USUAL_FIGURES = {"node_gpus": Gpu.node_gpus, "network_gb_per_s": Gpu.network_gb_per_s}
_REMEDY = "Calibrate again with --model, --gpu and --tp, or leave out --profile."


# The settings that a profile fills in


def with_profile(scenario: Scenario) -> Scenario:
    """Fills in the hardware that was left open from the scenario's profile, if it names one."""
    if scenario.hardware.profile is None:
        return scenario
    profile = read_profile(scenario.hardware.profile)
    if profile.carries_over:
        return with_measured_hardware(scenario, profile)
    if "," in (scenario.hardware.gpu or ""):
        raise InputError(f"the profile describes only the measured server, so it cannot choose a GPU. {_REMEDY}")
    scenario = with_measured_hardware(scenario, profile)
    # Other hardware is refused here, before a search can stumble on the measured server's settings and blame them.
    hardware = scenario.hardware
    model, gpu = load_model(str(hardware.model), hardware.quantization), load_gpu(str(hardware.gpu))
    for own in (for_pool(scenario, "prefill").hardware, for_pool(scenario, "decode").hardware):
        check_can_follow(profile, model, gpu, replace(own, tp=own.tp or profile.hardware.tp))
    # A stand-in says nothing of other server settings either, so `plan` must not search them.
    return replace(scenario, server=with_measured_server(scenario.server, profile, unlike_profile=()))


def with_measured_hardware(scenario: Scenario, profile: Profile) -> Scenario:
    """Fills in the model and the GPU. How the model is laid out and stored is taken only for the measured model."""
    given, measured = scenario.hardware, profile.hardware
    names = ["model", "gpu"]
    is_measured_model = given.model in (None, measured.model) or measured.model == UNKNOWN
    if is_measured_model or load_model(str(given.model)) == local_model(str(measured.model)):
        names += ["quantization", "kv_cache_dtype", "enable_expert_parallel"]
        # The sizes go together: --dp 8 beside a profile of tp 8 asks for another layout of 8 GPUs, and not for 64.
        if all(getattr(given, name) in (None, getattr(measured, name) or 1) for name in PARALLEL_SIZES):
            names += PARALLEL_SIZES
    left_open = [name for name in names if getattr(given, name) == Hardware.declared[name].default]
    return replace(scenario, hardware=replace(given, **{name: getattr(measured, name) for name in left_open}))


def with_measured_server(server: Server, profile: Profile, unlike_profile: tuple[str, ...]) -> Server:
    """Fills in the server settings that were left open, where the measured ones still apply."""
    measured = asdict(profile.server)
    if unlike_profile and profile.carries_over:
        measured = {name: measured[name] for name in _SOFTWARE_SETTINGS}
    if "--pp" in unlike_profile or (server.engine and load_engine(server.engine) != profile.engine):
        measured.pop("async_scheduling")
    if server.gpu_memory_utilization not in (None, profile.server.gpu_memory_utilization):
        measured.pop("kv_tokens", None)
    return replace(server, **{name: value for name, value in measured.items() if getattr(server, name) is None})


def measured_deployment(profile: Profile) -> Deployment:
    hardware = profile.hardware
    model = _model_at_hand(hardware) or load_model(str(hardware.model), hardware.quantization)
    return _under_measured_engine(profile, model, load_gpu(str(hardware.gpu)), hardware)


def _under_measured_engine(profile: Profile, model: Model, gpu: Gpu, hardware: Hardware) -> Deployment:
    deployment = Deployment(
        model=model,
        gpu=gpu,
        parallelism=Parallelism.of(hardware),
        engine=profile.engine,
        kv_cache_dtype=hardware.kv_cache_dtype,
    )
    check_parallelism(deployment)
    return deployment


def timed_deployment(profile: Profile, deployment: Deployment) -> Deployment:
    """Returns the deployment to which the profile's constants are applied, to time the steps of this one."""
    if not profile.carries_over:
        return measured_deployment(profile)
    if profile.server.engine not in (None, DEFAULT_ENGINE):
        return deployment
    # An unstated release is taken to have the usual CUDA graphs, since a fit can shrink launch time but not add it.
    engine = dataclasses.replace(deployment.engine, blackwell_graph_tokens=USUAL_GRAPH_TOKENS)
    return dataclasses.replace(deployment, engine=engine)


def local_model(name: str, quantization: str | None = None) -> Model | None:
    """Returns the model if it is in the catalogue or on disk. A name from a file is not sent to Hugging Face."""
    if is_hub_id(name) and find_row("models", name) is None and not Path(name).exists():
        return None
    try:
        return load_model(name, quantization)
    except InputError:
        return None


def _model_at_hand(hardware: Hardware) -> Model | None:
    """Returns a profile's model, if it is local or its config was fetched before."""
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


# Whether the hardware is what the profile measured


def differences(profile: Profile, deployment: Deployment) -> list[str]:
    """Names the aspects of this hardware that are not as they were measured."""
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
        "GPU": (_USUAL_FIGURES | (profile.gpu_figures or _figures(measured.gpu)), _figures(deployment.gpu)),
        "--tp": (measured.parallelism.tp, deployment.parallelism.tp),
        "--dp": (measured.parallelism.dp, deployment.parallelism.dp),
        "--pp": (measured.parallelism.pp, deployment.parallelism.pp),
        "engine": (profile.engine.kind, deployment.engine.kind),
        "weight format": (measured.model.quantization, deployment.model.quantization),
        "KV format": (measured.kv_cache_dtype, deployment.kv_cache_dtype),
        "expert parallelism": (measured.parallelism.ep, deployment.parallelism.ep),
    }
    return [name for name, (was, now) in aspects.items() if was != now]


def check_can_follow(profile: Profile, model: Model, gpu: Gpu, hardware: Hardware) -> None:
    """Refuses other hardware under a stand-in. Naming what it did not know may be naming the measured server."""
    if profile.carries_over:
        return
    asked = _under_measured_engine(profile, model, gpu, hardware)
    knows_model = profile.hardware.model != UNKNOWN
    is_known = {"GPU": profile.hardware.gpu != UNKNOWN, "--tp": True, "--dp": True, "--pp": True}
    if changed := [name for name in differences(profile, asked) if is_known.get(name, knows_model)]:
        raise InputError(
            f"the profile describes only the measured server ({_described(profile)}), "
            f"and cannot follow a change of {', '.join(changed)}. {_REMEDY}"
        )


def with_fingerprints(profile: Profile) -> Profile:
    """Records the GPU's figures and the model's shape, so that a later change to their descriptions is noticed."""
    measured = measured_deployment(profile)
    return replace(profile, gpu_figures=_figures(measured.gpu), model_shape=_shape(measured.model))


def _figures(gpu: Gpu) -> dict[str, float | bool | str]:
    figures = dataclasses.asdict(gpu).items()
    return {name: value for name, value in figures if name not in _NOT_OF_SPEED and value is not None}


def _shape(model: Model) -> tuple[int, ...]:
    """Fine-tunes and copies in other formats count as the same model."""
    attention = model.attention[0]
    return model.layers, model.hidden_size, attention.heads, attention.kv_heads, round(model.parameters, -8)


def _described(profile: Profile) -> str:
    hardware = profile.hardware
    model = "an unknown model" if hardware.model == UNKNOWN else hardware.model
    sizes = " ".join(f"--{name} {size}" for name in PARALLEL_SIZES if (size := getattr(hardware, name)))
    return f"{model} on {'an unknown GPU' if hardware.gpu == UNKNOWN else hardware.gpu} at {sizes}"


# Whether the profile can be true


def check_can_plan(profile: Profile) -> None:
    """Refuses an impossibly quick profile. It still replays and validates, which is how to find its fault."""
    if speed := impossible_speed(profile):
        raise InputError(
            f"the profile {speed}, which no GPU can, so a fleet planned with it would be too small. "
            "Check the units of its measurements, --replicas and --tp, and calibrate again; or leave out --profile."
        )


def impossible_speed(profile: Profile) -> str | None:
    """Says what is too quick, in words that follow "The profile". A stand-in is held to the quickest of servers."""
    if profile.carries_over:
        return beyond_peak(profile, _MAX_PEAK_SHARE)
    timed = measured_deployment(profile)
    timer = StepTimer(PoolSpec(cost=step_cost(timed, profile.constants_for(timed.gpu, timed.engine))))
    step_ms = 1e3 * int(timer.token_terms_ps(0, 1) + timer.host_ps(1)) / PS_PER_S
    return f"takes {step_ms:.2g} ms per decode step" if step_ms < SHORTEST_STEP_MS else None


def beyond_peak(profile: Profile, tolerance: float) -> str | None:
    """Says where the fitted kernels beat the GPU's datasheet by more than this factor."""
    gpu, model = load_gpu(str(profile.hardware.gpu)), _model_at_hand(profile.hardware)
    share, work = largest_share_of_peak(profile.constants_for(gpu, profile.engine), model)
    return f"runs at {share:,.1f} times the datasheet's peak in {work}" if share > tolerance else None


# Use beyond what the profile measured


def profile_warnings(
    profile: Profile, unlike_profile: list[str], is_disaggregated: bool, traffic: Trace | RunLog
) -> Iterator[str]:
    """Yields a warning for other hardware or pools, one for a poor fit, and one for other traffic, as each applies."""
    if unlike_profile:
        yield _hardware_warning(profile, ", ".join(unlike_profile))
    elif is_disaggregated != profile.seen.is_disaggregated:
        kind = "disaggregated" if is_disaggregated else "colocated"
        yield f"The profile measured no {kind} fleet, so the error is taken to be that of no calibration."
    if profile.doubts:
        yield f"The profile is a poor fit: it {'; it '.join(profile.doubts)}. Calibrate again, and heed the warnings."
    if beyond := "; ".join(_beyond_range(profile, traffic)):
        yield f"Outside the range that the profile saw: {beyond}. Measuring such loads would narrow the error."


def _hardware_warning(profile: Profile, changed: str) -> str:
    if not profile.carries_over:
        return (
            f"Step times and their error are those of the measured server ({_described(profile)}), "
            f"whatever is named here as its {changed}. For any other server, this answer is wrong."
        )
    is_edited = not _needs_fetching(profile.hardware) and differences(profile, measured_deployment(profile))
    edited = " (its description has changed since)" if is_edited else ""
    return (
        f"The profile measured {_described(profile)}{edited}; here these differ: {changed}. Its corrections "
        "are carried over to the physical model, which is a guess: the error is taken to be that of no calibration."
    )


def _beyond_range(profile: Profile, traffic: Trace | RunLog) -> Iterator[str]:
    trace, seen = traffic if isinstance(traffic, Trace) else traffic.trace, profile.seen
    for noun, lengths, (least, most) in (
        ("prompts", trace.prompt_tokens, seen.prompt_tokens),
        ("outputs", trace.output_tokens, seen.output_tokens),
    ):
        # Short requests cost little, so they matter only where they are the rule.
        is_short = np.mean(lengths < least / _OUTSIDE_FACTOR**3) > 0.5
        if is_short or np.mean(lengths > most * _OUTSIDE_FACTOR) > _OUTSIDE_SHARE:
            yield f"{noun} of {lengths.min():,} to {lengths.max():,} tokens (it saw {least:,} to {most:,})"
    if isinstance(traffic, RunLog):
        running, (fewest, busiest) = running_requests(traffic), seen.running_requests
        if len(running) and not fewest / _OUTSIDE_FACTOR**3 <= running.mean() <= busiest * _OUTSIDE_FACTOR + 1:
            yield f"{running.mean():,.0f} requests at once on a replica (it saw {fewest:,.0f} to {busiest:,.0f})"


def error_at(profile: Profile, error: ModelError, log: RunLog) -> ModelError:
    """Returns the error of this run, which widens as its batches and lengths leave the measured ones behind."""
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
    return _grown(error, batches + _LESSER_WEIGHT * lesser)


def error_of_lengths(error: ModelError, trace: Trace) -> ModelError:
    """Returns the error with no profile, which widens in the same way beyond the lengths of public measurements."""
    lengths = trace.prompt_tokens.astype(np.int64) + trace.output_tokens
    doublings = _doublings_beyond(lengths, (1, _LONGEST_MEASURED_TOKENS)) if len(trace) else 0
    return _grown(error, _LESSER_WEIGHT * doublings)


def _grown(error: ModelError, doublings: float) -> ModelError:
    distance = min(doublings, _MAX_DOUBLINGS)
    if distance < _LEAST_DOUBLINGS:
        return error
    tpot, ttft = (
        ErrorRange(max(round(own.low * growth.low**distance, 3), 0.001), round(own.high * growth.high**distance, 3))
        for own, growth in ((error.tpot, _ERROR_GROWTH.tpot), (error.ttft, _ERROR_GROWTH.ttft))
    )
    return ModelError(tpot=tpot, ttft=ttft)


def _doublings_beyond(values: NDArray[np.number], seen: tuple[float, float]) -> float:
    """Returns how far values lie outside a range. It is a root mean square, so that a tail of long requests counts."""
    ratios = values / np.maximum(np.clip(values, *seen), 1)
    return float(np.sqrt(np.mean(np.log2(ratios) ** 2)))


def running_requests(log: RunLog) -> NDArray[np.float64]:
    """Counts, at each served request's first token, those being decoded per replica, itself included."""
    return _present(log, log.first_token_ns)


def requests_in_flight(log: RunLog) -> NDArray[np.float64]:
    """Counts, at each served request's arrival, those waiting or running per replica, itself included."""
    return _present(log, log.arrival_ns)


def _present(log: RunLog, since_ns: NDArray[np.int64]) -> NDArray[np.float64]:
    served = log.served
    since_ns, end_ns = since_ns[served], log.end_ns[served]
    begun = np.searchsorted(np.sort(since_ns), since_ns, side="right")
    ended = np.searchsorted(np.sort(end_ns), since_ns, side="left")
    replicas = int(np.count_nonzero(np.bincount(log.replica[served])))
    return np.asarray(np.maximum((begun - ended) / max(replicas, 1), 1.0))
