"""How often the 95% interval of P99 covers the true value, on an M/D/1 queue at 80% load."""

import sys
from pathlib import Path

import fleetfit

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))
from queue_formulas import md1_wait_quantile

SEEDS = 200
SERVICE_MS = 10
LOAD = 0.8
TARGET = 0.9
QUEUE = {"step_time": f"{SERVICE_MS}ms", "max_num_seqs": 1, "output_tokens": 1, "rate": LOAD * 1e3 / SERVICE_MS}
# Only the first is held to the target; the others show how short a run may be.
RUNS = {
    "steady state": {},
    "100,000 requests": {"count": 100_000},
    "20,000 requests": {"count": 20_000},
    "2,000 requests": {"count": 2_000},
}


def coverage(true_ms: float, settings: dict[str, int]) -> float:
    intervals = (fleetfit.replay(**QUEUE, **settings, seed=seed).e2e_ms.p99_interval for seed in range(SEEDS))
    return sum(low <= true_ms <= high for low, high in intervals) / SEEDS


def main() -> int:
    true_ms = SERVICE_MS * (1 + md1_wait_quantile(LOAD, 0.99))
    print(f"True P99: {true_ms:.2f} ms")
    shares = []
    for name, settings in RUNS.items():
        shares.append(coverage(true_ms, settings))
        print(f"{name}: covered in {shares[-1]:.1%} of {SEEDS} seeds", flush=True)
    return int(shares[0] < TARGET)


if __name__ == "__main__":
    sys.exit(main())
