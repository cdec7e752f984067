"""What the engine's tests share: small fleets written by hand, and one way to run the engine or the reference."""

from dataclasses import replace

import numpy as np
import pytest
from random_fleets.dice import CLASSES, TENANTS
from reference import Row, simulate
from reference.columns import COLUMNS, POOL_TOTALS, as_columns

from fleetfit.engine.spec import UNLIMITED, FleetSpec, LinkSpec, PoolSpec, StepCost
from fleetfit.workload.trace import Calls, Labels, Ragged, Trace

MS = 1_000_000
PS_PER_MS = 1_000_000_000
TEN_MS_STEPS = StepCost(base_ps=10 * PS_PER_MS)
FIFTY_MS_LATENCY = LinkSpec(latency_ns=50 * MS)
ONE_MS_A_TOKEN = LinkSpec(latency_ns=5 * MS, token_ps=PS_PER_MS)


def ms(*times_ms):
    return [time_ms * MS for time_ms in times_ms]


def pool(cost=TEN_MS_STEPS, **settings):
    settings.setdefault("max_num_seqs", settings.get("token_budget", UNLIMITED))
    return PoolSpec(cost=cost, **settings)


def fleet(*pools, **settings):
    if len(pools) == 2:
        pools = replace(pools[0], role="prefill"), replace(pools[1], role="decode")
    return FleetSpec(pools=pools, **settings)


def as_ragged(lists, *value_shape):
    values = np.array([value for values in lists for value in values], np.int64).reshape(-1, *value_shape)
    return Ragged.of_lengths(np.array([len(values) for values in lists]), values)


def as_calls(calls):
    return Calls(
        number=np.array([call.number for call in calls], np.int32),
        think_ns=np.array([call.think_ns for call in calls], np.int64),
        parents=as_ragged([call.parents for call in calls]),
    )


def as_trace(rows):
    """An optional column that no row uses is left out."""
    columns = Row(*zip(*(Row(*row) for row in rows), strict=True))
    labels = {"class": Labels(np.array(columns.class_index, np.int32), tuple(f"class-{n}" for n in range(CLASSES)))}
    if any(columns.tenant):
        labels["tenant"] = Labels(np.array(columns.tenant, np.int32), tuple(f"tenant-{n}" for n in range(TENANTS)))
    if any(columns.session):
        # Codes that are not in order of first appearance, so that nothing can lean on that.
        names = tuple(sorted(set(columns.session), reverse=True))
        labels["session"] = Labels(np.array([names.index(name) for name in columns.session], np.int32), names)
    return Trace(
        arrival_ns=np.array(columns.arrival_ns, np.int64),
        prompt_tokens=np.array(columns.prompt_tokens, np.int32),
        output_tokens=np.array(columns.output_tokens, np.int32),
        priority=np.array(columns.priority, np.int32),
        labels=labels,
        prefixes=as_ragged(columns.prefix, 2) if any(columns.prefix) else None,
        cached_tokens=np.array(columns.assumed_tokens, np.int32) if any(columns.assumed_tokens) else None,
        calls=as_calls(columns.call) if any(columns.call) else None,
    )


def engine_columns(spec, rows):
    # Imported here so that the reference's own tests still run when the engine is broken.
    from fleetfit.engine import REASON_NAMES, STATUS_NAMES
    from fleetfit.simulation.run import run_trace

    trace = as_trace(rows)
    log = run_trace(spec, trace)
    columns = {name: getattr(log, name).tolist() for name in COLUMNS if name != "input_row"}
    columns["input_row"] = list(range(len(log))) if trace.calls is None else log.trace.input_row.tolist()
    columns["status"] = [STATUS_NAMES[code] for code in columns["status"]]
    columns["reason"] = [REASON_NAMES[code] for code in columns["reason"]]
    columns["paid_ns"] = [log.replica_time_ns(pool, 0) for pool in range(len(spec.pools))]
    return columns | {name: list(getattr(log, name)) for name in POOL_TOTALS if name != "paid_ns"}


def reference_columns(spec, requests):
    return as_columns(simulate(spec, requests))


on_both_simulators = pytest.mark.parametrize("run", [reference_columns, engine_columns], ids=["reference", "engine"])


def check_timeline(run, spec, requests, expected):
    columns = run(spec, requests)
    assert {column: columns[column] for column in expected} == expected
