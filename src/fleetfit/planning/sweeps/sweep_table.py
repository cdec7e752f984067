"""The points of a sweep or a comparison as a CSV file."""

import math
from collections.abc import Sequence
from typing import Any

from msgspec.structs import asdict

from fleetfit.files import replacing
from fleetfit.planning.results import PlanResult
from fleetfit.planning.sweeps.points import Point
from fleetfit.scenario.languages.slo import METRICS
from fleetfit.simulation.results import ReplayResult
from fleetfit.workload.write import escape_formulas

_PLAN_FIELDS = (
    "gpus",
    "gpu",
    "tp",
    "replicas",
    "prefill",
    "decode",
    "cost_per_hour",
    "cost_per_month",
    "headroom",
    "max_users",
)
_STATISTICS = ("mean", "p50", "p90", "p95", "p99", "max")


def write_points(points: Sequence[Point], path: str) -> None:
    import polars as pl

    rows = [_figures(point) for point in points]
    names = dict.fromkeys(name for row in rows for name in row)
    columns = [pl.Series(name, [row.get(name) for row in rows], strict=False) for name in names]
    frame = pl.DataFrame([escape_formulas(column) if column.dtype == pl.String else column for column in columns])
    frame.columns = escape_formulas(pl.Series(frame.columns)).to_list()
    with replacing(path) as handle:
        handle.write(frame.write_csv(float_scientific=False).encode())


def _figures(point: Point) -> dict[str, Any]:
    result = point.result
    if not isinstance(result, PlanResult):
        figures = _replay_figures(result)
    elif result.best is None:
        figures = {"reason": result.reason}
    else:
        figures = {name: getattr(result.best, name) for name in _PLAN_FIELDS} | _replay_figures(result.best.result)
    if isinstance(result, PlanResult) and result.schedule is not None:
        figures |= {f"schedule_{name}": getattr(result.schedule, name) for name in ("gpu_hours", "cost_per_month")}
    finite = {name: None if value == math.inf else value for name, value in figures.items() if name not in point.set}
    return point.set | finite


def _replay_figures(result: ReplayResult) -> dict[str, Any]:
    figures: dict[str, Any] = {"verdict": result.verdict, "stable": result.stable, "duration_s": result.duration_s}
    for metric in METRICS:
        latency = getattr(result, f"{metric}_ms")
        figures |= {f"{metric}_{statistic}_ms": getattr(latency, statistic) for statistic in _STATISTICS}
        figures[f"{metric}_p99_low_ms"], figures[f"{metric}_p99_high_ms"] = latency.p99_interval or (None, None)
    figures |= asdict(result.throughput) | asdict(result.requests)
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
        figures |= {f"queueing_{name}": value for name, value in asdict(result.queueing).items() if name != "staffing"}
    for name, of_class in result.classes.items():
        for metric in METRICS:
            latency = getattr(of_class, f"{metric}_ms")
            figures |= {f"{name}:{metric}_mean_ms": latency.mean, f"{name}:{metric}_p99_ms": latency.p99}
    return figures
