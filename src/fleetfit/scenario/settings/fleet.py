"""The pools."""

from typing import Annotated, Literal

from msgspec import Struct

from fleetfit.scenario.settings.about import (
    REPLICAS,
    TENSOR_PARALLEL,
    about,
)
from fleetfit.scenario.timings import parse_link

RouterName = Literal["least-loaded", "round-robin", "shared-queue"]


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
    router: Annotated[RouterName, about("", "How a pool picks a replica.")] = "least-loaded"
    decode_router: Annotated[RouterName | None, about("", "--router of the decode pool.")] = None
    kv_transfer: Annotated[
        str | None,
        about(
            "LINK",
            "Each replica's link for KV from prefill to decode: 50ms, 64GB/s or 2ms+64GB/s. "
            "Default: 50GB/s, or instant under --step-time.",
            check=parse_link,
        ),
    ] = None
    max_gpus: Annotated[int, about("N", "The largest fleet that `plan` tries.", check=REPLICAS)] = 4_096
