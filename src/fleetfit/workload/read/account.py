"""What the user is told about how logs were read."""

from collections.abc import Iterable

from fleetfit.units import NS_PER_S, format_count
from fleetfit.workload.read.cells import Tally
from fleetfit.workload.read.clocks import Clock
from fleetfit.workload.read.logs import Logs
from fleetfit.workload.read.tokens import CHECKING_FIELDS
from fleetfit.workload.trace import LEFT_OUT, Reading

_INTERNAL_FIELDS = ("hash_scope", "hash_block_tokens", *CHECKING_FIELDS)


def account(
    logs: Logs, requests: int, start: str | None, models: dict[str, int], spread_ns: int
) -> tuple[Reading, list[str]]:
    readers, tally = logs.readers, logs.tally
    fields = dict.fromkeys(["arrival", *(field for reader in readers for field in reader.used)])
    sources = {field: _distinct(path for reader in readers for path in reader.used.get(field, ())) for field in fields}
    units = {"arrival": "; ".join(_distinct(reader.times.description for reader in readers if reader.times.clock))}
    if sizes := logs.gathered.prefixes.block_sizes:
        units["hash_ids"] = f"blocks of {' or '.join(map(str, sizes))} tokens"
    if "think_s" in fields:
        units["think_s"] = "seconds"
    reading = Reading(
        files=len(readers),
        formats=_distinct(reader.table.format for reader in readers),
        layouts=_distinct(reader.mapping.layout.name for reader in readers),
        columns={
            field: " | ".join(paths) for field, paths in sources.items() if paths and field not in _INTERNAL_FIELDS
        },
        units={field: unit for field, unit in units.items() if unit},
        start=start if all(reader.times.dates.is_day_known for reader in readers) else None,
        rows=requests + tally.bad_rows + tally.left_out.total(),
        requests=requests,
        bad_rows=tally.bad_rows,
        left_out={reason: tally.left_out[reason] for reason in LEFT_OUT if tally.left_out[reason]},
        models=models,
        spread_s=spread_ns / NS_PER_S,
    )
    return reading, [*counts_text(tally), *_assumptions(logs)]


def counts_text(tally: Tally) -> list[str]:
    notes = []
    if tally.bad_rows:
        notes.append(f"Skipped {format_count(tally.bad_rows, 'bad row')}, such as {tally.first_fault}")
    if total := tally.left_out.total():
        reasons = [f"{tally.left_out[key]:,} {words}" for key, words in LEFT_OUT.items() if tally.left_out[key]]
        notes.append(f"Left out {format_count(total, 'row')}: {'; '.join(reasons)}.")
    return notes


def _assumptions(logs: Logs) -> Iterable[str]:
    odd = logs.gathered.odd
    if odd["blank_priority"]:
        yield f"A blank priority was read as 0 in {format_count(odd['blank_priority'], 'row')}."
    if odd["other_total"]:
        yield (
            f"In {format_count(odd['other_total'], 'row')}, the log's total is not prompt plus output tokens. "
            "If it counts some apart, such as reasoning tokens, add them: --column output_tokens=A+B."
        )
    if odd["parts_added"]:
        yield (
            f"In {format_count(odd['parts_added'], 'row')}, the counts show that cached or reasoning tokens are "
            "beside the prompt or output, so they were added."
        )
    if odd["parts_overlap"]:
        yield f"In {format_count(odd['parts_overlap'], 'row')}, kinds of token overlap. Each token was counted once."
    if odd["beyond_text"]:
        yield (
            f"{format_count(odd['beyond_text'], 'request')} with images, audio, video or a LoRA adapter: taken as "
            "plain text, without the cost of encoders or adapters."
        )
    unread = (reader.mapping for reader in logs.readers if not reader.mapping.layout.rules)
    for source in _distinct(paths[0] for mapping in unread for paths in mapping.find("cache_hit")):
        if not logs.filters.names(source):
            yield (
                f"Rows are replayed whatever {source} says. If it marks replies that no server computed, "
                f"drop them, as in --filter '{source}!=True'."
            )
    if len(logs.readers) > 1 and logs.clock is Clock.RELATIVE and logs.settings.arrival_rate is None:
        yield f"The times of all {len(logs.readers):,} files count from the same start."
    yield from _distinct(
        f"{reader.mapping.layout.name} timestamps are taken as milliseconds. If these are not, give --time-unit."
        for reader in logs.readers
        if reader.times.is_unit_assumed
    )
    yield from _distinct(logs.gathered.prefixes.notes)


def _distinct(texts: Iterable[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(texts))
