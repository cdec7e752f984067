"""What a calibration minimises: how far each figure is trusted, and how far each factor may stray."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from msgspec import structs

from fleetfit.analysis.intervals import Floats
from fleetfit.calibration.case import Case, Figure, load_numbers
from fleetfit.calibration.coefficients import COEFFICIENTS, IS_TIME, adjusted, log_bounds
from fleetfit.calibration.solver import Objective, descend, leap, measure_slopes
from fleetfit.engine import FleetSpec
from fleetfit.errors import InputError
from fleetfit.hardware import UNKNOWN, Profile
from fleetfit.simulation.profiles import running_requests
from fleetfit.simulation.target import Progress

_NOISE = {"ttft": 0.05, "tpot": 0.015, "e2e": 0.015}
_TAIL_NOISE_FACTOR, _LESSER_FIGURES_WEIGHT = 2.0, 0.6
# The first factor is on every time at once: most errors are shared.
_SHARED_DEVIATION = 0.2
LOOSE_SHARED_DEVIATION, _LOOSE_EXTRA_DEVIATION = 3.0, 0.7


def blurred(objective: Objective, factor: float) -> Objective:
    return replace(objective, noise=objective.noise * factor)


def log_factors_at(point: Floats) -> Floats:
    log_factors: Floats = point[1:] + point[0] * IS_TIME
    return log_factors


def objective_for(cases: Sequence[Case], start: Profile, *, loose: bool) -> Objective:
    deviations = np.array([coefficient.deviation for coefficient in COEFFICIENTS.values()])
    shared = _SHARED_DEVIATION
    if loose:
        shared, deviations = LOOSE_SHARED_DEVIATION, deviations + _LOOSE_EXTRA_DEVIATION * IS_TIME
    lowest, highest = log_bounds(start.constants)
    figures = [figure for case in cases for figure in case.figures]
    return Objective(
        noise=np.array([_noise(figure) for figure in figures]),
        weights=np.concatenate([_weights(case.figures) for case in cases]),
        prior_deviations=np.array([shared, *deviations]),
        lowest=np.array([lowest[0] / 2, *np.where(IS_TIME, lowest / 2, lowest)]),
        highest=np.array([highest[0] / 2, *np.where(IS_TIME, highest / 2, highest)]),
    )


def _noise(figure: Figure) -> float:
    return _NOISE[figure.metric] * (1 if figure.statistic in ("mean", "p50") else _TAIL_NOISE_FACTOR)


def _weights(figures: Sequence[Figure]) -> Floats:
    """A point's other statistics of a metric share one small weight. End-to-end time adds nothing to TTFT and TPOT."""
    has_parts = {"ttft", "tpot"} <= {figure.metric for figure in figures}
    lesser = [figure.metric for figure in figures if not figure.leads]
    weights = [1.0 if f.leads else _LESSER_FIGURES_WEIGHT / lesser.count(f.metric) for f in figures]
    return np.array([0.0 if has_parts and f.metric == "e2e" else w for f, w in zip(figures, weights, strict=True)])


# How much a value must lower the loss to be believed. The cache is the likeliest to differ from our estimate.
EVIDENCE_NEEDED = {"kv_tokens": 3.0, "max_num_batched_tokens": 3.0, "max_num_seqs": 4.0}
# These hold requests back when they are reached, and do nothing before.
CAPACITIES = ("kv_tokens", "max_num_seqs")

_TOKEN_BUDGETS = (2_048, 4_096, 8_192, 16_384)
# Servers on hardware that we do not know, such as CPUs, often take less.
_SMALL_TOKEN_BUDGET = 512
_KV_GRID_STEP, _KV_GRID_POINTS = 1.25, 14
_KV_REFINEMENTS = (0.88, 0.92, 0.96, 1.04, 1.08, 1.13)
_BLOCK_MULTIPLE = 64


def open_settings(cases: Sequence[Case]) -> list[str]:
    servers = [case.scenario.server for case in cases]
    return [name for name in EVIDENCE_NEEDED if all(getattr(server, name) is None for server in servers)]


def candidates(name: str, cases: Sequence[Case], fleets: Sequence[FleetSpec], *, is_inferred: bool) -> list[int]:
    """Values worth trying, given the fleets as now predicted."""
    if name == "max_num_batched_tokens":
        return [*_TOKEN_BUDGETS, *[_SMALL_TOKEN_BUDGET] * (cases[0].scenario.hardware.gpu == UNKNOWN)]
    demands = [(case, _most_in_flight(case, fleet)) for case, fleet in zip(cases, fleets, strict=True)]
    if name == "max_num_seqs":
        doublings = int(max(requests for _, requests in demands)).bit_length()
        return [1 << doubling for doubling in range(max(0, doublings - 5), doublings + 1)]
    most_tokens = max(requests * _mean_tokens(case) for case, requests in demands)
    sizes = [most_tokens / _KV_GRID_STEP**step for step in range(_KV_GRID_POINTS)]
    hardware, pool = cases[0].scenario.hardware, fleets[0].pools[-1]
    if hardware.gpu != UNKNOWN and hardware.kv_cache_dtype == "auto" and not is_inferred:
        # A cache well over our estimate is most likely in FP8. This comes first, to win ties.
        sizes.insert(0, 2 * pool.blocks * pool.block_size)
    return _usable_kv(sizes, cases)


def kv_refinements(kv_tokens: int, cases: Sequence[Case]) -> list[int]:
    return _usable_kv([kv_tokens * factor for factor in _KV_REFINEMENTS], cases)


def _usable_kv(sizes: list[float], cases: Sequence[Case]) -> list[int]:
    longest_tokens = max(case.traffic.longest_request_tokens for case in cases)
    whole = (int(size) // _BLOCK_MULTIPLE * _BLOCK_MULTIPLE for size in sizes)
    return [tokens for tokens in whole if tokens >= longest_tokens]


def _most_in_flight(case: Case, fleet: FleetSpec) -> float:
    if clients := case.traffic.clients:
        return clients / fleet.pools[-1].replicas
    return float(running_requests(case.run(fleet)).max())


def _mean_tokens(case: Case) -> float:
    trace = case.traffic.trace
    return float(np.mean(trace.prompt_tokens) + np.mean(trace.output_tokens))


# The noise is overstated at first, so that figures far from the start are not taken for outliers.
_NOISE_INFLATIONS = (5.0, 2.0, 1.0)
_MOVES_A_ROUND = 3
_FAR_NOISE_INFLATION, _MAX_ROUNDS_FROM_AFAR, _LEAPING_ROUNDS = 20.0, 5, 2
_NEAR_RESIDUAL, _FAR_LEVEL, _SETTLED_MOVE = 0.4, 0.8, 0.3
# A smaller error than this is no sign of a wrong setting.
_SUSPICIOUS_RESIDUAL = 0.12
# A setting shows in the figures that it moves by this much, if they then come this near.
_VISIBLE_MOVE, _EXPLAINED_RESIDUAL = 0.05, 0.5
# With more loads than this, a search for settings that found nothing is not repeated.
_FEW_CASES = 16
# The other kind of scheduling is believed if it lowers the loss by this much, and to this share.
_SCHEDULING_EVIDENCE, _SCHEDULING_LOSS_SHARE = 4.0, 0.85
_MAX_FOLDS = 5
_SKETCHED_IN_ALL, _FEWEST_SKETCHED = 10_000, 250
# Slopes are rough and errors are related, so the measurements say less than their noise suggests.
_DOUBT = 2.0


@dataclass(frozen=True, kw_only=True)
class Fit:
    profile: Profile
    # By coefficient: the logarithm of its factor, and how uncertain that is, before and after the fit.
    log_factors: Floats
    prior_deviations: Floats
    deviations: Floats
    has_effect: list[bool]
    inferred: dict[str, int]
    # By figure. Without `left_out_ms`, there was nothing to leave out.
    fitted_ms: Floats
    left_out_ms: Floats | None
    # How many percent a figure grows when every time grows by one.
    sensitivities: Floats


class Fitter:
    """A point is the shared log factor, then each coefficient's own. `start` has the physical constants."""

    def __init__(self, cases: Sequence[Case], start: Profile, progress: Progress) -> None:
        self._cases, self._start, self._progress = cases, start, progress
        self._measured_ms = np.concatenate([case.measured_ms for case in cases])
        self._objective = objective_for(cases, start, loose=not start.carries_over)
        self._inferred: dict[str, int] = {}
        self._point = np.zeros(1 + len(COEFFICIENTS))
        self._slopes = np.zeros((len(self._measured_ms), len(self._point)))
        self._sketch_requests = max(_FEWEST_SKETCHED, _SKETCHED_IN_ALL // len(cases))
        # The search runs on sketches. This is how whole runs differed from them when last compared.
        self._sketch_bias = np.zeros(len(self._measured_ms))

    def fit(self) -> Fit:
        if not self._start.carries_over or self._level() > _FAR_LEVEL:
            self._approach()
        for number, inflation in enumerate(_NOISE_INFLATIONS, start=1):
            self._progress(f"fitting, round {number} of {len(_NOISE_INFLATIONS)}")
            self._improve(blurred(self._objective, inflation))
            if number == 1:
                self._try_distant_client()
            if inflation > 1 and (number == 1 or self._inferred or len(self._cases) <= _FEW_CASES):
                self._infer_settings()
        if all(case.scenario.server.async_scheduling is None for case in self._cases):
            self._try_other_scheduling()
        self._drop_unshown_settings()
        residuals = self._run_in_full()
        doubted = blurred(self._objective, _DOUBT)
        mixing = np.column_stack([IS_TIME, np.eye(len(COEFFICIENTS))])
        return Fit(
            profile=structs.replace(
                self._profile(self._inferred), constants=adjusted(self._start.constants, log_factors_at(self._point))
            ),
            log_factors=log_factors_at(self._point),
            prior_deviations=self._objective.prior_deviations[1:],
            deviations=np.sqrt(np.diag(mixing @ doubted.covariance(residuals, self._slopes) @ mixing.T)),
            has_effect=(np.abs(self._slopes[:, 1:]).max(axis=0) > 0).tolist(),
            inferred=self._inferred,
            fitted_ms=self._measured_ms * np.exp(residuals),
            left_out_ms=self._left_out_ms(),
            sensitivities=self._slopes[:, 0],
        )

    def _level(self) -> float:
        """If all steps are far off, start from their scale: the loss would take every figure for an outlier."""
        is_step = [figure.metric == "tpot" for case in self._cases for figure in case.figures]
        residuals = self._residuals({}, self._point)
        level = float(np.median(residuals[is_step] if any(is_step) else residuals))
        if abs(level) > _NEAR_RESIDUAL:
            self._objective = objective_for(self._cases, self._start, loose=True)
            self._point[0] = np.clip(-level, self._objective.lowest[0], self._objective.highest[0])
        return abs(level)

    def _approach(self) -> None:
        """A stand-in may be a hundred times too fast, and a CPU is not even a GPU slowed down."""
        self._progress("finding the scale of the server")
        for _ in range(_MAX_ROUNDS_FROM_AFAR):
            if self._is_near():
                return
            before = self._point
            self._improve(blurred(self._objective, _FAR_NOISE_INFLATION))
            if np.abs(self._point - before).max() < _SETTLED_MOVE:
                break
        if self._is_near():
            return
        deviations = np.where([True, *IS_TIME], LOOSE_SHARED_DEVIATION, self._objective.prior_deviations)
        self._objective = replace(self._objective, prior_deviations=deviations)
        objective = blurred(self._objective, _NOISE_INFLATIONS[0])
        for _ in range(_LEAPING_ROUNDS):
            self._point = leap(objective, partial(self._residuals, self._inferred), self._point)
            self._improve(objective)
            self._infer_settings()

    def _is_near(self) -> bool:
        return bool(np.quantile(np.abs(self._residuals({}, self._point)), 0.8) < _NEAR_RESIDUAL)

    def _improve(self, objective: Objective) -> None:
        self._run_in_full()
        residuals_at = partial(self._residuals, self._inferred)
        self._slopes = measure_slopes(residuals_at, self._point)
        self._point = descend(objective, residuals_at, self._slopes, self._point, _MOVES_A_ROUND)

    def _try_distant_client(self) -> None:
        """A network or a gateway can add more to each TTFT than the server takes, far beyond the prior."""
        is_ttft = np.array([figure.metric == "ttft" for case in self._cases for figure in case.figures])
        residuals = self._residuals(self._inferred, self._point)
        quickest = int(np.argmin(np.where(is_ttft, self._measured_ms, np.inf)))
        if not is_ttft.any() or residuals[quickest] > -_FAR_LEVEL or self._start.hardware.front_end:
            return
        kept = self._objective, self._point, self._slopes
        index = 1 + list(COEFFICIENTS).index("front_end")
        is_front_end = np.arange(len(self._point)) == index
        deviations = np.where(is_front_end, LOOSE_SHARED_DEVIATION, self._objective.prior_deviations)
        self._objective = replace(self._objective, prior_deviations=deviations)
        objective = blurred(self._objective, _NOISE_INFLATIONS[0])
        loss = objective.loss(residuals, self._point)
        delay_ms = 1e3 * adjusted(self._start.constants, log_factors_at(self._point)).front_end_s
        missing_ms = -self._measured_ms[quickest] * np.expm1(residuals[quickest])
        leapt = self._point + is_front_end * np.log1p(missing_ms / delay_ms)
        self._point = np.minimum(leapt, objective.highest)
        self._improve(objective)
        if objective.loss(self._residuals(self._inferred, self._point), self._point) >= loss:
            self._objective, self._point, self._slopes = kept

    def _try_other_scheduling(self) -> None:
        """Async scheduling adds a step to TTFT and hides host time. Other terms mimic that, so it takes a refit."""
        self._progress("trying the other kind of scheduling")
        loss = self._objective.loss(self._run_in_full(), self._point)
        if loss < _SCHEDULING_EVIDENCE:
            return
        kept = self._inferred, self._point, self._slopes
        is_async = self._fleets(self._inferred, self._point)[0].pools[0].async_scheduling
        self._inferred = self._inferred | {"async_scheduling": not is_async}
        for inflation in _NOISE_INFLATIONS[-2:] if len(self._cases) <= _FEW_CASES else _NOISE_INFLATIONS[-1:]:
            self._improve(blurred(self._objective, inflation))
        other_loss = self._objective.loss(self._run_in_full(), self._point)
        if other_loss > min(loss - _SCHEDULING_EVIDENCE, loss * _SCHEDULING_LOSS_SHARE):
            self._inferred, self._point, self._slopes = kept

    def _infer_settings(self) -> None:
        """Take the best single change, for as long as one is clearly better."""
        names = open_settings(self._cases)
        while names and np.abs(self._residuals(self._inferred, self._point)).max() > _SUSPICIOUS_RESIDUAL:
            self._progress("trying the settings that are not stated")
            fleets = self._fleets(self._inferred, self._point)
            options = [(self._inferred, "")]
            for name in names:
                without = _without(self._inferred, name)
                options.append((without, name))
                values = candidates(name, self._cases, fleets, is_inferred=name in self._inferred)
                options += [(without | {name: value}, name) for value in values]
            best, name = min(options, key=lambda option: self._merit(self._objective, option[0])[1])
            if not name:
                return
            if name == "kv_tokens" and name in best:
                finer = [best | {name: tokens} for tokens in kv_refinements(best[name], self._cases)]
                best = min(best, *finer, key=lambda option: self._merit(self._objective, option)[1])
            names.remove(name)
            self._inferred = best
            self._run_in_full()
            self._point = descend(self._objective, partial(self._residuals, best), self._slopes, self._point, 2)

    def _merit(self, objective: Objective, inferred: dict[str, int]) -> tuple[Floats, float]:
        """Where the coefficients would go under these settings, and the loss with the price of believing them."""
        try:
            residuals = self._residuals(inferred, self._point)
        except InputError:
            return self._point, np.inf
        if not all(self._is_shown(name, inferred, objective) for name in inferred.keys() & CAPACITIES):
            return self._point, np.inf
        point, loss = blurred(objective, _DOUBT).solve_linear(residuals, self._slopes, self._point)
        return point, loss + sum(EVIDENCE_NEEDED.get(name, 0) for name in inferred)

    def _is_shown(self, name: str, inferred: dict[str, int], objective: Objective, within: float = np.inf) -> bool:
        """Whether the figures that a setting moves come nearer to the measured ones, and `within` this residual.

        A capacity shows in who waits. A cheaper batch explains a low TPOT just as well as a smaller one does.
        """
        try:
            with_it, without = (self._residuals(each, self._point) for each in (inferred, _without(inferred, name)))
        except InputError:
            # Without it, a request that was served would not fit.
            return True
        is_moved = (np.abs(with_it - without) > _VISIBLE_MOVE) & (objective.weights > 0)
        if name in CAPACITIES:
            is_moved &= [figure.metric != "tpot" for case in self._cases for figure in case.figures]
        misses, other_misses = np.abs(with_it[is_moved]), np.abs(without[is_moved])
        return bool(misses.sum() < other_misses.sum() and np.median(misses) < within)

    def _drop_unshown_settings(self) -> None:
        """A setting that only makes a bad fit less bad would be an invention."""
        for name in sorted(self._inferred.keys() & EVIDENCE_NEEDED):
            self._run_in_full()
            if not self._is_shown(name, self._inferred, self._objective, _EXPLAINED_RESIDUAL):
                self._inferred = _without(self._inferred, name)
                self._improve(self._objective)

    def _left_out_ms(self) -> Floats | None:
        """Each fold refits from the whole fit's slopes, and keeps its settings only if the rest support them."""
        loads = zip(load_numbers(self._cases), self._cases, strict=True)
        periods = [(load, figure.period) for load, case in loads for figure in case.figures]
        numbers = {period: number for number, period in enumerate(dict.fromkeys(periods))}
        if len(numbers) < 2:
            return None
        folds = np.array([numbers[period] % _MAX_FOLDS for period in periods])
        left_out_ms = np.empty(len(folds))
        case_rows = np.split(np.arange(len(folds)), np.cumsum([len(case.figures) for case in self._cases])[:-1])
        for fold in range(folds.max() + 1):
            self._progress(f"leaving out part {fold + 1} of {folds.max() + 1}")
            objective = replace(self._objective, weights=self._objective.weights * (folds != fold))
            doubtful = self._inferred.keys() & EVIDENCE_NEEDED
            options = [self._inferred, *(_without(self._inferred, name) for name in sorted(doubtful))]
            merits = [(*self._merit(objective, inferred), inferred) for inferred in options]
            point, _, inferred = min(merits, key=lambda merit: merit[1])
            point = descend(objective, partial(self._residuals, inferred), self._slopes, point, 2)
            for case, fleet, rows in zip(self._cases, self._fleets(inferred, point), case_rows, strict=True):
                if (is_left_out := folds[rows] == fold).any():
                    left_out_ms[rows[is_left_out]] = case.predict(fleet)[is_left_out]
        return left_out_ms

    def _profile(self, inferred: dict[str, int]) -> Profile:
        return structs.replace(self._start, server=structs.replace(self._start.server, **inferred))

    def _fleets(self, inferred: dict[str, int], point: Floats) -> list[FleetSpec]:
        profile, constants = self._profile(inferred), adjusted(self._start.constants, log_factors_at(point))
        return [case.fleet(profile, constants) for case in self._cases]

    def _residuals(self, inferred: dict[str, int], point: Floats) -> Floats:
        return self._simulate(inferred, point, self._sketch_requests) + self._sketch_bias

    def _run_in_full(self) -> Floats:
        residuals = self._simulate(self._inferred, self._point, None)
        self._sketch_bias = residuals - self._simulate(self._inferred, self._point, self._sketch_requests)
        return residuals

    def _simulate(self, inferred: dict[str, int], point: Floats, sketch_requests: int | None) -> Floats:
        pairs = zip(self._cases, self._fleets(inferred, point), strict=True)
        predicted_ms = np.concatenate([case.predict(fleet, sketch_requests) for case, fleet in pairs])
        residuals: Floats = np.log(predicted_ms / self._measured_ms)
        return residuals


def _without(inferred: dict[str, int], name: str) -> dict[str, int]:
    return {other: value for other, value in inferred.items() if other != name}
