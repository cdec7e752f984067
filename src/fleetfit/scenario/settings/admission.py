"""What is let in."""

from typing import Annotated

from msgspec import Struct

from fleetfit.scenario.settings.about import TOKENS, about, between


class Admission(Struct, frozen=True, kw_only=True):
    """The gateway before the router. With nothing set, it lets every request in."""

    max_num_queued_reqs: Annotated[
        int | None, about("N", "Reject past this many requests a replica, waiting or running.", check=between(1, 10**9))
    ] = None
    max_num_queued_tokens: Annotated[
        int | None, about("N", "Reject past this many prompt tokens a replica that have no reply yet.", check=TOKENS)
    ] = None
