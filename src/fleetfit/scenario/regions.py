"""Regions: their demand, their distances and their offers. docs/regions.md describes the file."""

from msgspec import Struct

from fleetfit.scenario.prices import Offer


class Region(Struct, frozen=True, kw_only=True):
    name: str
    # Requests a second from its users, for each hour of a cycle that all regions share.
    demand: tuple[float, ...]
    # From its users to each region where that is known, this one included.
    round_trip_ns: dict[str, int]
    # The regions that may serve them, this one included.
    may_use: tuple[str, ...]


class Geography(Struct, frozen=True, kw_only=True):
    """Every offer names its region."""

    regions: tuple[Region, ...]
    offers: tuple[Offer, ...]
    survive_region_loss: bool = False
