"""From the rows of all files to one trace in order of arrival, with an account of how it was read."""

import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import nullcontext, suppress
from dataclasses import replace
from functools import partial
from itertools import accumulate, islice
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from fleetfit.errors import MAX_CLASSES, MAX_ROWS, MAX_SPAN_S, InputError
from fleetfit.scenario.objects import Frame
from fleetfit.scenario.settings import TraceReading
from fleetfit.text import quoted
from fleetfit.units import NS_PER_MS, NS_PER_S, format_count, format_ms, parse_duration_ns
from fleetfit.workload.inputs import Input, and_more
from fleetfit.workload.read.cells import Tally, label_text
from fleetfit.workload.read.columns import is_trace_header
from fleetfit.workload.read.formats import open_table
from fleetfit.workload.read.layouts import LENGTHS
from fleetfit.workload.read.links import CALL_COLUMNS, Prefixes, link_calls
from fleetfit.workload.read.rows import CHECKING_FIELDS, Filters, Rows, TableReader
from fleetfit.workload.read.table import EmptyFileError, Table, ignore
from fleetfit.workload.read.times import Clock
from fleetfit.workload.sessions import with_own_sessions
from fleetfit.workload.timing import count_waves, rounding_steps_ns
from fleetfit.workload.trace import LEFT_OUT, Integers, Labels, Reading, Trace, arrival_order, busiest_stretch

_LABELS = ("model", "class", "tenant", "session", "follows")
_NUMBERS = ("arrival", *LENGTHS, "cached_tokens", "priority", "request_id", "parent_id")
# A log's totals may hold more tokens than were found, by up to this share of its output tokens.
_UNFOUND_SHARE = 0.1
_MAX_SPAN_NS = MAX_SPAN_S * NS_PER_S
_DAY_NS = 86_400 * NS_PER_S
# This many requests do not all come at midnight by chance.
_MANY_AT_MIDNIGHT = 20
_SHOWN_MODELS = 10
_ROUNDED_ID = re.compile(r"\d[.,]\d{1,5}E\+\d\d")
_UNREPORTED_FIELDS = ("hash_scope", "hash_block_tokens", *CHECKING_FIELDS)
# The note for each of `Tally.remarks` that counts rows.
_REMARK_NOTES = {
    "blank_priority": "A blank priority was read as 0 in {rows}.",
    "other_total": "In {rows}, the log's total is not prompt plus output tokens. "
    "If it counts some apart, such as reasoning tokens, add them: --column output_tokens=A+B.",
    "parts_added": "In {rows}, the counts show that cached or reasoning tokens are beside the prompt or output, "
    "so they were added.",
    "parts_overlap": "In {rows}, kinds of token overlap. Each token was counted once.",
    "beyond_text": "{requests} with images, audio, video or a LoRA adapter: taken as plain text, without the cost of "
    "encoders or adapters.",
}


def read_logs(sources: Sequence[Input | Frame], settings: TraceReading) -> Trace:
    return _Assembler(_Logs(sources, settings), settings).build()


class _Logs:
    """The files of one trace, read and checked. A row's number counts through all rows of all files."""

    def __init__(self, sources: Sequence[Input | Frame], settings: TraceReading) -> None:
        self.tally, self.filters = Tally(settings.skip_bad_rows), Filters(settings.filter)
        self.prefixes = Prefixes(settings.hash_block_tokens)
        # These hold every row of the files whose calls wait for one another.
        self.logged_calls: list[pl.DataFrame] = []
        # For each label field: the code of each text, which is the same through all batches. Code 0 is blank.
        self.codes: dict[str, dict[str, int]] = defaultdict(lambda: {"": 0})
        # There is a reader for each file that is not empty. It begins at one of `first_rows`.
        self.readers: list[TableReader] = []
        self.first_rows: list[int] = []
        self.rows = self.requests = 0
        # For each field: its pieces, each after the number of its first request.
        self._pieces: dict[str, list[tuple[int, NDArray[Any]]]] = defaultdict(list)
        self._dropped_rows: list[Integers] = []
        # For each batch: its first row, its table, and its number within that table.
        self._batches: list[tuple[int, Table, int]] = []
        self._sources, self._settings, self._has_counted_rows = sources, settings, False
        self._passing_over = suppress(EmptyFileError) if len(sources) > 1 else nullcontext()
        for table in self._tables():
            with self._passing_over:
                self._read(TableReader(table, settings, self.filters, self.tally, is_alone=len(sources) == 1))
        if not self.readers:
            raise InputError(f"all {len(sources):,} files are empty. Give a trace with at least one request.")
        self._check()

    @property
    def name(self) -> str:
        return and_more(self.readers[0].table.name, len(self._sources))

    def shared_clock(self) -> Clock:
        clocks = {reader.times.clock: reader.table.name for reader in reversed(self.readers) if reader.times.clock}
        if len(clocks) > 1:
            (first, one), (second, other), *_ = clocks.items()
            remedy = "Replay them apart." if Clock.RELATIVE in clocks else "Give the missing zone with --time-zone."
            raise InputError(
                f"{one} has {first.value}, but {other} has {second.value}, so they share no clock. {remedy}"
            )
        return next(iter(clocks), Clock.RELATIVE)

    def pop_columns(self) -> dict[str, NDArray[Any]]:
        """Return each field of the requests, with 0 where a file lacks it, and their `row` if any was left out."""
        columns = {}
        for field, pieces in self._pieces.items():
            columns[field] = np.zeros(self.requests, dtype=pieces[0][1].dtype)
            # Letting the pieces go one by one halves the memory that is needed.
            while pieces:
                start, values = pieces.pop()
                columns[field][start : start + len(values)] = values
        if self.requests < self.rows:
            columns["row"] = np.delete(np.arange(self.rows), np.concatenate(self._dropped_rows))
        return columns

    def place_of(self, row: int) -> str:
        """Return the file and line of a row. It reads the table again, so it is for errors only."""
        start, table, number = self._batches[bisect_right(self._batches, row, key=lambda batch: batch[0]) - 1]
        batch = next(islice(table.batches(ignore), number, None), None)
        return table.name if batch is None else batch.place(row - start)

    def _tables(self) -> Iterator[Table]:
        for source in self._sources:
            with self._passing_over:
                yield open_table(source, self._settings, partial(is_trace_header, settings=self._settings))

    def _read(self, reader: TableReader) -> None:
        self.readers.append(reader)
        self.first_rows.append(self.rows)
        for number, rows in enumerate(reader):
            self._batches.append((self.rows, reader.table, number))
            self._add(reader, rows)
            self._check_row_counts([self.rows])
            if self.rows > reader.table.counts_after_rows and not self._has_counted_rows:
                self._has_counted_rows = True
                self._check_row_counts(table.count_rows() for table in self._tables())

    def _add(self, reader: TableReader, rows: Rows) -> None:
        kept, numbers, texts = rows
        if "think_ns" in numbers or "ended" in numbers or "parents" in texts:
            calls = {
                "session": label_text(texts["session"]) if "session" in texts else "",
                "row": self.rows + np.arange(len(kept)),
                "arrival_ns": numbers.get("arrival", 0),
                "call": texts.get("call", ""),
                "parents": texts.get("parents"),
                "think_ns": numbers.get("think_ns", -1),
                "ended_ns": numbers.get("ended"),
            }
            self.logged_calls.append(pl.DataFrame(calls, CALL_COLUMNS))
        if (count := int(np.count_nonzero(kept))) < len(kept):
            self._dropped_rows.append(self.rows + np.flatnonzero(~kept))
            numbers = {field: values[kept] for field, values in numbers.items()}
            texts = {field: text.filter(kept) for field, text in texts.items()}
        if count:
            columns = {field: numbers[field] for field in _NUMBERS if field in numbers}
            columns |= {field: self._encode(field, texts[field]) for field in _LABELS if field in texts}
            for field, values in columns.items():
                self._pieces[field].append((self.requests, values))
        if count and "prefix" in texts:
            self.prefixes.add_pairs(self.rows + np.flatnonzero(kept), texts["prefix"])
        if count and "hash_ids" in texts:
            stated = numbers.get("hash_block_tokens", np.zeros(count, dtype=np.int32))
            hashes = {
                "row": self.rows + np.flatnonzero(kept),
                "hashes": texts["hash_ids"],
                "prompt_tokens": numbers["prompt_tokens"],
                "scope": texts.get("hash_scope", ""),
                "block_tokens": np.where(stated > 0, stated, reader.map.layout.hash_block_tokens or 0),
            }
            self.prefixes.add_hashes(pl.DataFrame(hashes), reader.table.name)
        self.rows, self.requests = self.rows + len(kept), self.requests + count

    def _encode(self, field: str, text: pl.Series) -> NDArray[np.int32]:
        known, distinct = self.codes[field], text.unique(maintain_order=True)
        codes = np.array([known.setdefault(name, len(known)) for name in label_text(distinct).to_list()], np.int32)
        return codes.take(text.cast(pl.Enum(distinct)).to_physical().to_numpy())

    def _check_row_counts(self, counts: Iterable[int]) -> None:
        if any(rows > MAX_ROWS for rows in accumulate(counts)):
            raise InputError(f"{self.name} has over {MAX_ROWS:,} rows, the limit. Give a part of it.")

    def _check(self) -> None:
        """Refuse a filter or a chosen column that no row answers, and totals that hold much more than was found."""
        if self.rows == 0:
            if not self.tally.bad_rows:
                raise InputError(f"{self.name} has a header but no requests. Give a trace with at least one.")
            return
        self.filters.check_all_matched(self.name)
        chosen, unfound = self.readers[0].map.chosen, self.tally.remarks["tokens_only_in_total"]
        for field, source in chosen.items():
            if source and field not in self.tally.used:
                raise InputError(f"{self.name}: no row has a value in {source}. Check --column {field}={source}.")
        are_lengths_chosen = any(field in chosen for field in LENGTHS)
        if unfound > _UNFOUND_SHARE * self.tally.remarks["totalled_output_tokens"] and not are_lengths_chosen:
            column, *_ = self.tally.used["total_tokens"]
            raise InputError(
                f"{self.name}, column {column}: the totals hold {unfound:,} tokens more than "
                "the prompts and outputs. If the log counts some apart, add them: --column output_tokens=A+B, or "
                "prompt_tokens=A+B. To go on without them, name the output's column alone: --column output_tokens=A."
            )


class _Assembler:
    """Narrows and orders the requests step by step."""

    def __init__(self, logs: _Logs, settings: TraceReading) -> None:
        self._logs, self._settings, self._clock = logs, settings, logs.shared_clock()
        if logs.requests == 0:
            raise InputError(f"{logs.name} has no request to replay. {' '.join(logs.tally.notes())}")
        self._notes: list[str] = []
        # There is no column `row` while the requests are all the rows, in their order.
        self._columns = logs.pop_columns()
        if "arrival" not in self._columns:
            self._columns["arrival"] = self._drawn_times_ns()

    def build(self) -> Trace:
        logs, columns = self._logs, self._columns
        names = self._label_names()
        self._drop_repeats()
        self._drop_outliers()
        self._sort()
        # The whole log shows its rounding better than a stretch of it.
        spreads_ns = self._spreads_ns()
        self._keep_chosen_stretch()
        start = self._shift_to_zero()
        self._spread(spreads_ns)

        prefixes = logs.prefixes.finish(logs.rows, logs.name, logs.place_of)
        models = self._count_models()
        trace = Trace(
            arrival_ns=self._time_ns,
            prompt_tokens=columns["prompt_tokens"],
            output_tokens=columns["output_tokens"],
            priority=columns.get("priority"),
            labels=self._labels(names),
            prefixes=prefixes.take(columns["row"]) if prefixes and "row" in columns else prefixes,
            cached_tokens=columns.get("cached_tokens"),
            input_row=columns.get("row"),
            reading=_reading(logs, len(self._time_ns), start, models, max(spreads_ns)),
        )
        if logs.logged_calls:
            calls = link_calls(pl.concat(logs.logged_calls), trace, logs.place_of)
            trace = replace(with_own_sessions(trace), calls=calls)
        return trace.noting(*logs.tally.notes(), *self._assumptions(), *self._notes)

    @property
    def _time_ns(self) -> Integers:
        return self._columns["arrival"]

    def _rows(self) -> Integers:
        return self._columns["row"] if "row" in self._columns else np.arange(self._logs.rows)

    def _file_of_each_request(self) -> Integers:
        return np.searchsorted(self._logs.first_rows, self._rows(), side="right") - 1

    def _choose(self, requests: Integers) -> None:
        """Go on with only these of the requests so far, in this order."""
        for field in self._columns:
            self._columns[field] = self._columns[field][requests]
        self._columns.setdefault("row", requests)

    def _uniform(self, count: int) -> NDArray[np.float64]:
        return np.random.default_rng(self._settings.arrival_seed).random(count)

    def _drawn_times_ns(self) -> Integers:
        rate_per_s = self._settings.arrival_rate
        assert rate_per_s is not None
        arrival_s = np.cumsum(-np.log(1 - self._uniform(self._logs.requests))) / rate_per_s
        if arrival_s[-1] > MAX_SPAN_S:
            raise InputError("the arrivals would span over ten years. Raise --arrival-rate.")
        self._notes.append(
            f"The file gives only lengths. Arrivals are Poisson, at {rate_per_s:g} a second, in its order."
        )
        drawn_ns: Integers = np.rint(arrival_s * NS_PER_S).astype(np.int64)
        return drawn_ns

    def _drop_repeats(self) -> None:
        """Exports overlap and exporters retry. A gateway's span may also wrap that of the server behind it."""
        ids, parent_ids = self._columns.pop("request_id", None), self._columns.pop("parent_id", None)
        if ids is None:
            return
        rows = pl.DataFrame({"id": ids, **{field: self._columns[field] for field in ("arrival", *LENGTHS)}})
        is_kept = rows.select(pl.struct(pl.all()).is_first_distinct()).to_series().to_numpy()
        if parent_ids is not None:
            is_innermost = is_kept & (~np.isin(ids, parent_ids) | (ids == parent_ids))
            is_kept = is_innermost if is_innermost.any() else is_kept
        is_kept = is_kept | (ids == 0)
        named = pl.Series(ids[is_kept & (ids != 0)])
        if sharing := len(named) - named.n_unique():
            self._notes.append(
                f"The id of an earlier row comes again in {format_count(sharing, 'row')} with another time or length. "
                "Each is replayed as a request. If they are parts of one streamed reply, keep only the last."
            )
        if not is_kept.all():
            self._logs.tally.left_out["repeated"] = int(np.count_nonzero(~is_kept))
            self._choose(np.flatnonzero(is_kept))

    def _drop_outliers(self) -> None:
        """If the log spans too long, the times that are far from its median are bad rows."""
        time_ns = self._time_ns
        if int(time_ns.max()) - int(time_ns.min()) <= _MAX_SPAN_NS:
            return
        middle_ns = np.partition(time_ns, len(time_ns) // 2)[len(time_ns) // 2]
        is_far = np.abs(time_ns - float(middle_ns)) >= _MAX_SPAN_NS / 2 - NS_PER_S
        place = self._logs.place_of(int(self._rows()[is_far.argmax()]))
        moment = self._clock.format(int(time_ns[is_far.argmax()]))
        fault = f"{place}, arrival: {moment} makes the log span over ten years. Check its value, and --time-unit."
        self._logs.tally.add_bad_rows(int(np.count_nonzero(is_far)), lambda: InputError(fault))
        self._choose(np.flatnonzero(~is_far))

    def _sort(self) -> None:
        time_ns = self._time_ns
        if not (descents := np.count_nonzero(time_ns[1:] < time_ns[:-1])):
            return
        self._notes.append("Rows were sorted by arrival time.")
        source = next(iter(self._logs.tally.used["arrival"]), "")
        # In a column of durations, about half of the steps go down.
        is_shuffled = len(time_ns) / 4 < descents < len(time_ns) * 3 / 4
        if is_shuffled and self._clock is Clock.RELATIVE and "arriv" not in source.lower():
            self._notes.append(
                f"The values of {source} are in no order. If they are durations, name the time of arrival with "
                "--column arrival=NAME."
            )
        self._choose(arrival_order(time_ns - time_ns.min()))

    def _spreads_ns(self) -> list[int]:
        """Return how long a timestamp of each file stands for, or 0 where it is to be taken as written."""
        readers, time_ns = self._logs.readers, self._time_ns
        if (stated := self._settings.spread) is not None:
            if width_ns := parse_duration_ns(stated):
                self._notes.append(f"Arrivals were spread at random over the {stated} after each timestamp.")
            return [width_ns] * len(readers)
        # Calls that wait for one another do not arrive at their recorded times.
        if self._logs.logged_calls:
            return [0] * len(readers)
        by_file = [time_ns]
        if len(readers) > 1:
            files = self._file_of_each_request()
            by_file = np.split(time_ns[arrival_order(files)], np.bincount(files, minlength=len(readers)).cumsum()[:-1])
        shown_ns = zip(rounding_steps_ns(by_file, are_dates=self._clock is not Clock.RELATIVE), readers, strict=True)
        steps_ns = [0 if not step_ns or reader.has_exact_times() else step_ns for step_ns, reader in shown_ns]
        waves = count_waves(time_ns)
        if waves and not any(steps_ns) and not all(reader.has_exact_times() for reader in readers):
            self._notes.append(
                f"The {len(time_ns):,} requests have only {format_count(waves, 'timestamp')}, and arrive together as "
                "written. If each stands for a stretch of time, give its length with --spread."
            )
        for step_ns in sorted(set(steps_ns) - {0}):
            step, count = format_ms(step_ns / NS_PER_MS), steps_ns.count(step_ns)
            names = and_more(readers[steps_ns.index(step_ns)].table.name, count)
            times = "The log's times" if count == len(readers) else f"The times of {names}"
            self._notes.append(
                f"{times} are rounded to {step}, so each arrival was spread at random over the {step} after its "
                "timestamp, in the file's order. Shorter bursts cannot be seen. --spread 0s replays the times as "
                "written."
            )
        return steps_ns

    def _keep_chosen_stretch(self) -> None:
        """Keep the requests within `--since` and `--until`, and of those the `--busiest` stretch."""
        settings, time_ns, clock = self._settings, self._time_ns, self._clock
        start = 0 if settings.since is None else self._requests_before(settings.since)
        stop = len(time_ns) if settings.until is None else self._requests_before(settings.until)
        if stop <= start:
            first, last = clock.format(int(time_ns[0])), clock.format(int(time_ns[-1]))
            raise InputError(f"no request arrives between --since and --until. The log runs from {first} to {last}.")
        if settings.busiest is not None:
            rows = busiest_stretch(time_ns[start:stop] - time_ns[start], parse_duration_ns(settings.busiest))
            start, stop = start + rows.start, start + rows.stop
        if outside := len(time_ns) - (stop - start):
            self._logs.tally.left_out["outside_time"] = outside
            self._choose(np.arange(start, stop))
            first, last = clock.format(int(time_ns[start])), clock.format(int(time_ns[stop - 1]))
            busiest = f"the busiest {settings.busiest}, " if settings.busiest else ""
            self._notes.append(f"Kept {busiest}the arrivals from {first} to {last}.")

    def _requests_before(self, text: str) -> int:
        """Count the requests before a date and time, or before a time after the first arrival."""
        first_ns, last_ns = int(self._time_ns[0]), int(self._time_ns[-1])
        edge_ns = self._clock.moment_ns(text, self._settings.time_zone, first_ns)
        return int(np.searchsorted(self._time_ns, min(max(edge_ns, first_ns), last_ns + 1)))

    def _shift_to_zero(self) -> str | None:
        """Make the first arrival 0, unless the log's own times from a start can stay. Return its date, if any."""
        time_ns, first_ns = self._time_ns, int(self._time_ns[0])
        is_dated, is_cut = self._clock is not Clock.RELATIVE, "outside_time" in self._logs.tally.left_out
        are_days = len(time_ns) >= _MANY_AT_MIDNIGHT and first_ns % _DAY_NS == 0 and not (time_ns % _DAY_NS).any()
        if is_dated and are_days and self._settings.spread is None:
            raise InputError(
                f"{self._logs.name}: the arrivals have no time of day, so a day's requests would come at once. If "
                "another column has it, join them: --column arrival=DATE+TIME. Else give --spread 1d."
            )
        if is_dated or is_cut or first_ns < 0 or time_ns[-1] > _MAX_SPAN_NS:
            time_ns -= first_ns
            if not (is_dated or is_cut):
                self._notes.append("Arrival times were shifted to start at 0.")
        return self._clock.format(first_ns) if is_dated else None

    def _spread(self, spreads_ns: list[int]) -> None:
        """Move each arrival later by a random part of its file's spread."""
        are_alike = len(set(spreads_ns)) == 1
        for width_ns in set(spreads_ns) - {0}:
            rows = slice(None) if are_alike else np.array(spreads_ns)[self._file_of_each_request()] == width_ns
            time_ns = self._time_ns[rows]
            # Sorting the times alone keeps the requests in their order.
            self._time_ns[rows] = np.sort(time_ns + (self._uniform(len(time_ns)) * width_ns).astype(np.int64))
        if not are_alike:
            self._choose(arrival_order(self._time_ns))

    def _label_names(self) -> dict[str, list[str]]:
        """Return the name of each code. A turn takes that of its conversation's first, though that may be cut later."""
        names = {field: list(self._logs.codes[field]) for field in _LABELS}
        names["class"][0] = "default"
        if (follows := self._columns.pop("follows", None)) is not None and "session" in self._columns:
            turns, pairs = names["session"], zip(self._columns["session"].tolist(), follows.tolist(), strict=True)
            names["session"] = _first_turns(turns, {turns[turn]: names["follows"][before] for turn, before in pairs})
        return names

    def _labels(self, names: dict[str, list[str]]) -> dict[str, Labels]:
        labels: dict[str, Labels] = {}
        for field in [field for field in ("class", "tenant", "session") if field in self._columns]:
            if (column := _in_order_of_use(self._columns.pop(field), names[field])).names != ("",):
                labels[field] = column
            if rounded := next(filter(_ROUNDED_ID.fullmatch, column.names[:100]), None):
                self._notes.append(
                    f"The {field} {rounded} looks like an id that a spreadsheet rounded, which would merge several. "
                    f"Use the log as it was first exported, or ignore them with --column {field}=."
                )
        if (classes := labels.get("class")) and len(classes.names) > MAX_CLASSES:
            place = self._logs.place_of(int(self._rows()[np.argmax(classes.codes == MAX_CLASSES)]))
            raise InputError(
                f"{place}, column class: {quoted(classes.names[MAX_CLASSES])} is one class more than the limit of "
                f"{MAX_CLASSES:,}. Merge some, or ignore them with --column class=."
            )
        return labels

    def _count_models(self) -> dict[str, int]:
        """Return the requests to each model, most first. Several are refused unless they belong together."""
        if (codes := self._columns.pop("model", None)) is None:
            return {}
        counts = zip(self._logs.codes["model"], np.bincount(codes).tolist(), strict=False)
        models = dict(sorted(((name, count) for name, count in counts if name and count), key=lambda pair: -pair[1]))
        if len(models) > 1 and all(reader.map.layout.is_one_workload for reader in self._logs.readers):
            self._notes.append(
                f"An agent trace is one workload, so one model serves the calls to its {_listed(models)}."
            )
        elif len(models) > 1:
            are_chosen = self._settings.all_models or self._logs.filters.chooses_models
            self._notes.append(several_models_note(self._logs.name, models, are_chosen=are_chosen))
        return models

    def _assumptions(self) -> Iterator[str]:
        """Yield a note for each thing that was assumed while the rows were read."""
        logs = self._logs
        for kind, note in _REMARK_NOTES.items():
            if count := logs.tally.remarks[kind]:
                yield note.format(rows=format_count(count, "row"), requests=format_count(count, "request"))
        without_rules = (reader.map for reader in logs.readers if not reader.map.layout.rules)
        for column in _distinct(paths[0] for field_map in without_rules for paths in field_map.find("cache_hit")):
            if not logs.filters.uses_column(column):
                yield (
                    f"Rows are replayed whatever {column} says. If it marks replies that no server computed, "
                    f"drop them, as in --filter '{column}!=True'."
                )
        if len(logs.readers) > 1 and self._clock is Clock.RELATIVE and self._settings.arrival_rate is None:
            yield f"The times of all {len(logs.readers):,} files count from the same start."
        for name in _distinct(reader.map.layout.name for reader in logs.readers if reader.times.is_unit_assumed):
            yield f"{name} timestamps are taken as milliseconds. If these are not, give --time-unit."
        yield from logs.prefixes.notes


def several_models_note(place: str, models: dict[str, int], *, are_chosen: bool) -> str:
    """Refuse requests to several models, unless the user has said that they belong together."""
    if not are_chosen:
        raise InputError(
            f"{place} has requests to {_listed(models)}. A fleet serves one model: choose with "
            "--filter model=NAME, or replay them together with --all-models. `plan --per-model` plans each."
        )
    return f"One model serves the requests to {_listed(models)}."


def _listed(models: dict[str, int]) -> str:
    shown = ", ".join(f"{quoted(name, 80)} ({count:,})" for name, count in list(models.items())[:_SHOWN_MODELS])
    return f"{len(models):,} models: {shown}{', ...' * (len(models) > _SHOWN_MODELS)}"


def _in_order_of_use(codes: NDArray[np.int32], names: list[str]) -> Labels:
    """Drop unused and repeated names, so that neither the order of a file's rows nor those left out show."""
    used = pl.Series(codes).unique(maintain_order=True).to_list()
    new: dict[str, int] = {}
    recoded = np.zeros(len(names), dtype=np.int32)
    recoded[used] = [new.setdefault(names[code], len(new)) for code in used]
    return Labels(recoded[codes], tuple(new))


def _first_turns(turns: list[str], previous: dict[str, str]) -> list[str]:
    """Return the turn that starts each turn's conversation. A previous turn that is blank or -1 is none."""
    first: dict[str, str] = {}
    for start in turns:
        turn, path = start, dict[str, None]()
        while turn not in first and turn not in path and previous.get(turn, "") not in ("", "-1"):
            path[turn] = None
            turn = previous[turn]
        first |= dict.fromkeys([*path, turn], first.get(turn, turn))
    return [first[turn] for turn in turns]


def _reading(logs: _Logs, requests: int, start: str | None, models: dict[str, int], spread_ns: int) -> Reading:
    readers, tally = logs.readers, logs.tally
    sources = {"arrival": dict[str, None]()} | tally.used
    units = {"arrival": "; ".join(_distinct(reader.times.description for reader in readers if reader.times.clock))}
    if sizes := logs.prefixes.block_sizes:
        units["hash_ids"] = f"blocks of {' or '.join(map(str, sizes))} tokens"
    if "think_s" in sources:
        units["think_s"] = "seconds"
    return Reading(
        files=len(readers),
        formats=_distinct(reader.table.format for reader in readers),
        layouts=_distinct(reader.map.layout.name for reader in readers),
        columns={
            field: " | ".join(used) for field, used in sources.items() if used and field not in _UNREPORTED_FIELDS
        },
        units={field: unit for field, unit in units.items() if unit},
        start=start if all(reader.times.is_day_known for reader in readers) else None,
        rows=requests + tally.bad_rows + tally.left_out.total(),
        requests=requests,
        bad_rows=tally.bad_rows,
        left_out={reason: tally.left_out[reason] for reason in LEFT_OUT if tally.left_out[reason]},
        models=models,
        spread_s=spread_ns / NS_PER_S,
    )


def _distinct(texts: Iterable[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(texts))
