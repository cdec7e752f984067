"""Checks a Llama-70B plan against every cheaper fleet: plan_check.py TRACE [LOAD_SCALE]."""

import sys
from pathlib import Path

import fleetfit
from fleetfit.errors import DoesNotFitError
from fleetfit.scenario.keys import changed
from fleetfit.simulation.resolve import resolve_fleet
from fleetfit.simulation.simulator import Simulator

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))
from brute_force import candidates

QUESTION = {"model": "llama-3.1-70b", "gpu": "h100", "slo": ["ttft.p99<=2s", "tpot.p99<=60ms"]}


def main(trace: str, load_scale: str = "1") -> int:
    plan = fleetfit.plan(trace, **QUESTION, load_scale=load_scale)
    verdict = fleetfit.replay(plan.best.result.scenario).verdict
    print(f"{plan.best.gpus} GPUs after trying {plan.fleets_tried} fleets; its replay: {verdict}", flush=True)
    simulator = Simulator.of(plan.scenario)
    tried, passing = 0, []
    for settings in candidates(plan.best.gpus - 1, [QUESTION["gpu"]]):
        try:
            spec = resolve_fleet(changed(plan.scenario, settings), simulator.traffic).spec
        except DoesNotFitError:
            continue
        tried += 1
        # This stops a replay only once enough requests are late that it must miss.
        if simulator.passes(spec):
            passing.append(settings)
    print(f"{len(passing)} of {tried} cheaper fleets pass", *passing, sep="\n")
    return int(verdict != "pass" or bool(passing))


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
