"""What a notebook needs: policies given as objects, and results that show themselves."""

import importlib
import pkgutil
import re
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from paths import ROOT

import fleetfit
from fleetfit.report import report_of
from fleetfit.schedulers import FCFS, Sarathi
from fleetfit.simulation.results import Result

SMALL = {"step_time": "10ms", "rate": 20, "count": 60, "one_off": True, "max_num_seqs": 4, "output_tokens": 20}
PAGE = (ROOT / "docs" / "python.md").read_text(encoding="utf-8")

IN_MAIN = """
import os, fleetfit, loky
from fleetfit.schedulers import FCFS
HOME, CHUNK = os.getpid(), 50

class Chunks(FCFS):
    def __init__(self, factor=1):
        self.factor = factor

    def schedule(self, step):
        assert os.getpid() != HOME
        for request in step.prefilling + step.waiting:
            step.schedule(request, CHUNK * self.factor)

with loky.ProcessPoolExecutor(1) as executor:
    for CHUNK in (50, 25):
        settings = dict(step_time="10ms", count=1, prompt_tokens=200, executor=executor)
        print(fleetfit.compare(scheduler=[Chunks, Chunks(2)], **settings).to_frame()["scheduler", "ttft_max_ms"].rows())
"""


def test_a_class_or_an_instance_from_main_runs_in_another_process():
    ran = subprocess.run([sys.executable, "-c", IN_MAIN], capture_output=True, text=True)
    assert ran.stdout.splitlines() == [
        "[('<Chunks>', 40.0), ('<Chunks factor=2>', 20.0)]",
        "[('<Chunks>', 80.0), ('<Chunks factor=2 #2>', 40.0)]",
    ], ran.stderr


def test_an_instance_is_taken_as_it_is_then_and_each_replica_has_a_copy():
    seen = []

    class Counting(FCFS):
        def __init__(self):
            self.numbers, self.label = set(), "first"

        def schedule(self, step):
            self.numbers.update(request.number for request in step.waiting)
            seen.append((self.label, len(self.numbers)))
            super().schedule(step)

    mine = Counting()
    first = fleetfit.replay(scheduler=mine, replicas=2, router="round-robin", **SMALL)
    assert (mine.numbers, max(seen)) == (set(), ("first", 30))
    mine.label = "second"
    with ThreadPoolExecutor(1) as executor:
        fleetfit.compare(scheduler=["fcfs", mine], executor=executor, **SMALL)
    assert seen[-1] == ("second", 60)
    assert fleetfit.replay(first.scenario).e2e_ms == first.e2e_ms and seen[-1] == ("first", 30)


def test_routers_and_admission_policies_may_be_objects_too():
    class Second:
        def pick(self, request, replicas):
            return replicas[1]

        def admit(self, request, backlog):
            return request.number < 10

    rows = fleetfit.replay(router=Second, admission=Second(), replicas=2, **SMALL).to_frame()
    assert rows["replica"].drop_nulls().to_list() == [1] * 10


class Locked(FCFS):
    def __init__(self):
        self.lock = threading.Lock()


class Misspelt(FCFS):
    def shedule(self, step): ...


@pytest.mark.parametrize(
    ("scheduler", "message"),
    [
        (lambda step: None, "a function is not a policy"),
        (Locked(), "Locked cannot be copied"),
        (Misspelt, "Misspelt.shedule is never called"),
        (dict, "no method rank or schedule"),
        ("<Gone>", "an object in another program"),
    ],
    ids=["function", "lock", "misspelt", "other class", "stored name"],
)
def test_an_object_that_will_not_do_is_refused(scheduler, message):
    with pytest.raises(fleetfit.InputError, match=message):
        fleetfit.replay(scheduler=scheduler, **SMALL)


def test_the_manual_has_the_real_fcfs_and_every_name():
    *_, fcfs = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)
    exec(fcfs, names := {})
    assert names["FCFS"].schedule.__code__.co_code == FCFS.schedule.__code__.co_code
    public = {name for kind in (fleetfit.Step, fleetfit.LiveRequest) for name in vars(kind) if name[0] != "_"}
    assert [name for name in public - {"of"} if not re.search(rf"`{name}[`(]", PAGE)] == []


@pytest.mark.parametrize(
    ("make", "column", "values"),
    [
        (lambda: fleetfit.replay(**SMALL), "output_tokens", [20] * 60),
        (lambda: fleetfit.inspect(count=7, rate=1), "requests", [7]),
        (lambda: fleetfit.compare(replicas=[1, 2], jobs=1, **SMALL), "replicas", [1, 2]),
        (lambda: fleetfit.compare(example="agents-h100", count=9, one_off=True, seed=[1, 2], jobs=1), "seed", [1, 2]),
        (lambda: fleetfit.sweep(vary="replicas=1..40", resume=False, jobs=1, **SMALL), "replicas", [*range(1, 41)]),
        (lambda: fleetfit.plan(slo="ttft.p99<=1h", jobs=1, **SMALL), "gpus", [1, 2]),
    ],
    ids=["replay", "inspect", "compare", "long compare", "sweep", "plan"],
)
def test_a_result_has_a_frame_and_fits_a_screen(make, column, values):
    result = make()
    assert result.to_frame()[column].to_list() == values
    lines = repr(result).splitlines()
    assert 3 < len(lines) <= 30 and max(map(len, lines)) <= 120
    assert str(result).splitlines()[:10] == lines[:10] and "</span>" in result._repr_html_()


def test_a_cut_repr_keeps_the_warnings():
    classes = {f"workload.classes.kind{number}.share": 1 for number in range(12)}
    result = fleetfit.replay(**SMALL | classes | {"rate": 200, "max_model_len": 600, "prompt_tokens": "100..900"})
    assert result.warnings and "print() shows" in repr(result)
    assert all(warning[:40] in repr(result) for warning in result.warnings)


def test_a_name_stays_text_in_html():
    html = fleetfit.compare(scheduler=["fcfs", Sarathi], jobs=1, **SMALL)._repr_html_()
    assert "&lt;Sarathi&gt;" in html and "<Sarathi" not in html


def test_every_kind_of_result_has_a_report_to_show():
    for module in pkgutil.walk_packages(fleetfit.__path__, "fleetfit."):
        if not module.name.endswith(("__main__", "__mypyc")):
            importlib.import_module(module.name)
    public = [getattr(fleetfit, name) for name in fleetfit.__all__ if name.endswith("Result")]
    kinds = {kind for base in Result.__subclasses__() for kind in base.__subclasses__() or [base]}
    assert set(public) <= kinds
    assert all(callable(report_of(kind)) and kind.__repr__ is Result.__repr__ for kind in kinds)
