"""The lengths of requests, with each token counted once.

Some logs count cached and reasoning tokens within the prompt and the output, and others beside them, often under the
same names. A layout gives the usual reading, and a row's own counts may show another.
"""

from itertools import product
from typing import NamedTuple

import numpy as np
import polars as pl

from fleetfit.limits import MAX_REQUEST_TOKENS
from fleetfit.workload.read.cells import Counts
from fleetfit.workload.read.columns import LENGTHS, Fields
from fleetfit.workload.trace import Integers, Mask

# These fields tell how to read the lengths, and are not kept. A bare count is one without any of its parts.
CHECKING_FIELDS = (
    *("total_tokens", "reasoning_tokens", "cache_write_tokens"),
    *(f"{kind}_{field}" for kind in ("bare", "tier") for field in LENGTHS),
)
# A model's parts are counted apart if they exceed their whole in more than this share of the rows that have them.
_APART_SHARE = 0.1


class _Readings(NamedTuple):
    """The ways to read the prompts of a batch, or its outputs."""

    usual: Integers
    # What else a total may hold, the likeliest first.
    others: list[Integers]
    # In these rows `usual` is right, and a total that differs has left a part out.
    is_sure: Mask


def read_lengths(fields: Fields) -> tuple[Counts, Counts, dict[str, Mask | Integers]]:
    """Return the prompts, the outputs, and for each remark a mark or a count of tokens for each row."""
    prompt, output = (fields.counts(field, 0, MAX_REQUEST_TOKENS) for field in LENGTHS)
    # Providers that count cached tokens beside the prompt call them cache reads.
    has_cache_reads = any("read" in path.lower() for path in fields.map.first_terms("cached_tokens"))
    if not (has_cache_reads or any(field in fields for field in CHECKING_FIELDS)):
        return prompt, output, {}
    cached, written, reasoning, total = (
        _counts(fields, field) for field in ("cached_tokens", "cache_write_tokens", "reasoning_tokens", "total_tokens")
    )
    sides = [
        _readings(fields, "prompt_tokens", prompt, cached, written, may_be_apart=has_cache_reads),
        _readings(fields, "output_tokens", output, reasoning, np.zeros_like(reasoning), may_be_apart=True),
    ]
    is_counted = ~prompt.blank & ~output.blank & (prompt.values >= 0) & (output.values >= 0)
    lengths, differs = _fit_totals(sides, total, is_counted & (total > 0))
    new_prompt, new_output = (
        Counts(np.where(is_counted, values, old.values).astype(np.int32), old.blank)
        for values, old in zip(lengths, (prompt, output), strict=True)
    )
    for field, counts in zip(LENGTHS, (new_prompt, new_output), strict=True):
        fault = f"makes a sum of over {MAX_REQUEST_TOKENS:,}"
        fields.first(field).flag(counts.values > MAX_REQUEST_TOKENS, fault, "Check the row's token counts.")
    remarks: dict[str, Mask | Integers] = {
        "parts_added": (new_prompt.values > prompt.values) | (new_output.values > output.values),
        "parts_overlap": (new_prompt.values < prompt.values) | (new_output.values < output.values),
        "other_total": differs,
        "tokens_only_in_total": np.where(differs, np.maximum(total - lengths[0] - lengths[1], 0), 0),
        "totalled_output_tokens": np.where(total > 0, lengths[1], 0),
    }
    return new_prompt, new_output, remarks


def _counts(fields: Fields, field: str) -> Integers:
    """Return a field's counts, with 0 where there is none."""
    if field not in fields:
        return np.zeros(fields.batch.size, dtype=np.int64)
    return np.maximum(fields.counts(field, 0, 2 * MAX_REQUEST_TOKENS).values, 0).astype(np.int64)


def _readings(
    fields: Fields, field: str, counts: Counts, part: Integers, written: Integers, *, may_be_apart: bool
) -> _Readings:
    """`part` is the cached or the reasoning tokens. The tokens `written` to a cache may go with them or not."""
    summed = counts.values.astype(np.int64)
    if field in fields.map.chosen:
        return _Readings(summed, [], np.ones(len(summed), dtype=bool))
    if f"bare_{field}" in fields:
        bare = _counts(fields, f"bare_{field}")
    else:
        bare = fields.counts(field, 0, MAX_REQUEST_TOKENS, is_summed=False).values.astype(np.int64)
    # A tier says how tokens were billed, and so counts them again, unless they were taken out of the bare count.
    usual = summed - np.minimum(_counts(fields, f"tier_{field}"), bare)
    bare = np.where(bare > 0, bare, usual)
    is_apart = _is_apart(fields, part, bare) & may_be_apart
    usual = np.where(is_apart, np.maximum(usual, bare + part + written), usual)
    others = [summed, bare, np.maximum(bare, usual - written), bare + part + written, bare + part]
    return _Readings(usual, others, is_apart)


def _is_apart(fields: Fields, part: Integers, whole: Integers) -> Mask:
    """A part cannot be larger than what holds it. The providers in one log differ, so each model is judged alone."""
    exceeds = part > whole
    if not exceeds.any():
        return exceeds
    model = fields.text("model", is_reported=False)
    rows = pl.DataFrame({"exceeds": exceeds, "has_part": part > 0, "model": model.text if model else ""})
    is_usual = (pl.col("exceeds").sum() > _APART_SHARE * pl.col("has_part").sum()).over("model")
    return rows.select(pl.col("exceeds") | (is_usual & pl.col("has_part"))).to_series().to_numpy()


def _fit_totals(sides: list[_Readings], total: Integers, has_total: Mask) -> tuple[list[Integers], Mask]:
    """Return the prompts and outputs that make each row's total, and the rows where no reading does."""
    lengths = [side.usual.copy() for side in sides]
    differs = has_total.copy()
    for readings in product(*([side.usual, *side.others] for side in sides)):
        if not differs.any():
            break
        fits = differs & (readings[0] + readings[1] == total)
        for length, reading, side in zip(lengths, readings, sides, strict=True):
            np.copyto(length, reading, where=fits & ~side.is_sure)
        differs &= ~fits
    return lengths, differs
