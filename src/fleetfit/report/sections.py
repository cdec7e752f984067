"""The blocks that several commands share: limits, cost, model error, queueing theory, launch commands and remarks."""

import math
from collections.abc import Iterable, Iterator, Sequence
from functools import reduce
from itertools import chain
from typing import NamedTuple

from fleetfit.analysis.verdicts import LimitCheck, MissedWindow, RejectionCheck, Verdict, WorstWindow
from fleetfit.deploy import preparations
from fleetfit.hardware import ModelError
from fleetfit.report import phrases, ui
from fleetfit.report.charts import SHARE, Axis, LatencyAxis
from fleetfit.scenario.settings import Workload
from fleetfit.simulation.pricing import Purchase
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


class LimitBar(ui.Block):
    """A limit as the page draws it, where the terminal has a row of a table."""

    name: ui.Term
    verdict: Verdict
    judged: Judged
    margin: str
    details: Sequence[ui.Text]


def limits(result: ReplayResult, *, title: str = "Against the limits", above: ui.Text = "") -> ui.Blocks:
    """Show each limit of a run, and the P99 of TTFT and TPOT where they have none. `above` is a line before them."""
    if not result.all_checks():
        return
    window = result.scenario.slo.window
    blocks: list[ui.Block] = [ui.Line(above)] if above else []
    rows: list[list[ui.Text]] = []
    for check in result.all_checks():
        name, judged = phrases.limit_term(check.name), Judged.of(check)
        whole = judged
        worst: ui.Text = ""
        if isinstance(check, LimitCheck):
            # Where a window decides the verdict, the interval is still that of the whole run.
            whole = Judged(check.value_ms, check.interval_ms)
            if spell := check.worst_window if window else result.worst_five_minutes.get(check.name):
                worst = ui.Span(worst_window(spell, result), "doubtful" if spell.value_ms > check.limit_ms else None)
        rows.append([name, whole.value_text, judged.limit_text, ui.Badge(check.verdict), whole.interval_text, worst])
        of_run = [] if judged.interval else [f"Whole run {whole.value_text}"]
        of_run += [f"95% interval {whole.interval_text}"] if whole.interval else []
        details = ", ".join(of_run), worst and (f"Worst {window or '5 min'}: ", worst)
        blocks.append(LimitBar(name, check.verdict, judged, _margin(judged, check.share_of_limit), details))
    for metric, figures in (("ttft", result.ttft_ms), ("tpot", result.tpot_ms)):
        if all(check.metric != metric for check in result.limits):
            value, interval = phrases.latency(figures.p99), phrases.interval(figures.p99_interval)
            rows.append([f"{metric}.p99", value, "none", "", interval])
    table = ui.Table([ui.left(""), "value", "limit", ui.left(""), "95% interval", f"worst {window or '5 min'}"], rows)
    caption = "Each bar runs from zero to the value" + f" of the worst {window}" * bool(window)
    caption += f"; the tall line is the limit{', and the bracket the 95% interval' * (not window)}."
    if result.scenario.workload.seeds > 1:
        caption += " Values are means over the seeds; margins and verdicts are the worst seed's."
    yield ui.Card([*blocks, ui.TerminalOnly(table)], title, caption)


def _margin(judged: Judged, share: float) -> str:
    if judged.value is None or not judged.limit or share == math.inf:
        return ""
    if judged.is_share:
        return f"{phrases.amount(100 * abs(1 - share) * judged.limit)} points {'over' if share > 1 else 'to spare'}"
    return _excess(share)


def _excess(share: float) -> str:
    if share >= _MULTIPLE_FROM:
        return f"{format_number(share)}\N{MULTIPLICATION SIGN} the limit"
    return f"{phrases.percent(abs(1 - share))} {'over' if share > 1 else 'to spare'}"


def worst_window(window: WorstWindow, result: ReplayResult) -> str:
    return f"{phrases.latency(window.value_ms)} at {phrases.Clock.of(result).text(window.start_s)}"


def hidden_miss(result: ReplayResult) -> ui.Text:
    """Return words to set beside a pass, if the run's worst five minutes miss a limit."""
    if result.verdict != "pass" or result.holds_worst_five_minutes():
        return ""
    windows = result.worst_five_minutes
    share = max(windows[check.name].value_ms / check.limit_ms for check in result.limits if check.name in windows)
    return ui.Span(f"worst 5 min {'rejected' if share == math.inf else _excess(share)}", "doubtful")


def badge(verdict: Verdict, result: ReplayResult, text: str = "") -> ui.Text:
    """Show a fleet's verdict, which is never a plain pass if its worst five minutes miss."""
    miss = hidden_miss(result) if verdict == "pass" else ""
    return (ui.Badge(verdict, text), " ", miss) if miss else ui.Badge(verdict, text)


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
    if result.near_tipping_point:
        return "The limits hold in this run, but one burst could evict the sessions' cache, and the fleet not recover."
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
    size = (
        f"{phrases.percent(share)} of" if share < _MULTIPLE_FROM else f"{format_number(share)}\N{MULTIPLICATION SIGN}"
    )
    return f"{name} {state}, at {size} its {judged.limit_text} limit."


def no_plan(why: str, context: str = "") -> ui.Headline:
    status = ui.on_page(ui.Badge("fail", "No plan"))
    return ui.Headline(ui.Term("No plan.", why), "bad", status, context and ui.on_page(context))


def serving(result: ReplayResult) -> ui.Blocks:
    """Say what was served, and to what traffic."""
    yield ui.Context((f"Serving {phrases.server(result.scenario)} to ", phrases.traffic(result)))
    yield from daily_rate(result.scenario.workload)
    if warmup := result.scenario.workload.warmup:
        yield ui.PageOnly(ui.Context(f"The first {warmup} warm the fleet up, and are not measured."))
    if failures := len(result.scenario.scaling.fail):
        yield ui.PageOnly(ui.Context(f"The run has {format_count(failures, 'replica failure')}."))


def daily_rate(workload: Workload) -> ui.Blocks:
    """Show how the rate follows from the daily users."""
    if workload.daily_users:
        sum_ = (
            f"{workload.daily_users:,} daily users x {workload.requests_per_user:,g} requests "
            f"x {100 * workload.peak_hour_share:g}% in that hour / 3,600 s"
        )
        if (calls := workload.calls_per_session) > 1:
            sum_ += f", in sessions of {format_number(calls)} requests"
        rate = f"{format_number(workload.peak_requests_per_s)} requests/s"
        yield ui.Fact("Peak hour", rate, sum_, line="{label}: {figure} = {detail}")


def cost(result: ReplayResult) -> ui.Fact:
    if result.cost_per_hour is None:
        return ui.Fact("Cost", "No price", "give one with --gpu-price")
    indicative = ", at indicative prices" * any(purchase.is_indicative for purchase in result.purchases)
    hourly = f"{phrases.dollars(result.cost_per_hour)} an hour{indicative}"
    return ui.Fact("Cost a month", phrases.dollars(result.cost_per_hour * HOURS_PER_MONTH), hourly)


def bill(purchases: Iterable[tuple[str, Purchase]], whose: str = "", more: Iterable[ui.Block] = ()) -> ui.Blocks:
    """Show the page's reader how a bill follows from its prices. Each purchase has a name, under the title `whose`."""
    rows: list[list[ui.Text]] = []
    total, finding = 0.0, "The prices are those that were given."
    for name, each in purchases:
        total += each.cost_per_month or 0
        if each.is_indicative:
            finding = "The prices are indicative, not a quote. Give your own with --gpu-price or --prices."
        on_demand = f"up to {each.peak_gpus - each.reserved_gpus:,} on demand"
        for term, hours, price in (
            (f"{each.reserved_gpus:,} reserved", each.reserved_gpus * HOURS_PER_MONTH, each.reserved_price),
            (on_demand, each.on_demand_gpu_hours_per_month, each.on_demand_price),
        ):
            if hours and price:
                is_steady = hours == each.peak_gpus * HOURS_PER_MONTH
                what = f"{(each.gpu or 'GPUs').upper()}, {term.removeprefix('up to ' * is_steady)}"
                # A price is never rounded, so that the row multiplies out.
                exact = f"${price:,.2f}" if round(price, 2) == price else f"${price:g}"
                figures = f"{hours:,.1f}".removesuffix(".0"), exact, phrases.dollars(hours * price)
                rows.append([*[name] * bool(whose), what, *figures])
    if len(rows) > 1:
        gaps = [""] * (len(rows[0]) - 2)
        rows.append([ui.Span("In all", strong=True), *gaps, ui.Span(phrases.dollars(total), strong=True)])
    if rows:
        names = [*[ui.left(whose)] * bool(whose), ui.left("GPUs")]
        table = ui.Table([*names, "GPU-hours a month", "price of a GPU-hour", "a month"], rows)
        finding += f" A month has {HOURS_PER_MONTH} hours. Only GPUs are billed: storage, network and staff are not."
        yield ui.PageOnly(ui.Section("Bill", "The prices behind the bill", chain(table, more), finding, decides=True))


def bill_with_error(low: float | None, high: float | None) -> ui.Blocks:
    if low or high:
        yield ui.PageOnly(ui.Fact("Bill, with error", phrases.error_span(low, high, phrases.dollars), "a month"))


def prefix_cache(result: ReplayResult) -> ui.Blocks:
    if result.prefix_hit_rate:
        found = f"of prompt tokens found, with {result.scenario.fleet.router} routing"
        yield ui.Fact("Prefix cache", f"{result.prefix_hit_rate:.1%}", found)


def model_error(results: Sequence[ReplayResult], *consequences: ui.Fact) -> ui.Block:
    """Say whether all the step times were calibrated, and how far real ones may be from any of them.

    `consequences` follow on the same line. An ideal server has no error, and so has none of those.
    """
    if not (errors := [result.model_error for result in results if result.model_error]):
        return ui.PageOnly(ui.Fact("Step-time model", "Formula", "an ideal server, not a measured GPU", is_last=True))
    kind = "Calibrated" if all(result.calibrated for result in results) else "Uncalibrated"
    bounds = phrases.error_bounds(reduce(ModelError.widened, errors))
    return ui.Facts([ui.Fact("Step-time model", kind, bounds, "{figure}: {detail}", is_last=True), *consequences])


def queueing_theory(queues: Sequence[tuple[ui.Row, PrefillQueue]], charts: Iterable[ui.Block] = ()) -> ui.Blocks:
    """Set the prefill queue's formulas beside the simulation. Each queue comes with the cells that start its row."""
    reasons = dict.fromkeys(queue.withheld for _, queue in queues if queue.withheld)
    withheld = [f"Queueing formulas are withheld where {reason}." for reason in reasons]
    if all(queue.utilization is None for _, queue in queues):
        yield from map(ui.Note, withheld)
        return
    title = ui.Span("Prefill queue, simulated and in theory: the chance of waiting, and the mean wait", strong=True)
    table = ui.Table.of([cells | _queue_row(queue) for cells, queue in queues])
    blocks = [ui.Line(title), table, *map(ui.Context, withheld)]
    if len(queues) == 1 and (staffing := queues[0][1].staffing):
        sizes = ", ".join(f"{replicas} at {times}x" for times, replicas in staffing.items())
        blocks.append(ui.Line(f"Prefill replicas that keep this beta as the load grows: {sizes}"))
    finding = "M/M/c assumes exponential service times; the corrected wait allows for their real spread."
    yield ui.Section("Theory", "Against queueing theory", [ui.PageOnly(charts), ui.Card(blocks)], finding)


def _queue_row(queue: PrefillQueue) -> ui.Row:
    def wait(value_ms: float | None) -> str:
        if value_ms is None:
            return "-"
        gap = value_ms / queue.simulated_mean_wait_ms - 1 if queue.simulated_wait_probability > _RARE_WAIT else 0
        return format_ms(value_ms) + (f" ({gap:+.0%})" if abs(gap) > _NOTABLE_GAP else "")

    return {
        "load": phrases.percent_cell(queue.utilization),
        ui.Term("beta", "slack (beta)"): "-" if queue.beta is None else format_number(queue.beta),
        ui.Term("wait: sim", "chance of waiting, simulated"): phrases.percent_cell(queue.simulated_wait_probability),
        "Erlang-C": phrases.percent_cell(queue.erlang_c_wait_probability),
        "Halfin-Whitt": phrases.percent_cell(queue.halfin_whitt_wait_probability),
        ui.Term("mean wait: sim", "mean wait, simulated"): format_ms(queue.simulated_mean_wait_ms),
        "M/M/c": wait(queue.erlang_c_mean_wait_ms),
        "corrected": wait(queue.corrected_mean_wait_ms),
    }


def launch(commands: dict[str, str], *, decides: bool = False) -> Iterator[ui.Section]:
    """Show the commands that start a fleet. Their keys say what each starts."""
    if commands:
        first = [ui.Context(steps)] if (steps := preparations(commands.values())) else []
        starts = [ui.Command(f"Start {what}", command) for what, command in commands.items()]
        finding = "With --deploy DIR, the plan also writes manifests for Kubernetes and Compose." * decides
        yield ui.Section("Launch", "Start the fleet", [*first, *starts], finding, decides)


def remarks(warnings: Iterable[str], notes: Iterable[str], assumptions: Sequence[str] = ()) -> ui.Blocks:
    for warning in warnings:
        yield ui.Alert((ui.Span("Warning: ", "doubtful", strong=True), warning))
    yield from map(ui.Note, notes)
    if assumptions:
        yield ui.Assumptions(assumptions)
