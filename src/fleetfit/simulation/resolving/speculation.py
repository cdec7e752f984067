"""Resolves a pool's speculative decoding."""

from dataclasses import replace

from msgspec import structs

from fleetfit.engine import UNLIMITED, DraftSpec, PoolSpec
from fleetfit.engine.steps.cost import StepTimer
from fleetfit.errors import DoesNotFitError, InputError
from fleetfit.scenario.settings import Server

DEFAULT_DRAFT_COST = 0.05


def tokens_a_step(drafts: int, acceptance: float) -> float:
    return sum(acceptance**accepted for accepted in range(drafts + 1))


def with_drafts(server: Server, spec: PoolSpec) -> tuple[Server, PoolSpec]:
    """Slots and length are lowered until every sequence has room for its drafts."""
    drafts = server.draft_tokens
    if not drafts:
        return server, spec
    if server.draft_acceptance is None:
        raise InputError(
            "--draft-tokens needs the chance that a draft is accepted. Add --draft-acceptance, such as 0.7."
        )
    cost = DEFAULT_DRAFT_COST if server.draft_cost is None else server.draft_cost
    draft = DraftSpec(
        tokens=drafts,
        yield_millionths=round(1e6 * tokens_a_step(drafts, server.draft_acceptance)),
        step_ps=round(drafts * cost * int(StepTimer(spec).token_terms_ps(0, 1))),
    )
    server, spec = structs.replace(server, draft_cost=cost), replace(spec, draft=draft)
    if spec.token_budget < UNLIMITED:
        slots = min(spec.max_num_seqs, spec.token_budget // (1 + drafts))
        server, spec = structs.replace(server, max_num_seqs=slots), replace(spec, max_num_seqs=slots)
    if spec.blocks < UNLIMITED:
        length = min(spec.max_model_len, (spec.blocks - spec.sequence_blocks) * spec.block_size - drafts)
        server, spec = structs.replace(server, max_model_len=length), replace(spec, max_model_len=length)
    if spec.max_num_seqs < 1 or spec.max_model_len < 2:
        raise DoesNotFitError(f"--draft-tokens {drafts} do not fit in the token budget or the KV cache. Lower it.")
    return server, spec
