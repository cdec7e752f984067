"""The report of `calibrate`: how well the profile fits, and which of its factors the measurements pin down."""

from fleetfit.calibration.results import CalibrationResult, Score
from fleetfit.hardware import Parallelism
from fleetfit.report import phrases, sections
from fleetfit.report.blocks import Blocks, Headline, Line, Table, left


def report(result: CalibrationResult) -> Blocks:
    profile, seen, hardware = result.profile, result.profile.seen, result.profile.hardware
    where = "" if result.output is None else f", written to {result.output}"
    yield Headline(f"Profile of {hardware.model} on {hardware.gpu} at {Parallelism.of(hardware)}{where}")
    if profile.error:
        yield Line(f"By the points left out of the fit, {phrases.error_bounds(profile.error)}.")
    yield Line(
        f"It saw prompts of {phrases.count_range(*seen.prompt_tokens)} tokens, "
        f"outputs of {phrases.count_range(*seen.output_tokens)}, "
        f"and {phrases.count_range(*seen.running_requests)} requests at once on a replica."
    )
    errors = [
        [
            name,
            f"{result.left_out.get(name, fitted).points:,}",
            *(_median_error(scores.get(name)) for scores in (result.uncalibrated, result.fitted, result.left_out)),
            f"{result.left_out[name].worst_percent:+.1f}%" if result.left_out else "-",
        ]
        for name, fitted in result.fitted.items()
    ]
    yield Table([left("median error"), "points", "uncalibrated", "fitted", "left out", "worst left out"], errors)
    if pinned := [
        [name, f"{each.factor:.2f}", each.meaning] for name, each in result.coefficients.items() if each.pinned
    ]:
        yield Table([left("coefficient"), "factor", left("")], pinned)
    if profile.unpinned:
        yield Line(f"Not pinned down: {', '.join(profile.unpinned)}. Other lengths and loads would tell them apart.")
    yield from sections.remarks(result.warnings, result.notes)


def _median_error(score: Score | None) -> str:
    return "-" if score is None else f"{score.median_absolute_percent:.1f}%"
