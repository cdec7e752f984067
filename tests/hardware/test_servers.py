"""Each release's defaults. The expected values are from that release's own source."""

import pytest

import fleetfit
from fleetfit.errors import InputError
from fleetfit.hardware import engine_for_version, load_engine, load_gpu

LOAD = {"model": "llama-3.1-8b", "rate": 1, "count": 5}


@pytest.mark.parametrize(
    ("field", "before", "first", "old", "new"),
    [
        ("async_scheduling", "0.13", "0.14", False, True),
        ("reserve_full_prompt", "0.18.1", "0.19", False, True),
        ("gpu_memory_utilization", "0.19.1", "0.20", 0.9, 0.92),
        ("reserves_cuda_graphs", "0.19", "0.20.2", False, True),
        ("truncate_output", "0.31", "0.32", False, True),
        ("block_size", "0.33", "0.34", 16, 64),
        ("cache_takes_free_memory", "0.33", "0.34", False, True),
    ],
)
def test_a_default_changes_with_its_release(field, before, first, old, new):
    values = [getattr(load_engine(f"vllm-{release}"), field) for release in ("0.9", before, first, "0.36")]
    assert values == [old, old, new, new]


def test_the_largest_gpus_got_a_larger_budget():
    b200 = load_gpu("b200")
    assert [load_engine(f"vllm-0.{minor}").token_budget(b200) for minor in (27, 28)] == [8192, 16384]


def test_releases_compare_as_numbers():
    assert not load_engine("vllm-0.9").is_at_least("0.10")
    assert not load_engine("vllm-0.11").is_at_least("0.11.1")
    assert load_engine("VLLM-0.11.2").is_at_least("0.11.1")
    assert load_engine("vllm-0.36.0") == load_engine("vllm")


def test_a_newer_release_is_taken_as_the_newest_and_the_answer_says_so():
    newer, newest = (fleetfit.replay(**LOAD, engine=name) for name in ("vllm-1.4", "vllm"))
    assert newer.pools == newest.pools
    assert [warning for warning in newer.warnings if warning not in newest.warnings] == [
        "vllm-1.4 is newer than this fleetfit knows, and is taken to behave as 0.36 does."
    ]


@pytest.mark.parametrize(("name", "advice"), [("vllm-0.8.5", "vllm-0.9 or later"), ("vllm-new", "vllm-X.Y")])
def test_other_names_are_refused(name, advice):
    with pytest.raises(InputError, match=advice):
        load_engine(name)


@pytest.mark.parametrize(
    ("engine", "version", "name"),
    [
        ("vllm", None, "vllm-0.11"),
        ("vllm", "0.6.3", "vllm-0.9"),
        ("vLLM", "0.30.0", "vllm-0.30"),
        ("vllm", "v0.15.1", "vllm-0.15.1"),
        ("vllm", "0.23.0rc2.dev7+g1a2b", "vllm-0.23"),
        ("vllm", "0.1.dev9+g1a2b", "vllm"),
        ("vllm", "nightly (2026-02)", "vllm-0.16"),
        ("trtllm", "1.2.0rc6.post2", "trtllm"),
        ("TensorRT-LLM", "", "trtllm"),
        ("vllm-0.19", "", "vllm-0.19"),
    ],
)
def test_a_measured_server_has_its_own_version(engine, version, name):
    assert engine_for_version(engine, version) == name


@pytest.mark.parametrize(("settings", "cached"), [({}, False), ({"enable_prefix_caching": True}, True)])
def test_sglang_decodes_without_a_prefix_cache_unless_asked(settings, cached):
    scenario = fleetfit.replay(**LOAD, engine="sglang", prefill=1, decode=1, **settings).scenario
    assert scenario.prefill_server.enable_prefix_caching
    assert (scenario.decode_server.enable_prefix_caching, scenario.decode_server.scheduler) == (cached, "fcfs")
