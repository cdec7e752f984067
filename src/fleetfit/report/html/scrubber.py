"""Charts on one time axis under one cursor, each with its state at that cursor."""

from collections.abc import Sequence
from typing import NamedTuple

from fleetfit.report.html import blocks
from fleetfit.report.html.chart import Chart
from fleetfit.report.html.markup import Content, Html, data, tag

# The plot area's distance from a track's sides, in pixels. The cursor is placed by the same numbers.
_LEFT, _RIGHT = 62, 24


class Readout(NamedTuple):
    """A line beside a chart: its key to a colour, and its text at each position of the cursor, or one for all."""

    name: str
    texts: Sequence[str]
    color: str | None = None
    shape: str = "box"


class Track(NamedTuple):
    name: str
    chart: Chart
    readouts: Sequence[Readout]


class Group(NamedTuple):
    title: str
    caption: Content
    tracks: Sequence[Track]


def scrubber(
    groups: Sequence[Group],
    times: Sequence[str],
    places: Sequence[float],
    *,
    flagged: Sequence[tuple[int, int]] = (),
    flag_name: str = "",
    start: int = 0,
) -> Html:
    """The cursor has a position for each of `times`, at that share of the axis in `places`.

    `flagged` are spells, as first and last positions, that the reader can jump to.
    """
    spells = (
        tag("span", style=f"left:{first / len(times):.2%};width:{(last - first + 1) / len(times):.2%}")
        for first, last in flagged
    )
    slider = tag("input", type="range", min=0, max=len(times) - 1, value=start, aria_label="Time")
    jumps = [
        tag("button.previous", "\N{LEFTWARDS ARROW}", type="button", aria_label=f"Previous: {flag_name}"),
        tag("span", blocks.swatch("flag"), flag_name),
        tag("button.next", "\N{RIGHTWARDS ARROW}", type="button", aria_label=f"Next: {flag_name}"),
    ]
    controls = tag(
        "div.controls",
        tag("button.play", "Play", type="button"),
        tag("output.time", times[start], aria_live="off"),
        tag("div.slider", slider, tag("div.spells", spells, aria_hidden="true")),
        tag("div.jumps", jumps) if flagged else None,
    )
    keys = "Drag on any chart. On the slider: arrow keys step, Page Up and Page Down leap, Space plays"
    return tag(
        "div.scrubber",
        data(
            {"times": times, "places": [round(place, 5) for place in places], "jumps": [first for first, _ in flagged]}
        ),
        controls,
        (_group(group, start) for group in groups),
        tag("p.keys", keys + (", and N and P jump to the next and previous marked spell." if flagged else ".")),
        style=f"--left:{_LEFT}px;--right:{_RIGHT}px",
    )


def _group(group: Group, start: int) -> Html:
    tracks = (_track(track, group.title, start, track is group.tracks[-1]) for track in group.tracks)
    return tag("div.tracks", tag("h3", group.title), tag("p.caption", group.caption), tracks)


def _track(track: Track, title: str, start: int, is_last: bool) -> Html:
    chart = track.chart
    x_axis = chart.x.layout() | ({} if is_last else {"title": {"text": ""}})
    margin = {"l": _LEFT, "r": _RIGHT, "t": 6, "b": 44 if is_last else 22}
    plot = chart.plot(
        f"{title} {track.name}".strip(),
        margin=margin,
        xaxis=x_axis | {"automargin": False},
        yaxis=chart.y.layout() | {"automargin": False},
        hovermode=False,
    )
    readouts = (
        tag(
            "div.readout",
            tag("dt", blocks.swatch(readout.color or "none", readout.shape), readout.name),
            tag("dd", readout.texts[min(start, len(readout.texts) - 1)]),
            data(readout.texts),
        )
        for readout in track.readouts
    )
    return tag(
        "div.track" + ".last" * is_last,
        track.name and tag("h4", track.name),
        tag("div.plot", plot, tag("div.cursor"), style=f"--bottom:{margin['b']}px"),
        tag("dl.readouts", readouts),
    )
