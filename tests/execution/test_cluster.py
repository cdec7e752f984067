"""On a real Dask cluster of two worker processes, bound to 127.0.0.1."""

import socket
import sys

import pytest

from execution.parallel_cases import COMMANDS, Cases, text_of

distributed = pytest.importorskip("distributed")


@pytest.fixture
def cases(tmp_path, monkeypatch):
    monkeypatch.setenv("FLEETFIT_CACHE", str(tmp_path / "cache"))
    return Cases(tmp_path)


@pytest.fixture(scope="module")
def client():
    with (
        distributed.LocalCluster(
            n_workers=2,
            threads_per_worker=1,
            host="127.0.0.1",
            scheduler_port=0,
            dashboard_address="127.0.0.1:0",
            worker_dashboard_address="127.0.0.1:0",
        ) as cluster,
        distributed.Client(cluster, set_as_default=False) as client,
    ):
        yield client


def pretend_numpy_is(version):
    from fleetfit.execution.versions import versions

    before, versions()["NumPy"] = versions()["NumPy"], version
    return before


def traces_held():
    from fleetfit.execution.workers import PINNED_TRACES

    return len(PINNED_TRACES)


# One test, so that a parallel test run starts one cluster.
def test_a_cluster(cases, client, cli):
    address = client.scheduler.address
    for command in COMMANDS:
        run = getattr(cases, command)
        assert text_of(run(cluster=address)) == text_of(run(jobs=1)), command

    expected = text_of(cases.witnessed(jobs=1))
    for executor in (client, client.get_executor()):
        assert text_of(cases.witnessed(executor=executor)) == expected
    assert len(cases.other_processes()) == 2

    flags = ["sweep", cases.trace, "--step-time 5ms --vary replicas=1..3 --cluster", address]
    broken = cases.folder / "broken.py"
    broken.write_text("class Broken:\n    def rank(self, request):\n        return 1 / 0\n")
    ran = cli(*flags, f"--scheduler {broken}:Broken")
    assert (ran.status, ran.err) == (
        2,
        f"fleetfit: error: {broken}, line 3: the policy raised ZeroDivisionError: division by zero. Mend it there.\n",
    )

    worker = next(iter(client.nthreads()))
    real = client.run(pretend_numpy_is, "1.0", workers=[worker])[worker]
    ran = cli(*flags)
    assert ran.status == 2
    assert f"the worker at {worker} has NumPy 1.0, and this is NumPy {real}." in ran.err
    client.run(pretend_numpy_is, real, workers=[worker])
    assert set(client.run(traces_held).values()) == {0}

    (cases.folder / "kill-one").touch()
    assert text_of(cases.witnessed(cluster=address)) == expected
    assert (cases.folder / "killed").exists()


def test_no_scheduler_at_the_address(cli, monkeypatch):
    monkeypatch.setattr("fleetfit.execution.cluster._CONNECT_TIMEOUT_S", 0.2)
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        for address in (f"tcp://127.0.0.1:{silent.getsockname()[1]}", "tcp://127.0.0.1:port", ""):
            ran = cli("plan --cluster", [address])
            assert (ran.status, len(ran.err.splitlines())) == (2, 1)
            assert f"cannot reach a Dask scheduler at {address!r}" in ran.err


def test_without_dask(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "distributed", None)
    monkeypatch.delitem(sys.modules, "fleetfit.execution.cluster", raising=False)
    assert "pip install 'fleetfit[dask]'" in cli("plan --cluster tcp://127.0.0.1:port").err
