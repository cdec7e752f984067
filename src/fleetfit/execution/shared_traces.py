"""The traces that a worker has been given, so that no task has to carry one."""

import mmap
import pickle
import threading
from pathlib import Path

from fleetfit.workload import Trace

_ALIGNMENT_BYTES = 64
# A worker of someone else's executor is never told that a command is over, so it keeps only the latest.
_MOST_RECENT = 4

# Until whoever put them here takes them away.
PINNED: dict[str, Trace] = {}
_recent: dict[str, Trace] = {}
_lock = threading.Lock()


def write_trace_file(trace: Trace, path: Path) -> None:
    """The columns lie in the file as they do in memory."""
    columns: list[pickle.PickleBuffer] = []
    outline = pickle.dumps(trace, 5, buffer_callback=columns.append)
    with path.open("xb") as file:
        pickle.dump((outline, [column.raw().nbytes for column in columns]), file)
        for column in columns:
            file.write(bytes(-file.tell() % _ALIGNMENT_BYTES))
            file.write(column.raw())


def find(key: str, path: str | None, enclosed: bytes | None) -> Trace | None:
    with _lock:
        trace = PINNED.get(key, _recent.pop(key, None))
        if key in PINNED:
            return trace
        if trace is None and enclosed is not None:
            trace = pickle.loads(enclosed)
        if trace is None and path is not None:
            trace = _mapped(Path(path))
        if trace is not None:
            _recent[key] = trace
            if len(_recent) > _MOST_RECENT:
                del _recent[next(iter(_recent))]
        return trace


def _mapped(path: Path) -> Trace | None:
    """Every process that maps the file shares one copy of its pages."""
    try:
        with path.open("rb") as file:
            outline, sizes = pickle.load(file)
            start, memory = file.tell(), memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY))
    except OSError:
        return None
    columns = []
    for size in sizes:
        start += -start % _ALIGNMENT_BYTES
        columns.append(memory[start : start + size])
        start += size
    trace: Trace = pickle.loads(outline, buffers=columns)
    return trace
