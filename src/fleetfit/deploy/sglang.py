"""`sglang serve`."""

from fleetfit.deploy.server import HEAD_IP, NODE_IP, PORTS, Command, Replica, Translation, Unquoted
from fleetfit.errors import DoesNotFitError, InputError
from fleetfit.scenario.parsing import parse_swap_space

_RENDEZVOUS_PORT = 20000
_ALGORITHMS = {"mtp": "EAGLE", "eagle": "EAGLE", "eagle3": "EAGLE3", "draft_model": "STANDALONE"}


def commands(replica: Replica) -> dict[str, str]:
    name = replica.pool.name
    return {f"{name}_node_{rank}" if rank else name: str(_serve(replica, rank)) for rank in range(replica.nodes)}


def check(replica: Replica) -> None:
    spec, drafter = replica.pool.spec, replica.drafter
    if drafter and drafter.method == "draft_model" and not spec.prefill_first:
        raise InputError("SGLang always prefills first beside a whole draft model. Leave out --no-prefill-first.")
    if spec.chunked_prefill and replica.pool.name != "decode" and spec.token_budget % spec.block_size:
        raise DoesNotFitError(
            f"SGLang takes a token budget of whole blocks, here of {spec.block_size} tokens. "
            f"Use --max-num-batched-tokens {spec.token_budget + -spec.token_budget % spec.block_size}."
        )


def _serve(replica: Replica, rank: int) -> Command:
    command = Command("sglang", "serve", "--model-path", replica.model.serve_id)
    replica.add_settings(command, _TRANSLATIONS)
    if replica.model.vision_parameters and not (replica.model.has_recurrent_state or replica.model.experts):
        # It has other defaults for Qwen3-VL on Hopper, tuned for requests with images.
        command.add("--prefill-decode-interval", 0).add("--radix-eviction-policy", "lru")
    if replica.model.has_recurrent_state and replica.pool.spec.prefix_caching and replica.pool.spec.block_size > 1:
        # It would come to this by itself, but on Blackwell only after falling back to pages of one token.
        command.add("--mamba-radix-cache-strategy", "extra_buffer")
    if replica.is_disaggregated:
        command.add("--disaggregation-mode", replica.pool.name)
        command.add("--host", NODE_IP).add("--port", PORTS[replica.pool.name])
    if replica.nodes > 1:
        command.add("--nnodes", replica.nodes).add("--node-rank", rank)
        command.add("--dist-init-addr", Unquoted(f"{HEAD_IP.text}:{_RENDEZVOUS_PORT}"))
    return command


def _add_priorities(_replica: Replica, command: Command, flag: str, _order: str) -> None:
    """As simulated: the lowest number goes first, no arrival evicts another, and the least urgent is retracted."""
    command.add(flag).add("--schedule-low-priority-values-first").add("--disable-priority-preemption")
    command.add("--retraction-policy", "priority")


def _add_budget(replica: Replica, command: Command, flag: str, tokens: int) -> None:
    if replica.pool.spec.chunked_prefill:
        command.add(flag, tokens)


def _add_chunking(replica: Replica, command: Command, flag: str, is_on: bool) -> None:
    if not is_on:
        command.add(flag, -1).add("--max-prefill-tokens", replica.pool.spec.token_budget)


def _add_prefix_cache(replica: Replica, command: Command, flag: str, is_on: bool) -> None:
    if not is_on:
        command.add(flag)
    elif replica.pool.name == "decode":
        command.add("--disaggregation-decode-enable-radix-cache")


def _add_host_cache(replica: Replica, command: Command, flag: str, size: str) -> None:
    """SGLang takes whole gigabytes for each GPU."""
    command.add("--enable-hierarchical-cache").add(flag, -(-parse_swap_space(size) // (replica.pool.tp * 10**9)))


def _add_drafter(replica: Replica, command: Command, flag: str, _: int | None) -> None:
    """One chain of drafts. SGLang counts the token before them too."""
    if drafter := replica.drafter:
        command.add("--speculative-algorithm", _ALGORITHMS[drafter.method])
        if drafter.model:
            command.add("--speculative-draft-model-path", drafter.model)
        command.add(flag, drafter.tokens).add("--speculative-eagle-topk", 1)
        command.add("--speculative-num-draft-tokens", drafter.tokens + 1)


_TRANSLATIONS: dict[str, Translation] = {
    "kv_cache_dtype": lambda _replica, command, flag, kind: command.add(flag, kind.replace("fp8", "fp8_e4m3")),
    "enable_expert_parallel": lambda replica, command, flag, _is_on: command.add(flag, replica.pool.tp),
    "scheduler": _add_priorities,
    "max_num_batched_tokens": _add_budget,
    "enable_chunked_prefill": _add_chunking,
    "enable_prefix_caching": _add_prefix_cache,
    "kv_offloading_size": _add_host_cache,
    "draft_tokens": _add_drafter,
}
