"""A user's price list. docs/costs.md describes the file."""

from typing import Annotated

from msgspec import Meta, Struct

Dollars = Annotated[float, Meta(ge=1e-4, le=1e6)]
TokenPrice = Annotated[float, Meta(ge=0, le=1e6)]


class Offer(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """One GPU type in one region. Rates are for one GPU for an hour; a reserved one is paid for every hour."""

    gpu: str
    region: str | None = None
    on_demand: Dollars | None = None
    reserved: Dollars | None = None
    # The most GPUs to be had, reserved and on demand together.
    quota: Annotated[int, Meta(ge=0, le=10**9)] | None = None
    gpus_per_node: Annotated[int, Meta(ge=1, le=1_024)] | None = None

    def __post_init__(self) -> None:
        if self.on_demand is None and self.reserved is None:
            raise ValueError("give on_demand, reserved or both")

    @property
    def steady_rate(self) -> float:
        """For a GPU that runs all the time."""
        return min(rate for rate in (self.on_demand, self.reserved) if rate is not None)


class ApiPrices(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """What a hosted API charges for a million tokens. Cached prompt tokens cost as others unless a price is given."""

    prompt: TokenPrice
    output: TokenPrice
    cached_prompt: TokenPrice | None = None


class Prices(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    offers: tuple[Offer, ...] = ()
    api: ApiPrices | None = None
