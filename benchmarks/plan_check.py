"""Checks plans against trying every fleet.

plan_check.py TRACE [LOAD_SCALE]    a Llama-70B plan on a trace
plan_check.py seeded [FIRST LAST]   seeded small problems, each also with every shortcut of a large one; 100 by default
plan_check.py experts [FIRST LAST]  seeded small problems with ranks, stages and expert parallelism; 30 by default
plan_check.py large [FIRST LAST]    seeded problems over the whole catalogue, against narrower plans; 44 by default
"""

import math
import random
import sys
import tempfile
from pathlib import Path
from unittest.mock import patch

import fleetfit
from fleetfit.errors import DoesNotFitError
from fleetfit.hardware import load_model
from fleetfit.hardware.gpus import read_catalogue
from fleetfit.planning import bisect, screen, search
from fleetfit.scenario.keys import changed
from fleetfit.scenario.loading import load_scenario
from fleetfit.simulation.resolve import resolve_fleet
from fleetfit.simulation.simulator import Simulator

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))
from brute_force import (
    candidates,
    cheapest_cost,
    fewest_gpus_with_experts,
    least_cost_shown,
    problem_with_experts,
    small_problem,
)

QUESTION = {"model": "llama-3.1-70b", "gpu": "h100", "slo": ["ttft.p99<=2s", "tpot.p99<=60ms"]}


def costs(settings: dict[str, object]) -> tuple[float | None, float | None]:
    """The cost of the plan, and that of one which screens its layouts and never tries every cheaper fleet."""
    whole = least_cost_shown(fleetfit.plan(**settings, savings=False))
    with (
        patch.multiple(screen, UNSCREENED_REQUESTS=0, SCREENED_REQUESTS=0),
        patch.object(search, "EXHAUSTIVE_REQUESTS", 0),
    ):
        return whole, least_cost_shown(fleetfit.plan(**settings, savings=False))


def check_seeds(problem: str, first: str = "0", last: str | None = None) -> int:
    seeds = range(int(first), int(last or (29 if problem == "experts" else 99)) + 1)
    equal = equal_if_pruned = 0
    for seed in seeds:
        with tempfile.TemporaryDirectory() as folder:
            if problem == "experts":
                settings = problem_with_experts(seed, Path(folder))
                # A GPU costs 1.
                expected = fewest_gpus_with_experts(load_scenario(settings=settings))
            else:
                gpus, settings = small_problem(seed)
                expected = cheapest_cost(load_scenario(settings=settings), candidates(settings["max_gpus"], gpus))
            found, pruned = costs(settings)
        equal, equal_if_pruned = equal + (found == expected), equal_if_pruned + (pruned == expected)
        print(f"seed {seed}: every fleet {expected}, plan {found}, as a large problem {pruned}", flush=True)
    print(f"{equal} of {len(seeds)} are equal, and {equal_if_pruned} when searched as large problems")
    return int(equal < len(seeds))


def large_problem(seed: int) -> dict[str, object]:
    """Too large to try every fleet: layouts are screened, and many are compared on a sample or on slices."""
    rng, models = random.Random(seed), list(read_catalogue("models"))
    model = models[seed % len(models)]
    prompt, output = rng.choice([(1_000, 300), (4_000, 200), (600, 1_000)])
    size = max(load_model(model).parameters / 1e9, 20)
    question = {"model": model, "gpu": rng.choice(["h100", "h200", "b200"]), "seed": seed, "savings": False}
    question |= {"prompt_tokens": f"100..{2 * prompt}", "output_tokens": f"20..{2 * output}", "jobs": 1}
    question["rate"] = round(rng.choice([150, 400, 800]) / size**0.5, 1)
    return question | {"slo": [f"ttft.p99<={rng.choice([2, 5])}s", f"tpot.p99<={rng.choice([30, 60])}ms"]}


def check_large(first: str = "0", last: str = "43") -> int:
    """Leaving a choice open must not cost more than making it. Only well measured fleets compete at their cost."""
    ratios = []
    for seed in range(int(first), int(last) + 1):
        question, narrower = large_problem(seed), []
        for tp in (1, 2, 4, 8):
            try:
                best = fleetfit.plan(**question, tp=tp, dp=1, pp=1, layout="colocated").best
            except fleetfit.InputError:
                continue
            narrower += [best.gpus] if best and best.well_measured else []
        if narrower:
            best = fleetfit.plan(**question).best
            ratios.append(best.gpus / min(narrower) if best else math.inf)
            print(f"seed {seed}, {question['model']}: plan {best and best.gpus}, with tp given {narrower}", flush=True)
    dearer = sorted(round(ratio, 2) for ratio in ratios if ratio > 1)
    print(f"{len(ratios) - len(dearer)} of {len(ratios)} cost no more than any narrower plan. The others: {dearer}")
    return int(max(ratios) > 1.15)


def check_trace(trace: str, load_scale: str = "1") -> int:
    plan = fleetfit.plan(trace, **QUESTION, load_scale=load_scale, savings=False)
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
    # Following a loose SLO's headroom takes longer than the search, and changes no cost.
    with patch.object(bisect, "HEADROOM_REQUESTS", 0):
        if problem == "large":
            return check_large(*arguments)
        return (check_seeds if problem in ("seeded", "experts") else check_trace)(problem, *arguments)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
