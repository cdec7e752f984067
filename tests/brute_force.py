"""The cheapest passing fleet, by replaying every candidate in full."""

import json
import random
from itertools import product

from fleetfit.deploy import check_launchable
from fleetfit.errors import DoesNotFitError
from fleetfit.scenario.keys import changed
from fleetfit.simulation.resolve import resolve_fleet
from fleetfit.simulation.simulator import Simulator

BUDGETS = (512, 1024, 2048, 4096, 8192, 16384)


def candidates(max_gpus, gpu_names=(), sizes=(1, 2, 4, 8)):
    """Settings for every fleet of up to this many GPUs. Without GPU names, for an ideal server."""
    counts = range(1, max_gpus + 1)
    if not gpu_names:
        yield from ({"fleet.replicas": n} for n in counts)
        yield from ({"fleet.prefill": p, "fleet.decode": d} for p, d in product(counts, counts) if p + d <= max_gpus)
    for gpu, budget in product(gpu_names, BUDGETS):
        for tp, n in product(sizes, counts):
            if tp * n <= max_gpus:
                yield {
                    "hardware.gpu": gpu,
                    "hardware.tp": tp,
                    "fleet.replicas": n,
                    "server.max_num_batched_tokens": budget,
                }
        for prefill_tp, decode_tp, p, d in product(sizes, sizes, counts, counts):
            if prefill_tp * p + decode_tp * d <= max_gpus:
                yield {
                    "hardware.gpu": gpu,
                    "fleet.prefill_tp": prefill_tp,
                    "fleet.decode_tp": decode_tp,
                    "fleet.prefill": p,
                    "fleet.decode": d,
                    "prefill_server.max_num_batched_tokens": budget,
                }


def least_cost_shown(plan):
    """A cheaper fleet of a little-measured kind is shown as worth measuring."""
    return min(
        (each.cost_per_hour for each in plan.candidates if each.role in ("best", "worth-measuring")), default=None
    )


def ideal_problem(rng):
    base_ms, token_ms = rng.uniform(2, 8), rng.uniform(0.02, 0.1)
    return (), {
        "step_time": f"base={base_ms:.2f}ms,prefill_token={token_ms:.3f}ms,context_token=0.0001ms",
        "gpu_price": 1,
        "max_gpus": 14,
        "max_num_seqs": rng.choice([4, 16, 64]),
        "max_num_batched_tokens": rng.choice([512, 4096]),
        "kv_tokens": rng.choice([6_000, 50_000]),
        "kv_transfer": rng.choice(["0ms", "10ms"]),
        "rate": rng.uniform(10, 40),
    }


def gpu_problem(rng):
    gpus = rng.choice([("h100",), ("l40s", "h100")])
    return gpus, {"model": "llama-3.1-8b", "gpu": ",".join(gpus), "max_gpus": 5, "rate": rng.uniform(10, 50)}


def small_problem(seed):
    rng = random.Random(seed)
    gpus, settings = (gpu_problem if seed % 4 == 0 else ideal_problem)(rng)
    limits = [
        f"ttft.{rng.choice(['p90', 'p99', 'mean'])}<={rng.randint(300, 900)}ms",
        rng.choice([f"tpot.p99<={rng.randint(10, 30)}ms", f"itl.p99<={rng.randint(12, 60)}ms", "e2e.p95<=1.5s"]),
    ]
    return gpus, settings | {
        "seed": seed,
        "count": 400,
        "one_off": True,
        "arrival": rng.choice(["poisson", "gamma"]),
        "router": rng.choice(["least-loaded", "round-robin", "shared-queue"]),
        "prompt_tokens": "50..1000:0.85,2000..3000:0.15",
        "output_tokens": "5..100",
        "slo": rng.choice([limits, limits, limits, limits[:1], limits[1:]]),
    }


def problem_with_experts(seed, folder):
    """Settings for a made-up model with experts on a made-up GPU, whose files are written to this folder."""
    rng = random.Random(seed)
    config = {"architectures": ["Qwen3MoeForCausalLM"], "model_type": "qwen3_moe", "torch_dtype": "bfloat16"}
    config |= {"hidden_size": 2048, "intermediate_size": 4096, "num_hidden_layers": 16, "vocab_size": 32_000}
    config |= {"num_attention_heads": 16, "num_key_value_heads": rng.choice([1, 4]), "head_dim": 256}
    config |= {"num_experts": rng.choice([64, 128]), "num_experts_per_tok": 4, "moe_intermediate_size": 1024}
    (folder / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 8192}))
    (folder / "gpu.toml").write_text(
        f"price_per_hour = 1\nmemory_gib = 20\nmemory_gb_per_s = {rng.choice([600, 1500])}\n"
        f"bf16_tflops = {rng.choice([40, 120])}\nnvlink = true\nlink_gb_per_s = {rng.choice([25, 300])}\n"
    )
    limits = [
        f"ttft.{rng.choice(['p90', 'p99', 'mean'])}<={rng.randint(300, 1500)}ms",
        rng.choice([f"tpot.p99<={rng.randint(20, 60)}ms", f"itl.p99<={rng.randint(25, 80)}ms", "e2e.p95<=4s"]),
    ]
    load = rng.choice([{"rate": rng.uniform(15, 60)}] * 3 + [{"concurrency": rng.randint(16, 64), "warmup": "2s"}])
    return load | {
        "model": str(folder),
        "gpu": str(folder / "gpu.toml"),
        "max_gpus": 8,
        "seed": seed,
        "count": 400,
        "one_off": True,
        "prompt_tokens": "50..1000:0.85,2000..3000:0.15",
        "output_tokens": "5..150",
        "slo": limits,
        **rng.choice([{}, {"max_num_batched_tokens": 512}, {"max_num_batched_tokens": 4096}]),
    }


def candidates_with_experts(gpus, budgets):
    """Settings for every fleet of exactly this many GPUs, at most 8, in the layouts that docs/planning.md lists."""
    layouts = {
        (tp, dp, pp, ep): tp * dp * pp
        for tp, dp, pp, ep in product((1, 2, 4, 8), (1, 2, 4, 8), (1, 2, 4, 8), (False, True))
        if ((pp, ep) == (1, True) if dp > 1 else tp > 1 or not ep)
    }
    for (layout, size), budget in product(layouts.items(), budgets):
        if gpus % size == 0:
            keys = ("hardware.tp", "hardware.dp", "hardware.pp", "hardware.enable_expert_parallel", "fleet.replicas")
            yield dict(zip(keys, (*layout, gpus // size), strict=True)) | {"server.max_num_batched_tokens": budget}
    keys = [
        f"fleet.{pool}{part}"
        for pool in ("prefill", "decode")
        for part in ("_tp", "_dp", "_pp", "_expert_parallel", "")
    ]
    for prefill, decode, count, budget in product(layouts, layouts, range(1, gpus), budgets):
        left = gpus - count * layouts[prefill]
        if left > 0 and left % layouts[decode] == 0:
            pools = dict(zip(keys, (*prefill, count, *decode, left // layouts[decode]), strict=True))
            yield pools | {"prefill_server.max_num_batched_tokens": budget}


def fewest_gpus_with_experts(scenario):
    """None if no fleet passes."""
    simulator, given = Simulator.of(scenario), scenario.server.max_num_batched_tokens
    for gpus in range(1, scenario.fleet.max_gpus + 1):
        for settings in candidates_with_experts(gpus, [given] if given else BUDGETS):
            try:
                fleet = resolve_fleet(changed(scenario, settings), simulator.traffic)
                check_launchable(changed(scenario, settings), fleet)
            except DoesNotFitError:
                continue
            has_room = min(pool.safe_length_tokens for pool in fleet.pools) >= simulator.traffic.longest_request_tokens
            if has_room and simulator.run(fleet.spec).verdict == "pass":
                return gpus
    return None


def cheapest_cost(scenario, fleets):
    """For an hour; None if none passes. Fleets are replayed from the cheapest up."""
    simulator = Simulator.of(scenario)
    resolved = []
    for settings in fleets:
        try:
            resolved.append(resolve_fleet(changed(scenario, settings), simulator.traffic))
        except DoesNotFitError:
            continue
    resolved.sort(key=lambda fleet: fleet.cost_per_hour)
    return next((fleet.cost_per_hour for fleet in resolved if simulator.run(fleet.spec).verdict == "pass"), None)
