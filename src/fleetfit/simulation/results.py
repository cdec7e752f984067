"""What a replay returns. Field names are the JSON keys."""

import math
from collections.abc import Sequence
from dataclasses import replace
from importlib import import_module
from os import PathLike, fspath
from statistics import fmean, stdev
from typing import TYPE_CHECKING, Any, cast, get_args, get_origin

import numpy as np
from msgspec import Struct, structs

from fleetfit.analysis.intervals import student_t
from fleetfit.analysis.run_log import RunLog
from fleetfit.analysis.summary import Latency, RequestCounts, RequestFigures, SessionFigures, TenantFigures, Throughput
from fleetfit.analysis.traffic import TrafficProfile
from fleetfit.analysis.verdicts import LimitCheck, MissedWindow, RejectionCheck, Verdict, WorstWindow, worst_verdict
from fleetfit.engine import REASON_NAMES, STATUS_NAMES, Role
from fleetfit.errors import InputError
from fleetfit.files import check_output_path
from fleetfit.hardware import ModelError, Parallelism
from fleetfit.scenario.parsing import METRICS
from fleetfit.scenario.settings import FORMAT, Scenario
from fleetfit.simulation.fleet import StockVllm
from fleetfit.simulation.pricing import Purchase
from fleetfit.simulation.queueing import PrefillQueue
from fleetfit.units import NS_PER_MS
from fleetfit.workload import Labels, Trace, write_trace
from fleetfit.workload.trace import Reading
from fleetfit.workload.write import as_frame

if TYPE_CHECKING:
    import polars as pl

_STATISTICS = ("mean", "p50", "p90", "p95", "p99", "max")


def plain(value: Any) -> Any:
    """Convert a value to what JSON would hold. Private fields are left out, and an infinite latency becomes None."""
    if isinstance(value, Struct):
        return {name: plain(getattr(value, name)) for name in value.__struct_fields__ if name[0] != "_"}
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


class Result:
    """The base of each struct that a command returns."""

    __slots__ = ()

    def to_dict(self) -> dict[str, Any]:
        """Return what `--json` prints."""
        document: dict[str, Any] = plain(self)
        return document

    def to_frame(self) -> "pl.DataFrame":
        """Return its main table as a Polars frame."""
        return frame_of(self.rows())

    def rows(self) -> list[dict[str, Any]]:
        """That table is by default its first list of records, such as a plan's candidates, or else one row."""
        for field in structs.fields(cast("Struct", self)):
            if get_origin(field.type) is tuple and isinstance(get_args(field.type)[0], type(Struct)):
                return [row_of(record) for record in getattr(self, field.name)]
        return [row_of(self)]

    def __init_subclass__(cls) -> None:
        # Struct comes first among the bases, and would spell out every field.
        cls.__repr__ = Result.__repr__  # type: ignore[method-assign]

    def __repr__(self) -> str:
        return _shown("summary", self)

    def __str__(self) -> str:
        return _shown("as_text", self)

    def _repr_html_(self) -> str:
        return _shown("as_html", self)


def _shown(form: str, result: Result) -> str:
    """The reports import the results, and are slow to load, so they are looked up only when one is shown."""
    return str(getattr(import_module("fleetfit.report.terminal"), form)(result))


def row_of(record: Any, prefix: str = "") -> dict[str, Any]:
    """Return a struct's fields as cells. One within it has dotted names, and lists of records are left out."""
    if hasattr(record, "row"):
        return dict(record.row())
    row: dict[str, Any] = {}
    for name, value in (record if isinstance(record, dict) else structs.asdict(record)).items():
        if isinstance(value, ReplayResult):
            row |= {prefix + key: figure for key, figure in replay_figures(value).items() if prefix + key not in row}
        elif isinstance(value, Struct | dict) and not isinstance(value, Scenario | Result):
            row |= row_of(value, f"{prefix}{name}.")
        elif all(isinstance(each, str | int | float | None) for each in (value if type(value) is tuple else [value])):
            row[f"{prefix}{name}"] = plain(value)
    return row


def frame_of(rows: list[dict[str, Any]]) -> "pl.DataFrame":
    """Return rows as a frame. A cell that a row lacks is null, and so is an infinite one, as in the JSON."""
    import polars as pl

    names = dict.fromkeys(name for row in rows for name in row)
    return pl.DataFrame([pl.Series(name, [plain(row.get(name)) for row in rows], strict=False) for name in names])


class InspectResult(TrafficProfile, Result, frozen=True, kw_only=True):
    format: int = FORMAT


class PoolFigures(Struct, frozen=True, kw_only=True):
    gpu: str | None
    tp: int
    dp: int
    pp: int
    ep: bool
    replicas: int
    # The GPUs of all these replicas.
    gpus: int
    utilization: float | None
    # Each data-parallel rank has a cache of this size.
    kv_tokens: int | None
    scheduler: str
    # Whether vLLM runs this scheduler and preemption mode as it ships: yes, no, or what it takes.
    stock_vllm: StockVllm

    @property
    def parallelism(self) -> Parallelism:
        return Parallelism(self.tp, self.dp, self.pp, self.ep)

    @property
    def gpus_per_replica(self) -> int:
        return self.parallelism.gpus


class SwapFigures(Struct, frozen=True, kw_only=True):
    """KV copied to host memory and back. `bytes` counts both ways; None if a token's size is unknown."""

    tokens_out: int
    tokens_in: int
    bytes: int | None


class ReplicaCount(Struct, frozen=True, kw_only=True):
    """A pool's size from this time on the trace's clock. Replicas that are starting or draining are paid for too."""

    time_s: float
    paid: int
    serving: int


class ScalingFigures(Struct, frozen=True, kw_only=True):
    """How a fleet that changes size fared. Windows are those of the SLO, or five minutes."""

    replicas: dict[str, tuple[ReplicaCount, ...]]
    windows: int
    missed_windows: tuple[MissedWindow, ...]
    purchases: tuple[Purchase, ...]


class ReplayResult(Struct, Result, frozen=True, kw_only=True):
    """docs/results.md defines each figure."""

    format: int = FORMAT
    requests: RequestCounts
    # The requests that were not served, by reason, and the attempts beyond each request's first.
    rejections: dict[str, int]
    retries: int
    duration_s: float
    steady_state: bool
    stable: bool
    # The limits held, but the verdict is marginal, as a little more load costs the fleet its prefix cache for good.
    near_tipping_point: bool
    preemptions: int
    swap: SwapFigures
    prefix_hit_rate: float | None
    kv_tokens: int | None
    ttft_ms: Latency
    tpot_ms: Latency
    itl_ms: Latency
    e2e_ms: Latency
    queue_ms: Latency
    throughput: Throughput
    slo_attainment: float | None
    pools: dict[Role, PoolFigures]
    classes: dict[str, RequestFigures]
    tenants: dict[str, TenantFigures]
    fairness_index: float | None
    sessions: SessionFigures | None
    queueing: PrefillQueue | None
    limits: tuple[LimitCheck, ...]
    rejection_limit: RejectionCheck | None
    # By the name of each limit, or of the P99 of TTFT and TPOT where there are none. Empty in steady state.
    worst_five_minutes: dict[str, WorstWindow]
    verdict: Verdict | None
    # Where generated traffic has an end: the verdict if it went on.
    long_run_verdict: Verdict | None
    # From the first arrival to the last end, or over the whole of an hourly profile.
    gpu_hours: float
    # The share of that time which throughputs are over: below 1 if a profile begins or ends idle, and for a peak hour.
    active_share: float
    scaling: ScalingFigures | None
    cost_per_hour: float | None
    purchases: tuple[Purchase, ...] = ()
    calibrated: bool | None
    model_error: ModelError | None
    # How the trace's file was read, and which rows were left out.
    reading: Reading | None
    warnings: tuple[str, ...]
    notes: tuple[str, ...]
    scenario: Scenario
    # The files that --deploy wrote.
    manifests: tuple[str, ...] = ()
    _log: RunLog | None

    def without_requests(self) -> "ReplayResult":
        """Return a copy that holds only the figures, and so takes little memory."""
        return structs.replace(self, _log=None)

    def has_requests(self) -> bool:
        return self._log is not None

    def lasting_verdict(self) -> Verdict:
        """Return the verdict as a plan needs it: the run must pass, and so must the load that it stands for."""
        return worst_verdict([self.verdict or "fail", self.long_run_verdict or "pass"])

    def all_checks(self) -> tuple[LimitCheck | RejectionCheck, ...]:
        return self.limits if self.rejection_limit is None else (*self.limits, self.rejection_limit)

    def binding_check(self) -> LimitCheck | RejectionCheck:
        """Return the check that is nearest its limit, or furthest over it. There must be at least one."""
        return max(self.all_checks(), key=lambda check: check.share_of_limit)

    def holds_worst_five_minutes(self) -> bool:
        windows = self.worst_five_minutes
        return all(windows[check.name].value_ms <= check.limit_ms for check in self.limits if check.name in windows)

    def write_requests(self, path: str | PathLike[str]) -> None:
        """Write one CSV row per request, in input order. The file is again a trace."""
        check_output_path(fspath(path), [self.scenario.workload.trace])
        trace, columns = self._request_columns()
        write_trace(trace, fspath(path), columns)

    def to_frame(self) -> "pl.DataFrame":
        """Return the rows of `write_requests` as a Polars frame."""
        import polars as pl

        return as_frame(*self._request_columns()).cast(dict.fromkeys(("replica", "prefix_hit_tokens"), pl.Int64))

    def _request_columns(self) -> tuple[Trace, dict[str, Any]]:
        log = self._log
        if log is None:
            raise InputError("this result kept only its figures. Replay its scenario to get the requests.")
        latencies_ms = {
            f"{metric}_ms": np.round(log.latency_ns(metric)) / NS_PER_MS
            for metric in ("queue", "ttft", "tpot", "e2e", "max_gap")
        }
        columns: dict[str, Any] = {
            "status": Labels(log.status.astype(np.int32), STATUS_NAMES),
            "replica": np.where(log.served, log.replica, np.nan),
            **latencies_ms,
            "preemptions": log.preemptions,
            "prefix_hit_tokens": np.where(log.served, log.cached_tokens, np.nan),
            "attempts": log.attempts,
            "reason": Labels(log.reason.astype(np.int32), REASON_NAMES),
        }
        return replace(log.trace, arrival_ns=log.arrival_ns), columns


def has_diverged(result: ReplayResult) -> bool:
    """Say whether a steady state was never reached. The latencies then only say how long the run was."""
    return result.steady_state and not result.stable


def replay_figures(result: ReplayResult) -> dict[str, Any]:
    """Return the figures that stand for a replay in a row of a table."""
    figures: dict[str, Any] = {"verdict": result.verdict, "stable": result.stable, "duration_s": result.duration_s}
    for metric in METRICS:
        latency = getattr(result, f"{metric}_ms")
        figures |= {f"{metric}_{statistic}_ms": getattr(latency, statistic) for statistic in _STATISTICS}
        figures[f"{metric}_p99_low_ms"], figures[f"{metric}_p99_high_ms"] = latency.p99_interval or (None, None)
    figures |= structs.asdict(result.throughput) | structs.asdict(result.requests)
    figures |= {"slo_attainment": result.slo_attainment, "preemptions": result.preemptions}
    figures |= {"prefix_hit_rate": result.prefix_hit_rate, "retries": result.retries, "gpu_hours": result.gpu_hours}
    if result.scaling is not None:
        figures["missed_windows"] = len(result.scaling.missed_windows)
    if result.sessions is not None:
        figures |= {f"session_{name}_ms": getattr(result.sessions.time_ms, name) for name in _STATISTICS}
    if result.tenants:
        figures["fairness_index"] = result.fairness_index
    figures |= {f"{name}_utilization": pool.utilization for name, pool in result.pools.items()}
    if result.queueing is not None:
        figures |= {
            f"queueing_{name}": value for name, value in structs.asdict(result.queueing).items() if name != "staffing"
        }
    for name, of_class in result.classes.items():
        for metric in METRICS:
            latency = getattr(of_class, f"{metric}_ms")
            figures |= {f"{name}:{metric}_mean_ms": latency.mean, f"{name}:{metric}_p99_ms": latency.p99}
    return figures


# Several seeds as one result


def mean_interval(values: Sequence[float]) -> tuple[float, float] | None:
    """Return the 95% interval of the mean of independent values."""
    if len(values) < 2 or not all(map(math.isfinite, values)):
        return None
    half_width = student_t(len(values) - 1) * stdev(values) / math.sqrt(len(values))
    return fmean(values) - half_width, fmean(values) + half_width


def combined(results: Sequence[ReplayResult]) -> ReplayResult:
    """Join several seeds. Figures are means, intervals are those of the means, and the verdict is the worst."""
    if len(results) == 1:
        return results[0]
    verdicts = [result.verdict for result in results if result.verdict]
    lasting = [result.long_run_verdict for result in results if result.long_run_verdict]
    mean: ReplayResult = _mean(results)
    return structs.replace(
        mean,
        rejections={
            reason: round(fmean(result.rejections.get(reason, 0) for result in results)) for reason in mean.rejections
        },
        stable=all(result.stable for result in results),
        near_tipping_point="fail" not in verdicts and any(result.near_tipping_point for result in results),
        verdict=worst_verdict(verdicts) if verdicts else None,
        long_run_verdict=worst_verdict(lasting) if lasting else None,
        warnings=max((result.warnings for result in results), key=len),
    )


def _mean(values: Sequence[Any]) -> Any:
    """Average one field across the seeds. Text, and whatever else is not a figure, is the first seed's."""
    values = [value for value in values if value is not None] or [None]
    first = values[0]
    if isinstance(first, WorstWindow):
        return max(values, key=lambda window: window.value_ms)
    if isinstance(first, ScalingFigures):
        return max(values, key=lambda figures: len(figures.missed_windows))
    if isinstance(first, Struct) and not isinstance(first, Scenario):
        return _mean_struct(values)
    if isinstance(first, dict):
        keys = dict.fromkeys(key for value in values for key in value)
        return {key: _mean([value.get(key) for value in values]) for key in keys}
    if isinstance(first, tuple) and first and isinstance(first[0], Struct):
        return tuple(_mean(items) for items in zip(*values, strict=True))
    if isinstance(first, bool) or not isinstance(first, int | float) or all(value == first for value in values):
        return first
    return round(fmean(values)) if isinstance(first, int) else fmean(values)


def _mean_struct(values: Sequence[Any]) -> Struct:
    fields = {name: _mean([getattr(value, name) for value in values]) for name in values[0].__struct_fields__}
    if isinstance(values[0], Latency):
        fields["p99_interval"] = _latency_interval([value.p99 for value in values])
    elif isinstance(values[0], LimitCheck):
        fields["interval_ms"] = _latency_interval([value.value_ms for value in values])
    if isinstance(values[0], LimitCheck | RejectionCheck):
        fields["verdict"] = worst_verdict(value.verdict for value in values)
        fields["share_of_limit"] = max(value.share_of_limit for value in values)
    struct: Struct = type(values[0])(**fields)
    return struct


def _latency_interval(values_ms: Sequence[float | None]) -> tuple[float, float] | None:
    bounds = mean_interval([value for value in values_ms if value is not None])
    return bounds and (max(bounds[0], 0.0), bounds[1])
