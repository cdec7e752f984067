"""Plans public deployments with data-parallel attention, and compares the GPUs with those of the real fleets.

    real_fleets.py RESULTS.jsonl [--rows 40] [--seed 0]

Each row keeps its GPU, model, precision, engine, speculation, lengths and concurrency. Its limits are 1.2 times its
mean latencies, and its layout is left open. Rows that RESULTS already has are not run again.

If a plan is far from the real fleet, the real layout tells why. `real_shares` are that fleet's latencies as simulated,
as shares of the limits: 0.83 would be exact, and less means that the model is kinder. `resized` is the smallest fleet
that passes in the real layout, and `dp_1` the plan with tensor parallelism alone. `measured_rival` needs no model:
it is the fewest GPUs with which copies of some other measured fleet serve those clients within the limits.
"""

import argparse
import json
import math
import random
import time
from pathlib import Path
from typing import Any

from accuracy_data import DEFAULT_DATA, read_rows

import fleetfit
from fleetfit.calibration.measurements import LoadPoint
from fleetfit.calibration.scenarios import uncalibrated_scenario_of
from fleetfit.hardware import load_gpu, load_model
from fleetfit.report.phrases import pools
from fleetfit.scenario.keys import changed, flatten, pool_key, unflatten
from fleetfit.scenario.settings import Scenario

GROUPS = ("dp-attention", "split-dp")
SLACK, TOLERANCE = 1.2, 0.25
_COUNTS = ("fleet.replicas", "fleet.prefill", "fleet.decode")
_LAYOUT = ("fleet.", "hardware.tp", "hardware.dp", "hardware.pp", "hardware.enable_expert_parallel")
# These were tuned for the real layout.
_TUNING = (".max_num_seqs", ".max_num_batched_tokens", ".kv_tokens")


def real_scenario(load: LoadPoint) -> Scenario:
    """The row as it ran, under its limits and for as long as it takes to be steady."""
    limits = tuple(
        f"{metric}.{statistic}<={SLACK * load.latencies_ms[metric, statistic]:.3f}ms"
        for metric in ("ttft", "tpot")
        for statistic in ["mean" if (metric, "mean") in load.latencies_ms else "p50"]
    )
    return changed(uncalibrated_scenario_of(load, Scenario())[0], {"slo.limits": limits, "workload.count": None})


def without(scenario: Scenario, starts: tuple[str, ...], ends: tuple[str, ...] = ()) -> Scenario:
    kept = {
        key: value for key, value in flatten(scenario).items() if not (key.startswith(starts) or key.endswith(ends))
    }
    return unflatten(kept)


def planned(scenario: Scenario) -> dict[str, Any]:
    best = fleetfit.plan(scenario, savings=False).best
    return {"gpus": best.gpus, "as": pools(best.result)} if best else {"gpus": None}


def measured_rival(load: LoadPoint, others: list[LoadPoint]) -> int | None:
    """A rival has the same weights, lengths and speculation, on the same GPU or a lesser one of its generation."""

    def question(each: LoadPoint) -> tuple[object, ...]:
        settings = each.settings
        lengths = (settings[f"workload.{kind}_tokens"] for kind in ("prompt", "output"))
        size = round(load_model(settings["hardware.model"]).parameters, -9)
        return size, each.tags.get("dtype"), each.tags.get("speculative") or "none", *lengths

    gpu, clients, counts = load_gpu(load.settings["hardware.gpu"]), load.settings["workload.concurrency"], []
    keys = [(metric, "mean") for metric in ("ttft", "tpot")]
    for other in others:
        if "workload.concurrency" not in other.settings or "MTP" in other.tags.get("caution", "") or other is load:
            continue
        its_gpu = load_gpu(other.settings["hardware.gpu"])
        is_lesser = its_gpu.bf16_tflops <= gpu.bf16_tflops and its_gpu.memory_gib <= gpu.memory_gib
        passes = all(other.latencies_ms.get(key, math.inf) <= SLACK * load.latencies_ms[key] for key in keys)
        if its_gpu.generation == gpu.generation and is_lesser and passes and question(other) == question(load):
            gpus = int(other.tags.get("gpus") or other.settings["hardware.tp"])
            counts.append(gpus * math.ceil(clients / other.settings["workload.concurrency"]))
    return min(counts, default=None)


def is_near(gpus: int | None, real_gpus: int) -> bool:
    return gpus is not None and abs(gpus - real_gpus) <= TOLERANCE * real_gpus


def check(load: LoadPoint, *, explains: bool) -> dict[str, Any]:
    real = real_scenario(load)
    left_open = without(real, _LAYOUT, _TUNING)
    row = {
        "row": f"{real.hardware.model} on {real.hardware.gpu}, {real.server.engine}",
        "clients": real.workload.concurrency,
        "real": {"gpus": int(load.tags["gpus"])},
        "plan": planned(left_open),
    }
    if explains:
        row["dp_1"] = planned(changed(left_open, {"hardware.dp": 1, "hardware.pp": 1}))
    try:
        replay = fleetfit.replay(changed(real, {"workload.max_requests": max(2_000, 12 * row["clients"])}))
    except fleetfit.InputError as error:
        return row | {"real_refused": str(error)}
    row["real"]["as"] = pools(replay)
    row["real_shares"] = {limit.metric: round(limit.share_of_limit, 2) for limit in replay.limits}
    if row["plan"]["gpus"] and not is_near(row["plan"]["gpus"], row["real"]["gpus"]):
        same_layout = {key: value for key, value in flatten(replay.scenario).items() if key.startswith(_LAYOUT)}
        for role, pool in replay.pools.items():
            same_layout[pool_key(role, "hardware.enable_expert_parallel")] = pool.ep
        row["resized"] = planned(changed(real, same_layout | dict.fromkeys(_COUNTS)))
    return row


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("results", type=Path)
    parser.add_argument("--rows", type=int, default=40)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--data", type=Path, default=DEFAULT_DATA)
    parser.add_argument("--quick", action="store_true", help="leave out the plan with --dp 1")
    options = parser.parse_args()
    every_load = [row.load for row in read_rows(options.data) if "hardware.gpu" in row.load.settings]
    loads = [load for load in every_load if load.tags["group"] in GROUPS]
    random.Random(options.seed).shuffle(loads)
    lines = options.results.read_text().splitlines() if options.results.exists() else []
    done = {row["origin"]: row for row in map(json.loads, lines)}
    near = 0
    for load in loads[: options.rows]:
        origin, start_s = Path(load.origin).name, time.process_time()
        if origin not in done:
            try:
                row = check(load, explains=not options.quick) | {"measured_rival": measured_rival(load, every_load)}
            except fleetfit.InputError as error:
                row = {"refused": str(error)}
            done[origin] = {"origin": origin, **row, "cpu_s": round(time.process_time() - start_s, 1)}
            with options.results.open("a") as file:
                print(json.dumps(done[origin]), file=file)
        row = done[origin]
        near += "plan" in row and is_near(row["plan"]["gpus"], row["real"]["gpus"])
        print(*(f"{name}: {value}" for name, value in row.items()), sep="; ", flush=True)
    print(f"{near} of {options.rows} plans are within {TOLERANCE:.0%} of the real fleet's GPUs")
    return int(near < 0.7 * options.rows)


if __name__ == "__main__":
    raise SystemExit(main())
