"""The small languages of weights: `gold=3,free=1` and `3,2,2`."""

from fleetfit.errors import InputError

_LEAST_WEIGHT, _MOST_WEIGHT = 0.001, 1_000
_MOST_SCORE_WEIGHT = 1_000


def parse_tenant_weights(text: str) -> dict[str, float]:
    weights: dict[str, float] = {}
    for part in text.split(","):
        name, _, number = (piece.strip() for piece in part.rpartition("="))
        try:
            weight = float(number)
        except ValueError:
            name = ""
        if not name or name in weights:
            raise InputError(f"{text!r} is not a list of weights. Name each tenant once, as in gold=3,free=1.")
        if not _LEAST_WEIGHT <= weight <= _MOST_WEIGHT:
            raise InputError(f"the weight of {name!r} is out of range. Use {_LEAST_WEIGHT} to {_MOST_WEIGHT:,}.")
        weights[name] = weight
    return weights


def parse_score_weights(text: str) -> tuple[int, int, int]:
    parts = [part.strip() for part in text.replace(":", ",").split(",")]
    if len(parts) != 3 or not all(part.isascii() and part.isdigit() and len(part) < 5 for part in parts):
        raise InputError(f"{text!r} is not three whole weights. Write those of prefix, queue and memory, as in 3,2,2.")
    prefix, queue, memory = map(int, parts)
    if not 0 < max(prefix, queue, memory) <= _MOST_SCORE_WEIGHT:
        raise InputError(f"{text!r} is out of range. Use weights up to {_MOST_SCORE_WEIGHT:,}, and not all 0.")
    return prefix, queue, memory
