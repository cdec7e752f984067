import gc
import os
import subprocess
import sys
import tracemalloc

import pytest

import fleetfit


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"prefill": 2, "decode": 1, "router": "shared-queue", "model": "gpt-oss-20b"},
        {"scheduler": "mlfq", "mlfq_boost": "1s", "kv_tokens": 8_192, "preemption_mode": "swap"},
        {"scheduler": "round-robin", "kv_tokens": 8_192, "preemption_mode": "fixed-delay", "swap_delay": "1s"},
        {"scheduler": "oracle-shortest-remaining", "kv_tokens": 8_192},
    ],
)
def test_a_run_leaves_no_memory_behind(settings):
    def replay():
        fleetfit.replay(rate=25, count=2_000, prompt_tokens="10..2000", output_tokens="1..40", **settings)
        gc.collect()
        # It keeps the names that `getattr` was given.
        getattr(sys, "_clear_internal_caches", sys._clear_type_cache)()

    replay()
    tracemalloc.start()
    try:
        replay()
        before_bytes, _ = tracemalloc.get_traced_memory()
        for _ in range(10):
            replay()
        after_bytes, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    # One leaked column would be 160 kB. The rest is the interpreter's own caches.
    assert after_bytes - before_bytes < 80_000


@pytest.mark.parametrize("turns", [3, 60])
def test_an_engine_can_be_freed_at_any_depth_of_nesting(turns):
    """Python defers frees that nest over 50 deep, by a header that requests lack. Its debug allocator sees misuse."""
    script = f"""
from fleetfit.scenario.loading import load_scenario
from fleetfit.simulation.resolve import resolve_fleet
from fleetfit.simulation.run import Run, growing_cells
from fleetfit.simulation.traffic import Traffic
scenario = load_scenario(settings=dict(model="llama-3.1-8b", rate=2, turns={turns}, think_time="5s"))
traffic = Traffic(scenario.workload)
for depth in range(30, 56):
    held = Run(resolve_fleet(scenario, traffic).spec, growing_cells())
    list(held.feed(traffic.stream().take_about(600)))
    for _ in range(depth):
        held = [held]
    del held
"""
    subprocess.run([sys.executable, "-c", script], env=os.environ | {"PYTHONMALLOC": "debug"}, check=True, timeout=120)
