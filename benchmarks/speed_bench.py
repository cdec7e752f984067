"""What speed.py measures with: the traces that it makes, and timed runs of fleetfit and of Dynamo."""

import json
import subprocess
import sys
import time
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fleetfit.scenario.loading import load_scenario
from fleetfit.simulation.replay import replay_scenario
from fleetfit.simulation.results import ReplayResult
from fleetfit.simulation.simulator import Simulator
from fleetfit.workload import Trace, concatenate, read_trace, write_trace

HERE = Path(__file__).resolve().parent
DYNAMO_VERSION = "1.6.1"
HASH_TOKENS = 512


class Usage(NamedTuple):
    cpu_s: float
    peak_mib: float
    output: str


def run(*command: object) -> Usage:
    """Started from a bare interpreter, because a child's peak memory starts at its parent's."""
    report = subprocess.run(
        [sys.executable, "-S", HERE / "usage.py", *map(str, command)], stdout=subprocess.PIPE, text=True, check=True
    )
    return Usage(**json.loads(report.stdout))


def run_fleetfit(*words: object, **settings: object) -> Usage:
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]
    return run(sys.executable, "-m", "fleetfit", *words, *flags)


def loaded_replay(trace_path: Path, settings: dict[str, object], runs: int) -> tuple[float, ReplayResult]:
    """The least CPU time from the loaded trace to the summary. Each run does the whole work again."""
    scenario = load_scenario(trace_path, settings=settings)
    simulator = Simulator.of(scenario)
    requests = len(simulator.traffic.trace)
    times_s = []
    for _ in range(runs):
        start_s = time.process_time()
        result = replay_scenario(scenario, simulator)
        times_s.append(time.process_time() - start_s)
    assert result.requests.completed == requests
    return min(times_s), result


class Bench:
    """Files are made in `work` when first needed."""

    def __init__(self, azure: Path, work: Path, dynamo_env: Path) -> None:
        self.azure = azure
        self.mooncake = azure.with_name("mooncake_conversation.jsonl")
        self._work = work
        self._dynamo_env = dynamo_env

    @cached_property
    def hour(self) -> Trace:
        return read_trace(self.azure)

    def csv(self, copies: int, time_scale: float = 1) -> Path:
        """The hour repeated in time, and played this much faster."""
        path = self._work / f"{copies}-{time_scale}.csv"
        if not path.exists():
            write_trace(self._repeated(copies, time_scale), path)
        return path

    def jsonl(self, copies: int, time_scale: float = 1) -> Path:
        """The same for Dynamo."""
        path = self._work / f"{copies}-{time_scale}.jsonl"
        if not path.exists():
            _write_mooncake_lines(self._repeated(copies, time_scale), path)
        return path

    def dynamo(self, path: Path, requests: int, **keywords: object) -> tuple[float, Usage]:
        """The CPU time of the replay alone, and the usage of the whole process."""
        usage = run(self._dynamo_python, HERE / "dynamo_replay.py", path, json.dumps(keywords))
        summary = json.loads(usage.output.splitlines()[-1])
        assert summary["completed"] == requests
        return summary["replay_cpu_s"], usage

    @cached_property
    def _dynamo_python(self) -> Path:
        environment = self._dynamo_env
        python = environment / "bin" / "python"
        if not any(environment.glob(f"lib/*/site-packages/ai_dynamo_runtime-{DYNAMO_VERSION}.dist-info")):
            subprocess.run([sys.executable, "-m", "venv", environment], check=True)
            install = [python, "-m", "pip", "install", "--quiet", "--no-warn-conflicts"]
            subprocess.run([*install, "--no-deps", f"ai-dynamo=={DYNAMO_VERSION}"], check=True)
            subprocess.run([*install, f"ai-dynamo-runtime=={DYNAMO_VERSION}"], check=True)
        return python

    def _repeated(self, copies: int, time_scale: float) -> Trace:
        hour = self.hour
        period_ns = int(hour.arrival_ns[-1] + np.diff(hour.arrival_ns).mean())
        arrivals_ns = (np.rint((hour.arrival_ns + copy * period_ns) / time_scale) for copy in range(copies))
        return concatenate([replace(hour, arrival_ns=arrival_ns.astype(np.int64)) for arrival_ns in arrivals_ns])


def _write_mooncake_lines(trace: Trace, path: Path) -> None:
    """With no prefix shared between requests."""
    next_hash = 0
    with path.open("w") as file:
        columns = (trace.arrival_ns.tolist(), trace.prompt_tokens.tolist(), trace.output_tokens.tolist())
        for arrival_ns, prompt, output in zip(*columns, strict=True):
            hashes = list(range(next_hash, next_hash - (-prompt // HASH_TOKENS)))
            next_hash += len(hashes)
            row = {"timestamp": arrival_ns / 1e6, "input_length": prompt, "output_length": output, "hash_ids": hashes}
            print(json.dumps(row), file=file)
