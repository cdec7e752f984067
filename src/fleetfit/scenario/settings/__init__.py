"""Every setting, declared once. Flags, TOML keys, keyword arguments and the reference page derive from here.

`None` means left open: `plan` searches it, or a default that depends on other settings applies.
"""

from msgspec import Struct

from fleetfit.scenario.settings.admission import Admission
from fleetfit.scenario.settings.cost import Cost
from fleetfit.scenario.settings.fleet import Fleet
from fleetfit.scenario.settings.hardware import Hardware
from fleetfit.scenario.settings.scaling import Scaling
from fleetfit.scenario.settings.server import Server
from fleetfit.scenario.settings.slo import Slo
from fleetfit.scenario.settings.trace_reading import TraceReading
from fleetfit.scenario.settings.workload import RequestClass, Workload

__all__ = [
    "FORMAT",
    "Admission",
    "Cost",
    "Fleet",
    "Hardware",
    "RequestClass",
    "Scaling",
    "Scenario",
    "Server",
    "Slo",
    "TraceReading",
    "Workload",
]

FORMAT = 1


class Scenario(Struct, frozen=True, kw_only=True):
    """A whole question. `prefill_server` and `decode_server` override `server` for one pool."""

    workload: Workload = Workload()
    hardware: Hardware = Hardware()
    fleet: Fleet = Fleet()
    server: Server = Server()
    prefill_server: Server = Server()
    decode_server: Server = Server()
    admission: Admission = Admission()
    scaling: Scaling = Scaling()
    cost: Cost = Cost()
    slo: Slo = Slo()
