"""Times the loading of large traces, against their size and against a bare Polars read.

python benchmarks/loading.py [--rows 10000000] [--rounds 5]
"""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import polars as pl

from fleetfit.workload import read_trace

MAX_GROWTH = 12
MAX_AGAINST_BARE = 2
READERS = {"fleetfit": read_trace, "bare": pl.read_csv}


def write_traces(folder: Path, rows: int) -> dict[str, Path]:
    """The same seeded requests with seconds, and with the dates of Azure's traces."""
    random = np.random.default_rng(0)
    frame = pl.DataFrame(
        {
            "arrival_us": np.cumsum(random.exponential(10_000, rows)).astype(np.int64),
            "prompt_tokens": random.integers(1, 8_000, rows),
            "output_tokens": random.integers(1, 800, rows),
        }
    )
    paths = {name: folder / f"{name}-{rows}.csv" for name in ("native", "azure")}
    arrival_us = pl.col("arrival_us")
    native = frame.select((arrival_us / 1e6).alias("arrival_s"), "prompt_tokens", "output_tokens")
    native.write_csv(paths["native"], float_precision=6)
    azure = frame.select(
        TIMESTAMP=(arrival_us + 1_715_299_200_000_000).cast(pl.Datetime("us")),
        ContextTokens="prompt_tokens",
        GeneratedTokens="output_tokens",
    )
    azure.write_csv(paths["azure"], datetime_format="%Y-%m-%d %H:%M:%S%.6f+00:00")
    return paths


def load_once(reader: str, path: str, warm_up_path: str) -> None:
    """In a process of its own. A small file first, so that imports are not timed."""
    READERS[reader](warm_up_path)
    cpu_s, wall_s = time.process_time(), time.perf_counter()
    rows = len(READERS[reader](path))
    figures = {"rows": rows, "cpu_s": time.process_time() - cpu_s, "wall_s": time.perf_counter() - wall_s}
    print(json.dumps(figures | {"peak_mb": peak_mb()}))


def peak_mb() -> float:
    """On Linux, `ru_maxrss` would include the peak of the parent."""
    if (status := Path("/proc/self/status")).exists():
        return int(status.read_text().partition("VmHWM:")[2].split()[0]) * 1_024 / 1e6
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6


def measure(reader: str, path: Path, warm_up_path: Path) -> dict[str, float]:
    command = [sys.executable, __file__, "--load", reader, str(path), str(warm_up_path)]
    return json.loads(subprocess.run(command, check=True, capture_output=True).stdout)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", type=int, default=10_000_000, help="of the large file; the small one has a tenth")
    parser.add_argument("--rounds", type=int, default=5, help="the best of this many counts")
    parser.add_argument("--load", nargs=3, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.load:
        load_once(*arguments.load)
        return 0
    is_met = True
    with tempfile.TemporaryDirectory() as folder:
        sizes = (100, arguments.rows // 10, arguments.rows)
        tiny, small, large = (write_traces(Path(folder), rows) for rows in sizes)
        for name in large:
            cases = [("fleetfit", small[name]), ("fleetfit", large[name]), ("bare", large[name])]
            rounds = [[measure(*case, tiny[name]) for case in cases] for _ in range(arguments.rounds)]
            best = [{key: min(run[key] for run in runs) for key in runs[0]} for runs in zip(*rounds, strict=True)]
            assert [figures["rows"] for figures in best] == [sizes[1], sizes[2], sizes[2]]
            for (reader, _), figures in zip(cases, best, strict=True):
                print(
                    f"{name:7}{reader:9}{figures['rows']:>12,} rows  {figures['cpu_s']:.2f} s of CPU  "
                    f"{figures['wall_s']:.2f} s on the clock  {figures['peak_mb']:,.0f} MB"
                )
            for key in ("cpu_s", "wall_s"):
                growth, against_bare = best[1][key] / best[0][key], best[1][key] / best[2][key]
                print(f"{name:7}{key}: ten times the rows take {growth:.1f}x; {against_bare:.2f}x a bare read")
                is_met &= key != "cpu_s" or (growth <= MAX_GROWTH and against_bare <= MAX_AGAINST_BARE)
    return 0 if is_met else 1


if __name__ == "__main__":
    sys.exit(main())
