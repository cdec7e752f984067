"""The pools."""

from typing import Annotated, Literal

from msgspec import Struct

from fleetfit.limits import MAX_REQUESTS
from fleetfit.scenario.languages.policy_names import ROUTERS, one_of_or_own
from fleetfit.scenario.languages.timings import parse_link
from fleetfit.scenario.languages.weights import parse_score_weights
from fleetfit.scenario.settings.about import (
    REPLICAS,
    TENSOR_PARALLEL,
    about,
    between,
    positive_duration,
)


class Fleet(Struct, frozen=True, kw_only=True):
    """How many replicas there are, and how requests reach them."""

    replicas: Annotated[int | None, about("N", "Replicas that both prefill and decode.", check=REPLICAS)] = None
    prefill: Annotated[int | None, about("P", "Replicas in the prefill pool.", check=REPLICAS)] = None
    decode: Annotated[int | None, about("D", "Replicas in the decode pool.", check=REPLICAS)] = None
    prefill_tp: Annotated[int | None, about("N", "--tp of the prefill pool.", check=TENSOR_PARALLEL)] = None
    decode_tp: Annotated[int | None, about("N", "--tp of the decode pool.", check=TENSOR_PARALLEL)] = None
    prefill_gpu: Annotated[str | None, about("GPU", "--gpu of the prefill pool.")] = None
    decode_gpu: Annotated[str | None, about("GPU", "--gpu of the decode pool.")] = None
    layout: Annotated[Literal["colocated", "split"] | None, about("", "Keep to one layout.")] = None
    router: Annotated[
        str | None,
        about(
            "NAME",
            f"How a pool picks a replica: {', '.join(ROUTERS)} or FILE.py:CLASS. "
            "Default: least-loaded; with shared prefixes, `plan` tries kv-aware too.",
            check=one_of_or_own(ROUTERS),
        ),
    ] = None
    decode_router: Annotated[
        str | None, about("NAME", "--router of the decode pool.", check=one_of_or_own(ROUTERS))
    ] = None
    router_refresh: Annotated[
        str | None, about("TIME", "Routers see loads only this often. Default: always.", check=positive_duration)
    ] = None
    kv_overlap_weight: Annotated[
        float, about("X", "How much kv-aware routing minds prefill work.", check=between(0, 100))
    ] = 1.0
    llm_d_weights: Annotated[
        str, about("P,Q,M", "Weights of prefix, queue and memory under llm-d routing.", check=parse_score_weights)
    ] = "3,2,2"
    kv_transfer: Annotated[
        str | None,
        about(
            "LINK",
            "Each replica's link for KV from prefill to decode: 50ms, 64GB/s or 2ms+64GB/s. "
            "Default: 50GB/s, or instant under --step-time.",
            check=parse_link,
        ),
    ] = None
    sample_above: Annotated[
        int,
        about(
            "N",
            "With more requests, `plan` searches on a sample and confirms on them all.",
            check=between(1_000, MAX_REQUESTS),
        ),
    ] = 500_000
    max_gpus: Annotated[int, about("N", "The largest fleet that `plan` tries.", check=REPLICAS)] = 4_096
