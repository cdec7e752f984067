"""HTML in which text stays text: whatever is not already `Html` is escaped."""

import json
from collections.abc import Iterable
from html import escape
from typing import TypeAlias

from fleetfit.text import printable


class Html(str):
    """Markup, safe to write into a page as it is."""

    __slots__ = ()


Content: TypeAlias = "str | Iterable[Content] | None"


def join(*contents: Content) -> Html:
    def markup(content: Content) -> str:
        if content is None or isinstance(content, Html):
            return content or ""
        if isinstance(content, str):
            return escape("\n".join(map(printable, content.split("\n"))))
        return "".join(map(markup, content))

    return Html(markup(contents))


def tag(selector: str, *contents: Content, **attributes: str | float | None) -> Html:
    """`tag("td.number", "5", aria_label="five")`. The selector is never a user's text."""
    name, *classes = selector.split(".")
    named = {"class": " ".join(filter(None, classes)) or None, **attributes}
    written = "".join(
        f' {key.replace("_", "-")}="{escape(printable(str(value)))}"'
        for key, value in named.items()
        if value is not None
    )
    return Html(f"<{name}{written}>" + ("" if name == "input" else f"{join(contents)}</{name}>"))


def data(value: object) -> Html:
    """JSON for the page's scripts. With no `<` in it, nothing can end its element."""
    text = json.dumps(value, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c")
    return tag("script", Html(text), type="application/json")
