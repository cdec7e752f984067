"""How long plans take, in CPU time of the whole process, and in units of one replay of W1 by Dynamo.

    python benchmarks/plan_speed.py path/to/traces [--parts table ordinary week] [--only TEXT]

The folder is that of speed.py. A shared machine's speed drifts, so Dynamo runs again every half minute.
Exits with 1 if a target is missed.
"""

import argparse
import json
import shlex
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from long_run import question
from speed import WEEK, WEEK_TIME_SCALE, dynamo_w1
from speed_bench import HERE, Bench, run_fleetfit

SLO = "--slo ttft.p99<=2s --slo tpot.p99<=60ms"
LLAMA = f"--model llama-3.1-70b --gpu h100 {SLO}"
# A prompt of 120,000 tokens takes ten seconds by itself.
PATIENT = LLAMA.replace("<=2s", "<=30s")
TABLE = (
    ("The README's plan for the Azure hour", f"AZURE {LLAMA}", 0.7),
    ("The same at ten times the load, on every GPU type", f"AZURE --model llama-3.1-70b {SLO} --load-scale 10", 2.5),
    ("1,000 requests a second", f"--rate 1000 {LLAMA}", 2.5),
    ("2,000 users", f"--users 2000 --turns 3..8 --think-time 5s..20s --duration 10m {LLAMA}", 2.5),
    ("Prompts of 60,000 to 120,000 tokens", f"--rate 0.5 --prompt-tokens 60000..120000 {PATIENT}", 2.5),
    ("DeepSeek-V3 on GB200 at 100 a second", f"--rate 100 --model deepseek-v3 --gpu gb200 {SLO}", 5),
)
# With these come the seeded questions of long_run.py.
ORDINARY = (
    "",
    f"AZURE --model llama-3.1-8b {SLO}",
    f"AZURE --model qwen3-32b --gpu h200 --load-scale 4 {SLO}",
    f"AZURE {LLAMA} --slo-window 5m",
    f"AZURE {LLAMA} --spare 1 --min-headroom 1.3",
    f"AZURE --model qwen3-30b-a3b --gpu h100 --load-scale 2 {SLO}",
    "MOONCAKE --model llama-3.1-8b --gpu h100 --slo ttft.p90<=5s --slo tpot.p99<=60ms",
    f"--rate 20 --model llama-3.1-70b {SLO}",
    f"--rate 300 --prompt-tokens 200..3000 --output-tokens 50..600 --model qwen3-32b --gpu h100,b200 {SLO}",
    f"--concurrency 256 --prompt-tokens 500..1500 --output-tokens 100..300 {LLAMA}",
    f"--rate 3 --hourly-rates 1,2,5,3 {LLAMA}",
    f"--count 5000 --one-off --prompt-tokens 2000 {LLAMA.replace(SLO, '--slo e2e.max<=10m')}",
)
SEEDS = range(1_000, 1_028)
ORDINARY_UNITS, WEEK_UNITS, MOST_MIB = 3, 25, 2_048
FRESH_S = 30


def questions(parts: list[str], bench: Bench) -> Iterator[tuple[str, list[object], float]]:
    traces = {"AZURE": bench.azure, "MOONCAKE": bench.mooncake}
    rows = [*TABLE] * ("table" in parts)
    if "ordinary" in parts:
        rows += [(f"`plan {flags}`", flags, ORDINARY_UNITS) for flags in ORDINARY]
        rows += [(f"Seed {seed}", flags_of(question(seed)), ORDINARY_UNITS) for seed in SEEDS]
    for title, flags, target in rows:
        yield title, [traces.get(word, word) for word in shlex.split(flags)], target
    if "week" in parts:
        yield "A week, 30 million requests", [bench.csv(WEEK, WEEK_TIME_SCALE), *shlex.split(LLAMA)], WEEK_UNITS


def flags_of(keywords: dict[str, object]) -> str:
    pairs = ((key, each) for key, value in keywords.items() for each in (value if key == "slo" else [value]))
    return shlex.join(f"--{key.replace('_', '-')}={value}" for key, value in pairs)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("traces", nargs="?", type=Path, default=HERE.parents[1] / "shared/data/traces")
    parser.add_argument("--parts", nargs="+", choices=["table", "ordinary", "week"], default=["table", "ordinary"])
    parser.add_argument("--only", default="", help="keep to the questions with this in their title")
    parser.add_argument("--dynamo-env", type=Path, default=HERE.parent / ".venv-dynamo")
    arguments, misses = parser.parse_args(), 0
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(arguments.traces / "azure_conv_2023.csv", Path(folder), arguments.dynamo_env)
        print(f"| Question | GPUs | CPU | Dynamo's W1 | Units | Target | Memory |\n{'|---' * 7}|")
        unit_s = stale_at_s = 0.0
        for title, words, target in questions(arguments.parts, bench):
            if arguments.only not in title:
                continue
            if time.monotonic() > stale_at_s:
                unit_s, stale_at_s = dynamo_w1(bench)["Dynamo W1"], time.monotonic() + FRESH_S
            usage = run_fleetfit("plan", *words, "--json", jobs=1)
            units, best = usage.cpu_s / unit_s, json.loads(usage.output)["best"]
            is_missed = units > target or (usage.peak_mib > MOST_MIB and target != WEEK_UNITS)
            misses += is_missed
            cells = (
                title,
                best and best["gpus"],
                f"{usage.cpu_s:.1f} s",
                f"{unit_s:.2f} s",
                f"{units:.2f}",
                f"{target:g}",
            )
            print("", *cells, f"{usage.peak_mib:,.0f} MiB{', MISSED' * is_missed} |", sep=" | ", flush=True)
    return int(misses > 0)


if __name__ == "__main__":
    sys.exit(main())
