"""Checks plans against trying every fleet.

plan_check.py TRACE [LOAD_SCALE]    a Llama-70B plan on a trace
plan_check.py experts [FIRST LAST]  seeded small problems with ranks, stages and expert parallelism; 30 by default
"""

import sys
import tempfile
from pathlib import Path

import fleetfit
from fleetfit.errors import DoesNotFitError
from fleetfit.report.phrases import pools
from fleetfit.scenario.keys import changed
from fleetfit.scenario.loading import load_scenario
from fleetfit.simulation.resolve import resolve_fleet
from fleetfit.simulation.simulator import Simulator

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))
from brute_force import candidates, fewest_gpus_with_experts, least_cost_shown, problem_with_experts

QUESTION = {"model": "llama-3.1-70b", "gpu": "h100", "slo": ["ttft.p99<=2s", "tpot.p99<=60ms"]}


def check_experts(first: str = "0", last: str = "29") -> int:
    seeds, equal = range(int(first), int(last) + 1), 0
    for seed in seeds:
        with tempfile.TemporaryDirectory() as folder:
            settings = problem_with_experts(seed, Path(folder))
            plan, expected = fleetfit.plan(**settings), fewest_gpus_with_experts(load_scenario(settings=settings))
        # A GPU costs 1.
        found = least_cost_shown(plan)
        equal += found == expected
        best = plan.best and f"{plan.best.gpus} as {pools(plan.best.result)}"
        print(f"seed {seed}: every fleet {expected}, plan {found}; recommended {best}", flush=True)
    print(f"{equal} of {len(seeds)} are equal")
    return int(equal < len(seeds))


def check_trace(trace: str, load_scale: str = "1") -> int:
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


def main(problem: str, *arguments: str) -> int:
    return check_experts(*arguments) if problem == "experts" else check_trace(problem, *arguments)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
