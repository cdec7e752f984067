"""Whoever does the work, the answer is that of one process."""

import contextlib
import os
import pickle
import signal
import subprocess
import sys
import time
from concurrent.futures import Executor, Future, ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import replace
from multiprocessing import get_context
from pathlib import Path

import psutil
import pytest

import fleetfit
from execution.parallel_cases import COMMANDS, HARDWARE, Cases, text_of
from fleetfit import InputError, execution
from fleetfit.execution import run_each, spreading, workers
from fleetfit.simulation.simulator import Simulator

posix_only = pytest.mark.skipif(os.name != "posix", reason="it sends POSIX signals")


@pytest.fixture
def cases(tmp_path, monkeypatch):
    monkeypatch.setenv("FLEETFIT_CACHE", str(tmp_path / "cache"))
    return Cases(tmp_path)


@pytest.fixture
def eager(monkeypatch):
    """Arguments under which any work gets a pool, and this process dawdles until the worker has a task."""
    monkeypatch.setattr(execution, "WORTH_A_POOL_S", 0)
    has_room = workers.LocalPool.has_room

    def wait_for_the_start(pool, sent, waiting):
        if pool not in started:
            wait_for(lambda: has_room(pool, sent, waiting))
            started.add(pool)
        return has_room(pool, sent, waiting)

    started = set()
    monkeypatch.setattr(workers.LocalPool, "has_room", wait_for_the_start)
    lines = []
    return {"jobs": 2, "progress": lines.append}


class Remote(Executor):
    """One worker that shares neither memory nor files with the command, and counts what reaches it."""

    def __init__(self, monkeypatch, before=lambda order: order):
        self.sizes, self._monkeypatch, self._before = [], monkeypatch, before

    def submit(self, function, order):
        self.sizes.append(len(pickle.dumps(order)))
        order, future = self._before(order), Future()
        with self._monkeypatch.context() as patch:
            patch.setattr(workers, "PINNED_TRACES", {})
            patch.setattr(workers, "_map_trace_file", lambda _path: None)
            try:
                future.set_result(pickle.loads(pickle.dumps(function(order))))
            except (InputError, workers.MissingTraceError) as error:
                future.set_exception(pickle.loads(pickle.dumps(error)))
        return future


@pytest.mark.parametrize("command", COMMANDS)
def test_a_pool_gives_the_json_of_one_process(cases, eager, command):
    run = getattr(cases, command)
    assert text_of(run(**eager)) == text_of(run(jobs=1))
    assert any("on 2 cores" in line for line in eager["progress"].__self__)


def test_a_worker_holds_a_fleet_to_the_long_run_too():
    """A plan's run with an end has a steady state beside it, which must travel with each task."""
    scenario = fleetfit.replay(step_time="10ms", rate=5, count=20, output_tokens=2).scenario
    simulator = Simulator.of(scenario).for_plan().estimating()
    with ThreadPoolExecutor(1) as threads, spreading(len, executor=threads):
        assert run_each(long_run_of, [simulator], "tasks") == [(True, True)]


def long_run_of(simulator):
    return simulator.lasting.traffic.steady, simulator.estimates


def test_threads_and_spawned_processes_give_it_too(cases):
    expected = text_of(cases.witnessed(jobs=1))
    with ThreadPoolExecutor(3) as threads:
        assert text_of(cases.witnessed(executor=threads)) == expected
    with ProcessPoolExecutor(1, get_context("spawn")) as processes:
        assert text_of(cases.witnessed(executor=processes)) == expected
        assert len(cases.other_processes()) == 1
        # The worker dies, and the executor is of no more use.
        (cases.folder / "kill-one").touch()
        assert text_of(cases.witnessed(executor=processes)) == expected
    assert (cases.folder / "killed").exists()
    assert not workers.PINNED_TRACES


def test_short_work_starts_no_worker_and_neither_does_one_job(cases, monkeypatch):
    monkeypatch.setattr(workers.LocalPool, "start", lambda *_: pytest.fail("a pool was started"))
    fleetfit.sweep(step_time="10ms", rate=5, count=20, output_tokens="2", vary="replicas=1..4", jobs=8)
    monkeypatch.setattr(execution, "WORTH_A_POOL_S", 0)
    assert len(cases.witnessed(jobs=1).points) == 12


@posix_only
def test_killing_a_worker_of_the_pool_loses_no_point(cases, eager):
    (cases.folder / "kill-one").touch()
    assert text_of(cases.witnessed(**eager)) == text_of(cases.witnessed(jobs=1))
    assert (cases.folder / "killed").exists()
    assert not any(map(psutil.pid_exists, cases.other_processes()))


def test_the_trace_travels_once(cases, monkeypatch):
    rows = 20_000
    fleetfit.generate(output=cases.trace, rate=60, count=rows, output_tokens="2")
    sweep = {"vary": "replicas=1..6", "step_time": "1ms"}
    remote = Remote(monkeypatch)
    assert text_of(fleetfit.sweep(cases.trace, executor=remote, **sweep)) == text_of(
        fleetfit.sweep(cases.trace, **sweep)
    )
    # A row is an arrival of 8 bytes and two lengths of 4.
    assert [size > 16 * rows for size in remote.sizes].count(True) == 1
    assert sorted(remote.sizes)[-2] < rows


def test_a_worker_with_other_code_or_other_files_refuses(cases, monkeypatch):
    older = Remote(monkeypatch, lambda order: replace(order, versions=order.versions | {"fleetfit": "9.9"}))
    with pytest.raises(InputError, match=r"the worker on .* has fleetfit .* and this is fleetfit 9\.9\. Install"):
        cases.sweep(executor=older)

    policy = cases.folder / "witness.py"
    edited = Remote(monkeypatch, lambda order: policy.write_text(policy.read_text() + "#") and order)
    with pytest.raises(InputError, match=r"has a different policy .*witness\.py"):
        cases.witnessed(executor=edited)
    with pytest.raises(InputError, match=r"cannot read the policy .*witness\.py"):
        cases.witnessed(executor=Remote(monkeypatch, lambda order: policy.unlink(missing_ok=True) or order))


def fail_after(task):
    seconds, message = task
    time.sleep(seconds)
    if message:
        raise InputError(message)


def test_the_error_is_that_of_the_first_task_even_if_a_later_one_fails_sooner():
    with ThreadPoolExecutor(3) as threads, spreading(len, executor=threads), pytest.raises(InputError, match=r"^slow$"):
        run_each(fail_after, [(0, ""), (0.3, "slow"), (0, "quick")], "tasks")


@pytest.mark.parametrize(
    ("where", "message"),
    [
        ({"jobs": 0}, "jobs is 0"),
        ({"jobs": "2"}, "jobs is '2'"),
        ({"executor": 4}, "Give a concurrent.futures Executor"),
        ({"executor": Executor(), "cluster": "tcp://127.0.0.1:1"}, "Give one of them"),
    ],
)
def test_bad_arguments(where, message):
    with pytest.raises(InputError, match=message):
        fleetfit.sweep(vary="replicas=1,2", rate=1, count=5, **HARDWARE, **where)


def is_alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


@posix_only
@pytest.mark.parametrize("is_killed", [False, True], ids=["ctrl-c", "killed"])
def test_an_unguarded_script_that_is_stopped_leaves_nothing_behind(cases, is_killed):
    temporary = cases.folder / "temporary"
    temporary.mkdir()
    script = cases.folder / "script.py"
    script.write_text("import sys\nfrom fleetfit.cli import main\nprint('started', flush=True)\nsys.exit(main())\n")
    words = f"sweep - --step-time 1ms --load-scale 500 --vary replicas=20..120 --jobs 2 --scheduler {cases.folder}"
    with cases.trace.open() as trace:
        command = subprocess.Popen(
            [sys.executable, script, *f"{words}/witness.py:Witness".split()],
            stdin=trace,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            env=os.environ | {"TMPDIR": str(temporary)},
            start_new_session=True,
            # A shell leaves its background jobs deaf to Ctrl-C.
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
        )
    try:
        wait_for(lambda: cases.other_processes() - {command.pid} or command.poll() is not None)
        family = psutil.Process(command.pid).children(recursive=True)
        assert cases.other_processes() - {command.pid} <= {process.pid for process in family}
        assert list(temporary.glob("fleetfit-*/*"))
        if is_killed:
            command.kill()
        else:
            os.killpg(command.pid, signal.SIGINT)
        out, err = command.communicate(timeout=120)
    finally:
        command.kill()
    wait_for(lambda: not any(map(is_alive, family)))
    assert out == "started\n"
    assert not list(temporary.iterdir())
    assert not list(Path("/dev/shm").glob(f"*loky-{command.pid}-*"))
    if not is_killed:
        assert command.returncode == 130
        assert err.splitlines()[-1] == "fleetfit: interrupted"
        assert all(line.startswith("fleetfit: ") for line in err.splitlines())
