import pytest

from fleetfit.planning import bisect


@pytest.fixture
def short_headroom(monkeypatch):
    """Follow headroom to four times the load only. Following a loose SLO further takes longer than the search."""
    monkeypatch.setattr(bisect, "HEADROOM_REQUESTS", 0)
