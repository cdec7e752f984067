"""The blocks that several commands share: limits, cost, model error, queueing theory, launch commands and remarks."""

import math
from collections.abc import Iterable, Sequence
from functools import reduce
from typing import NamedTuple

from fleetfit.analysis.verdicts import LimitCheck, MissedWindow, RejectionCheck, Verdict, WorstWindow
from fleetfit.deploy.launch import preparations
from fleetfit.hardware import ModelError
from fleetfit.report import phrases
from fleetfit.report.blocks import (
    Alert,
    Assumptions,
    Badge,
    Block,
    Blocks,
    Card,
    Column,
    Command,
    Context,
    Fact,
    Facts,
    Gauge,
    LimitRow,
    Limits,
    Line,
    Note,
    PageOnly,
    Section,
    Span,
    Table,
    Term,
    Text,
    left,
)
from fleetfit.report.charts import SHARE, Axis, LatencyAxis
from fleetfit.scenario.settings import Workload
from fleetfit.simulation.fleet import Purchase
from fleetfit.simulation.queueing import PrefillQueue
from fleetfit.simulation.results import ReplayResult
from fleetfit.units import HOURS_PER_MONTH, format_count, format_ms, format_number

VERDICT_WORDS = {"pass": "Meets every limit", "marginal": "Too close to call", "fail": "Misses a limit"}

_MAX_WINDOWS_NAMED = 3
# From this multiple of its limit on, a value is worded as a multiple and not as a percentage.
_MULTIPLE_FROM = 3
# A smaller gap between formula and simulation, or any gap where waiting is this rare, is within the simulation's noise.
_NOTABLE_GAP = 0.1
_RARE_WAIT = 0.02


class Judged(NamedTuple):
    """The value that a limit was judged on, as a latency in milliseconds or as the share of requests rejected.

    Where the SLO has windows it is the worst window's value, of which the whole run's interval says nothing.
    """

    value: float | None
    interval: tuple[float, float] | None = None
    limit: float | None = None
    is_share: bool = False

    @classmethod
    def of(cls, check: LimitCheck | RejectionCheck) -> "Judged":
        if isinstance(check, RejectionCheck):
            is_whole = check.interval and check.interval[0] <= check.value <= check.interval[1]
            return cls(check.value, check.interval if is_whole else None, check.limit, is_share=True)
        if check.worst_window:
            return cls(check.worst_window.value_ms, None, check.limit_ms)
        return cls(check.value_ms, check.interval_ms, check.limit_ms)

    @property
    def value_text(self) -> str:
        return self._text(self.value)

    @property
    def limit_text(self) -> str:
        return self._text(self.limit)

    @property
    def interval_text(self) -> str:
        if self.is_share and self.interval:
            return " to ".join(map(self._text, self.interval))
        return phrases.interval(self.interval)

    def axis(self) -> Axis:
        return Axis("Share of requests", SHARE) if self.is_share else LatencyAxis()

    def _text(self, value: float | None) -> str:
        return f"{format_number(100 * (value or 0))}%" if self.is_share else phrases.latency(value)


def limits(result: ReplayResult, *, title: str = "Against the limits", above: Text = "") -> Blocks:
    """Show each limit of a run, and the P99 of TTFT and TPOT where they have none. `above` is a line before them."""
    if not result.all_checks():
        return
    window = result.scenario.slo.window
    rows = [_limit_row(check, result) for check in result.all_checks()]
    for metric, figures in (("ttft", result.ttft_ms), ("tpot", result.tpot_ms)):
        if all(check.metric != metric for check in result.limits):
            name = phrases.limit_term(f"{metric}.p99")
            rows.append(LimitRow(name, phrases.latency(figures.p99), "none", phrases.interval(figures.p99_interval)))
    caption = "Each bar runs from zero to the value" + f" of the worst {window}" * bool(window)
    caption += f"; the tall line is the limit{', and the bracket the 95% interval' * (not window)}."
    if result.scenario.workload.seeds > 1:
        caption += " Values are means over the seeds; margins and verdicts are the worst seed's."
    lines = [Line(above)] if above else []
    yield Card(*lines, Limits(rows, f"worst {window or '5 min'}"), title=title, caption=caption)


def _limit_row(check: LimitCheck | RejectionCheck, result: ReplayResult) -> LimitRow:
    judged = Judged.of(check)
    value, interval = judged.value_text, judged.interval_text
    worst: Text = ""
    if isinstance(check, LimitCheck):
        value, interval = phrases.latency(check.value_ms), phrases.interval(check.interval_ms)
        if window := check.worst_window if result.scenario.slo.window else result.worst_five_minutes.get(check.name):
            worst = Span(worst_window(window, result), "doubtful" if window.value_ms > check.limit_ms else None)
    margin = _margin(judged, check.share_of_limit)
    gauge = Gauge(judged.value_text, margin, judged.value or 0, judged.limit or 0, judged.interval)
    name = phrases.limit_term(check.name)
    return LimitRow(name, value, judged.limit_text, interval, worst, check.verdict, gauge)


def _margin(judged: Judged, share: float) -> str:
    if judged.value is None or not judged.limit or share == math.inf:
        return ""
    side = "over" if share > 1 else "to spare"
    if judged.is_share:
        return f"{phrases.amount(100 * abs(1 - share) * judged.limit)} points {side}"
    return f"{phrases.percent(abs(1 - share))} {side}" if share < _MULTIPLE_FROM else f"{_multiple(share)} the limit"


def _multiple(share: float) -> str:
    return f"{format_number(share)}\N{MULTIPLICATION SIGN}"


def worst_window(window: WorstWindow, result: ReplayResult) -> str:
    return f"{phrases.latency(window.value_ms)} at {phrases.Clock.of(result).text(window.start_s)}"


def hidden_miss(result: ReplayResult) -> Text:
    """Return words to set beside a pass, if the run's worst five minutes miss a limit."""
    if result.verdict != "pass" or result.holds_worst_five_minutes():
        return ""
    windows = result.worst_five_minutes
    share = max(windows[check.name].value_ms / check.limit_ms for check in result.limits if check.name in windows)
    size = f"{phrases.percent(share - 1)} over" if share < _MULTIPLE_FROM else f"{_multiple(share)} the limit"
    return Span(f"worst 5 min {'rejected' if share == math.inf else size}", "doubtful")


def badge(verdict: Verdict, result: ReplayResult, text: str = "") -> Text:
    """Show a fleet's verdict, which is never a plain pass if its worst five minutes miss."""
    miss = hidden_miss(result) if verdict == "pass" else ""
    return (Badge(verdict, text), " ", miss) if miss else Badge(verdict, text)


def missed_windows(missed: Sequence[MissedWindow], clock: phrases.Clock) -> str:
    named = ", ".join(
        f"{clock.text(window.start_s)} ({window.name}"
        f"{'' if window.value_ms is None else ' ' + phrases.latency(window.value_ms)})"
        for window in missed[:_MAX_WINDOWS_NAMED]
    )
    more = f" and {len(missed) - _MAX_WINDOWS_NAMED:,} more" if len(missed) > _MAX_WINDOWS_NAMED else ""
    return f"{format_count(len(missed), 'window')} of {format_ms(missed[0].length_s * 1e3)} missed, at {named}{more}"


def falls_behind(result: ReplayResult) -> bool:
    """Whether the backlog grows without end, where the traffic is not a batch that may be left to queue."""
    return not (result.stable or result.scenario.workload.one_off)


def tightest_limit(result: ReplayResult) -> str:
    """Word the limit that binds as `ttft.p99 422 ms`."""
    check = result.binding_check()
    return "cannot keep up" if falls_behind(result) else f"{check.name} {Judged.of(check).value_text}"


def what_binds(result: ReplayResult) -> str:
    """Say in a sentence what decides the verdict."""
    if falls_behind(result):
        return "Capacity binds: requests arrive faster than the fleet can serve them, so the backlog grows without end."
    if not result.all_checks():
        if not result.requests.measured:
            return "No request was served."
        return (
            f"No limits were set. 99% of {phrases.requests(result)} get their first token "
            f"within {phrases.latency(result.ttft_ms.p99)}, and end within {phrases.latency(result.e2e_ms.p99)}."
        )
    check = result.binding_check()
    if check.verdict == "pass":
        # A limit in doubt decides the verdict, even if another is nearer.
        check = next((other for other in result.all_checks() if other.verdict != "pass"), check)
    name, judged, share = phrases.limit_title(check.name), Judged.of(check), check.share_of_limit
    if isinstance(check, RejectionCheck):
        requests = f"{check.name.rpartition(':')[0]} requests".lstrip()
        when = f" in the worst {window}" if (window := result.scenario.slo.window) else ""
        return f"{judged.value_text} of {requests} go unserved{when}, against a limit of {judged.limit_text}."
    if share == math.inf:
        return f"{name} cannot hold, as the fleet rejects {format_count(result.requests.rejected, 'request')}."
    if check.value_ms is None and check.verdict != "pass":
        return f"{name} cannot be judged, as the run has no samples of it."
    state = {"pass": "is the tightest", "marginal": "is too close to call", "fail": "misses"}[check.verdict]
    size = f"{phrases.percent(share)} of" if share < _MULTIPLE_FROM else _multiple(share)
    return f"{name} {state}, at {size} its {judged.limit_text} limit."


def serving(result: ReplayResult) -> Blocks:
    """Say what was served, and to what traffic."""
    yield Context((f"Serving {phrases.server(result.scenario)} to ", phrases.traffic(result)))
    yield from daily_rate(result.scenario.workload)
    if warmup := result.scenario.workload.warmup:
        yield PageOnly([Context(f"The first {warmup} warm the fleet up, and are not measured.")])
    if failures := len(result.scenario.scaling.fail):
        yield PageOnly([Context(f"The run has {format_count(failures, 'replica failure')}.")])


def daily_rate(workload: Workload) -> Blocks:
    """Show how the rate follows from the daily users."""
    if workload.daily_users:
        sum_ = (
            f"{workload.daily_users:,} daily users x {workload.requests_per_user:,g} requests "
            f"x {100 * workload.peak_hour_share:g}% in that hour / 3,600 s"
        )
        if (calls := workload.calls_per_session) > 1:
            sum_ += f", in sessions of {format_number(calls)} requests"
        rate = f"{format_number(workload.peak_requests_per_s)} requests/s"
        yield Fact("Peak hour", rate, sum_, line="{label}: {figure} = {detail}")


def cost(result: ReplayResult) -> Fact:
    if result.cost_per_hour is None:
        return Fact("Cost", "No price", "give one with --gpu-price")
    indicative = ", at indicative prices" * any(purchase.is_indicative for purchase in result.purchases)
    hourly = f"{phrases.dollars(result.cost_per_hour)} an hour{indicative}"
    return Fact("Cost a month", phrases.dollars(result.cost_per_hour * HOURS_PER_MONTH), hourly)


def bill(purchases: Sequence[tuple[str, Purchase]], whose: str = "", *more: Block) -> Blocks:
    """Show the page's reader how a bill follows from its prices. Each purchase has a name, under the title `whose`."""
    rows: list[list[Text]] = []
    for name, each in purchases:
        terms = {
            f"{each.reserved_gpus:,} reserved": (each.reserved_gpus * HOURS_PER_MONTH, each.reserved_price),
            f"up to {each.peak_gpus - each.reserved_gpus:,} on demand": (
                each.on_demand_gpu_hours_per_month,
                each.on_demand_price,
            ),
        }
        for term, (hours, price) in terms.items():
            if hours and price:
                is_steady = hours == each.peak_gpus * HOURS_PER_MONTH
                what = f"{(each.gpu or 'GPUs').upper()}, {term.removeprefix('up to ' * is_steady)}"
                # A price is never rounded, so that the row multiplies out.
                exact = f"${price:,.2f}" if round(price, 2) == price else f"${price:g}"
                rows.append(
                    [
                        *[name] * bool(whose),
                        what,
                        f"{hours:,.1f}".removesuffix(".0"),
                        exact,
                        phrases.dollars(hours * price),
                    ]
                )
    if not rows:
        return
    if len(rows) > 1:
        total = phrases.dollars(sum(each.cost_per_month or 0 for _, each in purchases))
        rows.append([Span("In all", strong=True), *[""] * (len(rows[0]) - 2), Span(total, strong=True)])
    header: list[Column | Text] = [left("GPUs"), "GPU-hours a month", "price of a GPU-hour", "a month"]
    finding = "The prices are those that were given."
    if any(each.is_indicative for _, each in purchases):
        finding = "The prices are indicative, not a quote. Give your own with --gpu-price or --prices."
    finding += f" A month has {HOURS_PER_MONTH} hours. Only GPUs are billed: storage, network and staff are not."
    table = Table([*[left(whose)] * bool(whose), *header], rows)
    yield PageOnly([Section("Bill", "The prices behind the bill", [table, *more], finding, decides=True)])


def bill_with_error(low: float | None, high: float | None) -> Blocks:
    if low or high:
        yield PageOnly([Fact("Bill, with error", phrases.dollar_range(low, high), "a month")])


def prefix_cache(result: ReplayResult) -> Blocks:
    if result.prefix_hit_rate:
        found = f"of prompt tokens found, with {result.scenario.fleet.router} routing"
        yield Fact("Prefix cache", f"{result.prefix_hit_rate:.1%}", found)


def model_error(results: Sequence[ReplayResult], *consequences: Fact) -> Block:
    """Say whether all the step times were calibrated, and how far real ones may be from any of them.

    `consequences` follow on the same line. An ideal server has no error, and so has none of those.
    """
    if not (errors := [result.model_error for result in results if result.model_error]):
        return PageOnly([Fact("Step-time model", "Formula", "an ideal server, not a measured GPU", is_last=True)])
    kind = "Calibrated" if all(result.calibrated for result in results) else "Uncalibrated"
    bounds = phrases.error_bounds(reduce(ModelError.widened, errors))
    return Facts([Fact("Step-time model", kind, bounds, line="{figure}: {detail}", is_last=True), *consequences])


def queueing_theory(keys: Sequence[str], rows: Sequence[tuple[Sequence[str], PrefillQueue]], *charts: Block) -> Blocks:
    """Set the prefill queue's formulas beside the simulation. Each row starts with its own cells, under `keys`."""
    reasons = dict.fromkeys(queue.withheld for _, queue in rows if queue.withheld)
    withheld = [f"Queueing formulas are withheld where {reason}." for reason in reasons]
    if all(queue.utilization is None for _, queue in rows):
        yield from map(Note, withheld)
        return
    header: list[Text] = [
        *map(Span, keys),
        *("load", Term("beta", "slack (beta)")),
        *(Term("wait: sim", "chance of waiting, simulated"), "Erlang-C", "Halfin-Whitt"),
        *(Term("mean wait: sim", "mean wait, simulated"), "M/M/c", "corrected"),
    ]
    blocks = [
        Line(Span("Prefill queue, simulated and in theory: the chance of waiting, and the mean wait", strong=True)),
        Table(header, [[*cells, *_queue_cells(queue)] for cells, queue in rows]),
        *map(Context, withheld),
    ]
    if len(rows) == 1 and (staffing := rows[0][1].staffing):
        sizes = ", ".join(f"{replicas} at {times}x" for times, replicas in staffing.items())
        blocks.append(Line(f"Prefill replicas that keep this beta as the load grows: {sizes}"))
    finding = "M/M/c assumes exponential service times; the corrected wait allows for their real spread."
    yield Section("Theory", "Against queueing theory", [*charts, Card(*blocks)], finding)


def _queue_cells(queue: PrefillQueue) -> list[str]:
    def wait(value_ms: float | None) -> str:
        if value_ms is None:
            return "-"
        gap = value_ms / queue.simulated_mean_wait_ms - 1 if queue.simulated_wait_probability > _RARE_WAIT else 0
        return format_ms(value_ms) + (f" ({gap:+.0%})" if abs(gap) > _NOTABLE_GAP else "")

    return [
        phrases.percent_cell(queue.utilization),
        "-" if queue.beta is None else format_number(queue.beta),
        phrases.percent_cell(queue.simulated_wait_probability),
        phrases.percent_cell(queue.erlang_c_wait_probability),
        phrases.percent_cell(queue.halfin_whitt_wait_probability),
        format_ms(queue.simulated_mean_wait_ms),
        wait(queue.erlang_c_mean_wait_ms),
        wait(queue.corrected_mean_wait_ms),
    ]


def launch(commands: dict[str, str], *, decides: bool = False) -> Blocks:
    """Show the commands that start a fleet. Their keys say what each starts."""
    if commands:
        first = [Context(steps)] if (steps := preparations(commands.values())) else []
        starts = [Command(f"Start {what}", command) for what, command in commands.items()]
        finding = "With --deploy DIR, the plan also writes manifests for Kubernetes and Compose." * decides
        yield Section("Launch", "Start the fleet", [*first, *starts], finding, decides)


def remarks(warnings: Iterable[str], notes: Iterable[str], assumptions: Sequence[str] = ()) -> Blocks:
    for warning in warnings:
        yield Alert((Span("Warning: ", "doubtful", strong=True), warning))
    yield from map(Note, notes)
    if assumptions:
        yield Assumptions(assumptions)
