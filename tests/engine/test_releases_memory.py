import gc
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
