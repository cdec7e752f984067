"""Reads a small CSV that needs no thought, in less time than importing Polars takes.

It gives what the full reader would, and leaves every doubt to it.
"""

import re
from pathlib import Path

import numpy as np

from fleetfit.limits import MAX_SPAN_S
from fleetfit.scenario.settings import FILE_SETTINGS, TraceReading
from fleetfit.units import NS_PER_S
from fleetfit.workload.read.clocks import (
    MAX_EXACT_FLOAT_S,
    Clock,
    are_whole_days,
    moment_text,
    rounding_ns,
    wave_notes,
)
from fleetfit.workload.trace import Reading, Trace

_MAX_BYTES = 4 << 20
_LENGTHS = rb"(?:,[1-9]\d{0,6}){2}\n"
_SECONDS = rb"\d{1,7}(?:\.\d{1,9})?"
_DATE = rb"20\d\d-\d\d-\d\d \d\d:\d\d:\d\d(?:\.\d{1,9})?"
# The layout of each header, and the spelling of its arrivals.
_HEADERS = {
    b"arrival_s,prompt_tokens,output_tokens": ("native", _SECONDS),
    b"TIMESTAMP,ContextTokens,GeneratedTokens": ("Azure", _DATE),
}


def read_small_clean(path: str, settings: TraceReading) -> Trace | None:
    defaults = TraceReading()
    if path == "-" or any(getattr(settings, name) != getattr(defaults, name) for name in FILE_SETTINGS):
        return None
    try:
        is_small = Path(path).is_file() and Path(path).stat().st_size <= _MAX_BYTES
        return _trace(Path(path).read_bytes()) if is_small else None
    except (OSError, ValueError):
        return None


def _trace(content: bytes) -> Trace | None:
    header, _, body = content.replace(b"\r\n", b"\n").removesuffix(b"\n").partition(b"\n")
    layout, spelling = _HEADERS.get(header, ("", b""))
    if not layout or not re.fullmatch(b"(?:%s%s)++" % (spelling, _LENGTHS), body + b"\n"):
        return None
    cells = body.replace(b"\n", b",").split(b",")
    if spelling == _DATE:
        time_ns = np.array(cells[::3]).astype("datetime64[ns]").astype(np.int64)
        if are_whole_days(time_ns):
            return None
        start, arrival_ns, limit_s = moment_text(int(time_ns[0]), Clock.LOCAL), time_ns - time_ns[0], MAX_SPAN_S
    else:
        arrival_ns = np.rint(np.array([*map(float, cells[::3])]) * NS_PER_S).astype(np.int64)
        start, limit_s = None, MAX_EXACT_FLOAT_S
    if (arrival_ns[1:] < arrival_ns[:-1]).any() or arrival_ns[-1] >= limit_s * NS_PER_S:
        return None
    if rounding_ns(arrival_ns, Clock.LOCAL) or wave_notes(arrival_ns):
        return None
    reading = Reading(
        files=1,
        formats=("CSV",),
        layouts=(layout,),
        columns=dict(zip(("arrival", "prompt_tokens", "output_tokens"), header.decode().split(","), strict=True)),
        units={"arrival": "date and time, no zone" if start else "seconds, from its name"},
        start=start,
        rows=len(arrival_ns),
        requests=len(arrival_ns),
        bad_rows=0,
        left_out={},
        models={},
    )
    prompt, output = (np.array([*map(int, cells[column::3])], dtype=np.int32) for column in (1, 2))
    return Trace(arrival_ns=arrival_ns, prompt_tokens=prompt, output_tokens=output, reading=reading)
