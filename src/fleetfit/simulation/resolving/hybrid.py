"""Tells the engine of a model's sliding windows or recurrent state, as its release of vLLM treats them."""

from fleetfit.engine import HybridSpec, PoolSpec
from fleetfit.hardware import Deployment

_AMPLE_SHARE = 0.02


def hybrid_spec(deployment: Deployment) -> HybridSpec | None:
    model, engine = deployment.model, deployment.engine
    window, linear = model.fixed_window, model.linear_attention
    local_layers = linear.layers if linear else window.layers
    full_layers = model.attention_layers - (0 if linear else window.layers)
    # With far fewer of these layers, vLLM's blocks are smaller than those that the engine counts.
    if engine.is_sglang or 1.5 * local_layers <= full_layers:
        return None
    # Layers share blocks in groups as large as the fewer kind, or as the other where there are nearly as many.
    return HybridSpec(
        groups=1 if local_layers < 1.5 * full_layers else -(-local_layers // full_layers),
        window_tokens=0 if linear else window.tokens,
        frees_windows_after_step=engine.frees_windows_after_step,
        strands_states=engine.strands_states,
        caches_every_local_block=engine.caches_every_local_block,
        caches_shared_prefixes=engine.caches_shared_prefixes,
        caches_state_within_chunk=engine.caches_state_within_chunk,
        caches_decode_state=engine.caches_decode_state,
    )


def has_ample_room_for_windows(pool: PoolSpec) -> bool:
    """Whether the window blocks of two steps in flight are a negligible part of the cache."""
    if pool.hybrid is None or not pool.hybrid.window_tokens:
        return False
    return 2 * pool.token_budget * pool.hybrid.groups < _AMPLE_SHARE * pool.blocks * pool.block_size
