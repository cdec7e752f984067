"""What a user should know before trusting a profile."""

from collections.abc import Sequence

from fleetfit.calibration.results import CalibrationResult
from fleetfit.scenario.catalogue import as_flags
from fleetfit.simulation.resolving.profile_use import measured_deployment

_POOR_FIT_PERCENT = {"ttft": 25, "tpot": 10, "e2e": 10}
_FAR_FACTOR = 2
# Coefficients trade off against each other, so one may pass its peak a little in a sound fit.
_PEAK_TOLERANCE = 1.25


def warnings_about(result: CalibrationResult) -> tuple[str, ...]:
    warnings = []
    if not result.left_out:
        warnings.append(
            "One load leaves none to test on, so the error is taken to be that of no calibration. Measure more loads."
        )
    warnings += [
        f"The profile {miss}. Check --replicas, the other settings, the lengths and any count. "
        "The fit does not infer shared prefixes or speculative decoding."
        for miss in _misses(result)
    ]
    if far := _far_points(result):
        warnings.append(f"The profile {_far_miss(result)}, such as {far[0]}. Do not trust it at such loads.")
    if excess := _beyond_datasheet(result):
        warnings.append(
            f"The profile {excess}, which no GPU can. Check --replicas, --tp, --gpu, --model, --quantization and "
            "--kv-cache-dtype. Shared prefixes and speculative decoding also look like this."
        )
    physical = result.uncalibrated.get("tpot.mean") or result.uncalibrated.get("tpot.p50")
    if physical and not 1 / _FAR_FACTOR < (ratio := 1 + physical.median_percent / 100) < _FAR_FACTOR:
        warnings.append(
            f"The measured TPOT is {1 / ratio:.2g} times what this hardware should give. "
            "Check --model, --gpu, --tp and --quantization."
        )
    if result.inferred:
        flags = " ".join(as_flags({f"server.{name}": value for name, value in result.inferred.items()}))
        warnings.append(
            f"The measurements fit best with {flags}, which the profile keeps. State them if you know them."
        )
    if not result.profile.carries_over:
        warnings.append(
            "Without both --model and --gpu, the profile describes only the measured server: "
            "it cannot predict another model, GPU or --tp."
        )
    return tuple(warnings)


def lasting_doubts(result: CalibrationResult) -> tuple[str, ...]:
    """What whoever uses the profile must hear too. Each follows "The profile"."""
    return tuple(filter(None, (*_misses(result), _far_miss(result), _beyond_datasheet(result))))


def lockstep_warnings(origins: Sequence[str]) -> list[str]:
    if not origins:
        return []
    which = origins[0] if len(origins) == 1 else f"{origins[0]} and {len(origins) - 1:,} more"
    return [
        f"{which}: a closed loop with fixed or mean-only lengths. Simulated clients then stay in step, where real ones "
        "drift apart, so TTFT may be far off. If the lengths varied, give the real mix, such as 819..1024, "
        "in a table of loads or as a file of single requests."
    ]


def _misses(result: CalibrationResult) -> list[str]:
    return [
        f"misses {name} by a median of {score.median_absolute_percent:.0f}%"
        for name, score in (result.left_out or result.fitted).items()
        if name.endswith((".mean", ".p50"))
        and score.median_absolute_percent > _POOR_FIT_PERCENT[name.partition(".")[0]]
    ]


def _far_points(result: CalibrationResult) -> list[str]:
    missed = (c for c in result.comparisons if not 1 / _FAR_FACTOR < c.predicted_ms / c.measured_ms < _FAR_FACTOR)
    return list(dict.fromkeys(comparison.point for comparison in missed))


def _far_miss(result: CalibrationResult) -> str | None:
    far, points = _far_points(result), {comparison.point for comparison in result.comparisons}
    return f"misses {len(far):,} of {len(points):,} points by over a factor of {_FAR_FACTOR}" if far else None


def _beyond_datasheet(result: CalibrationResult) -> str | None:
    if not result.profile.carries_over:
        return None
    constants, deployment = result.profile.constants, measured_deployment(result.profile)
    weights, matmul = constants.memory_efficiency, constants.matmul_efficiency
    # Each factor that may apply is counted, so that these are the least shares of the peak.
    if deployment.gpu.generation == "blackwell":
        weights *= constants.blackwell_memory_efficiency
        matmul *= constants.blackwell_matmul_efficiency
    if deployment.model.experts:
        matmul *= constants.expert_matmul_efficiency
    if deployment.model.quantization not in (None, "bf16", "fp16", "fp32"):
        matmul *= constants.widening_efficiency
    shares = {"weights": weights, "matmul": matmul, "context": constants.kv_read_efficiency}
    name = max(shares, key=lambda name: shares[name] * (name in result.coefficients))
    if name not in result.coefficients or shares[name] <= _PEAK_TOLERANCE:
        return None
    return f"runs at {shares[name]:.1f} times the datasheet's peak in {result.coefficients[name].meaning}"
