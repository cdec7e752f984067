"""From the gathered rows of logs to one trace, in order of arrival."""

import re
from dataclasses import replace
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from fleetfit.errors import InputError
from fleetfit.limits import MAX_CLASSES, MAX_SPAN_S
from fleetfit.text import quoted
from fleetfit.units import NS_PER_MS, NS_PER_S, format_count, format_ms, parse_duration_ns
from fleetfit.workload.read import shaping
from fleetfit.workload.read.account import account, counts_text
from fleetfit.workload.read.calls import link_calls
from fleetfit.workload.read.clocks import (
    Clock,
    are_whole_days,
    moment_text,
    roundings_ns,
    wave_notes,
)
from fleetfit.workload.read.labels import first_turns, in_order_of_use
from fleetfit.workload.read.logs import Logs
from fleetfit.workload.sessions import with_own_sessions
from fleetfit.workload.trace import Labels, Trace, arrival_order

Ints = NDArray[np.int64]

_MAX_SPAN_NS = MAX_SPAN_S * NS_PER_S
_SHOWN_MODELS = 10
_ROUNDED_ID = re.compile(r"\d[.,]\d{1,5}E\+\d\d")


class Assembly:
    def __init__(self, logs: Logs) -> None:
        self._logs, self._gathered, self._settings = logs, logs.gathered, logs.settings
        self._notes: list[str] = []
        # The kept row of each request so far; None while they are all, in their order.
        self._chosen: Ints | None = None

    def trace(self) -> Trace:
        logs, gathered, clock = self._logs, self._gathered, self._logs.clock
        if gathered.kept_rows == 0:
            raise InputError(f"{logs.name} has no request to replay. {' '.join(counts_text(logs.tally))}")
        prompt, output = (self._column(name) for name in ("prompt_tokens", "output_tokens"))
        time_ns = self._ordered(self._without_outliers(self._without_repeats(self._times_ns(), prompt, output)))
        spreads_ns = self._spreads_ns(time_ns, clock)
        arrival_ns, start_ns = self._from_zero(self._within_stretch(time_ns, clock), clock)
        arrival_ns = self._spread(arrival_ns, spreads_ns)
        prefixes = gathered.prefixes.finish(gathered.kept_rows, logs.name, gathered.place_of_kept)
        priority, cached = gathered.take_column("priority"), gathered.take_column("cached_tokens")
        models = self._models()
        trace = Trace(
            arrival_ns=arrival_ns,
            prompt_tokens=self._picked(prompt),
            output_tokens=self._picked(output),
            priority=None if priority is None else self._picked(priority),
            labels=self._labels(),
            prefixes=prefixes if prefixes is None or self._chosen is None else prefixes.take(self._chosen),
            cached_tokens=None if cached is None else self._picked(cached),
            input_row=None if self._chosen is None and gathered.rows == len(prompt) else gathered.rows_of(self._rows()),
        )
        if gathered.links:
            sessions = trace.labels.get("session") or Labels(np.zeros(len(trace), dtype=np.int32), ("",))
            calls = link_calls(pl.concat(gathered.links), self._rows(), arrival_ns, sessions, gathered.place_of)
            trace = replace(with_own_sessions(trace), calls=calls)
        start = None if start_ns is None else moment_text(start_ns, clock)
        reading, notes = account(logs, len(trace), start, models, max(spreads_ns))
        return replace(trace, reading=reading, notes=(*notes, *self._notes))

    def _column(self, name: str) -> NDArray[Any]:
        column = self._gathered.take_column(name)
        assert column is not None
        return column

    def _rows(self) -> Ints:
        return np.arange(self._gathered.kept_rows) if self._chosen is None else self._chosen

    def _picked(self, column: NDArray[Any]) -> NDArray[Any]:
        return column if self._chosen is None else column[self._chosen]

    def _choose(self, time_ns: Ints, rows: Ints) -> Ints:
        self._chosen = rows if self._chosen is None else self._chosen[rows]
        return time_ns[rows]

    def _times_ns(self) -> Ints:
        rate_per_s = self._settings.arrival_rate
        if rate_per_s is None:
            return self._column("arrival")
        self._notes.append(
            f"The file gives only lengths. Arrivals are Poisson, at {rate_per_s:g} a second, in its order."
        )
        return shaping.poisson_arrivals(self._gathered.kept_rows, rate_per_s, self._settings)

    def _without_repeats(self, time_ns: Ints, prompt: NDArray[np.int32], output: NDArray[np.int32]) -> Ints:
        """Exports overlap and exporters retry. A gateway's span may also wrap that of the server behind it."""
        ids, parent_ids = self._gathered.take_column("request_id"), self._gathered.take_column("parent_id")
        if ids is None:
            return time_ns
        rows = pl.DataFrame({"id": ids, "prompt": prompt, "output": output, "time": time_ns})
        is_kept = rows.select(pl.struct(pl.all()).is_first_distinct()).to_series().to_numpy()
        if parent_ids is not None and not (is_inner := ~np.isin(ids, parent_ids) | (ids == parent_ids)).all():
            is_kept = is_kept & is_inner if (is_kept & is_inner).any() else is_kept
        is_kept = is_kept | (ids == 0)
        named = pl.Series(ids[is_kept & (ids != 0)])
        if sharing := len(named) - named.n_unique():
            self._notes.append(
                f"The id of an earlier row comes again in {format_count(sharing, 'row')} with another time or length. "
                "Each is replayed as a request. If they are parts of one streamed reply, keep only the last."
            )
        if is_kept.all():
            return time_ns
        self._logs.tally.left_out["repeated"] += int(np.count_nonzero(~is_kept))
        return self._choose(time_ns, np.flatnonzero(is_kept))

    def _without_outliers(self, time_ns: Ints) -> Ints:
        if int(time_ns.max()) - int(time_ns.min()) <= _MAX_SPAN_NS:
            return time_ns
        middle_ns = np.partition(time_ns, len(time_ns) // 2)[len(time_ns) // 2]
        is_far = np.abs(time_ns - float(middle_ns)) >= _MAX_SPAN_NS / 2 - NS_PER_S
        place = self._gathered.place_of_kept(int(self._rows()[is_far.argmax()]))
        moment = moment_text(int(time_ns[is_far.argmax()]), self._logs.clock)
        fault = f"{place}, arrival: {moment} makes the log span over ten years. Check its value, and --time-unit."
        self._logs.tally.bad(lambda: InputError(fault), int(np.count_nonzero(is_far)))
        return self._choose(time_ns, np.flatnonzero(~is_far))

    def _ordered(self, time_ns: Ints) -> Ints:
        if not (descents := np.count_nonzero(time_ns[1:] < time_ns[:-1])):
            return time_ns
        self._notes.append("Rows were sorted by arrival time.")
        source = next(iter(self._logs.readers[0].used.get("arrival", ())), "")
        # Half of the steps between durations go down.
        is_shuffled = len(time_ns) / 4 < descents < len(time_ns) * 3 / 4
        if is_shuffled and self._logs.clock is Clock.RELATIVE and "arriv" not in source.lower():
            self._notes.append(
                f"The values of {source} are in no order. If they are durations, name the time of arrival with "
                "--column arrival=NAME."
            )
        return self._choose(time_ns, arrival_order(time_ns - time_ns.min()))

    def _within_stretch(self, time_ns: Ints, clock: Clock) -> Ints:
        stretch = shaping.chosen_stretch(time_ns, clock, self._settings)
        if outside := len(time_ns) - (stretch.stop - stretch.start):
            self._logs.tally.left_out["outside_time"] += outside
            time_ns = self._choose(time_ns, np.arange(stretch.start, stretch.stop))
            first, last = (moment_text(int(time_ns[row]), clock) for row in (0, -1))
            busiest = f"the busiest {self._settings.busiest}, " if self._settings.busiest else ""
            self._notes.append(f"Kept {busiest}the arrivals from {first} to {last}.")
        return time_ns

    def _from_zero(self, time_ns: Ints, clock: Clock) -> tuple[Ints, int | None]:
        """The arrivals, and the date of arrival 0."""
        first_ns, is_dated = int(time_ns[0]), clock is not Clock.RELATIVE
        is_cut = "outside_time" in self._logs.tally.left_out
        if is_dated and self._settings.spread is None and are_whole_days(time_ns):
            raise InputError(
                f"{self._logs.name}: the arrivals have no time of day, so a day's requests would come at once. If "
                "another column has it, join them: --column arrival=DATE+TIME. Else give --spread 1d."
            )
        if is_dated or is_cut or first_ns < 0 or time_ns[-1] > _MAX_SPAN_NS:
            time_ns = time_ns - first_ns
            if not (is_dated or is_cut):
                self._notes.append("Arrival times were shifted to start at 0.")
        return time_ns, first_ns if is_dated else None

    def _files(self) -> Ints:
        """The reader of each request."""
        return np.searchsorted(self._logs.first_kept_rows, self._rows(), side="right") - 1

    def _by_file(self, time_ns: Ints) -> list[Ints]:
        if (count := len(self._logs.readers)) == 1:
            return [time_ns]
        files = self._files()
        return np.split(time_ns[arrival_order(files)], np.cumsum(np.bincount(files, minlength=count))[:-1])

    def _spreads_ns(self, time_ns: Ints, clock: Clock) -> list[int]:
        """How long a timestamp of each file stands for. The whole log shows that better than a stretch of it."""
        readers = self._logs.readers
        if (stated := self._settings.spread) is not None:
            if width_ns := parse_duration_ns(stated):
                self._notes.append(f"Arrivals were spread at random over the {stated} after each timestamp.")
            return [width_ns] * len(readers)
        # Calls that wait for one another do not arrive at their recorded times.
        if self._gathered.links:
            return [0] * len(readers)
        shown_ns = zip(roundings_ns(self._by_file(time_ns), clock), readers, strict=True)
        steps_ns = [0 if not step_ns or reader.has_exact_times() else step_ns for step_ns, reader in shown_ns]
        if (waves := wave_notes(time_ns)) and not any(steps_ns) and not all(r.has_exact_times() for r in readers):
            self._notes += waves
        for step_ns in sorted(set(steps_ns) - {0}):
            step, more = format_ms(step_ns / NS_PER_MS), steps_ns.count(step_ns) - 1
            files = readers[steps_ns.index(step_ns)].table.name + (f" and {more:,} more" if more else "")
            times = "The log's times" if more + 1 == len(readers) else f"The times of {files}"
            self._notes.append(
                f"{times} are rounded to {step}, so each arrival was spread at random over the {step} after its "
                "timestamp, in the file's order. Shorter bursts cannot be seen. --spread 0s replays the times as "
                "written."
            )
        return steps_ns

    def _spread(self, arrival_ns: Ints, spreads_ns: list[int]) -> Ints:
        if len(set(spreads_ns)) == 1:
            return shaping.spread(arrival_ns, spreads_ns[0], self._settings) if spreads_ns[0] else arrival_ns
        widths_ns, arrival_ns = np.array(spreads_ns)[self._files()], arrival_ns.copy()
        for width_ns in set(spreads_ns) - {0}:
            rows = widths_ns == width_ns
            arrival_ns[rows] = shaping.spread(arrival_ns[rows], width_ns, self._settings)
        return self._choose(arrival_ns, arrival_order(arrival_ns))

    def _labels(self) -> dict[str, Labels]:
        labels = {}
        for name in ("class", "tenant", "session"):
            if (codes := self._gathered.take_column(name)) is None:
                continue
            names = list(self._gathered.coders[name].codes)
            if name == "class":
                names[0] = "default"
            if name == "session" and (follows := self._gathered.take_column("follows")) is not None:
                earlier = list(self._gathered.coders["follows"].codes)
                pairs = zip(codes.tolist(), follows.tolist(), strict=True)
                names = first_turns(names, {names[turn]: earlier[before] for turn, before in pairs})
            if (column := in_order_of_use(self._picked(codes), names)).names != ("",):
                labels[name] = column
            if rounded := next(filter(_ROUNDED_ID.fullmatch, column.names[:100]), None):
                self._notes.append(
                    f"The {name} {rounded} looks like an id that a spreadsheet rounded, which would merge several. "
                    f"Use the log as it was first exported, or ignore them with --column {name}=."
                )
        if "class" in labels and len(labels["class"].names) > MAX_CLASSES:
            row = self._rows()[np.argmax(labels["class"].codes == MAX_CLASSES)]
            name = quoted(labels["class"].names[MAX_CLASSES])
            raise InputError(
                f"{self._gathered.place_of_kept(int(row))}, column class: {name} is "
                f"one class more than the limit of {MAX_CLASSES:,}. Merge some, or ignore them with --column class=."
            )
        return labels

    def _models(self) -> dict[str, int]:
        if (codes := self._gathered.take_column("model")) is None:
            return {}
        counts = zip(self._gathered.coders["model"].codes, np.bincount(self._picked(codes)).tolist(), strict=False)
        models = dict(sorted(((name, count) for name, count in counts if name and count), key=lambda pair: -pair[1]))
        if len(models) < 2:
            return models
        shown = ", ".join(f"{quoted(name, 80)} ({count:,})" for name, count in list(models.items())[:_SHOWN_MODELS])
        listed = f"{len(models):,} models: {shown}{', ...' * (len(models) > _SHOWN_MODELS)}"
        if all(reader.mapping.layout.is_one_workload for reader in self._logs.readers):
            self._notes.append(f"An agent trace is one workload, so one model serves the calls to its {listed}.")
        elif self._settings.all_models or self._logs.filters.names_models:
            self._notes.append(f"One model serves the requests to {listed}.")
        else:
            raise InputError(
                f"{self._logs.name} has requests to {listed}. A fleet serves one model: choose with "
                "--filter model=NAME, or replay them together with --all-models."
            )
        return models
