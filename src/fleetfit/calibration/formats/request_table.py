"""Our table of requests: a trace with `ttft_ms` and `e2e_ms`, as `--requests` writes it."""

import math

import numpy as np

from fleetfit.calibration.formats.document import Document
from fleetfit.calibration.formats.fields import Fields
from fleetfit.calibration.formats.measured import Measured, RequestRun
from fleetfit.errors import InputError
from fleetfit.limits import MAX_SPAN_S
from fleetfit.scenario.settings.trace_reading import TABLE_SETTINGS, TraceReading
from fleetfit.units import format_count
from fleetfit.workload import Trace, read_trace
from fleetfit.workload.read.names import column_key

_COLUMNS = ("ttft_ms", "e2e_ms", "status", "replica")
_STATUSES_WITH_WHOLE_OUTPUT = ("", "completed", "ok", "success", "200")


def matches(document: Document) -> bool:
    from fleetfit.workload.read.columns import is_trace_header

    is_timed = document.has("ttft_ms") or document.has("e2e_ms")
    return document.has("arrival_s") or (is_timed and is_trace_header(document.names, TraceReading()))


def read(document: Document) -> list[Measured]:
    spelt = {column_key(name): name for name in document.names}
    ttft, e2e, status, replica = (spelt.get(column_key(name), name) for name in _COLUMNS)
    if not document.has(ttft) and not document.has(e2e):
        raise InputError(
            f"{document.header_place}: no column ttft_ms or e2e_ms. Add the latencies that were measured, in ms."
        )
    trace = _trace(document)
    rows = document.records
    latencies_ms = np.array([_latencies_ms(row, ttft, e2e) for row in rows])
    unfinished = np.array([row.text(status).lower() not in _STATUSES_WITH_WHOLE_OUTPUT for row in rows])
    latencies_ms[unfinished] = np.nan
    unmeasured = np.isnan(latencies_ms).all(axis=1)
    if unmeasured.all():
        raise InputError(f"{document.path}: no completed request has a ttft_ms or an e2e_ms. Fill them in.")

    notes = [*trace.notes]
    for name, is_blank in zip((ttft, e2e), np.isnan(latencies_ms).all(axis=0), strict=True):
        if is_blank:
            notes.append(f"No request has {name}, so it is not fitted.")
    for reason, chosen in (
        ("a status other than completed", unfinished),
        ("blank latencies", unmeasured & ~unfinished),
    ):
        if chosen.any():
            notes.append(f"{format_count(int(chosen.sum()), 'request')} with {reason}: counted as load, not fitted.")
    ttft_ms, e2e_ms = (latencies_ms if trace.input_row is None else latencies_ms[trace.input_row]).T
    replicas = len({row.text(replica) for row in rows} - {"", "-1"}) or None
    run = RequestRun(
        trace=trace, ttft_ms=ttft_ms, e2e_ms=e2e_ms, replicas=replicas, origin=document.path, notes=tuple(notes)
    )
    return [run]


def _trace(document: Document) -> Trace:
    from fleetfit.workload.read.cells import SKIPPING_HINT

    stated = {name: getattr(document.settings, name) for name in TABLE_SETTINGS}
    try:
        return read_trace(document.path, TraceReading(all_models=True, **stated))
    except InputError as error:
        # Without a row, the load on the server would not be the measured one.
        raise InputError(str(error).removesuffix(SKIPPING_HINT)) from None


def _latencies_ms(row: Fields, ttft: str, e2e: str) -> tuple[float, float]:
    ttft_ms, e2e_ms = (row.number(name, 0, MAX_SPAN_S * 1e3) if name in row else math.nan for name in (ttft, e2e))
    for name, value_ms in ((ttft, ttft_ms), (e2e, e2e_ms)):
        if value_ms == 0:
            raise row.error(name, "is no time at all", "Leave it blank if it was not measured.")
    if e2e_ms < ttft_ms:
        raise row.error(e2e, f"is less than {ttft}", "Give both in milliseconds from the request's arrival.")
    return ttft_ms, e2e_ms
