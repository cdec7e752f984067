"""Reads the TOML tables in data/, which hold the models, GPUs, server releases and fitted constants."""

import tomllib
from functools import cache
from pathlib import Path
from typing import Any

Row = dict[str, Any]

# A profile has this name for a model or GPU that its measurements did not state. One from the catalogue stands in
# for it, and only the fitted times mean anything.
UNKNOWN = "unknown"


@cache
def read_catalogue(table: str) -> dict[str, Row]:
    with (Path(__file__).parent / "data" / f"{table}.toml").open("rb") as file:
        return tomllib.load(file)


def find_row(table: str, name: str) -> Row | None:
    """Returns a copy of the row with this name, alias or Hugging Face id, in any letter case, with its `name` added."""
    for row_name, row in read_catalogue(table).items():
        spellings = (row_name, *row.get("aliases", ()), *row.get("hub_ids", ()), *row.get("checkpoints", ()))
        if name.strip().lower() in map(str.lower, spellings):
            return {"name": row_name} | {key: value for key, value in row.items() if key != "aliases"}
    return None
