"""Text columns as codes."""

import numpy as np
import polars as pl
from numpy.typing import NDArray

from fleetfit.workload.read.cells import NO_VALUE
from fleetfit.workload.trace import Labels
from fleetfit.workload.write import unescape_formulas

_NO_LABEL = [text for text in NO_VALUE if text != "NA"]  # That may be a region.


def comparable(text: pl.Series) -> pl.Series:
    return unescape_formulas(as_seen(text))


def label_text(text: pl.Series) -> pl.Series:
    return unescape_formulas(as_seen(text).replace(_NO_LABEL, ""))


def as_seen(text: pl.Series) -> pl.Series:
    """Texts that look the same are the same: accents are composed, spaces are plain and invisible marks are gone."""
    visible = text.str.replace_all(r"\p{Cf}", "").str.replace_all(r"\p{Zs}+", " ")
    return visible.str.strip_chars(" ").str.normalize("NFC")


class LabelCoder:
    """Gives each text one code through all batches. Blank is 0."""

    def __init__(self) -> None:
        self.codes = {"": 0}

    def code(self, text: pl.Series) -> NDArray[np.int32]:
        distinct = text.unique(maintain_order=True)
        names = label_text(distinct).to_list()
        codes = np.array([self.codes.setdefault(name, len(self.codes)) for name in names], dtype=np.int32)
        return codes.take(text.cast(pl.Enum(distinct)).to_physical().to_numpy())


def in_order_of_use(codes: NDArray[np.int32], names: list[str]) -> Labels:
    """Without unused or repeated names, so that neither the order of a file's rows nor those left out show."""
    used = pl.Series(codes).unique(maintain_order=True).to_list()
    new: dict[str, int] = {}
    recoded = np.zeros(len(names), dtype=np.int32)
    recoded[used] = [new.setdefault(names[code], len(new)) for code in used]
    return Labels(recoded[codes], tuple(new))


def first_turns(turns: list[str], previous: dict[str, str]) -> list[str]:
    """The start of each turn's conversation. -1 is no turn."""
    first: dict[str, str] = {}
    for start in turns:
        turn, path = start, dict[str, None]()
        while turn not in first and turn not in path and previous.get(turn, "") not in ("", "-1"):
            path[turn] = None
            turn = previous[turn]
        first |= dict.fromkeys([*path, turn], first.get(turn, turn))
    return [first[turn] for turn in turns]
