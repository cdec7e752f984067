"""Finds the requests that are more than text for one set of weights. Their extra work is not simulated."""

import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from fleetfit.errors import InputError
from fleetfit.workload.read.cells import Column, Mask, mask
from fleetfit.workload.read.fields import Fields

_MEDIUM = "(?:image|img|audio|video|media|vision|multi_?modal|mm)"
_SIDE = "(?:(?:usage|input|output|prompt|completion|request|total|native|tokens?|num|number|of|n|has|is)_?)*"
_AMOUNT = "(?:_?(?:tokens?|count|frames|seconds|s|ms|duration|inputs?|items|prompt|completion))*"
_MEDIA_COUNT = f"{_SIDE}{_MEDIUM}s?{_AMOUNT}"
_MEDIA_SOURCE = f"{_SIDE}{_MEDIUM}_?(?:url|path|file|data|size|hash|id|width|resolution)(?:e?s)?"
_MEDIA_KIND = f"(?:input_|output_)?{_MEDIUM}(?:_url)?"
_KIND = "(?:(?:input|request|content|media)_?)?(?:type|modality|modalities)"
_ADAPTER = (
    "(?:(?:num|has|is|use|uses|active)_?)?"
    "(?:(?:q?loras?|peft)(?:_?(?:adapters?|model|modules?))?|adapters?)(?:_?(?:name|id|int_?id|path|request|rank)s?)?"
)
_NOTHING = r"[0.,]*|false|f|no|n|none|null|nan|n/a|base|base[_ ]model|default|text|-1?|\[[\s0,]*\]|\{\s*\}"
# As in registry/vllm:v1. A web address or a data URL has more after its colon.
_CONTAINER_IMAGE = r"[\w./-]+(?:(?::[0-9]+/[\w./-]+)?:[\w.-]+|@sha256:\w+)"


def _pair(key: str, value: str) -> str:
    """In JSON, or as Python prints it. Quotes within a prompt are escaped, and so do not match."""
    return rf"""[{{,]\s*["'](?:[a-z0-9_.]+\.)?(?:{key})["']\s*:\s*(?:{value})"""


_SOME = r"""(?:\{\s*"value"\s*:\s*|\[\s*)?(?:true|"?[0.]*[1-9][0-9.]*"?\s*[,}\]])"""
_MEDIA_IN_JSON = "|".join(
    [
        _pair(_MEDIA_COUNT, _SOME),
        _pair(_KIND, f"[\"']{_MEDIA_KIND}[\"']"),
        _pair("mime_?type", "[\"'](?:image|audio|video)/"),
        _pair("images|videos|audios|(?:image|audio|video)_?urls?", r"""\[?\s*["'][a-z0-9/.]"""),
        # Spans hold their messages as JSON within a string.
        rf""":\s*"\[\{{(?:[^"\\]|\\.)*\\"(?:type|modality)\\":\s*\\"{_MEDIA_KIND}\\\"""",
    ]
)
_ADAPTER_IN_JSON = _pair(_ADAPTER, f"""{_SOME}|["']""")
_NO_ADAPTER_IN_JSON = _pair(_ADAPTER, f"""["'](?:{_NOTHING})["']""")
_MEDIA, _ADAPTERS = "images, audio or video", "a LoRA adapter"


class Extra(NamedTuple):
    """The rows of a batch in which one column shows more than plain text."""

    what: str
    column: str
    rows: Mask


def rows_beyond_text(fields: Fields, kept: Mask, *, is_allowed: bool) -> Mask:
    found = np.zeros(len(kept), dtype=bool)
    for extra in _extras(fields):
        if (rows := extra.rows & kept).any() and not is_allowed:
            raise InputError(
                f"{fields.sieve.batch.place(int(rows.argmax()))}, column {extra.column}: the request has {extra.what}, "
                "whose cost is not simulated, so a fleet planned for it may be too small. To take such requests as "
                "plain text on the base model, add --plain-text."
            )
        found |= rows
    return found


def _extras(fields: Fields) -> Iterator[Extra]:
    batch = fields.sieve.batch
    read = {path for source in fields.mapping.sources.values() for paths in source for path in paths}
    for name in batch.columns:
        key = re.sub(r"[\W_]+", "_", name.rpartition(".")[2].lower()).strip("_")
        if re.fullmatch(f"{_MEDIA_COUNT}|{_MEDIA_SOURCE}", key) and not re.search("container|docker|k8s", name):
            column = Column(name, batch.cells(name), fields.sieve)
            yield Extra(_MEDIA, name, ~column.blank & ~column.matches(f"{_NOTHING}|{_CONTAINER_IMAGE}"))
        elif re.fullmatch(_ADAPTER, key):
            column = Column(name, batch.cells(name), fields.sieve)
            yield Extra(_ADAPTERS, name, ~column.blank & ~column.matches(_NOTHING))
        elif re.fullmatch(_KIND, key):
            column = Column(name, batch.cells(name), fields.sieve)
            yield Extra(_MEDIA, name, column.matches(rf"(?:.*\W)?{_MEDIA_KIND}(?:\W.*)?"))
        elif name not in read and (text := batch.json_text(name)) is not None:
            yield Extra(_MEDIA, name, mask(text.str.contains(f"(?i){_MEDIA_IN_JSON}")))
            if (adapters := text.str.count_matches(f"(?i){_ADAPTER_IN_JSON}")).sum():
                yield Extra(_ADAPTERS, name, mask(adapters > text.str.count_matches(f"(?i){_NO_ADAPTER_IN_JSON}")))
