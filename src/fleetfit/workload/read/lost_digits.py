"""Times that a program saved with only their first digits, such as 1.74082E+12."""

import polars as pl

from fleetfit.units import NS_PER_S
from fleetfit.workload.read.cells import Column, mask

# Up to seven digits, which round a Unix time to `_STEP_NS` or worse.
_FEW_DIGITS = r"[1-9]([.,][0-9]{0,6}0*)?e\+?0*(9|1[0-9])"
_MORE_DIGITS = r"[1-9][.,][0-9]{6,}[1-9]0*e.*"
_STEP_NS = 1_000 * NS_PER_S
# So many times are not all round by chance.
_MANY_ROWS = 20
_FAULT = "has lost its last digits, as happens when a spreadsheet saves a long number"
_REMEDY = "No format brings them back: use the log as it was first exported."


def flag_lost_digits(column: Column, unix_ns: pl.Series) -> None:
    """A program that keeps every digit also writes few for a time that happens to be round."""
    if column.cells.dtype == pl.Float32:
        column.flag(~column.blank, "has lost its last digits in a 32-bit float", _REMEDY)
    elif (is_round := mask(unix_ns % _STEP_NS == 0)).any():
        if is_round.sum() == unix_ns.count() >= _MANY_ROWS:
            column.flag(is_round, _FAULT, _REMEDY)
        elif column.cells.dtype == pl.String and not column.matches(_MORE_DIGITS).any():
            is_short = column.matches(_FEW_DIGITS)
            short_ns, others_ns = (unix_ns.filter(rows).drop_nulls().to_numpy() for rows in (is_short, ~is_short))
            if not (len(short_ns) == 1 and len(others_ns) and others_ns.min() <= short_ns[0] <= others_ns.max()):
                column.flag(is_short, _FAULT, _REMEDY)


def check_not_all_cut(column: Column, row: int) -> None:
    """For numbers of an unknown kind, where asking for the unit would not help."""
    if column.matches(_FEW_DIGITS).all():
        raise column.error(row, _FAULT, _REMEDY)
