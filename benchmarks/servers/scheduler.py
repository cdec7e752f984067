"""Serves the same requests with vLLM's own scheduler and with fleetfit's engine, and compares their latencies.

    python benchmarks/servers/scheduler.py FOLDER [SERVER ...]

vLLM is set up by the command that fleetfit prints. No server is started. FOLDER holds the servers' environments.
"""

import argparse
import sys
import tempfile
from dataclasses import dataclass, replace
from itertools import count, pairwise
from pathlib import Path
from random import Random

import numpy as np
from commands import Case, as_run, resolve, run_inside
from configs import write_model
from environments import SERVERS

from fleetfit.engine import FleetSpec, StepCost
from fleetfit.simulation.run import run_trace
from fleetfit.workload.trace import Ragged, Trace

_STEP_NS, _TOKEN_NS = 10_000_000, 40_000
_REQUESTS, _CONVERSATIONS_PER_S = 200, 1.6
_TOLERANCE = 0.01
# Dense, with sliding windows, and with recurrent state. Each cache is small enough to fill now and then.
_LIMITS = {
    "llama-3.1-8b": {"kv_tokens": 48_000},
    "gpt-oss-20b": {"kv_tokens": 30_000, "max_num_batched_tokens": 1_024},
    "qwen3.5-27b": {"kv_tokens": 128_000},
}
_TIMES = ("first_token_ns", "end_ns")


@dataclass(frozen=True)
class Turn:
    arrival_ns: int
    prompt_tokens: int
    output_tokens: int
    # (run, end) pairs over prompt and output, as in a `Trace`.
    runs: tuple[tuple[int, int], ...]


def conversations(seed: int) -> list[Turn]:
    """One to five turns behind one of three system prompts. One in twenty brings a document of more than a chunk."""
    random, runs, turns, start_s = Random(seed), count(3), [], 0.0
    system_tokens = [random.randint(600, 2_500) for _ in range(3)]
    while len(turns) < _REQUESTS:
        start_s += random.expovariate(_CONVERSATIONS_PER_S)
        system, at_s = random.randrange(3), start_s
        history = [(system, system_tokens[system])]
        for turn in range(random.randint(1, 5)):
            has_document = turn == 0 and random.random() < 0.05
            prompt = history[-1][1] + (random.randint(6_000, 12_000) if has_document else random.randint(20, 900))
            output = random.randint(10, 700)
            history += [(next(runs), prompt), (next(runs), prompt + output)]
            turns.append(Turn(int(at_s * 1e9), prompt, output, tuple(history)))
            at_s += output * 0.02 + random.uniform(1, 6)
    return sorted(turns, key=lambda turn: turn.arrival_ns)[:_REQUESTS]


def ours(spec: FleetSpec, turns: list[Turn]) -> dict[str, np.ndarray]:
    cost = StepCost(base_ps=1000 * _STEP_NS, prefill_token_ps=1000 * _TOKEN_NS, decode_token_ps=1000 * _TOKEN_NS)
    pairs = np.array([pair for turn in turns for pair in turn.runs], np.int64)
    trace = Trace(
        arrival_ns=np.array([turn.arrival_ns for turn in turns], np.int64),
        prompt_tokens=np.array([turn.prompt_tokens for turn in turns], np.int32),
        output_tokens=np.array([turn.output_tokens for turn in turns], np.int32),
        prefixes=Ragged.of_lengths(np.array([len(turn.runs) for turn in turns]), pairs),
    )
    log = run_trace(FleetSpec(pools=(replace(spec.prefill_pool, cost=cost),)), trace)
    return {name: getattr(log, name) for name in (*_TIMES, "preemptions", "cached_tokens")}


def as_asked(turn: Turn) -> dict:
    """A run's number serves as the id of each of its tokens."""
    runs = [(run, end - start) for (_, start), (run, end) in pairwise([(0, 0), *turn.runs])]
    return vars(turn) | {"runs": runs}


def compare(title: str, turns: list[Turn], simulated: dict, real: dict) -> bool:
    """Prints a row of the table in docs/simulator.md. A case without hits or preemptions shows nothing, and fails."""
    arrival_ns = np.array([turn.arrival_ns for turn in turns])
    errors = [
        np.percentile(simulated[name] - arrival_ns, rank) / np.percentile(real[name] - arrival_ns, rank) - 1
        for name in _TIMES
        for rank in (50, 99)
    ]
    same = np.all([simulated[name] == real[name] for name in _TIMES], axis=0).sum()
    preemptions = [int(side["preemptions"].sum()) for side in (simulated, real)]
    hits = [int(np.count_nonzero(side["cached_tokens"])) for side in (simulated, real)]
    passed = max(map(abs, errors)) <= _TOLERANCE and preemptions[1] > 0 and hits[1] > 0
    cells = [title, "{} / {}".format(*preemptions), "{} / {}".format(*hits), f"{same} of {len(turns)}"]
    print("|", " | ".join([*cells, *(f"{error:+.2%}" for error in errors)]), "|", "" if passed else "WRONG")
    return passed


def check(folder: Path, engine: str, seeds: range, only: str) -> bool:
    cases, asked = [], []
    with tempfile.TemporaryDirectory() as directory:
        for model, limits in _LIMITS.items():
            for is_async in (True, False):
                title = f"{engine} | {model} | {'on' if is_async else 'off'}"
                if only not in title:
                    continue
                settings = {"model": model, "gpu": "h200", "tp": 1, "engine": engine, **limits}
                settings |= {"max_model_len": 24_000, "enable_prefix_caching": True, "async_scheduling": is_async}
                fleet, commands = resolve(settings)
                write_model(Path(directory), model, fleet.model)
                server = as_run(Case(title, commands["colocated"], fleet.prefill_pool.gpu, {}))
                for turns in map(conversations, seeds):
                    cases.append((title, turns, ours(fleet.spec, turns)))
                    clock = {"step_ns": _STEP_NS, "token_ns": _TOKEN_NS}
                    asked.append(server | clock | {"requests": list(map(as_asked, turns))})
        answers = run_inside(folder, engine, "drive_vllm.py", Path(directory), asked)
    passed = [
        compare(title, turns, simulated, {name: np.array([row[name] for row in rows]) for name in simulated})
        for (title, turns, simulated), rows in zip(cases, answers, strict=True)
    ]
    return bool(passed) and all(passed)


if __name__ == "__main__":
    releases = [name for name in SERVERS if name.startswith("vllm")]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("servers", nargs="*", metavar="SERVER", help=f"Default: {', '.join(releases)}.")
    parser.add_argument("--seeds", type=int, default=1, help="How many traces to try on each case.")
    parser.add_argument("--only", default="", metavar="TEXT", help="Only rows with this text, as in qwen.")
    arguments = parser.parse_args()
    print("| vLLM | Model | Async | Preemptions | Hits | Same times | TTFT P50 | P99 | End-to-end P50 | P99 |")
    folder, seeds = arguments.folder.resolve(), range(arguments.seeds)
    passed = [check(folder, name, seeds, arguments.only) for name in arguments.servers or releases]
    sys.exit(not all(passed))
