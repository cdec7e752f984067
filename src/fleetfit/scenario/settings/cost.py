"""What GPUs cost, and what they are compared with."""

from typing import Annotated

from msgspec import Struct

from fleetfit.scenario.settings.about import about, between

_TOKEN_PRICE = between(0, 10**6)


class Cost(Struct, frozen=True, kw_only=True):
    """Flags override the price file."""

    prices: Annotated[str | None, about("FILE", "Your GPU types, rates, quotas and node sizes, in TOML.")] = None
    region: Annotated[str | None, about("NAME", "A region of that file. Default: `plan` tries each.")] = None
    reserved_price: Annotated[
        float | None, about("USD", "Price of one reserved GPU for an hour, used or not.", check=between(1e-4, 10**6))
    ] = None
    gpus_per_node: Annotated[
        int | None, about("N", "GPUs in a node. Default: the price file's, or 8.", check=between(1, 1_024))
    ] = None
    whole_nodes: Annotated[bool, about("", "Pay for whole nodes.")] = False
    api_prompt_price: Annotated[
        float | None, about("USD", "A hosted API's price for a million prompt tokens.", check=_TOKEN_PRICE)
    ] = None
    api_output_price: Annotated[
        float | None,
        about("USD", "And for a million output tokens. `plan` shows the break-even load.", check=_TOKEN_PRICE),
    ] = None
