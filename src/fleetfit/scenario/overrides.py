"""Settings come in layers (an example, a file, flags), each overriding those below."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from fleetfit.errors import InputError
from fleetfit.scenario.keys import CLASS_PREFIX, POOL_SECTIONS, SETTINGS, find_setting


class Given(NamedTuple):
    """A checked value, and where the user wrote it. None takes a lower layer's value away."""

    value: Any
    origin: str
    # From a file or a result that promises to go on opening as it did when it was saved.
    is_stored: bool = False


Layer = dict[str, Given]


def _keys(section: str, fields: str) -> tuple[str, ...]:
    return tuple(f"{section}.{field}" for field in fields.split())


_SYNTHETIC = _keys(
    "workload",
    "rate arrival burstiness prompt_tokens output_tokens long_fraction exact_shares "
    "hourly_rates turns fan_out system_prompt_tokens system_prompts",
)
_PER_POOL_GPUS = _keys("fleet", "prefill_tp decode_tp prefill_gpu decode_gpu")
_SPLIT = (*_keys("fleet", "prefill decode decode_router"), *_PER_POOL_GPUS)


def is_synthetic(key: str, value: Any = None) -> bool:
    return key in _SYNTHETIC or key.startswith(CLASS_PREFIX)


def is_split(key: str, value: Any) -> bool:
    return key in _SPLIT or key.startswith(POOL_SECTIONS) or (key, value) == ("fleet.layout", "split")


def is_colocated(key: str, value: Any) -> bool:
    return key == "fleet.replicas" or (key, value) == ("fleet.layout", "colocated")


class _Rivals(NamedTuple):
    """Two kinds of setting that cannot stand together. A higher layer's kind displaces the other."""

    first: Callable[[str, Any], bool]
    second: Callable[[str, Any], bool]
    remedy: str


_RIVALS = (
    _Rivals(
        lambda key, _: key == "workload.trace",
        is_synthetic,
        "A trace has its own arrivals and lengths; --load-scale changes its rate.",
    ),
    _Rivals(
        lambda key, _: key == "workload.users",
        lambda key, _: key in ("workload.rate", "workload.hourly_rates"),
        "Users set their own pace.",
    ),
    _Rivals(
        lambda key, _: key == "workload.prefix_hit_rate",
        lambda key, _: key == "workload.prefix_source",
        "Hits are either assumed or found.",
    ),
    _Rivals(
        lambda key, _: key == "scaling.schedule",
        lambda key, _: key == "scaling.autoscale",
        "A pool follows a schedule or a target.",
    ),
    _Rivals(is_colocated, is_split, "A fleet is either --replicas N, or --prefill P --decode D."),
    _Rivals(
        lambda key, _: key == "hardware.step_time",
        lambda key, value: key in ("hardware.tp", *_PER_POOL_GPUS) and value != 1,
        "--step-time describes one GPU a replica.",
    ),
)

# What else a setting displaces from the layers below it.
_DISPLACES = {
    "workload.trace": _keys("workload", "count duration concurrency users think_time one_off"),
    "workload.hourly_rates": _keys("workload", "rate count duration"),
    "cost.prices": ("hardware.gpu_price", "cost.reserved_price", "cost.region"),
    "hardware.gpu_price": ("cost.reserved_price",),
    "workload.count": ("workload.duration",),
    "workload.duration": ("workload.count",),
    "hardware.model": ("hardware.step_time",),
    "hardware.profile": ("hardware.step_time",),
    "hardware.step_time": ("hardware.profile",),
    "hardware.tp": _keys("fleet", "prefill_tp decode_tp"),
    "hardware.gpu": _keys("fleet", "prefill_gpu decode_gpu"),
    "fleet.router": ("fleet.decode_router",),
} | {
    key: tuple(key.replace("server", section, 1) for section in POOL_SECTIONS)
    for key in SETTINGS
    if key.startswith("server.")
}


def read_layer(values: Mapping[str, object], origin_of: Callable[[str], str]) -> Layer:
    """Check raw values. `origin_of` names the place of a key, for errors."""
    layer: Layer = {}
    for key, raw in values.items():
        origin = origin_of(key)
        try:
            setting = find_setting(key)
            layer[setting.key] = Given(None if raw is None else setting.read(raw), origin)
            for name, value in setting.unpack(raw).items() if setting.unpack and raw is not None else ():
                inner = find_setting(name)
                layer[inner.key] = Given(inner.read(value), origin)
        except InputError as error:
            raise InputError(f"{origin}: {error}") from None
    return layer


def as_stored(layer: Layer) -> Layer:
    return {key: given._replace(is_stored=True) for key, given in layer.items()}


def merge(layers: Iterable[Layer]) -> dict[str, Any]:
    merged: dict[str, Any] = {}
    for layer in layers:
        merged = {key: value for key, value in merged.items() if key not in layer or layer[key].value is not None}
        if (
            "workload.trace" in merged
            and "workload.trace" not in layer
            and (synthetic := _origins(layer, is_synthetic))
        ):
            raise InputError(
                f"{synthetic[0]} cannot be used with the trace {merged['workload.trace']}. "
                "Scale it with --load-scale, or drop it with --set trace=."
            )
        for rivals in _RIVALS:
            first, second = (_origins(layer, matches) for matches in (rivals.first, rivals.second))
            if first and second:
                raise InputError(f"{first[0]} cannot be used with {second[0]}. {rivals.remedy}")
            if first or second:
                displaced = rivals.second if first else rivals.first
                merged = {key: value for key, value in merged.items() if not displaced(key, value)}
        for key, given in layer.items():
            for other in () if given.value is None else _DISPLACES.get(key, ()):
                merged.pop(other, None)
        merged |= {key: given.value for key, given in layer.items() if given.value is not None}
    return _with_dtype(merged)


def _with_dtype(values: dict[str, Any]) -> dict[str, Any]:
    """Only 32 bits change what a model costs, and that is a weight format."""
    if (dtype := values.get("hardware.dtype")) not in ("float32", "float"):
        return values
    if (quantization := values.get("hardware.quantization", "auto")).lower() not in ("auto", "fp32", "float32"):
        raise InputError(f"--dtype {dtype} is not modelled with --quantization {quantization}. Leave one out.")
    return values | {"hardware.quantization": "fp32"}


def _origins(layer: Layer, matches: Callable[[str, Any], bool]) -> list[str]:
    return [given.origin for key, given in layer.items() if given.value is not None and matches(key, given.value)]
