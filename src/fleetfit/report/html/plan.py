"""The page of a plan."""

from fleetfit.deploy.launch import by_title
from fleetfit.planning.explain import cause_in_words
from fleetfit.planning.neighbours import Surroundings
from fleetfit.planning.results import Candidate, PlanResult, Schedule
from fleetfit.report import phrases
from fleetfit.report.alternatives import WORTH_MEASURING, has_given_counts, shortfall, worst_window_remedy
from fleetfit.report.bill import schedule_headline
from fleetfit.report.html import bill, blocks, limits, plan_charts, words
from fleetfit.report.html.blocks import Section
from fleetfit.report.html.document import Report
from fleetfit.report.html.launch import launch_section
from fleetfit.report.html.markup import Content, Html
from fleetfit.report.html.replay import cache_tile, cost_tile, fleet_headline, replay_sections
from fleetfit.report.html.reproduce import notes_section
from fleetfit.simulation.recording import Recording
from fleetfit.units import format_count

_ROLES = {
    "best": "Recommended",
    "runner-up": "Runner-up",
    "best-of-gpu": "Best on its GPU type",
    "worth-measuring": "Worth measuring",
    "nearest-miss": "Nearest cheaper miss",
    "one-fewer": "One replica fewer",
    "marginal": "Cheaper, but unsure",
    "closest": "Closest",
    "other-router": "Another router",
    "holds-worst-window": "Holds the worst five minutes",
}


def plan_report(plan: PlanResult, around: Surroundings, recording: Recording | None) -> Report:
    """`recording` is of the first candidate."""
    best = plan.best
    title = fleet_headline(best.result) if best else "No fleet in this search meets the limits"
    sections = [
        bill.terms_section(plan, best) if best else None,
        _choices_section(plan, around),
        plan_charts.grid_section(plan, around),
    ]
    if plan.candidates and recording:
        sections += [
            plan_charts.load_section(plan.candidates[0], around),
            *replay_sections(plan.candidates[0].result, recording),
        ]
    sections += [_launch_section(best), notes_section(plan.notes, plan.assumptions)]
    return Report("Capacity plan", title, _answer(plan, best, title) if best else _no_answer(plan, title), sections)


def schedule_report(plan: PlanResult, schedule: Schedule, recording: Recording) -> Report:
    """`recording` is of the schedule's own replay."""
    fixed = plan.candidates[0]
    answer = [
        bill.schedule_answer(schedule, fixed, _range_tile(fixed, "Fixed GPUs, with error")),
        blocks.warnings(plan.warnings),
    ]
    sections = [
        bill.schedule_section(schedule, fixed),
        bill.terms_section(plan, fixed),
        *replay_sections(schedule.result, recording),
        _launch_section(fixed),
        notes_section(plan.notes, plan.assumptions),
    ]
    return Report("Capacity plan", schedule_headline(schedule), answer, sections)


def _answer(plan: PlanResult, best: Candidate, title: str) -> Content:
    result = best.result
    sentence = limits.what_binds(result)
    for smaller in [other for other in plan.candidates if other.role == "one-fewer" and other.cause][:1]:
        sentence += f" With one replica fewer, {shortfall(smaller, words.limit)}."
    warnings = list(plan.warnings)
    if not result.holds_worst_five_minutes():
        warnings.append(
            f"The limits hold over the whole run, but not in its worst five minutes; {worst_window_remedy(plan)}."
        )
    tokens = best.cost_per_million_tokens and blocks.tile(
        "A million tokens",
        phrases.dollars(best.cost_per_million_tokens),
        f"{phrases.dollars(best.cost_per_million_output_tokens)} counting output alone",
    )
    claim = f"The cheapest fleet{' of the size given' * has_given_counts(plan)} that meets every limit"
    if any(other.role == "worth-measuring" for other in plan.candidates):
        claim += ", with little-measured kinds at their slow end"
    return [
        blocks.answer(
            title,
            sentence,
            limits.context(result),
            status=blocks.badge("pass", claim),
        ),
        blocks.tiles(
            cost_tile(result),
            tokens or None,
            _headroom_tile(best),
            _range_tile(best),
            cache_tile(result),
            limits.model_tile(result),
        ),
        limits.limits_card(result),
        blocks.warnings(warnings),
    ]


def _no_answer(plan: PlanResult, title: str) -> Content:
    listed = ", ".join(plan.scenario.slo.limits)
    context = f"Serving {phrases.server(plan.scenario)}{' under ' * bool(plan.scenario.slo.limits)}{listed}."
    return [
        blocks.answer(title, plan.reason, context, status=blocks.badge("fail", "No plan")),
        (
            [
                blocks.tiles(
                    blocks.tile(
                        "The closest fleet",
                        words.fleet_title(phrases.gpu_count(closest.result)),
                        phrases.fleet(closest.result),
                    ),
                    cost_tile(closest.result),
                    limits.model_tile(closest.result),
                ),
                limits.limits_card(closest.result, "The closest fleet against the limits"),
            ]
            for closest in plan.candidates[:1]
        ),
        blocks.warnings(plan.warnings),
    ]


def _headroom_tile(best: Candidate) -> Html:
    assert best.headroom is not None
    more = " or more" * best.headroom_is_lower_bound
    if best.max_users is not None:
        return blocks.tile("Users it holds", f"{best.max_users:,}{more}", f"{best.headroom:g} times this load")
    return blocks.tile(
        "Room to grow", f"{best.headroom - 1:+,.0%}", f"It passes at {best.headroom:g} times this load{more}"
    )


def _range_tile(best: Candidate, label: str = "GPUs, with error") -> Html | None:
    if best.calibrated is None:
        return None
    detail = (
        "At either end of the model's error"
        if best.gpus_range[1]
        else "At the slow end, no fleet in this search passes"
    )
    return blocks.tile(label, phrases.gpu_range(*best.gpus_range), detail)


def _choices_section(plan: PlanResult, around: Surroundings) -> Section | None:
    if not plan.candidates:
        return None
    rows, has_cache = [], any(candidate.result.prefix_hit_rate for candidate in plan.candidates)
    for candidate in plan.candidates:
        result = candidate.result
        rows.append(
            [
                _ROLES[candidate.role],
                fleet_headline(result),
                candidate.router if has_cache else None,
                words.percent(result.prefix_hit_rate or 0) if has_cache else None,
                phrases.dollars(candidate.cost_per_month),
                limits.tightest(result) if result.stable or plan.scenario.workload.one_off else "cannot keep up",
                phrases.headroom(candidate),
                [blocks.badge(candidate.verdict), candidate.cause and f" {cause_in_words(candidate.cause)}"],
            ]
        )
    header = ["", "Fleet", "Router", "Cached", "A month", "Tightest limit", "Passes up to", "Verdict, and cause"]
    table = blocks.card(
        "The shortlist",
        blocks.table(header, rows, left=(0, 1, 2, 7)),
        caption="Each was confirmed by a full replay. 1x is the planned load."
        + f" {WORTH_MEASURING}" * any(other.role == "worth-measuring" for other in plan.candidates),
    )
    finding = (
        f"The search tried {format_count(plan.fleets_tried, 'fleet')}, and the chart adds the neighbours below. "
        "The frontier joins those that no cheaper fleet beats on latency; the dashed line is the limit."
    )
    return Section(
        "Choices", "What else the money could buy", finding, [plan_charts.frontier_card(plan, around), table]
    )


def _launch_section(best: Candidate | None) -> Section | None:
    return launch_section(by_title(best.launch)) if best else None
