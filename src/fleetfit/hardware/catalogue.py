"""The bundled TOML tables: one row a name, with optional aliases."""

import tomllib
from functools import cache
from pathlib import Path
from typing import Any

Row = dict[str, Any]


@cache
def read_catalogue(table: str) -> dict[str, Row]:
    with (Path(__file__).parent / "data" / f"{table}.toml").open("rb") as file:
        return tomllib.load(file)


def find_row(table: str, name: str) -> Row | None:
    """The fields of the row with this name, alias or Hugging Face id in any case, with its `name` added."""
    for row_name, row in read_catalogue(table).items():
        spellings = (row_name, *row.get("aliases", ()), *row.get("hub_ids", ()), *row.get("checkpoints", ()))
        if name.strip().lower() in map(str.lower, spellings):
            return {"name": row_name} | {key: value for key, value in row.items() if key != "aliases"}
    return None


UNKNOWN = "unknown"
STAND_IN_MODEL = "llama-3.1-8b"
STAND_IN_GPU = "h100"
# No price, and memory that limits nothing: a profile has the size of the cache where the measurements showed it.
STAND_IN_GPU_CHANGES: dict[str, Any] = {
    "name": UNKNOWN,
    "description": "the measured server",
    "rentable": False,
    "price_per_hour": 0.0,
    "memory_gib": 4_096,
}
