"""An interrupted sweep goes on where it stopped, unless anything that decides a point has changed."""

import json
import os
import re
from pathlib import Path

import pytest
from execution.parallel_cases import HARDWARE, SLO, Cases, text_of

import fleetfit
from fleetfit.planning import sweep as sweeping

CONFIG = {
    "model_type": "llama",
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "vocab_size": 128000,
    "max_position_embeddings": 8192,
    "torch_dtype": "bfloat16",
}
FILES = {
    "config.json": json.dumps(CONFIG),
    "prices.toml": '[[offers]]\ngpu = "h100"\non_demand = 2.5\n',
    "policy.py": "import math\nclass Short:\n    def rank(self, request):\n        return +request.prompt_tokens\n",
}


@pytest.fixture
def cases(tmp_path, monkeypatch):
    monkeypatch.setenv("FLEETFIT_CACHE", str(tmp_path / "cache"))
    return Cases(tmp_path)


@pytest.fixture(autouse=True)
def every_sweep_is_long(monkeypatch):
    monkeypatch.setattr(sweeping, "SAVE_AFTER_S", 0)


class Sweep:
    """Of four points."""

    def __init__(self, source, **settings):
        self._source, self._settings = source, settings

    def run(self, stop_at=None, **changes):
        self.simulated, self.notices = set(), []

        def progress(line):
            self.simulated.add(number := int(re.search(r"\((\d) of 4\)", line)[1]))
            if number == stop_at:
                raise KeyboardInterrupt

        told = {"progress": progress, "notice": self.notices.append, "jobs": 1}
        return text_of(fleetfit.sweep(self._source, **told, **self._settings | changes))

    def interrupt(self, **changes):
        with pytest.raises(KeyboardInterrupt) as interrupt:
            self.run(stop_at=3, **changes)
        return str(interrupt.value)


@pytest.fixture
def sweep(cases, monkeypatch):
    monkeypatch.chdir(cases.folder)
    for name, text in FILES.items():
        Path(name).write_text(text)
    files = {"model": "config.json", "prices": "prices.toml", "scheduler": "policy.py:Short"}
    return Sweep("trace.csv", vary="replicas=1..4", **HARDWARE | files, **SLO)


def saved_files():
    return list(Path(os.environ["FLEETFIT_CACHE"]).glob("sweeps/*"))


@pytest.mark.parametrize(
    "settings",
    [
        {"vary": "load-scale=0.2,0.5,1,4", "max_model_len": 2900, **HARDWARE},
        {"vary": "ttft.p99=1ms,200ms,400ms,1s", "plan": True, "spare": 1, "layout": "colocated", **HARDWARE},
        {"vary": "seed=1..4", "plan": True, "by": "5m", "time_scale": 0.01, "layout": "colocated", **HARDWARE},
        {"vary": "prefill=1..4", "example": "split-sizing", "decode": 1, "count": 200, "seeds": 2},
        {"vary": "replicas=1..4", "example": "chat-sessions", "users": 5, "count": 30, "warmup": "0s"},
        {"vary": "replicas=2..5", "example": "noisy-tenant", "count": 200, "fail": "1s:0"},
    ],
    ids=["curve", "plans", "schedules", "split", "sessions", "tenants"],
)
def test_a_resumed_sweep_gives_the_same_json(cases, settings):
    sweep = Sweep(None if "example" in settings else cases.trace, **SLO, **settings)
    expected = sweep.run(resume=False)
    assert sweep.notices == []
    reminder = sweep.interrupt()
    [path] = saved_files()
    assert reminder == f"2 of 4 points are in {path}. The same command resumes."
    assert str(path) in sweep.notices[0]
    assert sweep.run() == expected
    assert sweep.simulated == {3, 4}
    assert sweep.notices == [f"resuming: 2 of 4 points are from {path}"]
    assert saved_files() == []


def edit(name, old, new):
    """Its time stays the same, and so does its size."""
    path, before = Path(name), Path(name).stat()
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new, 1))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize(
    "change",
    [
        ("trace.csv", "1\n", "9\n"),
        ("config.json", ": 16", ": 24"),
        ("prices.toml", "2.5", "3.5"),
        ("policy.py", "+request", "-request"),
    ],
    ids=lambda change: change[0],
)
def test_no_point_outlives_a_change_of_a_file(sweep, change):
    before = sweep.run()
    sweep.interrupt()
    edit(*change)
    after = sweep.run()
    assert sweep.simulated == {1, 2, 3, 4}
    assert sweep.notices[0].startswith("starting afresh")
    assert after == sweep.run(resume=False) != before


def test_nor_a_change_of_a_setting_or_of_fleetfit(sweep, monkeypatch):
    sweep.interrupt()
    for changes in ({"max_num_seqs": 4}, {"resume": False}):
        sweep.run(**changes)
        assert sweep.simulated == {1, 2, 3, 4}
    monkeypatch.setattr(sweeping, "versions", lambda: {"fleetfit": "another"})
    sweep.run()
    assert sweep.simulated == {1, 2, 3, 4}


def test_a_damaged_line_is_simulated_again(sweep):
    expected = sweep.run()
    for damage in (lambda text: text[:-50], lambda text: '"retries": 7'.join(text.rsplit('"retries": 0', 1))):
        sweep.interrupt()
        [path] = saved_files()
        path.write_text(damage(path.read_text()))
        assert sweep.run() == expected
        assert sweep.simulated == {2, 3, 4}


def test_a_policy_that_may_read_other_files_is_not_resumed(sweep):
    edit("policy.py", "import math", "import json")
    assert sweep.interrupt() == ""
    assert sweep.notices == ["finished points are not being kept, as policy.py may depend on other files"]
    assert saved_files() == []


def test_a_folder_that_cannot_be_written_stops_nothing(sweep, monkeypatch):
    expected = sweep.run()
    monkeypatch.setenv("FLEETFIT_CACHE", "trace.csv")
    assert sweep.run() == expected
    [notice] = sweep.notices
    assert "Set FLEETFIT_CACHE" in notice


def test_the_command_line_says_where_and_a_short_sweep_writes_nothing(cases, cli, monkeypatch):
    words = "sweep --step-time 10ms --rate 5 --count 20 --vary replicas=1,2"
    assert f"keeping finished points in {cases.folder / 'cache' / 'sweeps'}" in cli(words).err
    assert "keeping" not in cli(words, "--no-resume").err
    monkeypatch.setattr(sweeping, "SAVE_AFTER_S", 3600)
    assert "keeping" not in cli(words).err
