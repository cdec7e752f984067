import pytest

from fleetfit.scenario.settings import TraceReading
from fleetfit.workload import read_trace


@pytest.fixture
def read(tmp_path):
    """Writes text or bytes to a file, and reads that as a trace with these settings."""

    def read(content, name="log", **settings):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_trace(path, TraceReading(**settings))

    return read
