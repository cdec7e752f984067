"""What an error or a plan tells the user to type works when it is typed."""

import re
import shlex

import pytest

import fleetfit

SMALL = "--rate 1 --count 3 --json"


def test_a_model_too_large_for_a_node_is_told_the_size_that_starts(cli):
    question = f"replay {SMALL} --model deepseek-v3 --gpu h100"
    # 690 GB of weights is over the 640 GB of a node.
    assert "is --tp 16 (over 2 nodes)" in cli(question).err
    assert cli(question, "--tp 16").status == 0


def test_a_plan_goes_past_a_node_that_cannot_hold_the_model(cli):
    question = f"plan {SMALL} --model deepseek-v3 --gpu h100 --jobs 1 --layout colocated --one-off --slo ttft.p99<=9s"
    assert cli(question).json["best"]["gpus"] == 16


@pytest.mark.parametrize(
    ("model", "gpu", "tp"), [("deepseek-v3", "h100", 32), ("llama-3.1-70b", "l40s", 3), ("qwen2.5-7b", "h100", 8)]
)
def test_a_bad_size_lists_exactly_those_that_run(cli, model, gpu, tp):
    question = f"replay {SMALL} --model {model} --gpu {gpu} --tp"
    listed = re.search(r"Use --tp ([\d, ]+) on", cli(question, tp).err)[1].split(", ")
    assert listed == [size for size in ("1", "2", "4", "8", "16", "32", "64") if cli(question, size).status == 0]


@pytest.mark.parametrize(
    "settings",
    [
        {
            "tp": 2,
            "scheduler": "priority",
            "quantization": "fp8",
            "kv_cache_dtype": "fp8",
            "kv_offloading_size": "50",
        },
        {"quantization": "fp32", "max_num_seqs": 7, "max_model_len": 4096, "block_size": 32, "async_scheduling": False},
        {"quantization": "fp16", "gpu_memory_utilization": 0.8, "enable_prefix_caching": False},
        {"scheduler_reserve_full_isl": False, "enable_chunked_prefill": True, "layout": "split", "tp": 2},
        {"model": "qwen3-30b-a3b", "tp": 2, "enable_expert_parallel": True},
        {"layout": "split", "kv_offloading_size": "50"},
        {"draft_tokens": 3, "draft_acceptance": 0.5, "draft_model": "acme/head", "draft_method": "eagle3"},
        {"model": "deepseek-v3", "tp": 16},
    ],
)
def test_the_flags_of_a_launch_command_give_the_planned_server(cli, settings):
    fleet = {"model": "llama-3.1-8b", "gpu": "h100", "tp": 1, "layout": "colocated", "max_num_batched_tokens": 2048}
    best = fleetfit.plan(rate=1, count=3, one_off=True, slo="ttft.p99<=9s", jobs=1, **fleet | settings).best
    # No server is told how good its drafts are.
    acceptance = "--draft-acceptance 0.5" if "draft_tokens" in settings else ""
    for pool in best.result.pools:
        model, *flags = shlex.split(best.launch[pool].partition("vllm serve ")[2])
        again = cli(f"replay {SMALL} --gpu h100 {acceptance} --model", model, flags)
        assert again.status == 0, again.err
        planned = best.result.to_dict()
        assert (again.json["pools"], again.json["e2e_ms"]) == (planned["pools"], planned["e2e_ms"])
        section = "server" if pool == "colocated" else f"{pool}_server"
        assert again.json["scenario"][section] == planned["scenario"][section]


def test_vllms_names_are_keywords_and_keys_too(cli):
    names = {"tensor_parallel_size": 2, "decode_server.scheduling_policy": "priority"}
    scenario = fleetfit.replay(model="llama-3.1-8b", count=2, **names).scenario
    assert (scenario.fleet.decode_tp, scenario.decode_server.scheduler) == (2, "priority")
    last = cli(f"replay {SMALL} --tp 1 --tensor-parallel-size 4 --tp 2 --quantization fp8 --dtype bfloat16").json
    assert (last["scenario"]["hardware"]["tp"], last["scenario"]["hardware"]["quantization"]) == (2, "fp8")


def test_too_low_a_share_of_memory_is_not_blamed_on_the_model(cli):
    question = f"replay {SMALL} --model llama-3.1-70b --gpu h100 --tp 4"
    assert "Raise --gpu-memory-utilization, or leave it out" in cli(question, "--gpu-memory-utilization 0.1").err
    assert cli(question).status == 0


@pytest.mark.parametrize(
    ("layout", "advice"),
    [
        ("--gpu h200 --tp 8 --decode-dp 2 --engine trtllm", "--decode-tp 1 --decode-dp 16"),
        ("--gpu gb200 --tp 1 --dp 64 --engine sglang --max-num-batched-tokens 4096", "--gpu-memory-utilization 0.8"),
        ("--gpu h200 --tp 1 --dp 32 --no-enable-expert-parallel", "--enable-expert-parallel"),
    ],
)
def test_a_refused_layout_of_ranks_runs_with_the_flags_that_it_is_offered(cli, layout, advice):
    question = f"replay {SMALL} --model deepseek-v3 {layout}"
    assert re.search(f"(Use|as it is with) {advice}", cli(question).err)
    assert cli(question, advice).status == 0


def test_a_plan_does_not_switch_on_expert_parallelism_that_was_ruled_out(cli):
    question = f"plan {SMALL} --model deepseek-v3 --gpu h200 --tp 1 --dp 32 --jobs 1 --one-off --slo ttft.p99<=9s"
    assert "cannot be cut into 32 equal shards" in cli(question, "--no-enable-expert-parallel").err
