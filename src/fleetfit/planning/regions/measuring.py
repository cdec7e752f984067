"""Finds a GPU type's layout and its capacities, in few simulations."""

import math
from collections.abc import Sequence
from itertools import groupby
from typing import Literal, NamedTuple

import numpy as np

from fleetfit.analysis.verdicts import LimitCheck, RejectionCheck
from fleetfit.errors import DoesNotFitError
from fleetfit.planning.diagnosis import binding_check
from fleetfit.planning.regions.curves import Curve, interpolated, tp_of
from fleetfit.planning.regions.loads import LEAST_RATE, Loads
from fleetfit.planning.regions.rate_search import PRECISION, RateSearch
from fleetfit.planning.searching.layouts import Fleet, Layout, open_layouts
from fleetfit.scenario.catalogue import changed
from fleetfit.scenario.settings import Scenario
from fleetfit.simulation.target import Progress
from fleetfit.units import NS_PER_MS, format_count, format_ms

MOST_REACHES = 4
# Every count is simulated where no pool needs more than this; otherwise powers of two, up to the largest.
_FEW_REPLICAS = 6
_LARGEST_COUNT = 32
_COMPARED_GPUS = 8
# The requests in flight on a replica at the first guess of its capacity.
_GUESSED_IN_FLIGHT = 8
# No rate is tried that is over this many times what a pool could be sent.
_BEYOND_DEMAND = 2


class GpuQuestion(NamedTuple):
    loads: Loads
    gpu: str
    # That of `loads`, with this GPU in it.
    scenario: Scenario
    round_trips_ns: tuple[int, ...]
    most_gpus: int
    # The most that any one pool could be sent, and what a region sends in an average hour.
    most_rate: float
    usual_rate: float
    progress: Progress


class Refusal(NamedTuple):
    """Why a GPU type is of no use."""

    kind: Literal["Quota", "Latency", "Memory"]
    reason: str


def on_gpu(scenario: Scenario, gpu: str) -> Scenario:
    is_ideal = scenario.hardware.step_time is not None
    return changed(scenario, {"fleet.layout": "colocated", "hardware.gpu": None if is_ideal else gpu})


def measure(question: GpuQuestion) -> Curve | Refusal:
    try:
        layouts = open_layouts(question.scenario, question.loads.traffic)
    except DoesNotFitError as error:
        return Refusal("Memory", str(error).rstrip("."))
    if (least := min(map(tp_of, layouts))) > question.most_gpus:
        return Refusal(
            "Quota", f"a replica takes {format_count(least, 'GPU')}, and no quota is over {question.most_gpus:,}"
        )
    return _Measurer(question).curve([layout for layout in layouts if tp_of(layout) <= question.most_gpus])


class _Measurer:
    def __init__(self, question: GpuQuestion) -> None:
        self._question = question
        self._nearest_ns = min(question.round_trips_ns)
        self._lifetimes_s: dict[Layout, float] = {}
        self._searches: dict[Fleet, RateSearch] = {}
        self._floors: dict[Layout, tuple[float, LimitCheck | RejectionCheck]] = {}

    def curve(self, layouts: Sequence[Layout]) -> Curve | Refusal:
        question = self._question
        layout = self._best_layout(layouts)
        if layout is None:
            return self._why_too_slow()
        spare_ns = self._floor_spare_ns(layout)
        reaches_ns = _reaches([ns for ns in question.round_trips_ns if ns <= spare_ns])
        most_replicas = question.most_gpus // tp_of(layout)
        counts, rates = [1], [self._capacities(layout, 1, reaches_ns, self._first_rate(layout))]
        is_small = min(most_replicas, question.most_rate / (rates[0][0] or 1e-9)) <= _FEW_REPLICAS
        while counts[-1] < most_replicas and rates[-1][-1] < question.most_rate:
            # Bursts may need a large pool at any rate.
            if counts[-1] >= _LARGEST_COUNT and rates[-1][0]:
                break
            count = counts[-1] + 1 if is_small and counts[-1] < _FEW_REPLICAS else 2 ** counts[-1].bit_length()
            count = min(count, most_replicas)
            rates.append(self._capacities(layout, count, reaches_ns, rates[-1][0] * count / counts[-1]))
            counts.append(count)
        capacity = interpolated(counts, np.array(rates).T, most_replicas)
        return Curve(layout, self._lifetimes_s[layout], spare_ns, reaches_ns, tuple(counts), capacity)

    def _capacities(self, layout: Layout, count: int, reaches_ns: Sequence[int], guess: float) -> list[float]:
        return [self._search(layout, count).capacity(reach_ns, guess) for reach_ns in reaches_ns]

    def _search(self, layout: Layout, count: int) -> RateSearch:
        question, fleet = self._question, Fleet(layout, (count,))
        if layout not in self._lifetimes_s:
            self._lifetimes_s[layout] = question.loads.lifetime_s(fleet.spec)
        if fleet not in self._searches:
            self._searches[fleet] = RateSearch(
                question.loads,
                fleet.spec,
                self._lifetimes_s[layout],
                _BEYOND_DEMAND * question.most_rate,
                lambda line: question.progress(f"measuring {question.gpu}: {line}"),
            )
        return self._searches[fleet]

    def _first_rate(self, layout: Layout) -> float:
        search = self._search(layout, 1)
        return search.capacity(self._nearest_ns, _GUESSED_IN_FLIGHT / max(self._lifetimes_s[layout], 1e-6), step=2)

    def _best_layout(self, layouts: Sequence[Layout]) -> Layout | None:
        """The one that carries most on the GPUs of a usual pool. Each is first tried at the rate to beat."""
        best, best_rate, gpus = None, 0.0, 0
        for tp, group in groupby(sorted(layouts, key=tp_of), key=tp_of):
            if best is not None and (tp > gpus or tp > 2 * tp_of(best)):
                break
            for layout in group:
                if best is None:
                    if self._floor_spare_ns(layout) < self._nearest_ns:
                        continue
                    rate = self._first_rate(layout)
                    if len(layouts) == 1:
                        return layout
                    count = 2 ** int(
                        math.log2(max(1, min(self._question.usual_rate / (rate or LEAST_RATE), _COMPARED_GPUS / tp)))
                    )
                    best, gpus = layout, count * tp
                    best_rate = self._search(layout, count).capacity(self._nearest_ns, rate * count)
                elif gpus % tp == 0 and best_rate < self._question.most_rate:
                    search = self._search(layout, gpus // tp)
                    to_beat = max(search.idle_rate, best_rate * (1 + PRECISION))
                    if search.spare_ns(to_beat) >= self._nearest_ns:
                        best, best_rate = layout, search.capacity(self._nearest_ns, to_beat)
        return best

    def _floor_spare_ns(self, layout: Layout) -> float:
        if layout not in self._floors:
            outcome = self._question.loads.alone(layout.setup.spec)
            self._floors[layout] = self._question.loads.spare_in(outcome), binding_check(outcome.all_checks)
        return self._floors[layout][0]

    def _why_too_slow(self) -> Refusal:
        check = min((check for _, check in self._floors.values()), key=lambda check: check.share_of_limit)
        if isinstance(check, RejectionCheck) or check.share_of_limit == math.inf:
            return Refusal("Memory", f"too many requests exceed the length limit for {check.name} to hold")
        reason = (
            f"with each request alone {check.name} is {format_ms(check.share_of_limit * check.limit_ms)}, "
            f"against a limit of {format_ms(check.limit_ms)}"
        )
        if self._nearest_ns and any(spare_ns >= 0 for spare_ns, _ in self._floors.values()):
            room_ns = max(spare_ns for spare_ns, _ in self._floors.values())
            reason = (
                f"the shortest round trip is {format_ms(self._nearest_ns / NS_PER_MS)}, "
                f"and the SLO leaves room for at most {format_ms(room_ns / NS_PER_MS)}"
            )
        return Refusal("Latency", reason)


def _reaches(round_trips_ns: Sequence[int]) -> tuple[int, ...]:
    """The shortest, the longest and some between. Any other is rounded up to one of them."""
    distinct = sorted(set(round_trips_ns))
    steps = min(len(distinct), MOST_REACHES) - 1
    return tuple(distinct[math.ceil(step * (len(distinct) - 1) / max(steps, 1))] for step in range(steps + 1))
