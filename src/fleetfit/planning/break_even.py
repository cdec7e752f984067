"""A fleet against a hosted API."""

from msgspec import Struct

from fleetfit.scenario.prices import ApiPrices
from fleetfit.simulation.results import ReplayResult
from fleetfit.units import HOURS_PER_MONTH


class BreakEven(Struct, frozen=True, kw_only=True):
    """Above `load_scale` times the planned load, the fleet is the cheaper."""

    api_cost_per_month: float
    load_scale: float | None
    requests_per_s: float | None
    # Whether the fleet still meets the SLO at that load.
    within_headroom: bool


def break_even(api: ApiPrices | None, result: ReplayResult, headroom: float | None) -> BreakEven | None:
    rates = result.throughput
    if api is None or not (result.cost_per_hour and rates.requests_per_s):
        return None
    cached_price = api.prompt if api.cached_prompt is None else api.cached_prompt
    prompt_price = api.prompt + (cached_price - api.prompt) * (result.prefix_hit_rate or 0)
    per_hour = (
        ((rates.prompt_tokens_per_s or 0) * prompt_price + (rates.output_tokens_per_s or 0) * api.output) * 3_600 / 1e6
    )
    per_hour *= result.active_share
    scale = result.cost_per_hour / per_hour if per_hour else None
    return BreakEven(
        api_cost_per_month=round(per_hour * HOURS_PER_MONTH, 2),
        load_scale=scale,
        requests_per_s=scale and scale * rates.requests_per_s * result.active_share,
        within_headroom=scale is not None and scale <= (headroom or 0),
    )
