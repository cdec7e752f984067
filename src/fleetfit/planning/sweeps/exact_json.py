"""Results as JSON data that gives them back exactly: 0 apart from 0.0, a tuple from a list, infinity from None."""

import math
from functools import cache
from typing import Any

from msgspec import Struct


def to_data(value: Any) -> Any:
    """Whatever is not a plain JSON value becomes an object whose one key says what it is."""
    if isinstance(value, Struct):
        return {_name(type(value)): {name: to_data(getattr(value, name)) for name in value.__struct_fields__}}
    if isinstance(value, dict):
        return {"dict": [[to_data(key), to_data(item)] for key, item in value.items()]}
    if type(value) is tuple:
        return {"tuple": [to_data(item) for item in value]}
    if isinstance(value, list):
        return [to_data(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": str(float(value))}
    if value is None or isinstance(value, str | int | float):
        return value
    raise TypeError(f"a result cannot hold a {type(value).__name__}")


def from_data(data: Any) -> Any:
    """Builds nothing but plain values and fleetfit's own structs."""
    if isinstance(data, list):
        return [from_data(item) for item in data]
    if not isinstance(data, dict):
        return data
    [(kind, content)] = data.items()
    if kind == "float":
        return float(content)
    if kind in ("dict", "tuple"):
        return (dict if kind == "dict" else tuple)(from_data(content))
    return _struct(kind)(**{name: from_data(item) for name, item in content.items()})


def _name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__name__}"


@cache
def _struct(name: str) -> type[Struct]:
    kinds: list[type[Struct]] = [Struct]
    for kind in kinds:
        if name.startswith("fleetfit.") and _name(kind) == name:
            return kind
        kinds += kind.__subclasses__()
    raise ValueError(f"{name} is no part of a result")
