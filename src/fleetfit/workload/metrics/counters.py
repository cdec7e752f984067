"""From the series of vLLM's and SGLang's metrics to what the whole fleet counted in each period.

A target is one engine of one pod. Its counters rise until it restarts, and all of them are scraped at the same times.
"""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fleetfit.errors import MAX_PERIODS, MAX_SAMPLES, InputError, unknown_name
from fleetfit.scenario.parsing import parse_filter
from fleetfit.text import quoted
from fleetfit.units import NS_PER_MS, format_count, format_ms
from fleetfit.workload.periods import Periods, ratio
from fleetfit.workload.read.rows import filter_values
from fleetfit.workload.read.times import Clock
from fleetfit.workload.trace import Floats, Integers, Mask

Labels = dict[str, str]

_TPOT = "request_time_per_output_token_seconds{0} inter_token_latency_seconds{0} time_per_output_token_seconds{0}"
# The metrics that give each quantity, without the server's prefix and `_total`. A target's first one is used.
QUANTITIES = {
    "requests": "request_prompt_tokens_count prompt_tokens_histogram_count request_success num_requests",
    "prompt_tokens": "request_prompt_tokens_sum prompt_tokens_histogram_sum prompt_tokens",
    "output_tokens": "request_generation_tokens_sum generation_tokens_histogram_sum generation_tokens",
    "uncached_tokens": "request_prefill_kv_computed_tokens_sum uncached_prompt_tokens_histogram_sum",
    "hits": "prefix_cache_hits gpu_prefix_cache_hits cached_tokens",
    "queries": "prefix_cache_queries gpu_prefix_cache_queries prompt_tokens_histogram_sum prompt_tokens",
    "first_tokens": "time_to_first_token_seconds_count",
    "waiting": "num_requests_waiting",
    "rejections": "admission_rejections",
    "ttft_s": "time_to_first_token_seconds_sum",
    "ttft_count": "time_to_first_token_seconds_count",
    "tpot_s": _TPOT.format("_sum"),
    "tpot_count": _TPOT.format("_count"),
    "decode_s": "request_decode_time_seconds_sum",
}
_NEEDED = ("requests", "prompt_tokens", "output_tokens")
_BUCKETS = {
    quantity: [name.replace("_sum", "_bucket") for name in QUANTITIES[quantity].split() if name.endswith("_sum")]
    for quantity in ("prompt_tokens", "output_tokens", "uncached_tokens")
}
_STEMS = sorted({*" ".join(QUANTITIES.values()).split(), *(name for names in _BUCKETS.values() for name in names)})
# Ray and some collectors write the colon as an underscore.
METRIC_NAMES = f"(?:ray_)?(vllm|sglang)[:_]({'|'.join(_STEMS)})(?:_total)?"
SHORT_QUERY = '{__name__=~"(vllm|sglang):.*(token|prefix_cache|requests|decode_time).*"}'

# These labels divide one target's metric into parts.
_PART_LABELS = ("__name__", "le", "finished_reason", "reason", "is_streaming", "cache_source")
# These divide a pod into targets.
_ENGINE_LABELS = ("engine", "priority")
# These say who scraped a pod, so they differ where it is scraped twice.
_SCRAPER_LABELS = ("job", "service", "endpoint", "container", "prometheus", "prometheus_replica", "replica")
# A series that has neither of these may be a sum of pods.
_POD_LABELS = ("instance", "pod")
_CACHE = ("hits", "queries")

# An interval of more than this many periods is a gap.
_GAP_PERIODS = 1.75
# No usual scrape interval is longer.
_NEARBY_MS = 60_000
# Traffic is not idle by chance for as long as this many requests take to come.
_UNLIKELY_REQUESTS = 3
# A rise makes up for a flat stretch if it has this share of what the traffic around would have brought.
_MADE_UP_SHARE = 0.6
# A counter that restarted is below this many times a busy interval's count, and this many more.
_RESTART_TIMES, _RESTART_MORE = 10, 100
# So many delays are tried between two scrapers of one pod.
_LAGS = 33


class Series(NamedTuple):
    labels: Labels
    time_ms: Integers
    values: Floats


def _model_of(labels: Labels) -> str:
    return labels.get("model_name") or labels.get("model") or ""


class _Target:
    def __init__(self, labels: Labels, place: str) -> None:
        self.labels, self._place, self.model = labels, place, _model_of(labels)
        # For each metric and each of its parts: pieces of times and values, in any order.
        self.pieces: dict[str, dict[tuple[tuple[str, str], ...], list[tuple[Integers, NDArray[Any]]]]] = {}
        self.names: dict[str, str] = {}
        self.engine = ""
        self.may_repeat = False
        self.names_a_pod = not labels.keys().isdisjoint(_POD_LABELS)

    def error(self, fault: str) -> InputError:
        shown = ", ".join(f"{name}={quoted(value, 60)}" for name, value in list(self.labels.items())[:8])
        return InputError(f"{self._place}: the series {{{shown}}} {fault}")

    def metric(self, quantity: str) -> str | None:
        return next((name for name in QUANTITIES[quantity].split() if name in self.pieces), None)

    def parts(self, metric: str) -> Iterable[Series]:
        for part, pieces in self.pieces[metric].items():
            time_ms, values = (np.concatenate(column) for column in zip(*pieces, strict=True))
            values = values.astype(np.float64)
            if not (np.diff(time_ms) > 0).all():
                order = np.argsort(time_ms, kind="stable")
                time_ms, values = time_ms[order], values[order]
                is_new = np.append(True, np.diff(time_ms) > 0)
                if np.diff(values)[~is_new[1:]].any():
                    raise self.error(
                        f"has two values of {self.names[metric]} at one time. If they are of two pods, a label such "
                        "as instance is missing: keep it, or save each pod's scrapes under a name of its own."
                    )
                time_ms, values = time_ms[is_new], values[is_new]
            yield Series(dict(part), time_ms, values)

    def covers(self, quantity: str) -> bool:
        """Whether the quantity was saved for about as long as the count of requests, as a lost page would not be."""
        pieces = [piece for part in self.pieces.get(self.metric(quantity) or "", {}).values() for piece in part]
        return sum(len(time_ms) for time_ms, _ in pieces) >= 0.95 * len(self.lead.time_ms) - 2

    def total(self, quantity: str) -> float:
        parts = self.parts(self.metric(quantity) or "")
        return sum(_increases(part.values, np.diff(part.values) < 0).sum() for part in parts)

    @cached_property
    def lead(self) -> Series:
        """The count of requests, or its largest part, which shows the scrapes and the restarts."""
        return self.largest_part("requests")

    def largest_part(self, quantity: str) -> Series:
        return max(self.parts(self.metric(quantity) or ""), key=lambda part: (len(part.values), part.values.max()))

    @cached_property
    def restarts_ms(self) -> Integers:
        _, time_ms, values = self.lead
        rises, intervals_ms = np.diff(values), np.diff(time_ms)
        falls = rises < 0
        if not self.names_a_pod:
            # A sum falls or leaps by all that a pod ever counted, when that pod goes or comes.
            rates = np.pad(rises.clip(min=0) / intervals_ms, 1)
            usual = np.maximum(rates[:-2], rates[2:]) * intervals_ms
            leaps = rises > _RESTART_TIMES * (usual + _RESTART_MORE)
            if (leaps | falls & (values[1:] > 2 * usual + _RESTART_TIMES)).any() and len(rises) > 2:
                raise self.error(
                    "names no pod and jumps, as a sum does when a pod comes or goes. Give each pod's own counters, "
                    "with the label instance or pod, and with no sum(), rate() or load balancer between."
                )
        if falls.any():
            busy = np.quantile((rises / intervals_ms)[rises > 0], 0.9) if (rises > 0).any() else 0
            most = _RESTART_TIMES * busy * intervals_ms[falls] + _RESTART_MORE
            if (values[1:][falls] > most).any() or falls.sum() > 3 + len(falls) / 5:
                raise self.error(
                    "falls without starting again from 0, so it is a rate, or it mixes pods whose label is missing. "
                    "Give each pod's own counters, with no sum(), rate() or load balancer between."
                )
        return time_ms[1:][falls]

    @cached_property
    def scrapes_ms(self) -> Integers:
        """A range query repeats a sample for up to five minutes where none is newer. Those repeats are left out.

        They would read as silence and then a burst. They show as a stretch amid traffic in which nothing is counted,
        and which the next rise makes up for.
        """
        _, time_ms, values = self.lead
        if not self.may_repeat or len(values) < 3:
            return time_ms
        so_far = np.append(0, np.cumsum(_increases(values, np.diff(values) < 0)))
        has_changed = np.diff(values) != 0
        for metric in self.pieces.keys() & {"time_to_first_token_seconds_count", "generation_tokens"}:
            for part in self.parts(metric):
                has_changed |= np.diff(np.interp(time_ms, part.time_ms, part.values)) != 0
        changes = np.append(0, np.flatnonzero(has_changed) + 1)
        before, after = changes[:-1], changes[1:]
        nearby_ms = max(_NEARBY_MS, 2 * int(np.median(np.diff(time_ms))))
        rates = []
        for near, reach_ms in ((before, -nearby_ms), (after, nearby_ms)):
            far_ms = (time_ms[near] + reach_ms).clip(time_ms[0], time_ms[changes[-1]])
            # What is counted near an end may have taken longer than the samples show.
            span_ms = nearby_ms * (far_ms != time_ms[near])
            rates.append(ratio(abs(np.interp(far_ms, time_ms, so_far) - so_far[near]), span_ms, np.nan))
        is_stale = np.fmin(*rates) * (time_ms[after - 1] - time_ms[before]) >= _UNLIKELY_REQUESTS
        flat_ms = time_ms[after] - time_ms[before]
        is_stale &= so_far[after] - so_far[before] >= _MADE_UP_SHARE * np.fmax(*rates) * flat_ms
        is_repeat = np.zeros(len(values), bool)
        is_repeat[: changes[-1]] = np.repeat(is_stale, after - before)
        is_repeat[changes] = False
        kept_ms = time_ms[~is_repeat]
        if is_repeat.any():
            # The first sample may be a repeat too, of a scrape before the query's start.
            kept_ms[0] = min(kept_ms[0], kept_ms[1] - np.median(np.diff(kept_ms)))
        return kept_ms

    def so_far(self, part: Series, edges_ms: Integers, *, is_gauge: bool = False) -> Floats:
        """Return how far a series has risen by each of these times."""
        _, time_ms, values = part
        if not is_gauge:
            restarts = np.diff(values) < 0
            if len(self.restarts_ms):
                restarts |= np.isin(time_ms[1:], self.restarts_ms)
            values = np.append(0, np.cumsum(_increases(values, restarts)))
        if len(self.scrapes_ms) < len(self.lead.time_ms):
            time_ms, values = self.scrapes_ms, np.interp(self.scrapes_ms, time_ms, values)
        return np.interp(edges_ms, time_ms, values)

    def repeats(self, other: "_Target") -> bool:
        """Whether the two are one engine, as two scrapers saw it, each at its own times and with labels of its own."""
        both = self.labels.keys() & other.labels.keys() - {*_SCRAPER_LABELS}
        if both.isdisjoint(_POD_LABELS) or any(self.labels[name] != other.labels[name] for name in both):
            return False
        # Each may be up to a scrape behind the other. Two engines drift apart by more than one interval's noise.
        time_ms, other_ms = self.scrapes_ms, other.scrapes_ms
        values, others = (np.interp(each.scrapes_ms, *each.largest_part("output_tokens")[1:]) for each in (self, other))
        rises = np.diff(values, prepend=values[0])
        if not (is_new := (rises > 0) & (other_ms[0] <= time_ms) & (time_ms <= other_ms[-1])).any():
            return False
        lags_ms = np.linspace(-1, 1, _LAGS) * max(np.median(np.diff(each)) for each in (time_ms, other_ms))
        apart = abs(np.interp(time_ms[is_new] + lags_ms[:, None], other_ms, others) - values[is_new])
        noise = np.median(abs(np.diff(rises, prepend=0))[is_new])
        return bool(np.median(apart, axis=1).min() <= 0.75 * noise + np.median(rises[is_new]) / (_LAGS - 1))


def _increases(values: Floats, restarts: Mask) -> Floats:
    return np.where(restarts, values[1:], np.diff(values))


class Counters:
    """Gathers the series of one source, which may come in pieces."""

    def __init__(self, place: str, filters: Sequence[str]) -> None:
        self.place, self.filters = place, list(map(parse_filter, filters))
        self.samples = 0
        self._targets: dict[tuple[tuple[str, str], ...], _Target] = {}
        # Most series share their times, and neighbouring buckets their values, so equal arrays are held once.
        self._held: dict[bytes, bytes] = {}
        self._other_names: set[str] = set()
        self._label_values: dict[str, set[str]] = defaultdict(set)
        self.notes: list[str] = []

    def wants(self, labels: Labels) -> bool:
        if not re.fullmatch(METRIC_NAMES, name := labels.get("__name__", "")):
            self._other_names.add(name)
            return False
        if name.endswith("_bucket") and not re.fullmatch(r"\+?Inf|\d+\.?\d*(e\+?\d+)?", labels.get("le", "")):
            raise InputError(f"{self.place}: {name} has no label le with its bucket's limit. Keep that label.")
        labels = labels | {"model": _model_of(labels)}
        for label, value in labels.items():
            self._label_values[label].add(value)
        # Each filtered label must have one of the values asked for, and none of those refused.
        matched = [rule for rule in self.filters if labels.get(rule.column, "") in filter_values(rule)]
        wanted = {rule.column for rule in self.filters if rule.keeps}
        return all(rule.keeps for rule in matched) and wanted == {rule.column for rule in matched}

    def add(self, series: Series, *, may_repeat: bool = False) -> None:
        """Take a piece of a series that is wanted. With `may_repeat`, it may be from a range query."""
        labels, time_ms, values = series
        if not (is_number := np.isfinite(values)).all():
            time_ms, values = time_ms[is_number], values[is_number]
        if not len(values):
            return
        self.samples += len(values)
        if self.samples > MAX_SAMPLES:
            raise InputError(f"{self.place} has over {MAX_SAMPLES:,} samples, the limit. Give a shorter time.")
        own = {name: value for name, value in sorted(labels.items()) if name not in _PART_LABELS}
        target = self._targets.setdefault(tuple(own.items()), _Target(own, self.place))
        if values.min() < 0:
            raise target.error(f"has a negative value of {labels['__name__']}. Give the server's own counters.")
        target.engine, metric = re.findall(f"^{METRIC_NAMES}$", labels["__name__"])[0]
        target.names[metric] = labels["__name__"]
        target.may_repeat |= may_repeat
        # Prometheus 3 writes the limit 1 as 1.0.
        part = {name: labels[name] for name in _PART_LABELS[1:] if name in labels}
        part |= {"le": str(float(part["le"]))} if metric.endswith("_bucket") else {}
        small = values.astype(np.uint32) if values.max() < 2**32 else values
        piece = self._hold(time_ms), self._hold(small if (small == values).all() else values)
        target.pieces.setdefault(metric, {}).setdefault(tuple(part.items()), []).append(piece)

    def _hold(self, array: NDArray[Any]) -> NDArray[Any]:
        content = array.tobytes()
        return np.frombuffer(self._held.setdefault(content, content), array.dtype)

    def periods(self, format_name: str) -> Periods:
        targets, prefilling = self._serving_targets()
        step_ms = max(1, round(np.median(np.concatenate([np.diff(each.scrapes_ms) for each in targets]))))
        first_ms = min(int(target.scrapes_ms[0]) for target in targets)
        count = max(1, math.ceil((max(each.scrapes_ms[-1] for each in targets) - first_ms) / step_ms - 0.01))
        if count > MAX_PERIODS:
            raise InputError(f"{self.place} spans over {MAX_PERIODS:,} scrapes, the limit. Give a shorter time.")
        grid = _Grid(first_ms, step_ms, count)
        for target in targets:
            grid.add(target, [name for name in QUANTITIES if not (prefilling and name in _CACHE)])
        for target in prefilling:
            grid.add(target, _CACHE)
        grid.add_pods(targets)
        engines = {target.engine for target in targets}
        return Periods(
            start_ns=first_ms * NS_PER_MS,
            step_ns=step_ms * NS_PER_MS,
            counts=dict(grid.counts),
            buckets=grid.common_buckets(len(targets)),
            models=dict(grid.models),
            sources=grid.sources,
            format=format_name,
            clock=Clock.UNIVERSAL,
            samples=self.samples,
            engine=engines.pop() if len(engines) == 1 else None,
            is_disaggregated=bool(prefilling) or any(each.labels.get("engine_type") == "decode" for each in targets),
            notes=(*self.notes, *_interruptions(targets, step_ms)),
        )

    def _serving_targets(self) -> tuple[list[_Target], list[_Target]]:
        """Return the targets that count each request once, and the prefill workers, which count it again."""
        self._check_found()
        targets = [target for target in self._targets.values() if any(map(target.metric, _NEEDED))]
        for target in targets or self._targets.values():
            if lacking := next((name for name in _NEEDED if not (target.metric(name) and target.covers(name))), None):
                name = QUANTITIES[lacking].split()[target.engine == "sglang"]
                raise target.error(f"lacks {target.engine}:{name}, or some of its samples. Give all of {SHORT_QUERY}.")
        if not (targets := [target for target in targets if len(target.lead.values) > 1]):
            raise InputError(
                f"{self.place} has one sample of each counter, and a rate takes two. Give the answer of "
                "/api/v1/query_range, or several scrapes of each pod: in one file, or under names that differ only in "
                "a time."
            )
        if len({bool(target.model) for target in targets}) > 1:
            unnamed = next(target for target in targets if not target.model)
            raise unnamed.error("has no label model_name, which others have. Keep it, or use --filter model=NAME.")
        with_pods = {target.model for target in targets if target.names_a_pod}
        for target in targets:
            if not target.names_a_pod and target.model in with_pods:
                raise target.error("names no pod, as others do, so it may be their sum. Leave it out, or label it.")
        targets = self._without_repeats(targets)
        outputs = {target: target.total("output_tokens") / max(1, target.total("requests")) for target in targets}
        generating = {target.model for target in targets if outputs[target]}
        decoding = {target.model for target in targets if outputs[target] > 1.01}
        if not generating:
            raise InputError(f"{self.place}: the counters show no generated token. Give a time with traffic.")
        if others := {each.model for each in targets if each.total("requests")} - generating:
            self.notes.append(f"Left out {', '.join(map(quoted, sorted(others)))}, which generated nothing.")
        targets = [target for target in targets if target.model in generating]
        # A proxy asks vLLM's prefill workers for one token.
        prefilling = [
            each
            for each in targets
            if each.model in decoding and (0 < outputs[each] <= 1.01 or each.labels.get("engine_type") == "prefill")
        ]
        if prefilling:
            self.notes.append(
                f"{format_count(len(prefilling), 'engine')} gave one token for each request, as prefill workers do. "
                "Requests are counted at the others, and cache hits at these."
            )
        return [target for target in targets if target not in prefilling], prefilling

    def _check_found(self) -> None:
        seen, place = self._label_values, f"{self.place}, --filter"
        for rule in self.filters if seen else ():
            if rule.column not in seen:
                raise InputError(f"{place}: {unknown_name('label', rule.column, sorted(seen))}")
            if rule.keeps and seen[rule.column].isdisjoint(filter_values(rule)):
                raise InputError(f"{place}: {unknown_name(rule.column, rule.value, sorted(seen[rule.column]))}")
        if self._targets:
            return
        if seen:
            fault = "--filter leaves no samples"
        elif names := sorted(self._other_names - {""}):
            near = [name for name in names if re.search("vllm|sglang|token", name, re.IGNORECASE)] or names
            fault = f"no metric counts the requests of vLLM or SGLang; there are {', '.join(map(quoted, near[:3]))}"
        elif self._other_names:
            fault = "the series have no label __name__, which rate() and sum() drop"
        else:
            fault = "there are no series, so the names or the time matched nothing"
        raise InputError(f"{self.place}: {fault}. Give the counters as they are: {SHORT_QUERY}.")

    def _without_repeats(self, targets: list[_Target]) -> list[_Target]:
        alike: dict[tuple[str, str], list[_Target]] = defaultdict(list)
        distinct: list[_Target] = []
        for target in sorted(targets, key=lambda target: -len(target.lead.values)):
            groups = [alike[label] for label in target.labels.items() if label[0] in _POD_LABELS]
            if not any(target.repeats(other) for kept in groups for other in kept):
                for kept in (*groups, distinct):
                    kept.append(target)
        if repeats := len(targets) - len(distinct):
            self.notes.append(f"{format_count(repeats, 'engine')} scraped twice: counted once.")
        return distinct


class _Grid:
    """Adds up the targets, period by period."""

    def __init__(self, first_ms: int, step_ms: int, count: int) -> None:
        self._edges_ms, self._step_ms = first_ms + step_ms * np.arange(count + 1), step_ms
        self.counts: dict[str, Floats] = defaultdict(lambda: np.zeros(count))
        self.models: dict[str, Floats] = defaultdict(lambda: np.zeros(count))
        self.sources: dict[str, str] = {}
        self._buckets: dict[tuple[str, float], Floats] = defaultdict(lambda: np.zeros(count))
        self._targets_with: Counter[tuple[str, float]] = Counter()

    def _own_edges(self, target: _Target) -> tuple[slice, Integers]:
        """Return the periods that a target was there for, and their edges, moved to the nearest of its scrapes.

        Sharing each scrape between two periods would smooth the bursts.
        """
        first_ms, last_ms, half_ms = target.scrapes_ms[0], target.scrapes_ms[-1], self._step_ms // 2
        edges_ms = self._edges_ms + (first_ms - self._edges_ms[0] + half_ms) % self._step_ms - half_ms
        first, last = (int(np.searchsorted(edges_ms, at)) for at in (first_ms, last_ms))
        last = min(last, len(edges_ms) - 1)
        return slice(first, max(first, last)), edges_ms[first : last + 1]

    def add(self, target: _Target, quantities: Iterable[str]) -> None:
        periods, edges_ms = self._own_edges(target)
        for quantity in quantities:
            metric = target.metric(quantity)
            # Otherwise this pod's requests would be moved to the times of the others'.
            if quantity == "first_tokens" and not target.covers(quantity):
                metric = target.metric("requests")
            if metric is None:
                continue
            self.sources.setdefault(quantity, target.names[metric])
            for part in target.parts(metric):
                # SGLang sees the first tokens of a reply that is not streamed only later.
                if quantity.startswith(("ttft", "tpot")) and part.labels.get("is_streaming") == "false":
                    continue
                rises = np.diff(target.so_far(part, edges_ms, is_gauge=quantity == "waiting"))
                self.counts[quantity][periods] += rises
                if quantity == "requests":
                    self.models[target.model][periods] += rises
            if (buckets := metric.replace("_sum", "_bucket")) in _BUCKETS.get(quantity, ()):
                for part in target.parts(buckets) if buckets in target.pieces else ():
                    key = quantity, float(part.labels["le"])
                    self._buckets[key][periods] += np.diff(target.so_far(part, edges_ms))
                    self._targets_with[key] += 1

    def add_pods(self, targets: Sequence[_Target]) -> None:
        """Count the pods that were up, and mark as unseen the periods in which one ran without being scraped."""
        pods = {tuple(pair for pair in each.labels.items() if pair[0] not in _ENGINE_LABELS): each for each in targets}
        for target in pods.values():
            periods, edges_ms = self._own_edges(target)
            scrapes_ms = target.scrapes_ms
            after = np.searchsorted(scrapes_ms, (edges_ms[:-1] + edges_ms[1:]) // 2).clip(1, len(scrapes_ms) - 1)
            is_gap = scrapes_ms[after] - scrapes_ms[after - 1] > _GAP_PERIODS * self._step_ms
            is_down = np.isin(scrapes_ms[after], target.restarts_ms)
            self.counts["unseen"][periods] += is_gap & ~is_down
            if target.names_a_pod:
                self.counts["pods"][periods] += ~is_down

    def common_buckets(self, targets: int) -> dict[str, dict[float, Floats]]:
        """Keep the limits that every target has. vLLM's depend on its --max-model-len."""
        common: dict[str, dict[float, Floats]] = defaultdict(dict)
        for (quantity, limit), counts in self._buckets.items():
            if self._targets_with[quantity, limit] == targets:
                common[quantity][limit] = counts
        return {quantity: rows for quantity, rows in common.items() if math.inf in rows and len(rows) > 1}


def _interruptions(targets: Sequence[_Target], step_ms: int) -> Iterable[str]:
    if restarts := sum(len(target.restarts_ms) for target in targets):
        yield f"{format_count(restarts, 'restart')}: what a server counted after its last scrape before one is lost."
    gaps_ms = np.concatenate([np.diff(target.scrapes_ms) for target in targets])
    if len(gaps_ms := gaps_ms[gaps_ms > _GAP_PERIODS * step_ms]):
        yield (
            f"{format_count(len(gaps_ms), 'gap')} in the scrapes, of up to {format_ms(float(gaps_ms.max()))}: what "
            "was counted meanwhile is spread evenly."
        )
