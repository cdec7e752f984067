"""Fits the coefficients of one deployment, infers the server settings that nobody stated, and cross-validates.

The fit's parameters are logarithms. The first is of a factor on every time at once, since most of the roofline
model's error is shared, and the rest are of each of the cost model's `FACTORS`. A residual is the logarithm of a
figure's predicted value over its measured one.

A simulation is costly to run and slightly noisy. So the slopes are measured once a round, and reused for several moves.
SciPy solves the linear problem of each move. Given the simulation itself, it would measure them again after every one.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np
from msgspec import structs

from fleetfit.calibration.case import Case, Figure, load_numbers
from fleetfit.calibration.results import FittedCoefficient
from fleetfit.engine import FleetSpec
from fleetfit.errors import InputError
from fleetfit.hardware import FACTORS, UNKNOWN, CostConstants, Profile
from fleetfit.hardware.constants import Factor, calibrated
from fleetfit.simulation.profiles import running_requests
from fleetfit.simulation.target import Progress
from fleetfit.units import MS_PER_S
from fleetfit.workload.trace import Floats, Mask

# The residual of a mean or a median that is put down to chance. That of another percentile is so many times more.
_NOISE, _TAIL_NOISE_FACTOR = {"ttft": 0.05, "tpot": 0.015, "e2e": 0.015}, 2.0
# The figures of a metric other than its primary one share this weight.
_SECONDARY_WEIGHT = 0.6
# The prior deviation of the shared parameter, and how the priors widen when the roofline model is far off.
_SHARED_DEVIATION, _WIDE_DEVIATION, _WIDE_EXTRA_DEVIATION = 0.2, 3.0, 0.7
# The first rounds overstate the noise, so that figures far from the start are not taken for outliers.
_NOISE_BY_ROUND, _NOISE_FROM_AFAR = (5.0, 2.0, 1.0), 20.0
# Slopes are rough and errors are related, so the measurements are judged as if they were this much noisier.
_CAUTION = 2.0
_MOVES_PER_ROUND, _MAX_ROUNDS_FROM_AFAR, _FAR_SEARCH_ROUNDS, _MAX_FOLDS = 3, 5, 2, 5
_NEAR_RESIDUAL, _FAR_RESIDUAL, _SETTLED_MOVE = 0.4, 0.8, 0.3
# The search cuts the loads short, to about this many requests in all and no fewer than this many each.
_SEARCH_REQUESTS, _MIN_SEARCH_REQUESTS_PER_CASE = 10_000, 250
# With more cases than this, the searches for unstated settings are shorter.
_FEW_CASES = 16
# A coefficient is pinned down if its deviation falls below this share of the prior one, and below this size.
_PINNED_SHARE, _PINNED_DEVIATION = 0.7, 0.25

# Slopes are taken over a wide step, so that the simulation's small jumps do not swamp them.
_SLOPE_STEP = 0.15
# The linear problem is trusted this far from where it was set up.
_MAX_MOVE = 1.0
# A move that promises to lower the loss by less than this is not tried.
_SETTLED_LOSS = 0.02
_FAR_MOVES, _WAIT_MOVES = (-2.0, 2.0, 4.0), (-6, -4, -3, -2, -1, 0, 1, 2, 3)

# The settings that can be inferred, and how much each must lower the loss to be believed.
_EVIDENCE_NEEDED = {"kv_tokens": 3.0, "max_num_batched_tokens": 3.0, "max_num_seqs": 4.0}
# These two make requests wait once they are reached, and do nothing before.
_CAPACITIES = ("kv_tokens", "max_num_seqs")
# The other kind of scheduling is believed if it lowers the loss by this much, and to this share.
_SCHEDULING_EVIDENCE, _SCHEDULING_LOSS_SHARE = 4.0, 0.85
# A smaller residual than this is no sign of a wrong setting.
_SUSPICIOUS_RESIDUAL = 0.12
# A setting shows in the figures that it moves by this much, if their residuals are then this small.
_VISIBLE_MOVE, _EXPLAINED_RESIDUAL = 0.05, 0.5
# Servers on hardware that we do not know, such as CPUs, often take the small number of tokens per step.
_TOKENS_PER_STEP, _SMALL_TOKENS_PER_STEP = (2_048, 4_096, 8_192, 16_384), 512
_KV_GRID_STEP, _KV_GRID_POINTS, _KV_REFINEMENTS = 1.25, 14, (0.88, 0.92, 0.96, 1.04, 1.08, 1.13)
_KV_TOKENS_MULTIPLE = 64
# A factor with no bounds of its own stays within this logarithm.
_MAX_LOG_FACTOR = 12.0

# Server settings by name, such as {"kv_tokens": 50_000}.
_Settings = dict[str, int]


@dataclass(frozen=True, kw_only=True)
class Fit:
    profile: Profile
    coefficients: dict[str, FittedCoefficient]
    inferred: dict[str, int]
    # The arrays have one value per figure. With a single load nothing can be left out, and `left_out_ms` is None.
    fitted_ms: Floats
    left_out_ms: Floats | None
    # How many percent each figure grows when every time grows by one percent.
    sensitivities: Floats


@dataclass(frozen=True, kw_only=True)
class _Objective:
    """A Cauchy loss, under which a residual that nothing explains has little pull, and a normal prior about 0."""

    # Each residual has a size that is put down to chance, and a weight. A weight of 0 leaves it out.
    noise: Floats
    weights: Floats
    # Each parameter has a standard deviation before the fit, and bounds.
    prior_deviations: Floats
    lowest: Floats
    highest: Floats

    def noisier(self, factor: float) -> "_Objective":
        return replace(self, noise=self.noise * factor)

    def within_bounds(self, parameters: Floats) -> Floats:
        return np.clip(parameters, self.lowest, self.highest)

    def loss(self, residuals: Floats, parameters: Floats) -> float:
        misfit = self.weights @ np.log1p((residuals / self.noise) ** 2)
        return float(misfit + np.sum((parameters / self.prior_deviations) ** 2))

    def solve_linear(self, residuals: Floats, slopes: Floats, parameters: Floats) -> tuple[Floats, float]:
        """Return the best parameters nearby and their loss, supposing that the slopes hold."""
        from scipy.optimize import least_squares

        count, scaled = len(residuals), slopes / self.noise[:, None]
        jacobian = np.vstack([scaled, np.diag(1 / self.prior_deviations)])
        offset = np.concatenate([residuals / self.noise - scaled @ parameters, np.zeros(len(parameters))])

        def loss_and_derivatives(squares: Floats) -> Floats:
            rho = np.stack([squares, np.ones_like(squares), np.zeros_like(squares)])
            # With no second derivative this is reweighted least squares, which stays stable far from the optimum.
            rho[:2, :count] = self.weights * [np.log1p(squares[:count]), 1 / (1 + squares[:count])]
            return rho

        def scaled_residuals(trial: Floats, /) -> Floats:
            return jacobian @ trial + offset

        def constant_jacobian(_: Floats, /) -> Floats:
            return jacobian.copy()  # SciPy rescales it in place.

        solution = least_squares(
            scaled_residuals,
            parameters,
            jac=constant_jacobian,
            bounds=(np.maximum(self.lowest, parameters - _MAX_MOVE), np.minimum(self.highest, parameters + _MAX_MOVE)),
            loss=cast(Any, loss_and_derivatives),
            ftol=1e-4,
        )
        return solution.x, 2 * float(solution.cost)

    def covariance(self, residuals: Floats, slopes: Floats) -> Floats:
        """Return the covariance of the parameters after the fit."""
        precision = self.weights / (self.noise**2 + residuals**2)
        information = slopes.T @ (precision[:, None] * slopes) + np.diag(self.prior_deviations**-2.0)
        return np.linalg.inv(information).astype(np.float64)


class Fitter:
    """Fits the constants of `start`, an uncalibrated profile. Each stage improves the best fit so far."""

    def __init__(self, cases: Sequence[Case], start: Profile, progress: Progress) -> None:
        self._cases, self._start, self._progress = cases, start, progress
        self._measured_ms = np.concatenate([case.measured_ms for case in cases])
        self._metrics = np.array([figure.metric for case in cases for figure in case.figures])
        # The wait of a fresh server is fitted apart. Otherwise it would pass for a slow front end or prefill.
        has_wait = any(case.assumed_under(start).compile_s for case in cases)
        self._factors = {name: factor for name, factor in FACTORS.items() if has_wait or name != "compiling"}
        self._is_time = np.array([factor.is_time for factor in self._factors.values()])
        self._objective = self._first_objective(wide=not start.carries_over)
        self._inferred: _Settings = {}
        self._parameters = np.zeros(1 + len(self._factors))
        self._slopes = np.zeros((len(self._measured_ms), len(self._parameters)))
        self._search_requests = max(_MIN_SEARCH_REQUESTS_PER_CASE, _SEARCH_REQUESTS // len(cases))
        # How the residuals of the whole loads differed from those of the short ones, when they were last compared.
        self._short_run_bias = np.zeros(len(self._measured_ms))

    def fit(self) -> Fit:
        is_far = not self._start.carries_over or self._match_step_time() > _FAR_RESIDUAL
        if "compiling" in self._factors:
            self._match_wait()
        if is_far:
            self._approach_from_afar()
        for number, noise in enumerate(_NOISE_BY_ROUND, start=1):
            self._progress(f"fitting, round {number} of {len(_NOISE_BY_ROUND)}")
            self._improve(self._objective.noisier(noise))
            if number == 1:
                self._try_distant_client()
            if noise > 1 and (number == 1 or self._inferred or len(self._cases) <= _FEW_CASES):
                self._infer_settings()
        if all(case.scenario.server.async_scheduling is None for case in self._cases):
            self._try_other_scheduling()
        self._drop_unsupported_settings()
        residuals = self._run_in_full()
        return Fit(
            profile=self._profile(self._inferred, self._parameters),
            coefficients=self._coefficients(residuals),
            inferred=self._inferred,
            fitted_ms=self._measured_ms * np.exp(residuals),
            left_out_ms=self._cross_validate(),
            sensitivities=self._slopes[:, 0],
        )

    # The coefficients

    def _first_objective(self, *, wide: bool) -> _Objective:
        """Say how far each figure is trusted, and how far each factor may stray. `wide` lets the times stray far."""
        shared, own = _SHARED_DEVIATION, np.array([factor.deviation for factor in self._factors.values()])
        if wide:
            shared, own = _WIDE_DEVIATION, own + _WIDE_EXTRA_DEVIATION * self._is_time
        noise = [
            _NOISE[figure.metric] * (1 if figure.statistic in ("mean", "p50") else _TAIL_NOISE_FACTOR)
            for case in self._cases
            for figure in case.figures
        ]
        lowest, highest = np.array([_log_bounds(factor, self._start.constants) for factor in self._factors.values()]).T
        # A time's bounds are split evenly between the shared parameter and its own.
        return _Objective(
            noise=np.array(noise),
            weights=np.concatenate([_weights(case.figures) for case in self._cases]),
            prior_deviations=np.array([shared, *own]),
            lowest=np.array([lowest[0] / 2, *np.where(self._is_time, lowest / 2, lowest)]),
            highest=np.array([highest[0] / 2, *np.where(self._is_time, highest / 2, highest)]),
        )

    def _sizes(self, parameters: Floats) -> dict[str, float]:
        """Return each whole factor, which for a time includes the shared one."""
        return dict(zip(self._factors, np.exp(parameters[1:] + parameters[0] * self._is_time).tolist(), strict=True))

    def _only(self, name: str) -> Mask:
        """Mark the parameter of this factor."""
        return np.array([False, *(other == name for other in self._factors)])

    def _match_wait(self) -> None:
        """Start from the best of many waits for compiling. It may be none, or several times the usual."""
        objective = self._objective.noisier(_NOISE_BY_ROUND[0])
        trials = (self._parameters + size * self._only("compiling") for size in _WAIT_MOVES)
        self._parameters = min(trials, key=lambda trial: self._loss(objective, {}, trial))

    def _match_step_time(self) -> float:
        """Return how far off the steps are, and start from their scale if that is far.

        Otherwise the robust loss would take every figure for an outlier.
        """
        is_tpot = self._metrics == "tpot"
        residuals = self._residuals({}, self._parameters)
        offset = float(np.median(residuals[is_tpot] if is_tpot.any() else residuals))
        if abs(offset) > _NEAR_RESIDUAL:
            self._objective = self._first_objective(wide=True)
            self._parameters[0] = np.clip(-offset, self._objective.lowest[0], self._objective.highest[0])
        return abs(offset)

    def _approach_from_afar(self) -> None:
        """Get near a server that is very unlike the start.

        The stand-in for unknown hardware may be a hundred times too fast, and a CPU is not just a slow GPU.
        """
        self._progress("finding the scale of the server")
        for _ in range(_MAX_ROUNDS_FROM_AFAR):
            if self._is_near():
                return
            before = self._parameters
            self._improve(self._objective.noisier(_NOISE_FROM_AFAR))
            if np.abs(self._parameters - before).max() < _SETTLED_MOVE:
                break
        if self._is_near():
            return
        objective = self._widen_priors(np.append(True, self._is_time))
        for _ in range(_FAR_SEARCH_ROUNDS):
            self._search_far(objective)
            self._improve(objective)
            self._infer_settings()

    def _search_far(self, objective: _Objective) -> None:
        """Try each parameter far from where it is, since a factor that is too small to matter has no slope to follow.

        The shared parameter is moved to make up for each trial.
        """
        shared, *directions = np.eye(len(self._parameters))
        for direction in directions:
            trials = [self._parameters]
            for size in _FAR_MOVES:
                moved = objective.within_bounds(self._parameters + size * direction)
                shift = np.median(self._residuals(self._inferred, moved))
                trials.append(objective.within_bounds(moved - shift * shared))
            self._parameters = min(trials, key=lambda trial: self._loss(objective, self._inferred, trial))

    def _is_near(self) -> bool:
        return bool(np.quantile(np.abs(self._residuals({}, self._parameters)), 0.8) < _NEAR_RESIDUAL)

    def _widen_priors(self, chosen: Mask) -> _Objective:
        """Let the chosen parameters go far, and return the objective for a first round with them."""
        deviations = np.where(chosen, _WIDE_DEVIATION, self._objective.prior_deviations)
        self._objective = replace(self._objective, prior_deviations=deviations)
        return self._objective.noisier(_NOISE_BY_ROUND[0])

    def _improve(self, objective: _Objective) -> None:
        """Do one round: measure the slopes, and descend along them."""
        self._run_in_full()
        here = self._residuals(self._inferred, self._parameters)
        # They are taken backwards, so that a load near saturation is not pushed into it.
        behind = self._parameters - _SLOPE_STEP * np.eye(len(self._parameters))
        self._slopes = np.column_stack([here - self._residuals(self._inferred, each) for each in behind]) / _SLOPE_STEP
        self._parameters = self._descend(objective, self._inferred, self._parameters, _MOVES_PER_ROUND)

    def _descend(self, objective: _Objective, settings: _Settings, parameters: Floats, moves: int = 2) -> Floats:
        """Follow the slopes for as long as the simulation itself shows a lower loss, and for at most these moves."""
        for _ in range(moves):
            residuals = self._residuals(settings, parameters)
            loss = objective.loss(residuals, parameters)
            target, promised_loss = objective.solve_linear(residuals, self._slopes, parameters)
            if loss - promised_loss < _SETTLED_LOSS:
                break
            trials = [parameters + share * (target - parameters) for share in (1, 0.5, 0.2)]
            better = next((trial for trial in trials if self._loss(objective, settings, trial) < loss), None)
            if better is None:
                break
            parameters = better
        return parameters

    def _try_distant_client(self) -> None:
        """Try a front end far slower than the prior allows, as a network or a gateway may add that to every TTFT."""
        is_ttft = self._metrics == "ttft"
        residuals = self._residuals(self._inferred, self._parameters)
        quickest = int(np.argmin(np.where(is_ttft, self._measured_ms, np.inf)))
        if not is_ttft.any() or residuals[quickest] > -_FAR_RESIDUAL or self._start.hardware.front_end:
            return
        kept = self._objective, self._parameters, self._slopes
        is_front_end = self._only("front_end")
        objective = self._widen_priors(is_front_end)
        loss = objective.loss(residuals, self._parameters)
        delay_ms = MS_PER_S * self._profile({}, self._parameters).constants.front_end_s
        missing_ms = -self._measured_ms[quickest] * np.expm1(residuals[quickest])
        moved = self._parameters + is_front_end * np.log1p(missing_ms / delay_ms)
        self._parameters = np.minimum(moved, objective.highest)
        self._improve(objective)
        if self._loss(objective, self._inferred, self._parameters) >= loss:
            self._objective, self._parameters, self._slopes = kept

    def _coefficients(self, residuals: Floats) -> dict[str, FittedCoefficient]:
        """Describe the coefficients that have an effect on some figure."""
        covariance = self._objective.noisier(_CAUTION).covariance(residuals, self._slopes)
        mixing = np.column_stack([self._is_time, np.eye(len(self._factors))])
        deviations = np.sqrt(np.diag(mixing @ covariance @ mixing.T))
        widest = np.minimum(_PINNED_SHARE * self._objective.prior_deviations[1:], _PINNED_DEVIATION)
        factors, is_pinned = self._sizes(self._parameters), (deviations < widest).tolist()
        return {
            name: FittedCoefficient(meaning=each.meaning, factor=round(factors[name], 3), pinned=is_pinned[index])
            for index, (name, each) in enumerate(self._factors.items())
            if self._slopes[:, 1 + index].any()
        }

    # The settings that nobody stated

    def _infer_settings(self) -> None:
        """Make the best change to one setting, for as long as there is one that is clearly better."""
        servers = [case.scenario.server for case in self._cases]
        names = [name for name in _EVIDENCE_NEEDED if all(getattr(server, name) is None for server in servers)]
        while names and np.abs(self._residuals(self._inferred, self._parameters)).max() > _SUSPICIOUS_RESIDUAL:
            self._progress("trying the settings that are not stated")
            options = [(self._inferred, "")]
            for name in names:
                without = _without(self._inferred, name)
                options += [(without, name), *((without | {name: value}, name) for value in self._candidates(name))]
            best, name = min(options, key=lambda option: self._evaluate(option[0], self._objective)[1])
            if not name:
                return
            if name == "kv_tokens" and name in best:
                sizes = self._usable_kv_tokens([best[name] * factor for factor in _KV_REFINEMENTS])
                finer = [best | {name: tokens} for tokens in sizes]
                best = min(best, *finer, key=lambda settings: self._evaluate(settings, self._objective)[1])
            names.remove(name)
            self._inferred = best
            self._run_in_full()
            self._parameters = self._descend(self._objective, best, self._parameters)

    def _candidates(self, name: str) -> list[int]:
        """Return the values of a setting that are worth trying."""
        hardware = self._cases[0].scenario.hardware
        if name == "max_num_batched_tokens":
            return [*_TOKENS_PER_STEP, _SMALL_TOKENS_PER_STEP] if hardware.gpu == UNKNOWN else [*_TOKENS_PER_STEP]
        fleets = self._fleets()
        batches = [(case, _largest_batch(case, fleet)) for case, fleet in zip(self._cases, fleets, strict=True)]
        if name == "max_num_seqs":
            doublings = int(max(requests for _, requests in batches)).bit_length()
            return [1 << doubling for doubling in range(max(0, doublings - 5), doublings + 1)]
        most_tokens = max(requests * sum(case.mean_tokens) for case, requests in batches)
        sizes = [most_tokens / _KV_GRID_STEP**step for step in range(_KV_GRID_POINTS)]
        if hardware.gpu != UNKNOWN and hardware.kv_cache_dtype == "auto" and name not in self._inferred:
            # A cache well over our estimate is most likely in FP8. It goes first, so that it wins ties.
            pool = fleets[0].decode_pool
            sizes.insert(0, 2 * pool.blocks * pool.block_size)
        return self._usable_kv_tokens(sizes)

    def _usable_kv_tokens(self, sizes: list[float]) -> list[int]:
        """Round the sizes down to whole blocks, and keep those that hold the longest request."""
        longest_tokens = max(case.traffic.longest_request_tokens for case in self._cases)
        whole = (int(size) // _KV_TOKENS_MULTIPLE * _KV_TOKENS_MULTIPLE for size in sizes)
        return [tokens for tokens in whole if tokens >= longest_tokens]

    def _evaluate(self, settings: _Settings, objective: _Objective) -> tuple[Floats, float]:
        """Estimate the best parameters under these settings, and their loss plus the evidence that is needed."""
        try:
            residuals = self._residuals(settings, self._parameters)
        except InputError:
            return self._parameters, np.inf
        if not all(self._is_supported(name, settings, objective) for name in settings.keys() & _CAPACITIES):
            return self._parameters, np.inf
        parameters, loss = objective.noisier(_CAUTION).solve_linear(residuals, self._slopes, self._parameters)
        return parameters, loss + sum(_EVIDENCE_NEEDED.get(name, 0) for name in settings)

    def _is_supported(self, name: str, settings: _Settings, objective: _Objective, within: float = np.inf) -> bool:
        """Whether the figures that a setting moves come nearer to the measured ones, and `within` this residual."""
        try:
            with_it = self._residuals(settings, self._parameters)
            without = self._residuals(_without(settings, name), self._parameters)
        except InputError:
            # Without the setting, a request that was served would not fit.
            return True
        is_moved = (np.abs(with_it - without) > _VISIBLE_MOVE) & (objective.weights > 0)
        if name in _CAPACITIES:
            # A capacity shows only in waiting. A cheaper batch explains a low TPOT as well as a smaller one does.
            is_moved &= self._metrics != "tpot"
        misses, other_misses = np.abs(with_it[is_moved]), np.abs(without[is_moved])
        return bool(misses.sum() < other_misses.sum() and np.median(misses) < within)

    def _try_other_scheduling(self) -> None:
        """Async scheduling adds a step to TTFT and hides host time. Other terms mimic that, so it takes a new fit."""
        self._progress("trying the other kind of scheduling")
        loss = self._objective.loss(self._run_in_full(), self._parameters)
        if loss < _SCHEDULING_EVIDENCE:
            return
        kept = self._inferred, self._parameters, self._slopes
        is_async = self._fleets()[0].prefill_pool.async_scheduling
        self._inferred = self._inferred | {"async_scheduling": not is_async}
        for noise in _NOISE_BY_ROUND[-2:] if len(self._cases) <= _FEW_CASES else _NOISE_BY_ROUND[-1:]:
            self._improve(self._objective.noisier(noise))
        other_loss = self._objective.loss(self._run_in_full(), self._parameters)
        if other_loss > min(loss - _SCHEDULING_EVIDENCE, loss * _SCHEDULING_LOSS_SHARE):
            self._inferred, self._parameters, self._slopes = kept

    def _drop_unsupported_settings(self) -> None:
        """A setting that only makes a bad fit less bad would be an invention."""
        for name in sorted(self._inferred.keys() & _EVIDENCE_NEEDED):
            self._run_in_full()
            if not self._is_supported(name, self._inferred, self._objective, _EXPLAINED_RESIDUAL):
                self._inferred = _without(self._inferred, name)
                self._improve(self._objective)

    # Cross-validation

    def _cross_validate(self) -> Floats | None:
        """Predict each figure in ms from a fit that leaves out its load, or its period of a run.

        Each fold starts from the whole fit's slopes, and keeps an inferred setting only if its own figures support it.
        """
        loads = zip(load_numbers(self._cases), self._cases, strict=True)
        periods = [(load, figure.period) for load, case in loads for figure in case.figures]
        numbers = {period: number for number, period in enumerate(dict.fromkeys(periods))}
        if len(numbers) < 2:
            return None
        folds = np.array([numbers[period] % _MAX_FOLDS for period in periods])
        left_out_ms = np.empty(len(folds))
        case_rows = np.split(np.arange(len(folds)), np.cumsum([len(case.figures) for case in self._cases])[:-1])
        doubtful = sorted(self._inferred.keys() & _EVIDENCE_NEEDED)
        options = [self._inferred, *(_without(self._inferred, name) for name in doubtful)]
        for fold in range(folds.max() + 1):
            self._progress(f"leaving out part {fold + 1} of {folds.max() + 1}")
            objective = replace(self._objective, weights=self._objective.weights * (folds != fold))
            evaluated = [(*self._evaluate(settings, objective), settings) for settings in options]
            parameters, _, settings = min(evaluated, key=lambda option: option[1])
            parameters = self._descend(objective, settings, parameters)
            profile = self._profile(settings, parameters)
            for case, rows in zip(self._cases, case_rows, strict=True):
                if (is_left_out := folds[rows] == fold).any():
                    left_out_ms[rows[is_left_out]] = case.predict_under(profile)[is_left_out]
        return left_out_ms

    # Simulation

    def _loss(self, objective: _Objective, settings: _Settings, parameters: Floats) -> float:
        return objective.loss(self._residuals(settings, parameters), parameters)

    def _residuals(self, settings: _Settings, parameters: Floats) -> Floats:
        """Estimate the residuals quickly, from loads that are cut short."""
        return self._simulate(settings, parameters, self._search_requests) + self._short_run_bias

    def _run_in_full(self) -> Floats:
        """Return the residuals of the whole loads at the best parameters so far, and correct `_residuals` by them."""
        residuals = self._simulate(self._inferred, self._parameters, None)
        self._short_run_bias = residuals - self._simulate(self._inferred, self._parameters, self._search_requests)
        return residuals

    def _simulate(self, settings: _Settings, parameters: Floats, max_requests: int | None) -> Floats:
        profile = self._profile(settings, parameters)
        predicted_ms = np.concatenate([case.predict_under(profile, max_requests) for case in self._cases])
        residuals: Floats = np.log(predicted_ms / self._measured_ms)
        return residuals

    def _fleets(self) -> list[FleetSpec]:
        profile = self._profile(self._inferred, self._parameters)
        return [case.fleet_spec(profile) for case in self._cases]

    def _profile(self, settings: _Settings, parameters: Floats) -> Profile:
        constants = calibrated(self._start.constants, self._sizes(parameters))
        return structs.replace(self._start, server=structs.replace(self._start.server, **settings), constants=constants)


def _log_bounds(factor: Factor, constants: CostConstants) -> tuple[float, float]:
    """Return the lowest and the highest logarithm of a factor. The range always includes the start."""
    if not factor.bounds:
        return -_MAX_LOG_FACTOR, _MAX_LOG_FACTOR
    lowest, highest = np.log(np.array(factor.bounds) / getattr(constants, factor.constants[0]))
    return min(lowest, 0), max(highest, 0)


def _weights(figures: Sequence[Figure]) -> Floats:
    """Weigh the figures of one case. End-to-end time gets no weight beside TTFT and TPOT, as it adds nothing."""
    has_parts = {"ttft", "tpot"} <= {figure.metric for figure in figures}
    secondary = [figure.metric for figure in figures if not figure.is_primary]
    weights = [1.0 if f.is_primary else _SECONDARY_WEIGHT / secondary.count(f.metric) for f in figures]
    return np.array([0.0 if has_parts and f.metric == "e2e" else w for f, w in zip(figures, weights, strict=True)])


def _largest_batch(case: Case, fleet: FleetSpec) -> float:
    """Return the most requests that one replica is asked to run at once."""
    if clients := case.traffic.clients:
        return clients / fleet.decode_pool.replicas
    return float(running_requests(case.run(fleet)).max())


def _without(settings: _Settings, name: str) -> _Settings:
    return {other: value for other, value in settings.items() if other != name}
