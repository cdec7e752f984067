"""Small commands for every kind of worker to run, and a policy that tells which processes ran them."""

import json
import os

import fleetfit

WITNESS = """
import os, signal
from pathlib import Path

HERE, COMMAND_PID = Path({folder!r}), {pid}


class Witness:
    def __init__(self):
        (HERE / f"ran-{{os.getpid()}}").touch()
        if os.getpid() != COMMAND_PID:
            try:
                (HERE / "kill-one").rename(HERE / "killed")
            except FileNotFoundError:
                return
            os.kill(os.getpid(), signal.SIGKILL)

    def rank(self, request):
        return request.prompt_tokens
"""
HARDWARE = {"model": "llama-3.1-8b", "gpu": "h100", "tp": 1, "max_num_batched_tokens": 2048}
SLO = {"slo": ["ttft.p99<=300ms", "tpot.p99<=15ms"]}
REGIONS = """format = 1
[workload]
count = 300
[hardware]
model = "llama-3.1-8b"
tp = 1
[server]
max_num_batched_tokens = 2048
[slo]
limits = ["ttft.p99<=500ms"]
[regions.a]
demand = [3]
[[offers]]
gpu = "h100"
on_demand = 3
[[offers]]
gpu = "a100-80gb"
on_demand = 2
"""


def text_of(result):
    """As text, in which 0 is not 0.0."""
    return json.dumps(result.to_dict())


class Cases:
    def __init__(self, folder):
        self.folder = folder
        self.trace = folder / "trace.csv"
        fleetfit.generate(output=self.trace, rate=60, count=400, prompt_tokens="100..3000", output_tokens="5..60")
        (folder / "witness.py").write_text(WITNESS.format(folder=str(folder), pid=os.getpid()))
        (folder / "regions.toml").write_text(REGIONS)
        (folder / "table.csv").write_text(
            "concurrency,count,prompt_tokens,output_tokens,tpot_mean_ms\n"
            + "".join(f"{clients},40,{prompt},50,9\n" for clients, prompt in [(1, 500), (4, 900), (8, 9_000_000)])
        )

    def sweep(self, **where):
        return fleetfit.sweep(self.trace, vary="load-scale=0.2,0.5,1,2", **HARDWARE, **SLO, **where)

    def plan(self, **where):
        return fleetfit.plan(self.trace, **HARDWARE, **SLO, **where)

    def sweep_of_plans(self, **where):
        return fleetfit.sweep(
            self.trace, vary="time-scale=0.5,1", plan=True, layout="colocated", **HARDWARE, **SLO, **where
        )

    def compare(self, **where):
        return fleetfit.compare(rate=20, count=200, scheduler=["fcfs", "shortest-prompt"], seeds=3, **HARDWARE, **where)

    def regions(self, **where):
        return fleetfit.regions(self.folder / "regions.toml", **where)

    def validate(self, **where):
        return fleetfit.validate(self.folder / "table.csv", **HARDWARE, **where)

    def witnessed(self, **where):
        scheduler = f"{self.folder / 'witness.py'}:Witness"
        return fleetfit.sweep(self.trace, vary="replicas=1..12", scheduler=scheduler, **HARDWARE, **where)

    def other_processes(self):
        return {int(path.name.removeprefix("ran-")) for path in self.folder.glob("ran-*")} - {os.getpid()}


COMMANDS = ["sweep", "plan", "sweep_of_plans", "compare", "regions", "validate"]
