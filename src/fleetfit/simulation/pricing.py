"""What GPUs cost, how many are to be had, and the cheapest way to pay for them."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from msgspec import Struct, structs

from fleetfit.errors import DoesNotFitError, InputError, unknown_name
from fleetfit.hardware import Gpu, load_gpu
from fleetfit.hardware.gpus import USUAL_NODE_GPUS
from fleetfit.scenario.prices import ApiPrices, Offer, read_prices
from fleetfit.scenario.settings import Scenario
from fleetfit.units import HOURS_PER_MONTH, format_count


class Tariff(NamedTuple):
    """The terms for one GPU type. Rates are for a GPU for an hour, and an ideal server may have neither."""

    gpu: str
    on_demand: float | None
    reserved: float | None
    quota: int | None
    # GPUs are paid for in multiples of this.
    unit_gpus: int
    # Whether the rate is the catalogue's, since the user gave none.
    is_indicative: bool
    node_gpus: int = USUAL_NODE_GPUS

    @property
    def steady_rate(self) -> float | None:
        """The hourly price of a GPU that runs all the time."""
        return min(filter(None, (self.on_demand, self.reserved)), default=None)

    def paid_gpus(self, replicas_by_gpus: Mapping[int, int]) -> int:
        """Packs whole replicas into nodes, the largest first. One that is larger than a node has nodes of its own."""
        nodes_by_free_gpus: Counter[int] = Counter()
        for gpus, replicas in sorted(replicas_by_gpus.items(), reverse=True):
            if gpus >= self.unit_gpus:
                nodes_by_free_gpus[0] += replicas * math.ceil(gpus / self.unit_gpus)
                continue
            # There are more empty nodes than it can need, and those that stay empty are not paid for.
            nodes_by_free_gpus[self.unit_gpus] = left = replicas
            for free, nodes in sorted(nodes_by_free_gpus.items()):
                if each := free // gpus:
                    filled = min(nodes, left // each)
                    rest = left % each if filled < nodes else 0
                    nodes_by_free_gpus[free] -= filled + bool(rest)
                    nodes_by_free_gpus[free % gpus] += filled
                    nodes_by_free_gpus[free - rest * gpus] += bool(rest)
                    left -= filled * each + rest
            del nodes_by_free_gpus[self.unit_gpus]
        return nodes_by_free_gpus.total() * self.unit_gpus


class Purchase(Struct, frozen=True, kw_only=True):
    """What to buy of one GPU type, if the month is like the run."""

    gpu: str | None
    peak_gpus: int
    reserved_gpus: int
    on_demand_gpu_hours_per_month: float
    cost_per_month: float | None
    # These are for one GPU for an hour. They are indicative if they are the catalogue's.
    on_demand_price: float | None = None
    reserved_price: float | None = None
    is_indicative: bool = False


def listed_offers(scenario: Scenario) -> list[Offer]:
    """Returns the price file's offers in the scenario's region, under the catalogue's names for their GPUs."""
    path, region = scenario.cost.prices, scenario.cost.region
    if path is None:
        if region is not None:
            raise InputError("--region picks rows of a price file. Add --prices.")
        return []
    try:
        offers = [structs.replace(offer, gpu=load_gpu(offer.gpu).name) for offer in read_prices(path).offers]
    except InputError as error:
        raise InputError(str(error) if path in str(error) else f"{path}: {error}") from None
    for (gpu, where), count in Counter((offer.gpu, offer.region) for offer in offers).items():
        if count > 1:
            raise InputError(f"{path} has {count} offers of {gpu}{f' in {where}' if where else ''}. Keep one.")
    if region is None:
        return offers
    if not (regions := region_names(offers)):
        raise InputError(f"{path} names no region. Leave out --region, or add region to its offers.")
    if region not in regions:
        raise InputError(f"--region: {unknown_name('region', region, regions)}")
    # A region's own offer comes before one that names none.
    return list({offer.gpu: offer for own in (None, region) for offer in offers if offer.region == own}.values())


def region_names(offers: Iterable[Offer]) -> list[str]:
    return list(dict.fromkeys(offer.region for offer in offers if offer.region is not None))


def tariff_of(scenario: Scenario, gpu: Gpu | None, replica_gpus: int) -> Tariff:
    """Takes each term from the flags, or else from the price file, or else from the catalogue."""
    cost, offer = scenario.cost, _offer(scenario, gpu)
    on_demand, reserved = scenario.hardware.gpu_price, cost.reserved_price
    is_indicative = not (offer or on_demand or reserved)
    if offer is not None and on_demand is None:
        on_demand, reserved = offer.on_demand, reserved or offer.reserved
    elif is_indicative and gpu is not None:
        on_demand = gpu.price_per_hour or None
    usual_gpus = gpu.node_gpus if gpu else USUAL_NODE_GPUS
    node_gpus = cost.gpus_per_node or (offer and offer.gpus_per_node) or usual_gpus
    # Step costs and launch commands span only nodes of the GPU's usual size. Those of a rack may come in groups.
    is_part_of_rack = gpu and gpu.rack_gpus and node_gpus % usual_gpus == 0
    if replica_gpus > node_gpus and node_gpus != usual_gpus and not is_part_of_rack:
        raise DoesNotFitError(
            f"a replica of {replica_gpus} GPUs is more than the {format_count(node_gpus, 'GPU')} of a node. "
            "Lower --tp, --dp or --pp, or raise --gpus-per-node."
        )
    return Tariff(
        gpu=gpu.name if gpu else "",
        on_demand=on_demand,
        reserved=reserved,
        quota=offer.quota if offer else None,
        node_gpus=node_gpus,
        unit_gpus=node_gpus if cost.whole_nodes else 1,
        is_indicative=is_indicative,
    )


def _offer(scenario: Scenario, gpu: Gpu | None) -> Offer | None:
    offers = listed_offers(scenario)
    if gpu is None or not offers:
        return None
    matching = [offer for offer in offers if offer.gpu == gpu.name]
    if len(matching) > 1:
        raise InputError(f"{scenario.cost.prices} offers {gpu.name} in several regions. Name one with --region.")
    if not matching and not (scenario.hardware.gpu_price or scenario.cost.reserved_price):
        where = f" in {scenario.cost.region}" if scenario.cost.region else ""
        raise DoesNotFitError(f"{scenario.cost.prices} has no offer of {gpu.name}{where}. Add one, or change --gpu.")
    return matching[0] if matching else None


def api_prices(scenario: Scenario) -> ApiPrices | None:
    """Returns the prices of the hosted API to compare with, if any. Flags override the price file."""
    cost = scenario.cost
    listed = read_prices(cost.prices).api if cost.prices else None
    given = {"prompt": cost.api_prompt_price, "output": cost.api_output_price}
    prices = {name: price for name, price in given.items() if price is not None}
    if listed is not None:
        return structs.replace(listed, **prices)
    if len(prices) == 1:
        raise InputError("an API has two prices. Give both --api-prompt-price and --api-output-price.")
    return ApiPrices(**prices) if prices else None


def cheapest_mix(tariff: Tariff, time_at_gpus: Mapping[int, float]) -> Purchase:
    """Return the cheapest mix of reserved and on-demand GPUs, given the time for which each count is in use."""
    reserved = worth_reserving(time_at_gpus, tariff.on_demand, tariff.reserved)
    on_demand = _mean_above(time_at_gpus, reserved)
    cost_per_hour = reserved * (tariff.reserved or 0) + on_demand * (tariff.on_demand or 0)
    return Purchase(
        gpu=tariff.gpu or None,
        peak_gpus=max(time_at_gpus),
        reserved_gpus=reserved,
        on_demand_gpu_hours_per_month=round(on_demand * HOURS_PER_MONTH, 2),
        cost_per_month=round(cost_per_hour * HOURS_PER_MONTH, 2) or None,
        on_demand_price=tariff.on_demand,
        reserved_price=tariff.reserved,
        is_indicative=tariff.is_indicative,
    )


def worth_reserving(
    time_at_count: Mapping[int, float], on_demand_rate: float | None, reserved_rate: float | None
) -> int:
    """Return how many GPUs or nodes to reserve, given the time for which each count is in use.

    One is worth reserving if it is in use for a larger share of the time than its rate is of the on-demand rate.
    """
    if reserved_rate is None:
        return 0
    if on_demand_rate is None:
        return max(time_at_count)
    return min(
        [0, *sorted(time_at_count)],
        key=lambda count: round(count * reserved_rate + _mean_above(time_at_count, count) * on_demand_rate, 9),
    )


def _mean_above(time_at_count: Mapping[int, float], reserved: int) -> float:
    return sum(max(0, count - reserved) * time for count, time in time_at_count.items()) / sum(time_at_count.values())


def monthly_bill(bought: Sequence[Purchase]) -> float | None:
    return round(sum(purchase.cost_per_month or 0 for purchase in bought), 2) or None
