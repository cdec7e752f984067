"""Where requests spent their time."""

import math

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from fleetfit.analysis.measurement import Measurement
from fleetfit.analysis.run_log import RunLog
from fleetfit.analysis.samples import Floats
from fleetfit.engine.recording.phases import DELAY_COLUMNS
from fleetfit.units import NS_PER_MS

PHASES = ("queue", "prefill", "transfer", "decode", "preempted")
# A request's life, in order. Its pauses lie anywhere within the stretch before them.
STRETCHES = {
    "before_prefill": "queue",
    "prefill": "prefill",
    "prefill_paused": "preempted",
    "before_transfer": "queue",
    "transfer": "transfer",
    "before_decode": "queue",
    "first_step": "decode",
    "decode": "decode",
    "decode_paused": "preempted",
}
_AFTER_FIRST_TOKEN = ("decode", "decode_paused")
_SLOWEST_SHARE = 0.01
_CHUNK_ROWS = 1 << 20


class Breakdown(Struct, frozen=True, kw_only=True):
    """The mean of one latency over some requests, by phase."""

    requests: int
    phases_ms: dict[str, float]


def stretches_ns(log: RunLog, rows: NDArray[np.int64]) -> dict[str, Floats]:
    """For these served requests, which are in rising order. Together they make up the end-to-end time."""
    assert log.timeline is not None, "the run was not recorded"
    delayed = np.array(log.timeline.phases.rows, copy=False)
    recorded = np.array(log.timeline.phases.delays_ns, copy=False).reshape(-1, len(DELAY_COLUMNS))
    nearby = np.flatnonzero((delayed >= rows[0]) & (delayed <= rows[-1]))
    positions = np.searchsorted(rows, delayed[nearby])
    found = rows[positions] == delayed[nearby]
    delays = np.zeros((len(rows), len(DELAY_COLUMNS)))
    delays[positions[found]] = recorded[nearby[found]]
    spans = dict(zip(DELAY_COLUMNS, delays.T, strict=True))
    started_ns, first_token_ns = log.started_ns[rows], log.first_token_ns[rows]
    spans["before_prefill"] = (started_ns - log.arrival_ns[rows]).astype(np.float64)
    spans["prefill"] = np.maximum(first_token_ns - started_ns - delays.sum(axis=1) + spans["decode_paused"], 0)
    spans["decode"] = np.maximum(log.end_ns[rows] - first_token_ns - spans["decode_paused"], 0)
    return {name: spans[name] for name in STRETCHES}


def breakdowns(measurement: Measurement) -> dict[str, dict[str, Breakdown]]:
    """For `ttft` and `e2e`: of `all` the served requests, and of the `slowest` hundredth. Empty if none was served."""
    log = measurement.log
    rows = measurement.rows.start + np.flatnonzero(log.served[measurement.rows])
    if len(rows) == 0:
        return {}
    count = math.ceil(_SLOWEST_SHARE * len(rows))
    everyone = _mean_stretches_ms(log, rows)
    found = {}
    for metric in ("ttft", "e2e"):
        slowest = np.sort(rows[np.argpartition(log.latency_ns(metric, rows), -count)[-count:]])
        found[metric] = {
            "slowest": _by_phase(_mean_stretches_ms(log, slowest), count, metric),
            "all": _by_phase(everyone, len(rows), metric),
        }
    return found


def _mean_stretches_ms(log: RunLog, rows: NDArray[np.int64]) -> dict[str, float]:
    means = dict.fromkeys(STRETCHES, 0.0)
    for start in range(0, len(rows), _CHUNK_ROWS):
        for name, spans_ns in stretches_ns(log, rows[start : start + _CHUNK_ROWS]).items():
            means[name] += float(spans_ns.sum()) / len(rows) / NS_PER_MS
    return means


def _by_phase(stretches_ms: dict[str, float], requests: int, metric: str) -> Breakdown:
    phases_ms = dict.fromkeys(PHASES, 0.0)
    for name, phase in STRETCHES.items():
        if metric == "e2e" or name not in _AFTER_FIRST_TOKEN:
            phases_ms[phase] += stretches_ms[name]
    return Breakdown(requests=requests, phases_ms=phases_ms)
