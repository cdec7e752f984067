"""The lengths of requests, with each token counted once.

Some logs count cached and reasoning tokens within the prompt and the output, and others beside them, often under the
same names. A layout gives the usual reading, and the row's own counts may show another.
"""

from itertools import product
from typing import NamedTuple

import numpy as np
import polars as pl
from numpy.typing import NDArray

from fleetfit.limits import MAX_REQUEST_TOKENS
from fleetfit.workload.read.cells import Mask
from fleetfit.workload.read.columns import LENGTHS
from fleetfit.workload.read.fields import Fields
from fleetfit.workload.read.numbers import Counts

Ints = NDArray[np.int64]

# These tell how to read the lengths, and are not kept.
CHECKING_FIELDS = (
    *("total_tokens", "reasoning_tokens", "cache_write_tokens"),
    *(f"{kind}_{name}" for kind in ("bare", "tier") for name in LENGTHS),
)
# A model's counts are apart if a part outgrows its whole in more than this share of the rows that have the part.
_APART_SHARE = 0.1


class Lengths(NamedTuple):
    prompt: Counts
    output: Counts
    # By name: what the user should be told of each row.
    odd: dict[str, Mask | Ints]


class _Readings(NamedTuple):
    """Of the prompts or of the outputs."""

    usual: Ints
    # What else a total may hold, the likeliest first.
    others: list[Ints]
    # Here `usual` is right, and a total that differs has left a part out.
    is_sure: Mask


def read_lengths(fields: Fields) -> Lengths:
    prompt, output = (fields.counts(name, 0, MAX_REQUEST_TOKENS) for name in LENGTHS)
    is_named_read = any("read" in paths[0].lower() for paths in fields.mapping.sources.get("cached_tokens", ()))
    if not (is_named_read or any(name in fields for name in CHECKING_FIELDS)):
        return Lengths(prompt, output, {})
    cached, written, reasoning, total = (
        _counts(fields, name) for name in ("cached_tokens", "cache_write_tokens", "reasoning_tokens", "total_tokens")
    )
    sides = [
        _readings(fields, "prompt_tokens", prompt, cached, written, may_be_apart=is_named_read),
        _readings(fields, "output_tokens", output, reasoning, np.zeros_like(reasoning), may_be_apart=True),
    ]
    is_counted = ~prompt.blank & ~output.blank & (prompt.values >= 0) & (output.values >= 0)
    lengths, differs = _as_totalled(sides, total, is_counted & (total > 0))
    summed = lengths[0] + lengths[1]
    new_prompt, new_output = (
        Counts(np.where(is_counted, values, old.values).astype(np.int32), old.blank)
        for values, old in zip(lengths, (prompt, output), strict=True)
    )
    for name, counts in zip(LENGTHS, (new_prompt, new_output), strict=True):
        fault = f"makes a sum of over {MAX_REQUEST_TOKENS:,}"
        fields.first(name).flag(counts.values > MAX_REQUEST_TOKENS, fault, "Check the row's token counts.")
    odd: dict[str, Mask | Ints] = {
        "parts_added": (new_prompt.values > prompt.values) | (new_output.values > output.values),
        "parts_overlap": (new_prompt.values < prompt.values) | (new_output.values < output.values),
        "other_total": differs,
        "tokens_only_in_total": np.where(differs, np.maximum(total - summed, 0), 0),
        "totalled_output_tokens": np.where(total > 0, lengths[1], 0),
    }
    return Lengths(new_prompt, new_output, odd)


def _counts(fields: Fields, name: str) -> Ints:
    if name not in fields:
        return np.zeros(fields.sieve.batch.size, dtype=np.int64)
    return np.maximum(fields.counts(name, 0, 2 * MAX_REQUEST_TOKENS).values, 0).astype(np.int64)


def _readings(fields: Fields, name: str, counts: Counts, part: Ints, written: Ints, *, may_be_apart: bool) -> _Readings:
    """`part` is the cached or the reasoning tokens. Tokens `written` to a cache may go with them or not."""
    summed = counts.values.astype(np.int64)
    if fields.mapping.is_chosen(name):
        return _Readings(summed, [], np.ones(len(summed), dtype=bool))
    if f"bare_{name}" in fields:
        bare = _counts(fields, f"bare_{name}")
    else:
        bare = fields.counts(name, 0, MAX_REQUEST_TOKENS, is_summed=False).values.astype(np.int64)
    # A tier says how tokens were billed, and so counts them again; unless they were taken out of the bare count.
    usual = summed - np.minimum(_counts(fields, f"tier_{name}"), bare)
    bare = np.where(bare > 0, bare, usual)
    is_apart = _is_apart(fields, part, bare) & may_be_apart
    usual = np.where(is_apart, np.maximum(usual, bare + part + written), usual)
    others = [summed, bare, np.maximum(bare, usual - written), bare + part + written, bare + part]
    return _Readings(usual, others, is_apart)


def _is_apart(fields: Fields, part: Ints, whole: Ints) -> Mask:
    """A part cannot be larger than what holds it. The providers in one log differ, so each model is judged alone."""
    outgrows = part > whole
    if not outgrows.any():
        return outgrows
    model = fields.text("model", is_used=False)
    rows = pl.DataFrame({"outgrows": outgrows, "has_part": part > 0, "model": model.text if model else ""})
    is_usual = (pl.col("outgrows").sum() > _APART_SHARE * pl.col("has_part").sum()).over("model")
    return rows.select(pl.col("outgrows") | (is_usual & pl.col("has_part"))).to_series().to_numpy()


def _as_totalled(sides: list[_Readings], total: Ints, has_total: Mask) -> tuple[list[Ints], Mask]:
    """The prompts and outputs that make each row's total, and the rows where no reading does."""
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
