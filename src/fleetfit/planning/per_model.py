"""`fleetfit plan --per-model`: a fleet for each model in a gateway's log, and their bill.

Each plan is that of `--filter model=NAME`. If together they overrun a quota, each model is planned on every GPU type
and region too, and an integer programme picks one plan for each.
"""

import shlex
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from itertools import product
from typing import NamedTuple

from msgspec import structs

from fleetfit.errors import DoesNotFitError, InputError, unknown_name
from fleetfit.hardware import load_model
from fleetfit.hardware.gpus import read_catalogue
from fleetfit.planning.candidates import KV_TOKENS_ARE_MEASURED, gives_kv_tokens
from fleetfit.planning.plan import plan_scenario
from fleetfit.planning.regions.placement import Programme
from fleetfit.planning.results import PerModelResult, PlanResult
from fleetfit.planning.savings import with_savings
from fleetfit.scenario.keys import changed
from fleetfit.scenario.parsing import parse_filter, parse_limit, parse_moment
from fleetfit.scenario.settings import Scenario
from fleetfit.simulation.pricing import listed_offers, region_names
from fleetfit.simulation.resolve import complete_scenario, resolve_fleet
from fleetfit.simulation.simulator import Simulator
from fleetfit.simulation.target import Progress
from fleetfit.simulation.traffic import Traffic
from fleetfit.units import format_count
from fleetfit.workload import read_trace

# The key of the requests that name no model.
UNNAMED = "(no model)"
_MOST_MODELS = 200
# With fewer requests, a P99 is that of one or two.
_FEW_REQUESTS = 100


class _Quota(NamedTuple):
    """A limit on the GPUs of all fleets together. `what` words them, as in "x h100 in eu"."""

    what: str
    gpus: int


def plan_each_model(
    given: Scenario, model_map: Iterable[str], progress: Progress, *, savings: bool | None = None
) -> PerModelResult:
    """`model_map` has texts such as `gpt-4o*=llama-3.1-70b`."""
    _check(given)
    # Here --gpus is the number that all fleets share.
    total = min(given.fleet.gpus or given.fleet.max_gpus, given.fleet.max_gpus)
    shared = [_Quota("GPUs", total)] * (total != Scenario().fleet.max_gpus or bool(given.fleet.gpus))
    logged, log_classes = _logged_models(given)
    served = _served_models(list(logged), model_map, given)
    is_logged = gives_kv_tokens(given) and not given.hardware.step_time
    if is_logged and len(set(served.values())) > 1:
        raise InputError(f"{KV_TOKENS_ARE_MEASURED} Leave it out, or plan one model with --filter model=NAME.")
    requests = {name: spellings.total() for name, spellings in logged.items()}
    models: dict[str, _Model] = {}
    plans: dict[str, PlanResult] = {}
    errors: list[InputError] = []
    attempts = 0
    for name in logged:
        scenario = changed(given, _settings_for(name, logged, given) | {"fleet.gpus": None, "fleet.max_gpus": total})
        if name not in served and not (given.hardware.step_time or given.hardware.profile):
            remedy = f"Say what would serve it, as in --model-map {shlex.quote(f'{name}=llama-3.1-70b')}."
            plans[name] = _no_plan(scenario, f"The catalogue has no model of that name. {remedy}")
            continue
        scenario, attempts = changed(scenario, {"hardware.model": served.get(name)}), attempts + 1
        try:
            models[name] = _Model.read(name, scenario, log_classes, progress)
            plans[name] = models[name].plan()
        except KeyboardInterrupt as stop:
            raise KeyboardInterrupt(_unfinished(name, plans, list(logged), str(stop))) from None
        except InputError as error:
            plans[name] = _no_plan(scenario, str(error))
            errors.append(error)
    # What is wrong with every model in the same way is wrong with the question.
    if len(errors) == attempts and len(set(map(str, errors))) == 1 and not isinstance(errors[0], DoesNotFitError):
        raise errors[0]
    notes = list(_notes(given, logged, served))
    planned = {name: model for name, model in models.items() if plans[name].best}
    used = sum((model.gpus_used(plans[name], shared) for name, model in planned.items()), Counter[_Quota]())
    if over := [f"{used[quota]:,} {quota.what}, against {quota.gpus:,}" for quota in used if used[quota] > quota.gpus]:
        notes.append(f"Planned apart, the models take {' and '.join(over)}. So the quota was shared at least cost.")
        plans |= _within_quotas(planned, plans, requests, shared)
    if savings is not False:
        plans |= {
            name: with_savings(plans[name], planned[name].simulator, replays_all=bool(savings)) for name in planned
        }

    fleets = {name: plan.best for name, plan in plans.items() if plan.best}
    unplanned = {name: plan.reason for name, plan in plans.items() if plan.best is None}
    costs = [fleet.cost_per_month for fleet in fleets.values()]
    return PerModelResult(
        models=plans,
        requests=requests,
        unplanned=unplanned,
        gpus=sum(fleet.gpus for fleet in fleets.values()),
        cost_per_month=round(sum(filter(None, costs)), 2) if costs and all(costs) else None,
        verdict="fail" if unplanned else "pass",
        warnings=tuple(_warnings(plans, requests)),
        notes=tuple(notes),
        scenario=given,
    )


def _unfinished(name: str, plans: Mapping[str, PlanResult], names: Sequence[str], so_far: str) -> str:
    """Word an interruption so that one model's fleet is not taken for the whole bill."""
    done = [f"{each} takes {format_count(plan.best.gpus, 'GPU')}. " for each, plan in plans.items() if plan.best]
    left = ", ".join(each for each in names if each not in plans)
    return f"The bill is unfinished. {''.join(done)}Not planned yet: {left}. For {name} alone: {so_far}"


def _check(scenario: Scenario) -> None:
    workload = scenario.workload
    if workload.trace is None:
        raise InputError("--per-model plans the models of a log. Give one that has a model column.")
    if workload.all_models:
        raise InputError("--per-model plans the models apart, and --all-models together. Give one of them.")
    if workload.users or workload.concurrency:
        raise InputError("--per-model cannot tell how --users or --concurrency divide among models. Leave it out.")
    if scenario.scaling.by:
        raise InputError("--per-model adds up fleets of fixed size. For --by, plan each with --filter model=NAME.")


def _logged_models(scenario: Scenario) -> tuple[dict[str, Counter[str]], set[str]]:
    """Return each model's requests by the spellings of its name, the busiest model first, and the log's classes."""
    workload = structs.replace(scenario.workload, all_models=True, busiest=None)
    trace = read_trace(str(workload.trace), workload)
    if trace.reading is None or not trace.reading.models:
        raise InputError(f"{workload.trace} names no model. Say which column does, with --column model=NAME.")
    by_folded: dict[str, Counter[str]] = {}
    for name, count in trace.reading.models.items():
        by_folded.setdefault(name.casefold(), Counter())[name] = count
    if len(by_folded) > _MOST_MODELS:
        raise InputError(
            f"{workload.trace} names {len(by_folded):,} models, and the limit is {_MOST_MODELS}. "
            "Check --column model=NAME, or choose some with --filter."
        )
    logged = {next(iter(spellings)): spellings for spellings in sorted(by_folded.values(), key=lambda c: -c.total())}
    if unnamed := len(trace) - sum(trace.reading.models.values()):
        logged[UNNAMED] = Counter({"": unnamed})
    return logged, set(trace.labels["class"].names if "class" in trace.labels else ())


def _served_models(names: Sequence[str], model_map: Iterable[str], given: Scenario) -> dict[str, str]:
    """Return what serves each name: as mapped, or else the catalogue's model of that name, or else --model.

    A name from a log is never taken for a path or sent to the Hub.
    """
    mapped: dict[str, str] = {}
    for text in model_map:
        pattern, _, model = (part.strip() for part in text.rpartition("="))
        if not (pattern and model):
            raise InputError(f"--model-map {text}: write it as NAME=MODEL, such as gpt-4o=llama-3.1-70b.")
        exact = [name for name in names if name.casefold() == pattern.casefold()]
        matching = exact or [name for name in names if fnmatchcase(name.casefold(), pattern.casefold())]
        if not matching:
            raise InputError(f"--model-map {text}: {unknown_name('name in the log', pattern, names)}")
        load_model(model)
        mapped = dict.fromkeys(matching, model) | mapped | dict.fromkeys(exact, model)
    if given.hardware.model:
        load_model(given.hardware.model)
    # Under --step-time, or the profile of one model, a name says nothing.
    known = {} if given.hardware.step_time else _catalogue_by_last_part()
    served = {name: known.get(name.rpartition("/")[2].casefold(), given.hardware.model) for name in names} | mapped
    return {name: model for name, model in served.items() if model}


def _catalogue_by_last_part() -> dict[str, str]:
    """Gateways put a provider before a model's id, or leave out its owner."""
    return {
        spelling.rpartition("/")[2].casefold(): spelling
        for name, row in read_catalogue("models").items()
        for spelling in (*row.get("checkpoints", ()), *row["hub_ids"], *row.get("aliases", ()), name)
    }


def _settings_for(name: str, logged: Mapping[str, Counter[str]], given: Scenario) -> dict[str, object]:
    """Return the settings that pick this model's requests from the log."""
    workload, own = given.workload, logged[name]
    everyone = {spelling for spellings in logged.values() for spelling in spellings if spelling}
    kept = [
        text for text in workload.filter if (rule := parse_filter(text)).column.lower() != "model" or not rule.keeps
    ]
    # A filter also matches each part between commas, which may be another model's name.
    others = everyone if name == UNNAMED else everyone & {part.strip() for each in own for part in each.split(",")}
    picks = [f"model={each}" for each in own if each] + [f"model!={each}" for each in sorted(others - set(own))]
    share = own.total() / sum(spellings.total() for spellings in logged.values())
    rate = workload.arrival_rate and workload.arrival_rate * share
    return {"workload.filter": (*kept, *picks), "workload.arrival_rate": rate}


@dataclass(frozen=True)
class _Model:
    """One model's question."""

    scenario: Scenario
    simulator: Simulator
    notes: list[str]

    @classmethod
    def read(cls, name: str, scenario: Scenario, log_classes: set[str], progress: Progress) -> "_Model":
        scenario, notes = complete_scenario(scenario, planning=True)
        traffic = Traffic(scenario.workload)
        # A limit on a class holds for the models that have such requests.
        absent = log_classes - set(traffic.names("class"))
        limits = tuple(text for text in scenario.slo.limits if parse_limit(text).class_name not in absent)
        if not limits:
            raise InputError("no limit applies to its classes of request. Add an --slo for all.")
        scenario = changed(scenario, {"slo.limits": limits})
        return cls(scenario, Simulator.of(scenario, lambda line: progress(f"{name}: {line}"), traffic), notes)

    def plan(self) -> PlanResult:
        return plan_scenario(self.scenario, self.simulator, self.notes).without_requests()

    def plans_on_each_offer(self, cheapest: PlanResult) -> Iterator[PlanResult]:
        """Yield the cheapest plan, and then that on each other GPU type in each region."""
        yield cheapest
        scenario, best = self.scenario, cheapest.best
        assert best is not None
        offers = listed_offers(scenario)
        regions: Sequence[str | None] = [] if scenario.cost.region else region_names(offers)
        gpus = scenario.hardware.gpu.split(",") if scenario.hardware.gpu else [offer.gpu for offer in offers]
        gpus = gpus or [other.gpu for other in cheapest.candidates if other.gpu]
        for gpu, region in product(dict.fromkeys(map(str.strip, gpus)), regions or [scenario.cost.region]):
            if (gpu, region) != (best.gpu, best.region):
                try:
                    yield replace(self, scenario=changed(scenario, {"hardware.gpu": gpu, "cost.region": region})).plan()
                except InputError:
                    continue  # It is not offered there, or the model does not start on it.

    def gpus_used(self, plan: PlanResult, shared: Sequence[_Quota]) -> Counter[_Quota]:
        assert plan.best is not None
        fleet = resolve_fleet(plan.best.result.scenario, self.simulator.traffic)
        where = f" in {plan.best.region}" if plan.best.region else ""
        used = Counter(dict.fromkeys(shared, plan.best.gpus))
        for tariff, gpus in fleet.paid_gpus(pool.gpus for pool in fleet.pools).items():
            if tariff.quota is not None:
                used[_Quota(f"x {tariff.gpu}{where}", tariff.quota)] += gpus
        return used


def _within_quotas(
    models: Mapping[str, _Model], plans: Mapping[str, PlanResult], requests: Mapping[str, int], shared: Sequence[_Quota]
) -> dict[str, PlanResult]:
    """Pick the plans that serve the most requests within the quotas, and of those the cheapest."""
    options = [
        (name, plan, plan.best.cost_per_hour or plan.best.paid_gpus, model.gpus_used(plan, shared))
        for name, model in models.items()
        for plan in model.plans_on_each_offer(plans[name])
        if plan.best
    ]

    def pick(costs: Iterable[float], least_requests: float) -> list[int]:
        programme = Programme()
        taken = {
            programme.variable(1, cost=cost, integer=True): each for cost, each in zip(costs, options, strict=True)
        }
        for model in models:
            programme.at_most([(index, 1) for index, (name, *_) in taken.items() if name == model], 1)
        for quota in dict.fromkeys(quota for *_, used in options for quota in used):
            programme.at_most([(index, used[quota]) for index, (*_, used) in taken.items()], quota.gpus)
        programme.at_most([(index, -requests[name]) for index, (name, *_) in taken.items()], -least_requests)
        solution = programme.solve()
        assert solution is not None
        return [index for index in taken if solution.values[index] > 0.5]

    most = sum(requests[options[index][0]] for index in pick((-requests[name] for name, *_ in options), 0))
    chosen = {options[index][0]: options[index][1] for index in pick((cost for _, _, cost, _ in options), most - 0.5)}
    for name, plan, _, used in options:
        takes = " and ".join(f"{gpus:,} {quota.what}" for quota, gpus in used.items())
        reason = f"The quota has no room for it beside the other models. By itself it takes {takes}."
        chosen.setdefault(name, _no_plan(plan.scenario, reason))
    return chosen


def _no_plan(scenario: Scenario, reason: str) -> PlanResult:
    return PlanResult(best=None, reason=reason[:1].upper() + reason[1:], scenario=scenario)


def _warnings(plans: Mapping[str, PlanResult], requests: Mapping[str, int]) -> Iterator[str]:
    if unplanned := [name for name, plan in plans.items() if plan.best is None]:
        share = sum(requests[name] for name in unplanned) / sum(requests.values())
        yield f"The total leaves out {', '.join(unplanned)}: {100 * share:.3g}% of the requests have no plan."
    for name, plan in plans.items():
        if plan.best and (replayed := min(requests[name], plan.best.result.requests.offered)) < _FEW_REQUESTS:
            yield (
                f"{name} has only {format_count(replayed, 'request')}, too few to show a tail or a peak. "
                "Its fleet is paid for all month, so another model or an API may serve them for less."
            )
        yield from (f"{name}: {warning}" for warning in plan.warnings)


def _notes(given: Scenario, logged: Mapping[str, Counter[str]], served: Mapping[str, str]) -> Iterator[str]:
    workload = given.workload
    for name, spellings in logged.items():
        if len(spellings) > 1:
            yield f"{', '.join(spellings)} differ only in letter case, and are planned as {name}."
    for model, count in Counter(served.values()).items():
        if count > 1:
            names = [name for name in served if served[name] == model]
            yield (
                f"{model} serves {', '.join(names)}, each on a fleet of its own. One fleet may cost less: "
                "plan it with a --filter model=NAME for each."
            )
    is_relative = any(isinstance(parse_moment(text), int) for text in (workload.since, workload.until) if text)
    if is_relative or workload.count or workload.duration or workload.busiest:
        yield "The log is cut for each model apart, and times count from that model's first request."
    if given.cost.whole_nodes:
        yield "Each model pays for nodes of its own."
