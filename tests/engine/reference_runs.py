"""The random cases that the engine is held to, and what the reference simulator makes of them.

That needs no engine, so `.ci/run` runs this module while the engine compiles. It saves every outcome in the file that
FLEETFIT_REFERENCE_RUNS names. Without that variable, each is simulated when a test asks for it.
"""

import os
import pickle
from collections import Counter
from dataclasses import replace
from functools import cache
from itertools import cycle, islice
from operator import itemgetter
from pathlib import Path
from typing import NamedTuple

from random_fleets import random_case
from reference import simulate
from reference.columns import as_columns

from fleetfit.engine.spec import UNLIMITED

SEEDS = range(*map(int, os.environ.get("FLEETFIT_SEEDS", "0:1200").split(":")))
SAVED = os.environ.get("FLEETFIT_REFERENCE_RUNS")


@cache
def as_drawn(seed):
    return random_case(seed)


def behind_long_queues(seed):
    spec, rows = as_drawn(seed)
    # Some keep their prefixes, and so stay objects among the rows.
    return spec, sorted([*rows, *(row._replace(prefix=()) for row in islice(cycle(rows), 80))], key=itemgetter(0))


def in_small_chunks(seed):
    """The case with plain vLLM replicas, whose token budget is a small part of a prompt."""
    spec, rows = as_drawn(seed)
    budget = 2 + seed % 5
    plain = {"scheduler": "fcfs", "quanta": (UNLIMITED,), "skip_join": False, "boost_ns": None, "draft": None}
    plain |= {"swap": None, "swap_delay_ns": None, "prefill_first": False, "reserved_output_tokens": 0}
    plain |= {"chunked_prefill": True, "token_budget": budget, "max_num_seqs": budget}
    pools = (replace(pool, cost=replace(pool.cost, window_tokens=0), **plain) for pool in spec.pools)
    return replace(spec, pools=tuple(pools)), rows


def _is_served_in_order(spec, rows):
    return not rows[0].call and all(pool.scheduler == "fcfs" for pool in spec.pools)


SEEDS_OF = {
    as_drawn: SEEDS,
    behind_long_queues: [seed for seed in range(300) if _is_served_in_order(*as_drawn(seed))],
    # The other seeds have ranks, stages or a hybrid model.
    in_small_chunks: [seed for seed in SEEDS[: len(SEEDS) // 4] if seed % 3 and seed % 4 != 3],
}


class Outcome(NamedTuple):
    columns: dict
    tally: Counter


@cache
def outcome(case, seed):
    return Outcome(*(_saved()[case.__name__, seed] if SAVED else _simulate(case, seed)))


def _simulate(case, seed):
    result = simulate(*case(seed))
    return as_columns(result), result.tally


@cache
def _saved():
    return pickle.loads(Path(SAVED).read_bytes())


if __name__ == "__main__":
    outcomes = {(case.__name__, seed): _simulate(case, seed) for case, seeds in SEEDS_OF.items() for seed in seeds}
    Path(SAVED).write_bytes(pickle.dumps(outcomes))
