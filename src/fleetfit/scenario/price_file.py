"""Reads a price list."""

from pathlib import Path
from typing import Any

import msgspec

from fleetfit.errors import InputError, unknown_name
from fleetfit.scenario.prices import Offer, Prices
from fleetfit.scenario.toml_files import TomlFile

_RATE_REMEDY = "Give dollars for one GPU for an hour, above zero, such as 2.5."
_OFFER_REMEDIES = {
    "gpu": 'Name a GPU type, as in gpu = "h100".',
    "region": "Name a region, in quotes.",
    "on_demand": _RATE_REMEDY,
    "reserved": _RATE_REMEDY,
    "quota": "Give a whole number of GPUs, or leave it out for no limit.",
    "gpus_per_node": "Give a whole number from 1 to 1,024.",
}


def read_prices(path: str) -> Prices:
    file = TomlFile(Path(path))
    if isinstance(rows := file.tables.get("offers"), list):
        for number, row in enumerate(rows, start=1):
            read_offer(file, row, number)
    try:
        return msgspec.convert(file.tables, Prices)
    except msgspec.ValidationError as error:
        problem, _, key = str(error).replace("`", "").partition(" - at $.")
        raise InputError(f"{file.place(key) if key else path}: {problem}. docs/costs.md lists the fields.") from None


def read_offer(file: TomlFile, row: Any, number: int) -> Offer:
    table = f"offers[{number}]"
    if not isinstance(row, dict):
        raise InputError(f"{file.place(table)}: it is not a table. Start each offer with [[offers]].")
    for field in row.keys() - Offer.__struct_fields__:
        with file.at(table, field):
            raise unknown_name("field", field, Offer.__struct_fields__)
    try:
        return msgspec.convert(row, Offer)
    except msgspec.ValidationError as error:
        field = str(error).partition("`$.")[2].rstrip("`")
    if field:
        raise InputError(f"{file.place(table, field)}: {row[field]!r} will not do. {_OFFER_REMEDIES[field]}")
    if "gpu" not in row:
        raise InputError(f"{file.place(table)}: it has no gpu. {_OFFER_REMEDIES['gpu']}")
    raise InputError(f"{file.place(table)}: it has no price. Give on_demand, reserved or both.")
