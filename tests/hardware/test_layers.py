"""A kind of layer is one class: memory, step cost and the rules for cutting a model all follow from it."""

from dataclasses import replace

import pytest
from msgspec import structs

from fleetfit.errors import InputError
from fleetfit.hardware import CostConstants, load_model, memory_layout, step_cost
from fleetfit.hardware.layers import LayerGroup, ShardedWidth
from fleetfit.scenario.settings import Server
from hardware.helpers import deploy

LLAMA = load_model("llama-3.1-8b")
ATTENTION, MLP = LLAMA.groups


class Mixer(LayerGroup, frozen=True, kw_only=True):
    """A made-up recurrent layer, with one matrix and 1 MiB of state."""

    width: int
    is_recurrent = True

    def matrices(self, shard):
        return {"mixer": shard.hidden_size * self.width // shard.tp}

    def sharded_widths(self, tp):
        yield ShardedWidth("mixer", "mixer's width", self.width)

    def state_bytes(self, shard, draft_tokens=0):
        return (1 << 20) // shard.tp


# Of Llama's 32 attention layers, 24 become mixers.
HYBRID = replace(LLAMA, groups=(structs.replace(ATTENTION, layers=8), Mixer(layers=24, width=1_002), MLP))


def test_a_new_kind_counts_its_own_weights():
    attention = 4_096 * (2 * 32 + 2 * 8) * 128
    assert HYBRID.parameters - LLAMA.parameters == 24 * (4_096 * 1_002 - attention)


def test_a_new_kind_with_state_gets_the_blocks_of_a_hybrid_model():
    layout = memory_layout(deploy(HYBRID), Server())
    # A layer's KV is 4,096 bytes per token, so 256 tokens are as large as a state.
    assert (layout.block_size, layout.sequence_blocks, HYBRID.kv_bytes_per_token()) == (256, 3, 8 * 4_096)


def test_a_decode_reads_and_writes_the_state_of_a_new_kind():
    plain, hybrid = (step_cost(deploy(model), CostConstants(kv_read_efficiency=1)) for model in (LLAMA, HYBRID))
    assert hybrid.decode_token_ps - plain.decode_token_ps == pytest.approx(2 * 24 * 2**20 / 3.35, abs=1)
    assert hybrid.context_token_ps == round(8 * 4_096 / 3.35)


def test_a_new_kind_limits_tensor_parallelism():
    with pytest.raises(InputError, match=r"mixer's width of 1,002 does not divide by 4\. Use --tp 1, 2 on"):
        deploy(HYBRID, 4)


def test_groups_of_attention_may_differ_in_shape():
    wide = structs.replace(ATTENTION, layers=8, kv_heads=2, head_size=1_024)
    model = replace(LLAMA, groups=(structs.replace(ATTENTION, layers=24), wide, MLP))
    token_bytes = 2 * 2 * (24 * 8 * 128 + 8 * 2 * 1_024)
    assert model.kv_bytes_per_token() == token_bytes
    assert step_cost(deploy(model), CostConstants(kv_read_efficiency=1)).context_token_ps == round(token_bytes / 3.35)
