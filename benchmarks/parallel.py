"""A sweep of 200 points on one core and on several, in wall time. Run it on a machine with nothing else to do.

    python benchmarks/parallel.py path/to/azure_conv_2023.csv

Exits with 1 if the target is missed.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time

from fleetfit.engine import COMPILED

SWEEP = ["--model", "llama-3.1-8b", "--gpu", "h100", "--slo", "ttft.p99<=1s", "--load-scale", "4"]
SWEEP += ["--vary", "replicas=3..12", "--vary", "max-num-batched-tokens=512:10240:512"]
POINTS = 200
TWO_CORE_TARGET = 1.7


def timed(trace: str, jobs: int) -> tuple[float, float, str]:
    """Wall seconds, CPU seconds with those of the workers, and the JSON. Finished points are saved, as by default."""
    command = [sys.executable, "-m", "fleetfit", "sweep", trace, *SWEEP, "--json", "--jobs", str(jobs)]
    with tempfile.TemporaryDirectory() as cache:
        start_s, before = time.perf_counter(), os.times()
        ran = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"FLEETFIT_CACHE": cache})
        wall_s, after = time.perf_counter() - start_s, os.times()
    if ran.returncode not in (0, 1) or not ran.stdout:
        sys.exit(ran.stderr)
    cpu_s = after.children_user + after.children_system - before.children_user - before.children_system
    return wall_s, cpu_s, ran.stdout


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("trace")
    parser.add_argument("--cores", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    if not COMPILED:
        sys.exit("The engine is not compiled. Install with `make install`.")

    rounds = [[timed(arguments.trace, jobs) for jobs in (1, arguments.cores)] for _ in range(arguments.rounds)]
    outputs = {output for pair in rounds for _, _, output in pair}
    if len(outputs) != 1 or len(json.loads(outputs.pop())["points"]) != POINTS:
        sys.exit(f"The runs did not all give the same {POINTS} points.")
    alone, spread = (min(runs) for runs in zip(*rounds, strict=True))
    print("| Cores | Wall time | CPU time |\n|---|---|---|")
    for cores, (wall_s, cpu_s, _) in ((1, alone), (arguments.cores, spread)):
        print(f"| {cores} | {wall_s:.1f} s | {cpu_s:.1f} s |")
    speedup = alone[0] / spread[0]
    print(f"\n{speedup:.2f} times faster, with identical JSON. The target on two cores is {TWO_CORE_TARGET}.")
    return int(speedup < TWO_CORE_TARGET)


if __name__ == "__main__":
    sys.exit(main())
