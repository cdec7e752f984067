"""A whole page, with its styles, its scripts and Plotly inside."""

import re
from collections.abc import Iterable
from importlib.metadata import version
from importlib.resources import files
from string import Template
from typing import NamedTuple

from fleetfit.report.html.blocks import Section
from fleetfit.report.html.markup import Content, Html, join, tag

_STYLES = ("theme.css", "page.css", "blocks.css", "scrubber.css", "print.css")
_SCRIPTS = ("charts.js", "scrubber.js", "page.js")


class Report(NamedTuple):
    # What kind of page it is, and its title in a browser's tab.
    kind: str
    title: str
    answer: Content
    sections: Iterable[Section | None]


def render(report: Report, *last_sections: Section) -> str:
    from plotly.offline import get_plotlyjs

    sections = [section for section in (*report.sections, *last_sections) if section]
    return Template(_asset("page.html")).substitute(
        kind=join(report.kind),
        title=join(report.title),
        version=version("fleetfit"),
        menu=join(tag("a", section.name, href=f"#{_anchor(section)}") for section in sections),
        answer=join(report.answer),
        sections=join(map(_section, sections)),
        styles="\n".join(map(_asset, _STYLES)),
        plotly=get_plotlyjs(),
        scripts="\n".join(map(_asset, _SCRIPTS)),
    )


def _section(section: Section) -> Html:
    finding = section.finding and tag("p.finding", section.finding)
    return tag("section", tag("header", tag("h2", section.title), finding), section.body, id=_anchor(section))


def _anchor(section: Section) -> str:
    return re.sub(r"\W+", "-", section.name.lower())


def _asset(name: str) -> str:
    return (files("fleetfit.report.html") / "assets" / name).read_text(encoding="utf-8")
