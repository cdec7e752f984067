"""The SLO in the simulation's units, and how a run fared against it."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from msgspec import structs

from fleetfit.analysis.run_log import Measurement
from fleetfit.analysis.verdicts import LimitCheck, RejectionCheck, Verdict, check_limit, check_rejections, worst_verdict
from fleetfit.errors import InputError, unknown_name
from fleetfit.scenario.parsing import SESSION, Limit, parse_limit
from fleetfit.scenario.settings import Slo
from fleetfit.simulation.traffic import Traffic
from fleetfit.units import parse_duration_ns

# It receives a short line on the work in hand, many times a second.
Progress = Callable[[str], None]

# A probe that will end this far over a limit is abandoned. Nearer misses run to the end, as a search needs them.
CLEAR_MISS = 1.25


@dataclass(frozen=True, kw_only=True)
class Target:
    """The SLO, parsed and checked against the traffic."""

    limits: tuple[Limit, ...]
    window_ns: int | None = None
    max_rejected: float | None = None
    # The limits also hold with this many replicas of any one pool gone.
    spare: int = 0
    # A batch may be left to queue, as long as its limits hold.
    may_fall_behind: bool = False

    @property
    def limits_itl(self) -> bool:
        return any(limit.metric == "itl" for limit in self.limits)

    @property
    def has_plain_limits(self) -> bool:
        """Whether a few thousand requests show every limit, as none is about a class or a very few of them."""
        return all(limit.class_name is None and (limit.percentile or 0) <= 99 for limit in self.limits)

    def check(self, measurement: Measurement, *, steady: bool) -> tuple[LimitCheck, ...]:
        return tuple(check_limit(measurement, limit, steady=steady, window_ns=self.window_ns) for limit in self.limits)

    def check_rejections(self, measurement: Measurement, *, steady: bool) -> RejectionCheck | None:
        if self.max_rejected is None:
            return None
        return check_rejections(measurement, self.limits, self.max_rejected, steady=steady, window_ns=self.window_ns)

    def judge(self, measurement: Measurement, *, steady: bool) -> "Outcome":
        checks, rejections = self.check(measurement, steady=steady), self.check_rejections(measurement, steady=steady)
        return Outcome(measurement=measurement, checks=checks, rejections=rejections)


@dataclass(frozen=True, kw_only=True)
class Outcome:
    """One run, judged."""

    measurement: Measurement
    checks: tuple[LimitCheck, ...]
    rejections: RejectionCheck | None = None
    steady: bool = False
    # A run is unstable if its backlog grows.
    stable: bool = True
    # The best verdict that the run allows, whatever its latencies.
    ceiling: Verdict = "pass"
    # Sampling of a steady state hit its cap before it was precise.
    capped: bool = False
    # A replay of a steady state asked for this many requests, so it is the same under such a cap.
    sampled_requests: int = 0
    # A little more load makes the fleet lose its prefix cache and fall far behind.
    tips: bool = False

    @property
    def diverged(self) -> bool:
        """Whether a steady state was never reached. The latencies then only say how long the run was."""
        return self.steady and not self.stable

    @property
    def all_checks(self) -> tuple[LimitCheck | RejectionCheck, ...]:
        return self.checks if self.rejections is None else (*self.checks, self.rejections)

    @property
    def verdict(self) -> Verdict:
        """The worst of the checks and the ceiling. Every verdict that a command gives comes from here."""
        return worst_verdict([self.ceiling, *(check.verdict for check in self.all_checks)])

    @property
    def share_of_limit(self) -> float:
        """The value divided by its limit, for the limit that binds."""
        return max((check.share_of_limit for check in self.all_checks), default=0.0)

    def at_best(self, verdict: Verdict) -> "Outcome":
        """Return a copy in which no verdict is better than this one."""
        checks = (structs.replace(check, verdict=worst_verdict([check.verdict, verdict])) for check in self.checks)
        rejections = self.rejections and structs.replace(
            self.rejections, verdict=worst_verdict([self.rejections.verdict, verdict])
        )
        return replace(self, checks=tuple(checks), rejections=rejections, ceiling=verdict)


def no_progress(_: str) -> None:
    pass


def read_target(slo: Slo, traffic: Traffic) -> Target:
    limits = tuple(
        dict.fromkeys(parse_limit(text)._replace(counts_rejected=slo.max_rejected is None) for text in slo.limits)
    )
    class_names = traffic.names("class")
    for limit in limits:
        if limit.metric == SESSION and "session" not in traffic.sample.labels:
            raise InputError(f"--slo {limit.name}: this traffic has no sessions. Give --turns, or a trace with them.")
        if limit.class_name is None or limit.class_name in class_names:
            continue
        if limit.class_name in traffic.names("tenant"):
            raise InputError(
                f"--slo {limit.name}: limits are for classes, and that is a tenant. "
                "For a log, add --column class=COLUMN with the tenants' column."
            )
        if not class_names:
            raise InputError(f"--slo {limit.name}: this traffic has no classes. Leave out '{limit.class_name}:'.")
        raise InputError(f"--slo {limit.name}: {unknown_name('class', limit.class_name, class_names)}")
    if traffic.steady and (slo.window is not None or any(limit.percentile == 100 for limit in limits)):
        raise InputError(
            f"{'--slo-window' if slo.window else 'a limit on a maximum'} needs a run of fixed length, "
            "as the worst case worsens the longer one looks. Add --duration."
        )
    return Target(
        limits=limits,
        window_ns=None if slo.window is None else parse_duration_ns(slo.window),
        max_rejected=slo.max_rejected,
        spare=slo.spare,
        may_fall_behind=traffic.workload.one_off,
    )
