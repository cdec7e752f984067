"""The files of `[[offers]]`: a price list, and regions with their demand and distances. See docs/inputs.md."""

import re
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from fleetfit.errors import MAX_RATE, InputError, unknown_name
from fleetfit.scenario.keys import unflatten
from fleetfit.scenario.loading import TomlFile, flag_of, merge, read_layer, table_layer
from fleetfit.scenario.parsing import check_time_zone, parse_latency_ns, plain_number
from fleetfit.scenario.settings import Scenario

Dollars = Annotated[float, Meta(ge=1e-4, le=1e6)]
TokenPrice = Annotated[float, Meta(ge=0, le=1e6)]


class Offer(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """One GPU type in one region. Rates are for one GPU for an hour; a reserved one is paid for every hour."""

    gpu: str
    region: str | None = None
    on_demand: Dollars | None = None
    reserved: Dollars | None = None
    # This is the most GPUs to be had, reserved and on demand together.
    quota: Annotated[int, Meta(ge=0, le=10**9)] | None = None
    gpus_per_node: Annotated[int, Meta(ge=1, le=1_024)] | None = None

    def __post_init__(self) -> None:
        if self.on_demand is None and self.reserved is None:
            raise ValueError("give on_demand, reserved or both")

    @property
    def steady_rate(self) -> float:
        """The hourly price of a GPU that runs all the time."""
        return min(rate for rate in (self.on_demand, self.reserved) if rate is not None)


class ApiPrices(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """What a hosted API charges for a million tokens. Cached prompt tokens cost as others unless a price is given."""

    prompt: TokenPrice
    output: TokenPrice
    cached_prompt: TokenPrice | None = None


class Prices(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    offers: tuple[Offer, ...] = ()
    api: ApiPrices | None = None


_RATE_REMEDY = "Give dollars for one GPU for an hour, above zero, such as 2.5."
_OFFER_REMEDIES = {
    "gpu": 'Name a GPU type, as in gpu = "h100".',
    "region": "Name a region, in quotes.",
    "on_demand": _RATE_REMEDY,
    "reserved": _RATE_REMEDY,
    "quota": "Give a whole number of GPUs, or leave it out for no limit.",
    "gpus_per_node": "Give a whole number from 1 to 1,024.",
}


def read_prices(path: str) -> Prices:
    file = TomlFile(Path(path))
    if isinstance(rows := file.tables.get("offers"), list):
        file.tables["offers"] = [_read_offer(file, row, number) for number, row in enumerate(rows, start=1)]
    if isinstance(api := file.tables.get("api"), dict):
        file.tables["api"] = _with_numbers(api, ApiPrices.__struct_fields__)
    if file.tables in ({}, {"offers": []}):
        raise InputError(f"{path} has no prices. Add an [[offers]] table with gpu and on_demand, as in docs/inputs.md.")
    try:
        return msgspec.convert(file.tables, Prices)
    except msgspec.ValidationError as error:
        problem, _, key = str(error).replace("`", "").partition(" - at $.")
        raise InputError(f"{file.place(key) if key else path}: {problem}. docs/inputs.md lists the fields.") from None


def _read_offer(file: TomlFile, row: Any, number: int) -> Offer:
    """Checks the `[[offers]]` table of this number, which counts from 1."""
    key = f"offers[{number}]"
    if not isinstance(row, dict):
        raise file.error(key, "it is not a table. Start each offer with [[offers]].")
    file.check_fields(key, row, Offer.__struct_fields__)
    try:
        return msgspec.convert(_with_numbers(row, ("on_demand", "reserved", "quota", "gpus_per_node")), Offer)
    except msgspec.ValidationError as error:
        field = str(error).partition("`$.")[2].rstrip("`")
    if field:
        raise file.error(f"{key}.{field}", f"{row[field]!r} will not do. {_OFFER_REMEDIES[field]}")
    if "gpu" not in row:
        raise file.error(key, f"it has no gpu. {_OFFER_REMEDIES['gpu']}")
    raise file.error(key, "it has no price. Give on_demand, reserved or both.")


def _with_numbers(table: dict[str, Any], fields: tuple[str, ...]) -> dict[str, Any]:
    """Returns the table with numbers for those of `fields` that are typed as text, such as "$3.25" or "3,25"."""
    numbers = {}
    for field in fields:
        if isinstance(text := table.get(field), str):
            bare = re.sub(r"^(?:US)?\$|^USD|USD$", "", text.strip(), flags=re.IGNORECASE).strip()
            with suppress(ValueError):
                number = float(plain_number(bare, None if "," in bare else ".") or "")
                numbers[field] = int(number) if number.is_integer() else number
    return table | numbers


class Region(Struct, frozen=True):
    name: str
    # Its users send this many requests per second, for each hour of a cycle that all regions share.
    demand: tuple[float, ...]
    # The time from its users to each region and back, where that is known. This region is included.
    round_trip_ns: dict[str, int]
    # These regions may serve its users. This region is included.
    may_use: tuple[str, ...]


class Geography(Struct, frozen=True, kw_only=True):
    """All the regions of a plan. Every offer here names its region."""

    regions: tuple[Region, ...]
    offers: tuple[Offer, ...]
    survive_region_loss: bool = False
    time_zone: str | None = None


_MAX_REGIONS = 100
_MAX_HOURS = 744


class RegionsFile(TomlFile):
    """A scenario file that also has `[regions.NAME]` and `[[offers]]` tables."""

    def scenario(self, settings: Mapping[str, object], refusal: Callable[[str, Any], str | None]) -> Scenario:
        """Lays `settings` over the file's. `refusal` returns the reason why a setting cannot be used, if any."""
        own = ("regions", "offers", "survive_region_loss", "time_zone")
        tables = {key: value for key, value in self.tables.items() if key not in own}
        layers = [table_layer(self, tables), read_layer(settings, flag_of)]
        values = merge(layers)
        for key, given in (layers[0] | layers[1]).items():
            if key in values and (reason := refusal(key, given.value)):
                raise InputError(f"{given.origin}: {reason}")
        return unflatten(values)

    def geography(self, gpu_name: Callable[[str], str]) -> Geography:
        """Checks the regions and offers. `gpu_name` checks a GPU type, and returns its name in the catalogue."""
        regions = self._regions()
        if not isinstance(survive := self.tables.get("survive_region_loss", False), bool):
            problem = f"{survive!r} is not true or false. Write one of them, without quotes."
            raise self.error("survive_region_loss", problem)
        with self.at("time_zone"):
            if (zone := self.tables.get("time_zone")) is not None:
                check_time_zone(str(zone))
        offers = self._offers([region.name for region in regions], gpu_name)
        return Geography(regions=regions, offers=offers, survive_region_loss=survive, time_zone=zone or None)

    def _regions(self) -> tuple[Region, ...]:
        tables = self.tables.get("regions")
        if not (isinstance(tables, dict) and 0 < len(tables) <= _MAX_REGIONS):
            raise self.error(
                "regions", f"give 1 to {_MAX_REGIONS} tables such as [regions.us-east], each with its demand."
            )
        demands, trips = {}, {}
        for name, table in tables.items():
            if not (isinstance(table, dict) and name.strip()):
                raise self.error(f"regions.{name}", "a region is a table with a name, such as [regions.us-east].")
            self.check_fields(f"regions.{name}", table, ("demand", "round_trip", "may_use"))
            with self.at(f"regions.{name}.demand"):
                demands[name] = _demand(table.get("demand"))
            trips[name] = self._round_trips(f"regions.{name}.round_trip", table.get("round_trip", {}), tables)
        if not any(map(any, demands.values())):
            raise self.error(
                "regions", "no region has any demand. Give requests per second, as in demand = [20, 35, 50]."
            )
        hours, regions = max(map(len, demands.values())), []
        for name, demand in demands.items():
            if len(demand) not in (1, hours):
                problem = f"it has {len(demand)} hours, and another region {hours}. Give each as many."
                raise self.error(f"regions.{name}.demand", problem)
            # A round trip that only the other region states holds for both.
            known = {name: 0} | {other: trips[other][name] for other in tables if name in trips[other]} | trips[name]
            with self.at(f"regions.{name}.may_use"):
                may_use = _may_use(tables[name].get("may_use"), name, list(tables), known)
            regions.append(Region(name, demand * (hours // len(demand)), known, may_use))
        return tuple(regions)

    def _round_trips(self, key: str, given: object, regions: Collection[str]) -> dict[str, int]:
        if not isinstance(given, dict):
            raise self.error(key, 'write a time for each region, as in round_trip = { eu-west = "80ms" }.')
        trips_ns = {}
        for other, text in given.items():
            with self.at(f"{key}.{other}"):
                if other not in regions:
                    raise unknown_name("region", other, regions)
                trips_ns[other] = parse_latency_ns(str(text))
        return trips_ns

    def _offers(self, regions: list[str], gpu_name: Callable[[str], str]) -> tuple[Offer, ...]:
        """Returns each region's offers. One that names no region stands in every region that lacks its own."""
        rows = self.tables.get("offers")
        if not (isinstance(rows, list) and rows and all(isinstance(row, dict) for row in rows)):
            raise self.error("offers", "give an [[offers]] table for each GPU type and region, with gpu and on_demand.")
        offers: dict[tuple[str | None, str], Offer] = {}
        for number, row in enumerate(rows, start=1):
            offer = _read_offer(self, row, number)
            if offer.region is not None and offer.region not in regions:
                unknown = unknown_name("region", offer.region, regions, "Or add its table, with demand = 0.")
                raise self.error(f"offers[{number}].region", unknown)
            with self.at(f"offers[{number}].gpu"):
                if (offer.region, gpu := gpu_name(offer.gpu)) in offers:
                    raise InputError(f"{gpu} is offered twice for {offer.region or 'all regions'}. Keep one.")
            offers[offer.region, gpu] = offer
        return tuple(
            msgspec.structs.replace(found, region=region, gpu=gpu)
            for region in regions
            for gpu in dict.fromkeys(gpu for _, gpu in offers)
            if (found := offers.get((region, gpu)) or offers.get((None, gpu)))
        )


def _demand(given: object) -> tuple[float, ...]:
    rates: list[Any] = given if isinstance(given, list) else [given]
    if given is None or not 0 < len(rates) <= _MAX_HOURS:
        raise InputError(
            f"give requests per second: one number, or a list with one for each of up to {_MAX_HOURS} hours."
        )
    for hour, rate in enumerate(rates):
        if type(rate) not in (int, float) or not 0 <= rate <= MAX_RATE:
            raise InputError(f"{rate!r}, for hour {hour}, is not a rate. Use a number from 0 to {MAX_RATE:,}.")
    return tuple(map(float, rates))


def _may_use(given: object, name: str, regions: list[str], round_trips: Collection[str]) -> tuple[str, ...]:
    if given is None:
        return tuple(regions)
    if not (isinstance(given, list) and all(isinstance(other, str) for other in given)):
        raise InputError('write a list of regions, as in may_use = ["eu-west"], or [] to keep its traffic at home.')
    if unknown := [other for other in given if other not in regions]:
        raise unknown_name("region", unknown[0], regions)
    if far := [other for other in regions if other in given and other not in round_trips]:
        raise InputError(f"the round trip to {far[0]} is not given. Add it to round_trip.")
    return tuple(other for other in regions if other == name or other in given)
