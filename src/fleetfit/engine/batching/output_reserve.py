"""The room that SGLang holds back for the output of running requests."""

from typing import Final, final

from mypy_extensions import i64

from fleetfit.engine.spec import PoolSpec

# In thousandths of the tokens that a request may still generate.
_FIRST_RATIO: Final = 700
_LAST_RATIO: Final = 98
_DECAY_STEPS: Final = 600


@final
class OutputReserve:
    def __init__(self, pool: PoolSpec) -> None:
        self.tokens: i64 = pool.reserved_output_tokens
        self._block_size: i64 = pool.block_size
        self.steps_since_eviction: i64 = 0

    def is_shrinking(self) -> bool:
        return self.tokens > 0 and self.steps_since_eviction < _DECAY_STEPS

    def blocks(self, running: i64) -> i64:
        decay = min(self.steps_since_eviction, i64(_DECAY_STEPS)) * (_FIRST_RATIO - _LAST_RATIO) // _DECAY_STEPS
        return running * self.tokens * (_FIRST_RATIO - decay) // 1000 // self._block_size
