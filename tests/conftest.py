import csv
import gc
import json
from typing import NamedTuple

import pytest
from paths import DATA

from fleetfit.cli import main

AZURE = DATA / "traces" / "azure_conv_2023.csv"


class Ran(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


def pytest_make_parametrize_id(val, argname):
    """Workers must agree on each test's name, and compressed bytes hold the time at which they were made."""
    return argname if isinstance(val, bytes) else None


@pytest.fixture(autouse=True, scope="module")
def frozen_heap():
    """Keeps the garbage collector from walking every library and every collected test again and again."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def own_cache(tmp_path_factory, monkeypatch):
    """Keeps the saved points of long sweeps out of the user's cache folder."""
    monkeypatch.setenv("FLEETFIT_CACHE", str(tmp_path_factory.getbasetemp() / "cache"))


@pytest.fixture
def cli(capsys):
    """Runs the command line in this process. A string argument is split at spaces; a list is taken as it is."""

    def run(*parts):
        words = [
            word
            for part in parts
            for word in (part.split() if isinstance(part, str) else part if isinstance(part, list) else [part])
        ]
        status = main([str(word) for word in words])
        return Ran(status, *capsys.readouterr())

    return run


@pytest.fixture
def trace_file(tmp_path):
    """Writes rows of (arrival in seconds, prompt, output, ...) as a native trace."""

    def write(rows, extra_columns=(), name="trace.csv"):
        path = tmp_path / name
        with path.open("w", newline="") as file:
            csv.writer(file).writerows([("arrival_s", "prompt_tokens", "output_tokens", *extra_columns), *rows])
        return path

    return write


@pytest.fixture
def replay_rows(cli, trace_file, tmp_path):
    """Replays rows with 10 ms steps unless the flags say otherwise. Gives the JSON and the per-request rows."""

    def replay(rows, *flags, extra_columns=()):
        out = tmp_path / "requests.csv"
        ran = cli("replay", trace_file(rows, extra_columns), "--step-time 10ms --json --requests", out, *flags)
        assert ran.status != 2, ran.err
        with out.open(newline="") as file:
            return ran.json, list(csv.DictReader(file))

    return replay


@pytest.fixture
def short_headroom(monkeypatch):
    """Follow headroom to four times the load only. Following a loose SLO further takes longer than the search."""
    monkeypatch.setattr("fleetfit.planning.bisect.HEADROOM_REQUESTS", 0)


@pytest.fixture
def azure():
    if not AZURE.is_file():
        pytest.skip("the shared data folder, which holds Azure's conversation trace, is absent")
    return AZURE
