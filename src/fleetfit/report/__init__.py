"""Results as a person reads them.

Each command has a function here that turns its result into the blocks of `ui.py`, which `terminal.py` prints and
`html.py` draws as a page. To add a line to both, yield one more block.
"""

from pkgutil import resolve_name
from typing import Any

# The report on `XResult` is the function `report` of `x.py`, except for these.
_REPORTS = {"calibration": "validate:calibration", "permodel": "plan:per_model", "validation": "validate:report"}


def report_of(kind: type) -> Any:
    """Return the function that turns this kind of result into blocks. Only its own file is imported."""
    name = kind.__name__.removesuffix("Result").lower()
    return resolve_name(f"{__name__}.{_REPORTS.get(name, f'{name}:report')}")
