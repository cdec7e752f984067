"""Do recommended fleets hold in the long run, and are they no larger than they need be?

    python benchmarks/long_run.py [--questions 300] [--first 0] [--jobs 2] [--log FILE]

Each seeded question is planned. Its fleet is then replayed from empty on other seeds, for a long fixed time, and judged
here from the per-request rows: none of the planner's statistics or verdicts is used. Fleets that cost 15% less are
replayed in the same way.
"""

import argparse
import json
import math
import random
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from itertools import product
from pathlib import Path

import numpy as np

import fleetfit
from fleetfit.errors import DoesNotFitError
from fleetfit.hardware import load_model
from fleetfit.scenario.keys import changed
from fleetfit.scenario.loading import load_scenario
from fleetfit.simulation.resolve import resolve_fleet
from fleetfit.simulation.run import run_trace
from fleetfit.simulation.traffic import Traffic

OTHER_SEEDS = (1_001, 1_002)
TOLERANCE, CHEAPER = 0.1, 0.85
# A long run lasts at least this many requests, and this many mean lifetimes of a request under load or of a session.
LEAST_REQUESTS, LEAST_LIFETIMES, LEAST_SESSION_LIFETIMES = 60_000, 100, 30
BUDGETS = (512, 1024, 2048, 4096, 8192, 16384)

# Model, GPUs, and about how many prompt and output tokens one GPU gets through in a second.
HARDWARE = (
    ("llama-3.1-8b", ("h100", "h200", "b200", "l40s", "a100-80gb", "mi300x"), 25_000, 3_000),
    ("qwen3-32b", ("h100", "h200", "b200"), 6_000, 800),
    ("llama-3.1-70b", ("h100", "h200", "b200", "mi300x"), 3_000, 400),
    ("qwen3-30b-a3b", ("h100", "h200"), 25_000, 2_000),
    ("gpt-oss-120b", ("h200", "b200"), 15_000, 2_000),
)
SLOWER = {"l40s": 0.3, "a100-80gb": 0.4}
# The ranges of prompts and of outputs.
LENGTHS = {
    "chat": ((100, 2_000), (20, 500)),
    "documents": ((4_000, 16_000), (100, 800)),
    "reasoning": ((300, 2_000), (3_000, 16_000)),
    "long prompts": ((50_000, 120_000), (100, 1_000)),
    "sessions": ((100, 800), (50, 400)),
}


def question(seed):
    """The keywords of a plan."""
    rng = random.Random(seed)
    model, gpus, prefill_per_s, decode_per_s = rng.choice(HARDWARE)
    gpu, kind = rng.choice(gpus), rng.choice(list(LENGTHS))
    (prompt_low, prompt_high), (output_low, output_high) = LENGTHS[kind]
    context = load_model(model).max_position_tokens
    prompt_high = min(prompt_high, context - output_high)
    prompt_low = min(prompt_low, prompt_high // 2)
    prompt, output = (prompt_low + prompt_high) / 2, (output_low + output_high) / 2
    asked = {
        "model": model,
        "gpu": gpu,
        "prompt_tokens": f"{prompt_low}..{prompt_high}",
        "output_tokens": f"{output_low}..{output_high}",
        "seed": seed,
    }
    speed = SLOWER.get(gpu, 1)
    prefill_s = prompt * (1 + prompt / 40_000) / prefill_per_s / speed
    gpu_s = prefill_s + output * (1 + (prompt + output / 2) / 4_000) / decode_per_s / speed
    rate = math.exp(rng.uniform(math.log(3), math.log(30))) / gpu_s
    if kind == "sessions":
        asked |= {"turns": "2..6", "think_time": rng.choice(["1s..5s", "5s..20s"]), "system_prompt_tokens": 500}
        rate /= 8
    if kind == "sessions" and rng.random() < 0.4:
        asked["users"] = max(2, round(rate * 40))
    elif kind == "chat" and rng.random() < 0.2:
        asked["concurrency"] = max(2, round(rate * 4))
    else:
        asked["rate"] = float(f"{rate:.3g}")
        if rng.random() < 0.3:
            asked |= {"arrival": "gamma", "burstiness": rng.choice([0.1, 0.25, 0.5])}
    asked |= rng.choice(
        [{"duration": "1m"}, {"duration": "2m"}, {"duration": "10m"}, {"duration": "1h"}, {"count": 200}]
    )
    tpot_ms = rng.choice([30, 50, 80, 150]) / speed**0.5
    ttft_s = 0.3 + prefill_s * rng.choice([3, 6, 12])
    statistic = rng.choice(["p99", "p99", "p90"])
    ttft, tpot = f"ttft.{statistic}<={ttft_s:.3g}s", f"tpot.{statistic}<={tpot_ms:.3g}ms"
    e2e = f"e2e.{statistic}<={ttft_s + output_high * tpot_ms / 1e3:.3g}s"
    asked["slo"] = rng.choice([[ttft, tpot], [ttft, tpot], [ttft, tpot], [ttft], [tpot], [e2e]])
    # Half the questions keep to colocated replicas, as most users do.
    return asked | ({"layout": "colocated"} if rng.random() < 0.5 else {})


class LongRun:
    """One fleet on one seed. The first fifth warms it up, and the last tenth is left out, as the drain flatters it."""

    def __init__(self, scenario, seed, sessions):
        ending = {"workload.count": sessions, "workload.duration": None, "workload.warmup": None, "workload.seed": seed}
        scenario = changed(scenario, ending)
        traffic = Traffic(scenario.workload)
        fleet = resolve_fleet(scenario, traffic)
        self.log = log = run_trace(traffic.drive(fleet.spec), traffic.trace)
        self.is_open = not traffic.closed_loop
        lengths = log.trace.prompt_tokens + log.trace.output_tokens
        context_tokens = fleet.model.max_position_tokens if fleet.model else math.inf
        self.refuses = bool(((log.generated_tokens < log.trace.output_tokens) & (lengths <= context_tokens)).any())
        self.rows = slice(len(log) // 5, len(log) * 9 // 10)
        self.limits = scenario.slo.limits

    def seconds(self, metric):
        log, rows = self.log, self.rows
        if metric == "tpot":
            return (log.end_ns - log.first_token_ns)[rows] / (log.generated_tokens[rows] - 1).clip(1) / 1e9
        return ((log.first_token_ns if metric == "ttft" else log.end_ns) - log.arrival_ns)[rows] / 1e9

    @property
    def share_of_limit(self):
        shares = []
        for text in self.limits:
            name, limit = text.split("<=")
            metric, statistic = name.split(".p")
            limit_s = float(limit.removesuffix("ms")) / 1e3 if limit.endswith("ms") else float(limit[:-1])
            shares.append(np.percentile(self.seconds(metric), float(statistic)) / limit_s)
        return math.inf if self.refuses else float(max(shares))

    @property
    def is_unstable(self):
        """It ends under 99.5% of what arrives, and requests take ever longer, third by third."""
        log, rows = self.log, self.rows
        from_ns, until_ns = log.arrival_ns[rows][[0, -1]]
        ended = np.count_nonzero((log.end_ns >= from_ns) & (log.end_ns <= until_ns))
        first, second, third = (part.mean() for part in np.array_split(self.seconds("e2e"), 3))
        is_behind = ended < 0.995 * (rows.stop - rows.start)
        return bool(self.is_open and is_behind and first < second < third and third > 1.2 * first)


def sessions_to_settle(best):
    result, workload = best.result, best.result.scenario.workload
    per_s = result.throughput.requests_per_s
    calls = result.requests.measured / result.sessions.measured if workload.turns else 1
    session_s = result.sessions.time_ms.mean / 1e3 if workload.turns else 0
    span_s = max(LEAST_LIFETIMES * result.e2e_ms.mean / 1e3, LEAST_SESSION_LIFETIMES * session_s)
    return math.ceil(max(LEAST_REQUESTS, per_s * span_s) / calls)


def cheaper_fleets(asked, best):
    """The largest fleet of each layout at 85% of the cost. Splits get two budgets, and every share of the GPUs."""
    gpus = math.floor(CHEAPER * best.gpus)
    routers = ("kv-aware", "least-loaded") if "turns" in asked else ("least-loaded",)
    for tp, budget, router in product((1, 2, 4, 8), BUDGETS, routers):
        if tp <= gpus:
            yield {"tp": tp, "replicas": gpus // tp, "max_num_batched_tokens": budget, "router": router}
    for prefill_tp, decode_tp, budget in product((1, 2, 4, 8), (1, 2, 4, 8), (2048, 8192)):
        for prefill in range(1, (gpus - decode_tp) // prefill_tp + 1) if "layout" not in asked else ():
            pools = {"prefill": prefill, "decode": (gpus - prefill * prefill_tp) // decode_tp, "router": routers[0]}
            sizes = {"prefill_tp": prefill_tp, "decode_tp": decode_tp, "prefill_server.max_num_batched_tokens": budget}
            yield pools | sizes


def passes_with_room(scenario, sessions):
    """Shorter runs go first. They flatter a fleet, so one that misses there by enough misses the long run too."""
    for share, allowed in ((1 / 60, 1.5), (1 / 10, 1.1), (1, 1 - TOLERANCE)):
        run = LongRun(scenario, OTHER_SEEDS[0], max(100, round(share * sessions)))
        # Queues of a hundredth of the run are an overload, whether or not they end within a short one.
        span_s = (run.log.arrival_ns[-1] - run.log.arrival_ns[0]) / 1e9
        is_overloaded = run.is_open and np.median(run.seconds("ttft")) > 0.05 * span_s
        if run.share_of_limit > allowed or is_overloaded:
            return False
    return not run.is_unstable


def check(seed):
    asked, started_s = question(seed), time.process_time()
    try:
        best = fleetfit.plan(**asked, jobs=1).best
    except DoesNotFitError:
        best = None
    row = {"seed": seed, "plan_s": round(time.process_time() - started_s, 1), "gpus": best and best.gpus}
    if best is None:
        return row
    sessions = sessions_to_settle(best)
    runs = [LongRun(best.result.scenario, other, sessions) for other in OTHER_SEEDS]
    row |= {
        "unstable": any(run.is_unstable for run in runs),
        "refuses": any(run.refuses for run in runs),
        "share_of_limit": max(run.share_of_limit for run in runs),
        "cheaper": None,
    }
    for fleet in cheaper_fleets(asked, best):
        try:
            if passes_with_room(load_scenario(settings=asked | fleet), sessions):
                row["cheaper"] = fleet
                break
        except DoesNotFitError:
            continue
    return row | {"all_s": round(time.process_time() - started_s, 1)}


def scores(rows):
    planned = [row for row in rows if row["gpus"]]
    return {
        "questions": len(rows),
        "planned": len(planned),
        "unstable": sum(row["unstable"] for row in planned),
        "refuse a request": sum(row["refuses"] for row in planned),
        "within 10% of every limit": sum(row["share_of_limit"] <= 1 + TOLERANCE for row in planned),
        "with no fleet 15% cheaper that passes with 10% to spare": sum(row["cheaper"] is None for row in planned),
        "with no such colocated fleet": sum("replicas" not in (row["cheaper"] or ()) for row in planned),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--questions", type=int, default=300)
    parser.add_argument("--first", type=int, default=0, help="the first question's seed")
    parser.add_argument("--jobs", type=int, default=2)
    parser.add_argument("--log", type=Path, help="a line is added here for each question, and those in it are skipped")
    arguments = parser.parse_args()
    seeds = range(arguments.first, arguments.first + arguments.questions)
    lines = arguments.log.read_text().splitlines() if arguments.log and arguments.log.exists() else []
    rows = {row["seed"]: row for row in map(json.loads, lines) if row["seed"] in seeds}
    with ProcessPoolExecutor(arguments.jobs) as pool:
        for row in pool.map(check, [seed for seed in seeds if seed not in rows]):
            rows[row["seed"]] = row
            print(json.dumps(row), file=sys.stderr)
            if arguments.log:
                with arguments.log.open("a") as file:
                    print(json.dumps(row), file=file)
    found = scores(list(rows.values()))
    for name, count in found.items():
        print(f"{count:4} {name}")
    _, planned, unstable, refusing, within, tight, _ = found.values()
    return 0 if unstable == refusing == 0 and within >= 0.95 * planned and tight >= 0.9 * planned else 1


if __name__ == "__main__":
    sys.exit(main())
