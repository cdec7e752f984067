"""A sweep's points as lines: along one setting, with a line for each value of the other."""

import math
from typing import Generic

from fleetfit.planning.points import label, value_text
from fleetfit.planning.sweep import LOAD_KEYS
from fleetfit.report.html.axes import LOG_FROM_RATIO, Axis, NamedAxis
from fleetfit.report.points import Points, R
from fleetfit.scenario.variations import Variation

_TITLES = {
    "workload.load_scale": "Load, as a multiple",
    "workload.time_scale": "Speed of arrivals, as a multiple",
    "workload.concurrency": "Concurrent clients",
    "fleet.replicas": "Replicas",
    "fleet.prefill": "Prefill replicas",
    "fleet.decode": "Decode replicas",
}


class SweepLines(Generic[R]):
    def __init__(self, points: Points[R], rate_unit: str) -> None:
        self.keys = list(points[0][0])
        settings = {key: Variation(key, ()).setting.key for key in self.keys}
        self.along = next((key for key in self.keys if settings[key] in LOAD_KEYS), self.keys[0])
        titles = _TITLES | {"workload.rate": f"{rate_unit.capitalize()} offered a second"}
        self._title = titles.get(settings[self.along], self.along)
        self._values = list(dict.fromkeys(values[self.along] for values, _ in points))
        self._is_numeric = all(isinstance(value, int | float) and not isinstance(value, bool) for value in self._values)
        self.lines: dict[str, list[tuple[float, R]]] = {}
        for values, result in points:
            name = label({key: value for key, value in values.items() if key != self.along})
            x = values[self.along] if self._is_numeric else self._values.index(values[self.along])
            self.lines.setdefault(name, []).append((x, result))
        for line in self.lines.values():
            line.sort(key=lambda point: point[0])

    def axis(self) -> Axis:
        axis: Axis = NamedAxis(self._title, {float(x): value_text(value) for x, value in enumerate(self._values)})
        if self._is_numeric:
            whole = all(isinstance(value, int) for value in self._values)
            axis = Axis(
                self._title,
                lambda value: f"{value:,.6g}",
                from_zero=False,
                whole=whole,
                ticks=7,
                log_from_ratio=LOG_FROM_RATIO if min(self._values) > 0 else math.inf,
            )
        axis.cover(x for line in self.lines.values() for x, _ in line)
        return axis
