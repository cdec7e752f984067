"""The engine stays small enough to read, and its tables match the names that users may give."""

import shutil
import subprocess
import sys

import pytest
from paths import ROOT

from fleetfit.engine.queue_order import QUEUE_ORDERS
from fleetfit.engine.routers import ROUTERS
from fleetfit.scenario import parsing

ENGINE = ROOT / "src" / "fleetfit" / "engine"

# This prints the engine's files in which a function is called, from building the fleet to the end of one request.
TRACE_ONE_REQUEST = """
import sys
from array import array
from pathlib import Path

from fleetfit.engine import Engine, FleetSpec, LinkSpec, PoolSpec, StepCost

pool = PoolSpec(
    cost=StepCost(base_ps=10**10), replicas=2, token_budget=64, max_num_seqs=8, block_size=16, blocks=100,
    async_scheduling=True, prefix_caching=True,
)
columns = {"arrival_ns": [0], "prompt_tokens": [100], "output_tokens": [20]}
if sys.argv[1] == "shared prefix":
    columns |= {"run_offsets": [0, 2], "runs": [0, 48]}

files = set()
sys.setprofile(lambda frame, event, _: event == "call" and files.add(Path(frame.f_code.co_filename)))
engine = Engine(FleetSpec(pools=(pool,), front_end=LinkSpec(latency_ns=1000)), [0])
engine.records.add_rows(1)
engine.clients.load({name: array("q", values) for name, values in columns.items()}, 1)
engine.clients.close()
engine.run(100)
sys.setprofile(None)
assert engine.finished and engine.records.generated_tokens[0] == 20
print(*(file.stem for file in files if file.parent.name == "engine"))
"""


@pytest.mark.parametrize("prompt", ["own tokens", "shared prefix"])
def test_a_plain_request_enters_few_files(prompt, tmp_path):
    # Compiled code reports no calls, so the trace runs on a copy of the source alone.
    shutil.copytree(ENGINE, tmp_path / "fleetfit" / "engine", ignore=shutil.ignore_patterns("*.so", "*.pyd"))
    (tmp_path / "fleetfit" / "__init__.py").touch()
    command = [sys.executable, "-c", TRACE_ONE_REQUEST, prompt]
    entered = set(subprocess.run(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True, check=True).stdout.split())
    assert {"loop", "replica", "scheduler", "decode_batch", "step_time"} <= entered
    assert len(entered) <= 15, sorted(entered)


def test_the_engine_has_few_files():
    assert len(list(ENGINE.rglob("*.py"))) <= 30


def test_users_can_name_every_router_and_queue_order():
    assert set(ROUTERS) == {*parsing.ROUTERS, "user"}
    assert set(QUEUE_ORDERS) == {*parsing.SCHEDULERS, "user"}
