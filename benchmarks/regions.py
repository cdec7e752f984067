"""A plan for 10 regions, 24 hours and 3 GPU types, against one W1 replay by Dynamo, in CPU time.

    python benchmarks/regions.py path/to/azure_conv_2023.csv

Exits with 1 if the target is missed, or a plan does not pass.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

import numpy as np
from speed import dynamo_w1
from speed_bench import HERE, Bench, run_fleetfit

from fleetfit.engine import COMPILED

TARGET = 12
REGIONS = 10
# Made-up dollars on demand for a GPU-hour.
PRICES = {"h100": 3.0, "h200": 3.6, "a100-80gb": 1.6}
SCENARIO = """format = 1
[workload]
prompt_tokens = "100..1500:0.9,3000..8000:0.1"
output_tokens = "20..500"
[hardware]
model = "llama-3.1-8b"
[slo]
limits = ["ttft.p99<=800ms", "tpot.p99<=40ms"]
"""


def regions_file(seed: int) -> str:
    """Regions around the globe, each busiest in its own afternoon. Any may serve any other, and all offer each GPU."""
    random = np.random.default_rng(seed)
    longitudes = np.sort(random.random(REGIONS))
    lines = [SCENARIO]
    for region, longitude in enumerate(longitudes):
        day = 0.55 + 0.45 * np.cos(2 * np.pi * (np.arange(24) / 24 - longitude))
        demand = random.uniform(40, 200) * day * random.uniform(0.95, 1.05, 24)
        apart = np.minimum(abs(longitudes - longitude), 1 - abs(longitudes - longitude))
        trips = ", ".join(f'r{other} = "{15 + 500 * apart[other]:.0f}ms"' for other in range(region))
        lines += [f"[regions.r{region}]", f"demand = {demand.round(1).tolist()}", f"round_trip = {{ {trips} }}"]
    for region in range(REGIONS):
        for gpu, price in PRICES.items():
            rate = price * random.uniform(0.9, 1.3)
            lines += ["[[offers]]", f'gpu = "{gpu}"', f'region = "r{region}"', f"on_demand = {rate:.2f}"]
            lines += [f"reserved = {rate * random.uniform(0.55, 0.7):.2f}", f"quota = {random.integers(4, 17)}"]
    return "\n".join(lines)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    default_trace = HERE.parents[1] / "shared/data/traces/azure_conv_2023.csv"
    parser.add_argument("trace", nargs="?", type=Path, default=default_trace, help="Azure's 2023 conversation trace")
    parser.add_argument("--seeds", type=int, default=3, help="how many different problems to plan")
    parser.add_argument("--dynamo-env", type=Path, default=HERE.parent / ".venv-dynamo")
    arguments = parser.parse_args()
    if not (COMPILED and arguments.trace.is_file()):
        parser.error("this needs the compiled engine and the trace's path")
    print(
        "| Seed | Dynamo's W1 | Plan | Times W1 | A month | Each alone | Lower bound | Repairs |"
        + "\n"
        + "|---" * 8
        + "|"
    )
    ratios = []
    with tempfile.TemporaryDirectory() as folder:
        bench, problem = Bench(arguments.trace, Path(folder), arguments.dynamo_env), Path(folder) / "regions.toml"
        for seed in range(arguments.seeds):
            theirs_s = dynamo_w1(bench)["Dynamo W1"]
            problem.write_text(regions_file(seed))
            ours = run_fleetfit("regions", problem, "--json")
            plan = json.loads(ours.output)
            assert plan["verdict"] == "pass", plan["reason"]
            ratios.append(ours.cpu_s / theirs_s)
            costs = (plan[f"{kind}_per_month"] for kind in ("cost", "standalone_cost", "lower_bound"))
            dollars = " | ".join("-" if cost is None else f"${cost:,.0f}" for cost in costs)
            print(
                f"| {seed} | {theirs_s:.2f} s | {ours.cpu_s:.1f} s | {ratios[-1]:.1f} | {dollars} | {plan['repairs']} |"
            )
    print(f"The target is {TARGET} times W1: {'met' if max(ratios) <= TARGET else 'MISSED'}.")
    return 0 if max(ratios) <= TARGET else 1


if __name__ == "__main__":
    sys.exit(main())
