"""Expected flags are from the servers' own source. benchmarks/servers gives the commands to their parsers."""

import json
import shlex
import shutil
import subprocess

import pytest

import fleetfit
from fleetfit.deploy import by_title, check_launchable, launch_commands, preparations
from fleetfit.errors import InputError
from fleetfit.scenario.declaration import Flag
from fleetfit.scenario.keys import SETTINGS
from fleetfit.scenario.loading import load_scenario
from fleetfit.simulation.resolve import resolve_fleet
from fleetfit.simulation.traffic import Traffic

SERVED = [s for key, s in SETTINGS.items() if key.startswith(("hardware.", "server.", "admission."))]
DRAFTS = {"draft_tokens": 4, "draft_acceptance": 0.6}
SPLIT = {"layout": "split"}
SMALL_PLAN = {"model": "qwen3-8b", "gpu": "h100", "rate": 1, "count": 3, "one_off": True, "slo": "ttft.p99<=9s"}
# For each setting with a flag, a value that is no server's default.
UNUSUAL = {
    "model": "qwen3-8b",
    "tp": 2,
    "dp": 2,
    "pp": 2,
    "quantization": "fp8",
    "dtype": "float16",
    "kv_cache_dtype": "fp8",
    "enable_expert_parallel": True,
    "scheduler": "priority",
    "max_num_seqs": 37,
    "max_num_batched_tokens": 640,
    "max_model_len": 3001,
    "block_size": 32,
    "gpu_memory_utilization": 0.83,
    "kv_tokens": 64_000,
    "enable_chunked_prefill": False,
    "enable_prefix_caching": False,
    "kv_offloading_size": "90GiB",
    "async_scheduling": False,
    "scheduler_reserve_full_isl": False,
    "prefill_first": False,
    "reserved_output_tokens": 100,
    "attention_dp_timeout_iters": 20,
    "draft_tokens": 2,
    "draft_model": "acme/head-eagle3",
    "draft_method": "eagle",
    "max_num_queued_reqs": 70,
    "max_num_queued_tokens": 7000,
}


def launch(**settings):
    scenario = load_scenario(settings={"model": "qwen3-30b-a3b", "gpu": "h200", "count": 1} | settings)
    fleet = resolve_fleet(scenario, Traffic(scenario.workload))
    check_launchable(scenario, fleet)
    return launch_commands(scenario, fleet)


def value_of(flag, command):
    words = shlex.split(command)
    assert words.count(flag) == 1
    return words[words.index(flag) + 1]


def small_plan(**settings):
    return fleetfit.plan(jobs=1, max_num_batched_tokens=2048, **SMALL_PLAN | settings)


def test_every_setting_says_what_it_is_on_the_real_servers():
    assert len(SERVED) > 40
    assert [setting.key for setting in SERVED if None in map(setting.flag_on, ("vllm", "sglang", "trtllm"))] == []


@pytest.mark.parametrize("engine", ["vllm", "sglang", "trtllm"])
def test_every_setting_with_a_flag_changes_the_command(engine):
    for setting in SERVED:
        if isinstance(flag := setting.flag_on(engine), Flag):
            base = {"engine": engine} | (DRAFTS if setting.name.startswith("draft") else {})
            base |= {"dp": 2} if setting.name.startswith("attention_dp") else {}
            unusual = UNUSUAL | ({"block_size": 64, "draft_method": "draft_model"} if engine == "trtllm" else {})
            command = launch(**base | {setting.name: unusual[setting.name]})["colocated"]
            assert command != launch(**base)["colocated"], setting.name
            assert setting.name == "model" or flag.name.lstrip("-").rpartition(".")[2] in command


def test_defaults_are_left_unsaid():
    assert launch() == {"colocated": "vllm serve Qwen/Qwen3-30B-A3B --tensor-parallel-size 1"}
    assert preparations(launch().values()) == ""


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"gpu_memory_utilization": 0.75}, "--mem-fraction-static 0.75"),
        ({"enable_chunked_prefill": False, "max_model_len": 9000}, "-size -1 --max-prefill-tokens 9000"),
        # 100 GiB is 107.4 GB, and the size is for each GPU.
        ({"kv_offloading_size": "100GiB", "tp": 2}, "--enable-hierarchical-cache --hicache-size 54"),
        ({"scheduler": "priority"}, "--enable-priority-scheduling --schedule-low-priority-values-first"),
        ({"dtype": "float32", "tp": 2}, "--dtype float32"),
        (DRAFTS, "--max-running-requests 48"),
        (DRAFTS, "--speculative-num-steps 4 --speculative-eagle-topk 1 --speculative-num-draft-tokens 5"),
        ({"model": "deepseek-v3.2", "gpu": "b200", "tp": 8}, "--kv-cache-dtype bf16"),
        (SPLIT | {"enable_prefix_caching": True}, "--disaggregation-decode-enable-radix-cache"),
    ],
)
def test_sglang_is_told_in_its_own_terms(settings, expected):
    assert expected in "\n".join(launch(engine="sglang", **settings).values())


@pytest.mark.parametrize(
    ("settings", "remedy"),
    [
        ({"engine": "sglang", "scheduler_reserve_full_isl": False}, {"engine": "vllm"}),
        ({"engine": "sglang", "gpu": "b200", "max_num_batched_tokens": 900}, {"max_num_batched_tokens": 960}),
        ({"engine": "vllm-0.18", "scheduler_reserve_full_isl": True}, {"engine": "vllm-0.19"}),
        ({"engine": "vllm-0.13", "kv_offloading_size": "9GiB"}, {"engine": "vllm-0.14"}),
        ({"engine": "vllm-0.11", "enable_chunked_prefill": False}, {"engine": "vllm-0.11.1"}),
        ({"engine": "vllm-0.9", "async_scheduling": True}, {"engine": "vllm-0.10"}),
        ({"engine": "vllm-0.11", "async_scheduling": True} | DRAFTS, {"engine": "vllm-0.11.1"}),
        ({"engine": "vllm-0.13", "prefill_tp": 4, "decode_tp": 2}, {"engine": "vllm-0.14"}),
        ({"engine": "vllm-0.21", "model": "qwen3.5-27b"} | SPLIT, {"engine": "vllm-0.22"}),
        ({"engine": "vllm-0.17", "model": "gpt-oss-20b"} | SPLIT, {"engine": "vllm-0.18"}),
    ],
)
def test_what_a_release_cannot_be_told_is_refused_with_a_remedy_that_works(settings, remedy):
    ((name, value),) = remedy.items()
    with pytest.raises(InputError, match=f"--{name.replace('_', '-')} {value}"):
        launch(**settings)
    assert launch(**settings | remedy)


def test_a_plan_is_refused_where_a_replay_is_not():
    settings = {"engine": "sglang", "scheduler_reserve_full_isl": False}
    with pytest.raises(InputError, match="sglang cannot be started with --no-scheduler-reserve-full-isl"):
        small_plan(tp=1, layout="colocated", **settings)
    assert fleetfit.replay(**SMALL_PLAN | settings).verdict == "pass"


@pytest.mark.parametrize(("engine", "name"), [("vllm", "vLLM"), ("sglang", "SGLang")])
def test_a_research_scheduler_is_planned_and_said_to_be_one(engine, name):
    plan = small_plan(tp=1, layout="colocated", engine=engine, scheduler="mlfq")
    assert any(warning.startswith(f"Stock {name} has no such scheduler") for warning in plan.warnings)
    assert "priority" not in plan.best.launch["colocated"]
    stock = small_plan(tp=1, layout="colocated", engine=engine, scheduler="priority")
    assert not any("launch command" in warning for warning in stock.warnings)


def test_a_hybrid_is_started_with_no_more_sequences_than_it_has_states():
    command = launch(model="qwen3.5-27b", gpu="h100", engine="vllm-0.26", gpu_memory_utilization=0.9)["colocated"]
    # 71.3 GiB, less 51 of weights, holds at most 424 blocks of 784 tokens at 64 KiB.
    assert 100 < int(value_of("--max-num-seqs", command)) <= 424


def test_a_cache_smaller_than_the_server_would_take_is_pinned():
    # 48 layers of 4 heads of 128 values, keys and values in two bytes; and vLLM's spare block.
    assert value_of("--kv-cache-memory-bytes", launch(kv_tokens=6400)["colocated"]) == str((6400 + 64) * 98_304)
    # 139.8 GiB, less 56.9 of weights, is 905,000 such tokens, of which working memory takes some.
    assert "--kv-cache" not in launch(kv_tokens=870_000)["colocated"]
    with pytest.raises(InputError, match="more than this server can hold"):
        launch(kv_tokens=1_000_000)


def test_a_pinned_cache_has_room_for_the_drafters_layer():
    command = launch(kv_tokens=6400, **DRAFTS)["colocated"]
    assert value_of("--kv-cache-memory-bytes", command) == str((6400 + 64) * 49 * 2048)


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_a_drafter_takes_memory(engine):
    def kv_tokens(**drafts):
        server = {"model": "qwen3-14b", "engine": engine, "max_num_seqs": 8, "gpu_memory_utilization": 0.6}
        return fleetfit.replay(rate=1, count=1, **server, **drafts).kv_tokens

    # A layer's KV is 4 KiB a token. Qwen3-14B has 40 layers, and Qwen3-8B has 36 and 16.38 GB of weights.
    cache_bytes = kv_tokens() * 40 * 4096
    assert kv_tokens(draft_model="Qwen/Qwen3-8B", **DRAFTS) == pytest.approx(
        (cache_bytes - 16.38e9) / 76 / 4096, abs=99
    )
    # An EAGLE head has more weights than one of the model's layers, of 0.66 GB.
    assert 0.8 * kv_tokens() < kv_tokens(**DRAFTS) < (cache_bytes - 0.66e9) / 41 / 4096


def test_a_catalogue_drafter_is_named_by_its_checkpoint_and_shares_the_vocabulary():
    command = launch(draft_model="qwen3-8b", **DRAFTS)["colocated"]
    assert json.loads(value_of("--speculative-config", command))["model"] == "Qwen/Qwen3-8B"
    with pytest.raises(InputError, match="vocabularies differ"):
        launch(draft_model="llama-3.2-1b", **DRAFTS)


def checkpoint(tmp_path, file="config.json", **changes):
    shape = {"num_hidden_layers": 4, "hidden_size": 2048, "intermediate_size": 8192, "num_attention_heads": 16}
    fields = {"model_type": "llama", "vocab_size": 32_000, "max_position_embeddings": 8192} | shape | changes
    (tmp_path / file).write_text(json.dumps(fields))
    return str(tmp_path / file)


@pytest.mark.parametrize(("engine", "tokens"), [("vllm-0.29", 16_384), ("vllm-0.30", 8192), ("sglang", 8192)])
def test_only_older_releases_let_yarn_stretch_the_stated_length(tmp_path, engine, tokens):
    model = checkpoint(tmp_path, rope_scaling={"type": "yarn", "factor": 2, "original_max_position_embeddings": 8192})
    flag = "--context-length" if engine == "sglang" else "--max-model-len"
    assert value_of(flag, launch(model=model, engine=engine)["colocated"]) == str(tokens)
    with pytest.raises(InputError, match="max_position_embeddings"):
        launch(model=model, engine=engine, max_model_len=tokens + 1)


def test_longrope_is_told_its_whole_length(tmp_path):
    model = checkpoint(tmp_path, rope_scaling={"type": "longrope"}, original_max_position_embeddings=2048)
    assert value_of("--max-model-len", launch(model=model)["colocated"]) == "8192"


def test_a_config_of_another_name_is_not_its_folders_model(tmp_path):
    assert launch(model=checkpoint(tmp_path, "wide.json"))["colocated"].split()[2] == "YOUR-CHECKPOINT-OF-wide"


def test_gemma_is_refused_in_float16(tmp_path):
    with pytest.raises(InputError, match="float16"):
        launch(model=checkpoint(tmp_path, model_type="gemma2", sliding_window=4096), dtype="half")


@pytest.mark.parametrize(
    ("settings", "needed", "is_needless_from"),
    [
        ({"engine": "vllm-0.10", "max_num_batched_tokens": 384}, "--max-num-seqs 384", "0.10.2"),
        ({"engine": "vllm-0.13", "model": "nvidia/Llama-3.1-70B-Instruct-FP8"}, "--kv-cache-dtype fp8", "0.17"),
        ({"engine": "vllm-0.9", "gpu": "mi300x"}, "VLLM_USE_V1=1", "0.9.2"),
    ],
)
def test_older_releases_are_told_what_later_ones_work_out(settings, needed, is_needless_from):
    assert needed in launch(**settings)["colocated"]
    assert needed not in launch(**settings | {"engine": f"vllm-{is_needless_from}"})["colocated"]


@pytest.mark.parametrize(
    ("settings", "first"),
    [
        ({"engine": "vllm-0.17", "block_size": 48}, "0.18"),
        ({"engine": "vllm-0.11", "block_size": 256}, "0.11.1"),
        ({"engine": "vllm-0.10.2", "model": "qwen3-8b", "gpu": "l40s", "kv_cache_dtype": "fp8"}, "0.11"),
        ({"engine": "vllm-0.11", "gpu": "a100", "kv_cache_dtype": "fp8"}, "0.11.1"),
    ],
)
def test_what_a_later_release_first_takes_is_refused_before_it(settings, first):
    with pytest.raises(InputError, match=r"takes only|no kernel"):
        launch(**settings)
    assert launch(**settings | {"engine": f"vllm-{first}"})


def test_a_grown_block_is_left_to_a_release_that_would_refuse_it():
    hybrid = {"model": "qwen3.5-27b", "block_size": 32}
    assert "--block-size" not in launch(engine="vllm-0.17", **hybrid)["colocated"]
    # 0.20 is the first to round up to the given size, and not to 16.
    sizes = [value_of("--block-size", launch(engine=f"vllm-0.{minor}", **hybrid)["colocated"]) for minor in (19, 20)]
    assert sizes == ["784", "800"]


@pytest.mark.parametrize("settings", [{"engine": "vllm-0.16"}, {"engine": "vllm-0.15"} | DRAFTS])
def test_cached_state_at_first_ruled_out_other_features(tmp_path, settings):
    linear = {f"linear_{name}": 16 for name in ("num_key_heads", "num_value_heads", "key_head_dim", "value_head_dim")}
    experts = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 512}
    model = checkpoint(tmp_path, model_type="qwen3_next", linear_conv_kernel_dim=4, **linear, **experts)
    with pytest.raises(InputError, match="cached recurrent state"):
        launch(model=model, enable_prefix_caching=True, **settings)
    assert launch(model=model, enable_prefix_caching=True, **settings | {"engine": "vllm-0.17"})


def test_transfer_and_offload_share_a_multiconnector():
    commands = launch(kv_offloading_size="30GiB", **SPLIT)
    for pool, role in (("prefill", "kv_producer"), ("decode", "kv_consumer")):
        config = json.loads(value_of("--kv-transfer-config", commands[pool]))
        nixl, offload = config["kv_connector_extra_config"]["connectors"]
        assert (config["kv_connector"], nixl) == ("MultiConnector", {"kv_connector": "NixlConnector", "kv_role": role})
        assert offload["kv_connector_extra_config"] == {"cpu_bytes_to_use": 30 * 2**30}
        assert "--kv-offloading-size" not in commands[pool]


def test_both_sides_load_the_drafter():
    drafts = {f"decode_server.{name}": value for name, value in DRAFTS.items()}
    commands = launch(model="qwen3.5-27b", **drafts)
    for pool in ("prefill", "decode"):
        config = json.loads(value_of("--speculative-config", commands[pool]))
        assert config == {"method": "mtp", "num_speculative_tokens": 4}


def test_a_missing_drafter_is_asked_for():
    assert "--draft-model" in preparations(launch(**DRAFTS).values())
    named = launch(draft_model="acme/EAGLE3-x", **DRAFTS)
    config = json.loads(value_of("--speculative-config", named["colocated"]))
    assert (config["method"], config["model"], preparations(named.values())) == ("eagle3", "acme/EAGLE3-x", "")


def test_a_replica_spans_nodes_as_its_release_can():
    big = {"model": "llama-3.1-405b", "tp": 32}
    commands = launch(engine="vllm-0.11.1", **big)
    assert [value_of("--node-rank", command) for command in commands.values()] == ["0", "1", "2", "3"]
    assert {value_of("--nnodes", command) for command in commands.values()} == {"4"}
    assert [command.endswith("--headless") for command in commands.values()] == [False, True, True, True]
    *ray, serve = launch(engine="vllm-0.11", **big).values()
    assert [command.split()[2] for command in ray] == ["--head", "--address", "--address", "--address"]
    assert (value_of("--distributed-executor-backend", serve), "--nnodes" in serve) == ("ray", False)
    assert list(by_title(launch(engine="sglang", **big), "h200"))[:2] == [
        "each h200 replica",
        "node 1 of each h200 replica",
    ]


def test_remote_code_is_trusted_only_where_the_family_needs_it(tmp_path):
    assert "--trust-remote-code" in launch(model="kimi-k2.5", tp=8)["colocated"]
    shape = {"num_hidden_layers": 2, "hidden_size": 512, "num_attention_heads": 4, "intermediate_size": 512}
    config = shape | {"vocab_size": 999, "max_position_embeddings": 4096, "auto_map": {"AutoConfig": "own.Config"}}
    experts = {"num_local_experts": 4, "num_experts_per_tok": 2}
    for family, is_trusted in (({"model_type": "llama"}, False), ({"model_type": "minimax_m2"} | experts, True)):
        (tmp_path / "config.json").write_text(json.dumps(config | family))
        assert ("--trust-remote-code" in launch(model=str(tmp_path))["colocated"]) == is_trusted


@pytest.mark.skipif(not shutil.which("bash"), reason="the commands are for Bash")
def test_bash_expands_our_variables_and_none_of_the_users_text():
    def printed(command, **variables):
        script = f'vllm() {{ echo "$VLLM_NIXL_SIDE_CHANNEL_HOST"; printf "%s\\n" "$@"; }}\n{command}'
        script = 'vllm-router() { printf "%s\\n" "$@"; }\n' + script
        return subprocess.run([shutil.which("bash"), "-c", script], env=variables, capture_output=True, text=True)

    name = "it's $(echo x) ${NODE_IP?} {1..2}"
    commands = launch(prefill=3, decode=1, draft_model=name, **DRAFTS)
    host, *words = printed(commands["decode"], NODE_IP="192.0.2.7").stdout.splitlines()
    assert (host, json.loads(words[words.index("--speculative-config") + 1])["model"]) == ("192.0.2.7", name)
    assert "NODE_IP" in printed(commands["decode"]).stderr
    urls = [word for word in printed(commands["proxy"], NODE_IP="192.0.2.7").stdout.split() if "http" in word]
    prefill_port, decode_port = (value_of("--port", commands[pool]) for pool in ("prefill", "decode"))
    prefill_urls = [f"--prefill=http://prefill-{number}:{prefill_port}" for number in (1, 2, 3)]
    assert urls == [*prefill_urls, f"--decode=http://decode-1:{decode_port}"]


def test_the_terminal_and_the_page_show_every_command(cli, tmp_path):
    question = "plan --model qwen3-8b --gpu h100 --tp 1 --prefill 2 --decode 1 --rate 1 --count 3 --one-off --jobs 1"
    question += " --slo ttft.p99<=9s --max-num-batched-tokens 2048 --router kv-aware"
    done = cli(question, "--html", [str(tmp_path / "plan.html")])
    page = (tmp_path / "plan.html").read_text("utf-8")
    for text in ("pip install nixl vllm-router", "prefill-{1..2}:8100", "kv_producer", "kv_consumer", "no kv-aware"):
        assert text in done.out
        assert text in page


WIDE = {"model": "deepseek-v3", "dp": 16, "enable_expert_parallel": True}


@pytest.mark.parametrize(("gpu", "start_ranks"), [("h200", ["8"]), ("gb200", ["4", "8", "12"])])
def test_each_node_starts_its_own_ranks_behind_the_first_ones_server(gpu, start_ranks):
    head, *others = commands = launch(**WIDE, gpu=gpu, kv_offloading_size="320GiB").values()
    assert [value_of("--data-parallel-start-rank", command) for command in others] == start_ranks
    assert all(command.endswith("--headless") for command in others)
    # With a start rank, the first node would balance requests over its own ranks alone.
    assert "--data-parallel-start-rank" not in head
    flags = ("--data-parallel-size", "--data-parallel-size-local", "--kv-offloading-size")
    assert {tuple(value_of(flag, command) for flag in flags) for command in commands} == {("16", start_ranks[0], "20")}


@pytest.mark.parametrize(
    ("settings", "nodes"),
    [({"tp": 16, "dp": 2}, 4), ({"tp": 8, "pp": 2}, 2), ({"engine": "sglang", "tp": 8, "pp": 3}, 3)],
)
def test_a_node_holds_an_equal_part_of_a_rank_or_whole_stages(settings, nodes):
    commands = launch(model="deepseek-v3", **settings).values()
    assert [value_of("--nnodes", command) for command in commands] == [str(nodes)] * nodes


@pytest.mark.parametrize(
    ("settings", "text"),
    [
        ({}, "--all2all-backend deepep_v2"),
        ({"gpu": "gb200"}, "--all2all-backend flashinfer_nvlink_one_sided"),
        ({"gpu": "b200"}, "--all2all-backend deepep_v2"),
        ({"engine": "vllm-0.11"}, "VLLM_ALL2ALL_BACKEND=deepep_low_latency"),
        ({"engine": "sglang"}, "--moe-a2a-backend deepep"),
        ({"engine": "sglang", "gpu": "gb200", "quantization": "fp4"}, "--moe-a2a-backend flashinfer_nvlink_one_sided"),
    ],
)
def test_whole_experts_get_the_all_to_all_that_was_priced(settings, text):
    assert text in launch(**WIDE | settings)["colocated"]
    assert text not in launch(**WIDE | settings | {"enable_expert_parallel": False})["colocated"]


def test_a_plan_says_where_no_all_to_all_is_known():
    ranks = {"model": "qwen3-30b-a3b", "tp": 1, "dp": 2, "pp": 1, "enable_expert_parallel": True, "replicas": 1}
    for gpu, is_said in (("rtx-pro-6000", True), ("h200", False)):
        assert ("No all-to-all" in " ".join(small_plan(**ranks, gpu=gpu).warnings)) == is_said


def test_a_plan_for_trtllm_says_what_it_needs_of_clients():
    assert "max_tokens" in " ".join(small_plan(engine="trtllm", tp=1, layout="colocated").warnings)


def test_sglang_is_told_the_totals_of_all_ranks():
    command = launch(**WIDE | {"dp": 8}, tp=2, engine="sglang", max_num_seqs=30, max_num_batched_tokens=512)[
        "colocated"
    ]
    flags = ("--tp-size", "--attn-dp-size", "--ep-size", "--max-running-requests", "--chunked-prefill-size")
    assert [value_of(flag, command) for flag in flags] == ["16", "8", "16", "240", "4096"]


@pytest.mark.parametrize(
    ("settings", "remedy"),
    [
        ({"decode_pp": 2}, "--decode-pp 1"),
        ({"prefill_pp": 2, "engine": "vllm-0.26"}, "vllm-0.36 or later"),
        ({"prefill_pp": 4, "decode_pp": 2, "engine": "sglang"}, "--decode-pp 1"),
        ({"pp": 2, "engine": "sglang", "async_scheduling": True}, "Leave out --async-scheduling"),
        ({"pp": 2, "engine": "vllm-0.14", "async_scheduling": True}, "Leave out --async-scheduling"),
        ({"tp": 2, "dp": 2, "engine": "trtllm"}, "--tp 1 --dp 4"),
        ({"engine": "trtllm", "gpu": "mi300x"}, "Use --gpu"),
        ({"engine": "trtllm", "scheduler": "priority"}, "--engine vllm"),
        (DRAFTS | {"engine": "trtllm", "pp": 2}, "Leave out --draft-tokens"),
    ],
)
def test_layouts_that_a_server_lacks_are_refused(settings, remedy):
    with pytest.raises(InputError, match=remedy):
        launch(**settings)


@pytest.mark.skipif(not shutil.which("bash"), reason="the commands are for Bash")
def test_trtllm_writes_its_options_and_is_started_with_them(tmp_path):
    def run(command):
        script = "".join(f'{name}() {{ printf "%s\\n" {name} "$@"; }}\n' for name in ("trtllm-serve", "srun"))
        words = [shutil.which("bash"), "-c", script + command]
        printed = subprocess.check_output(words, env={"NODE_IP": "192.0.2.7"}, cwd=tmp_path, text=True).splitlines()
        return " ".join(printed), json.loads((tmp_path / printed[-1]).read_text())

    pools = {"prefill": 2, "prefill_dp": 4, "decode": 1, "decode_router": "round-robin", "kv_cache_dtype": "fp8"}
    commands = launch(**WIDE | pools, engine="trtllm", gpu="gb300", draft_tokens=3, max_num_seqs=64)
    assert list(commands) == ["prefill", "decode", "proxy"]
    line, options = run(commands["decode"])
    assert line.startswith(
        "srun --nodes 4 --ntasks-per-node 4 --mpi pmix trtllm-llmapi-launch trtllm-serve deepseek-ai/"
    )
    assert [value_of(flag, line) for flag in ("--tp_size", "--ep_size", "--max_batch_size")] == ["16", "16", "64"]
    assert options == {
        "enable_attention_dp": True,
        "enable_chunked_prefill": True,
        "disable_overlap_scheduler": False,
        "kv_cache_config": {"dtype": "fp8"},
        "speculative_config": {"decoding_type": "MTP", "num_nextn_predict_layers": 3},
        "cuda_graph_config": {"max_batch_size": 64, "enable_padding": True},
        "cache_transceiver_config": {"backend": "NIXL"},
    }
    line, options = run(commands["prefill"])
    assert (line.split()[0], options["disable_overlap_scheduler"]) == ("trtllm-serve", True)
    _, proxy = run(commands["proxy"])
    assert (proxy["hostname"], proxy["generation_servers"]["router"]) == ("192.0.2.7", {"type": "round_robin"})
    assert proxy["context_servers"]["urls"] == [f"prefill-{number}:{value_of('--port', line)}" for number in (1, 2)]

    for dp, given, steps in ((2, None, 60), (2, 20, 20), (2, 0, None), (1, 20, None)):
        commands = launch(model="qwen3-30b-a3b", engine="trtllm", tp=1, dp=dp, attention_dp_timeout_iters=given)
        expected = steps and {"enable_balance": True, "timeout_iters": steps, "batching_wait_iters": 0}
        assert run(commands["colocated"])[1].get("attention_dp_config") == expected

    name = "it's $(echo x) %s \\n eagle3"
    line, options = run(launch(engine="trtllm", quantization="fp8", draft_model=name, **DRAFTS)["colocated"])
    assert (line.split()[1], options["speculative_config"]["speculative_model"]) == (
        "YOUR-FP8-COPY-OF-qwen3-30b-a3b",
        name,
    )


def test_a_replica_is_not_printed_on_more_nodes_than_were_simulated():
    with pytest.raises(InputError, match="dp 11, ep does not divide evenly among 2 nodes"):
        launch(**WIDE | {"dp": 11})
    assert list(launch(**WIDE | {"dp": 12})) == ["colocated", "colocated_node_1"]


def test_only_the_user_chooses_a_router_that_picks_ranks_and_is_told_what_it_takes():
    question = SMALL_PLAN | {"model": "qwen3-30b-a3b", "tp": 1, "dp": 2, "pp": 1, "replicas": 1, "turns": 4}
    question |= {"think_time": "1s", "output_tokens": 5, "max_num_batched_tokens": 2048}
    plan = fleetfit.plan(**question)
    assert {candidate.router for candidate in plan.candidates} <= {"least-loaded", "round-robin"}
    assert not any("single ranks" in warning for warning in plan.warnings)
    asked = fleetfit.plan(**question, router="session-affinity")
    assert asked.best.router == "session-affinity"
    assert any("X-data-parallel-rank" in warning for warning in asked.warnings)
