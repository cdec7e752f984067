"""Queueing formulas beside the simulation."""

from collections.abc import Sequence

from fleetfit.report.page import Page
from fleetfit.simulation.queueing import PrefillQueue
from fleetfit.units import format_ms, format_number

_HEADER = ("load", "beta", "wait: sim", "Erlang-C", "Halfin-Whitt", "mean wait: sim", "M/M/c", "corrected")
# Smaller gaps, and any where waiting is this rare, are within the simulation's own noise.
_AGREEMENT = 0.1
_RARE_WAIT = 0.02


def show_queues(page: Page, titles: Sequence[str], rows: Sequence[tuple[Sequence[str], PrefillQueue]]) -> None:
    """One row for each replay, led by its own cells under `titles`."""
    reasons = dict.fromkeys(queue.withheld for _, queue in rows if queue.withheld)
    if any(queue.utilization is not None for _, queue in rows):
        page.line()
        page.line(("Prefill queue, simulated and in theory: the chance of waiting, and the mean wait", "bold"))
        page.table([*titles, *_HEADER], [[*cells, *_cells(queue)] for cells, queue in rows], left=())
    for reason in reasons:
        page.line((f"Queueing formulas are withheld where {reason}.", "dim"))
    if len(rows) == 1 and (staffing := rows[0][1].staffing):
        sizes = ", ".join(f"{replicas} at {times}x" for times, replicas in staffing.items())
        page.line(f"Prefill replicas that keep this beta as the load grows: {sizes}")


def _cells(queue: PrefillQueue) -> list[str]:
    def share(value: float | None) -> str:
        return "-" if value is None else f"{value:.1%}"

    def wait(value_ms: float | None) -> str:
        if value_ms is None:
            return "-"
        gap = value_ms / queue.simulated_mean_wait_ms - 1 if queue.simulated_wait_probability > _RARE_WAIT else 0
        return format_ms(value_ms) + (f" ({gap:+.0%})" if abs(gap) > _AGREEMENT else "")

    return [
        share(queue.utilization),
        "-" if queue.beta is None else format_number(queue.beta),
        share(queue.simulated_wait_probability),
        share(queue.erlang_c_wait_probability),
        share(queue.halfin_whitt_wait_probability),
        format_ms(queue.simulated_mean_wait_ms),
        wait(queue.erlang_c_mean_wait_ms),
        wait(queue.corrected_mean_wait_ms),
    ]
