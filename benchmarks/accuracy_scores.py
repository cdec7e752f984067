"""Predicts every public measurement without having been fitted to it, and sets the stated ranges from those errors."""

import math
import time
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from itertools import pairwise
from pathlib import Path

import numpy as np
from accuracy_data import Row

from fleetfit import InputError
from fleetfit.calibration.calibrate import calibrate_measurements
from fleetfit.calibration.case import ConstantsFor
from fleetfit.calibration.formats import read_measurements
from fleetfit.calibration.measurements import RequestRun
from fleetfit.calibration.results import Comparison
from fleetfit.calibration.validate import validate_measurements
from fleetfit.hardware import ErrorRange, ModelError, load_engine, load_gpu
from fleetfit.hardware.evidence import classes_of
from fleetfit.scenario.loading import load_scenario
from fleetfit.scenario.settings import DEFAULT_ENGINE, Scenario
from fleetfit.simulation.fleet import at_speed
from fleetfit.workload.trace import Floats

RANGES_FILE = Path(__file__).parents[1] / "src" / "fleetfit" / "hardware" / "data" / "ranges.toml"
_CHANGE_WITH_THE_LOAD = ("concurrency", "count", "max_num_seqs")
COVERAGE, _USUAL_SHARE, _UNSEEN_QUEUE = 0.87, 0.85, 0.2
FEWEST_ROWS, FITTED_ROW_STRIDE, FITTED_REQUESTS = 8, 4, 150
# As the runs' notes state them. One of the 2,588 blocks is vLLM's placeholder.
_RUN_SETTINGS = {"model": "llama-3.1-8b", "engine": "vllm-0.19", "max_num_batched_tokens": 2_048, "front_end": "0ms"}
RUNS = {
    "rtx4090_llama8b": {"gpu": "rtx-4090", "max_num_seqs": 256, "kv_tokens": 2_587 * 16},
    "rtxpro6000_llama8b": {"gpu": "rtx-pro-6000", "max_num_seqs": 128},
}


@dataclass(frozen=True, eq=False)
class Scored:
    row: Row
    # TPOT and TTFT, which are NaN if the row was refused or the figure not measured.
    predicted_ms: Floats

    @property
    def ratios(self) -> Floats:
        """Measured over predicted."""
        return self.row.measured_ms[:2] / self.predicted_ms

    @cached_property
    def classes(self) -> list[str]:
        if not self.row.resolved:
            return []
        _, fleet = self.row.resolved
        assert fleet.decode_pool.deployment
        return classes_of(fleet.decode_pool.deployment, fleet.traits)


def errors_of(scored: Iterable[Scored], metric: int) -> Floats:
    """Predicted over measured, less 1. A row that was measured but not predicted has an infinite error."""
    measured = (item for item in scored if item.row.measured_ms[metric] > 0)
    return np.nan_to_num([1 / item.ratios[metric] - 1 for item in measured], nan=math.inf)


# The stated ranges


def class_ranges(scored: Sequence[Scored]) -> dict[str, ModelError]:
    members = defaultdict(list)
    for item in scored:
        # A server that did not queue where we do had other limits, which is no error of its step times.
        if item.classes and not item.ratios[1] < _UNSEEN_QUEUE:
            members[item.classes[0]].append(item)
    return {name: narrowest_range(items) for name, items in members.items()}


def narrowest_range(scored: Sequence[Scored]) -> ModelError:
    """For each metric, the narrowest range about 1 that holds `COVERAGE` of measured over predicted.

    The rows of a model and GPU pair err together, so the fewer pairs there are, the more the range is widened.
    """
    ranges, margin = [], 1 + 1 / len({item.row.pair for item in scored})
    for ratios in np.array([item.ratios for item in scored]).T:
        logs = margin * np.sort(np.log(ratios[np.isfinite(ratios)]))
        held = min(len(logs), math.ceil(COVERAGE * (len(logs) + 1)))
        lows, highs = np.minimum(logs[: len(logs) - held + 1], 0), np.maximum(logs[held - 1 :], 0)
        best = np.argmin(highs - lows)
        # That range may lean to one side by chance, so each end reaches at least as far as most errors do.
        usual = np.quantile(np.abs(logs), _USUAL_SHARE)
        lows, highs = np.minimum(lows, -usual), np.maximum(highs, usual)
        ranges.append(
            ErrorRange(math.floor(100 * math.exp(lows[best])) / 100, math.ceil(100 * math.exp(highs[best])) / 100)
        )
    return ModelError(tpot=ranges[0], ttft=ranges[1])


def write_ranges(scored: Sequence[Scored], from_kernels_alone: Sequence[Scored]) -> None:
    """A fleet unlike any that was measured gets the error that the kernels' constants have on AMD and PCIe cards."""
    ranges = class_ranges(scored) | {"unmeasured": narrowest_range(from_kernels_alone)}
    lines = ["# Written by benchmarks/accuracy.py. hardware/evidence.py says which classes a fleet is in."]
    for name, error in sorted(ranges.items()):
        rows = (item.row for item in scored if item.classes[:1] == [name] and not item.row.is_doubted)
        counts = Counter(load_gpu(gpu).name for gpu, _ in {(row.pair[1], row.deployment) for row in rows})
        lines += ["", f"[{name}]"]
        lines += [f"error.{m} = {{ low = {error.of(m).low}, high = {error.of(m).high} }}" for m in ("tpot", "ttft")]
        lines.append(f"deployments = {{ {', '.join(f'{gpu} = {count}' for gpu, count in sorted(counts.items()))} }}")
    RANGES_FILE.write_text("\n".join(lines) + "\n")


def covered(scored: Sequence[Scored], folds: Mapping[Hashable, ConstantsFor]) -> dict[Scored, Floats]:
    """Whether each predicted row's TPOT and TTFT are within a range that was set without its model and GPU pair."""
    found = {}
    for pair in {item.row.pair for item in scored}:
        ranges = class_ranges([item for item in scored if item.row.pair != pair])
        for item in scored:
            if item.row.pair == pair and item.row.resolved and np.isfinite(item.predicted_ms).any():
                error = reduce(ModelError.widened, [ranges[name] for name in item.classes if name in ranges])
                found[item] = _is_within(item, error, folds[pair])
    return found


def _is_within(item: Scored, error: ModelError, constants: ConstantsFor) -> Floats:
    assert item.row.resolved
    case, spec, within = item.row.resolved[0], item.row.spec(constants), np.full(2, math.nan)
    for metric, ends in enumerate((error.tpot, error.ttft)):
        if np.isfinite(item.ratios[metric]):
            # In a closed loop, every latency grows as the step times do.
            low_ms, high_ms = (
                factor * item.predicted_ms[metric]
                if case.traffic.closed_loop
                else item.row.leading(case.predict(at_speed(spec, factor)))[metric]
                for factor in (ends.low, ends.high)
            )
            if metric and (assumed := case.assumptions(item.row.resolved[1], constants)).compile_s:
                low_ms = ends.low * item.row.leading(case.predict(spec, assumed=assumed._replace(compile_s=0)))[metric]
            within[metric] = low_ms <= item.row.measured_ms[metric] <= high_ms
    return within


# What a buyer needs


def throughput_errors(scored: Sequence[Scored]) -> Floats:
    """For each closed-loop sweep: the error of the throughput at a TPOT limit, halfway up those that were measured."""
    sweeps = defaultdict(list)
    for item in scored:
        if item.row.load.settings.get("workload.concurrency") and np.isfinite(item.row.measured_ms[:2]).all():
            others = ((k, str(v)) for k, v in item.row.load.settings.items() if not k.endswith(_CHANGE_WITH_THE_LOAD))
            sweeps[item.row.deployment, frozenset(others)].append(item)
    errors = []
    for items in sweeps.values():
        clients = np.array([item.row.load.settings["workload.concurrency"] for item in items])
        if len(set(clients)) < 3:
            continue
        measured_ms, predicted_ms = (
            np.array(ms) for ms in zip(*((i.row.measured_ms[:2], i.predicted_ms) for i in items), strict=True)
        )
        if np.isnan(predicted_ms).any():
            errors.append(math.inf)
            continue
        limit_ms, gaps = (
            (measured_ms[:, 0].min() + measured_ms[:, 0].max()) / 2,
            items[0].row.resolved[0].mean_tokens[1] - 1,
        )
        real, ours = (_throughput_at(limit_ms, clients, ms, gaps) for ms in (measured_ms, predicted_ms))
        errors.append(ours / real - 1 if real else math.nan)
    return np.array([error for error in errors if not math.isnan(error)])


def _throughput_at(limit_ms: float, clients: Floats, latencies_ms: Floats, gaps: float) -> float:
    """The most requests per ms within the limit, on straight lines between the loads. It is 0 below the lightest."""
    order = np.argsort(clients, kind="stable")
    points = list(zip(latencies_ms[order, 0], (clients / (latencies_ms @ [gaps, 1]))[order], strict=True))
    passing = [rate for tpot_ms, rate in points if tpot_ms <= limit_ms]
    for (low_ms, low_rate), (high_ms, high_rate) in pairwise(points):
        if low_ms <= limit_ms < high_ms:
            passing.append(float(np.interp(limit_ms, (low_ms, high_ms), (low_rate, high_rate))))
    return max(passing, default=0)


def disagreements(rows: Sequence[Row]) -> dict[Row, Floats]:
    """How far each row is from the others of the same hardware, engine and load, from another release or source."""
    twins = defaultdict(list)
    for row in rows:
        if row.resolved and not row.is_doubted and row.resolved[0].traffic.closed_loop:
            case, fleet = row.resolved
            pools = tuple((pool.parallelism, pool.spec.replicas, bool(pool.spec.draft)) for pool in fleet.pools)
            lengths = tuple(round(math.log(tokens, 1.25)) for tokens in case.mean_tokens)
            assert fleet.model
            twins[
                row.pair, fleet.model.quantization, row.load.tags["engine"], pools, lengths, case.traffic.clients
            ].append(row)
    found = {}
    for same in twins.values():
        for row in same:
            release = row.load.tags["source"], row.load.tags.get("version")
            if others := [
                o.measured_ms[:2] for o in same if (o.load.tags["source"], o.load.tags.get("version")) != release
            ]:
                found[row] = np.median(others, axis=0) / row.measured_ms[:2] - 1
    return found


# With a profile


def calibrated(rows: Sequence[Row], folds: Mapping[Hashable, ConstantsFor]) -> dict[Row, list[Comparison]]:
    """Fits a profile to every fourth row of each deployment, and compares the rest. A refused row has no comparisons.

    Each fit starts from constants that never saw its model and GPU pair.
    """
    deployments = defaultdict(list)
    for row in rows:
        deployments[row.group, row.deployment].append(row)
    found, start_s = {}, time.process_time()
    for members in (members for members in deployments.values() if len(members) >= FEWEST_ROWS):
        first, start = members[0], None
        if first.resolved and first.pair in folds:
            engine = load_engine(first.resolved[0].scenario.server.engine or DEFAULT_ENGINE)
            start = folds[first.pair](load_gpu(first.pair[1] or "unknown"), engine)
        rest = [row for index, row in enumerate(members) if index % FITTED_ROW_STRIDE]
        try:
            fitted = [row.load for row in members[::FITTED_ROW_STRIDE]]
            profile = calibrate_measurements(fitted, Scenario(), constants=start).profile
            comparisons = validate_measurements([row.load for row in rest], Scenario(), profile).comparisons
        except InputError:
            comparisons = ()
        found |= {row: [each for each in comparisons if each.point == row.load.origin] for row in rest}
        print(f"  {len(found):,} rows in {time.process_time() - start_s:.0f} s", flush=True)
    return found


def run_errors(data: Path, name: str) -> tuple[dict[str, float], dict[str, float]]:
    """Percent errors on the later requests, by names such as ttft.p99: uncalibrated, and fitted on the earlier."""
    (run,) = read_measurements(data / "runs" / f"{name}.csv")
    assert isinstance(run, RequestRun)
    given = load_scenario(settings=_RUN_SETTINGS | RUNS[name])
    is_early = np.arange(len(run.trace)) < FITTED_REQUESTS
    early, late = (
        replace(run, ttft_ms=np.where(kept, run.ttft_ms, np.nan), e2e_ms=np.where(kept, run.e2e_ms, np.nan))
        for kept in (is_early, ~is_early)
    )
    before, after = (
        {figure: score.median_percent for figure, score in validate_measurements([late], given, profile).scores.items()}
        for profile in (None, calibrate_measurements([early], given).profile)
    )
    return before, after
