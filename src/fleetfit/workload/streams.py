"""Independent random streams from one seed, so that changing one source leaves the others as they were."""

from enum import IntEnum

import numpy as np


class Stream(IntEnum):
    # Renumbering these changes every seeded result.
    ARRIVALS = 0
    CLASSES = 1
    PROMPTS = 2
    OUTPUTS = 3
    THINNING = 4
    DISPLACEMENT = 5
    TURNS = 6
    THINK_TIMES = 7
    SYSTEM_PROMPTS = 8
    ROUTING = 9
    SHARED_ORDER = 10
    SHARED_LENGTHS = 11


def random_stream(seed: int, stream: Stream, copy: int = 0) -> "np.random.Generator":
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(int(stream), copy)))
