"""Finds a model in the catalogue, on disk or on the Hugging Face Hub, and applies --quantization to it."""

import os
import re
from contextlib import suppress
from dataclasses import replace
from functools import cache, lru_cache
from pathlib import Path

from fleetfit.errors import InputError, unknown_name
from fleetfit.hardware.gpus import UNKNOWN, USUAL_NODE_GPUS, Row, find_row, read_catalogue
from fleetfit.hardware.layers import LAYER_KINDS
from fleetfit.hardware.model import FORMAT_ALIASES, WEIGHT_FORMATS, Model, Portion, WeightFormat

_STAND_IN_MODEL = "llama-3.1-8b"
# Each unquantised type has its name for vLLM's --dtype, and its size in bytes.
_DTYPES = {"bf16": ("bfloat16", 2), "fp16": ("float16", 2), "fp32": ("float32", 4)}


def load_model(name: str, quantization: str | None = None) -> Model:
    """`name` is a catalogue name, a config.json or its folder, or a Hugging Face id.

    Only an id that is not in the catalogue uses the network.
    """
    model = _find_model(name)
    spelling = (quantization or "auto").strip().lower()
    return model if spelling == "auto" else _with_weight_format(model, spelling)


def model_names() -> tuple[str, ...]:
    return tuple(read_catalogue("models"))


def quantized_copy_id(model: Model, weight_format: str) -> str:
    """What a launch command has in the place of a checkpoint that the user must supply."""
    return f"YOUR-{weight_format.upper()}-COPY-OF-{model.name.rpartition('/')[2]}"


def known_drafter(name: str | None) -> Model | None:
    """Returns a draft model that is in the catalogue or in a readable folder. The network is not asked."""
    if name and (_from_catalogue(name) or os.path.isdir(os.path.expanduser(name))):  # noqa: PTH111, PTH112
        with suppress(InputError):
            return load_model(name)
    return None


def _find_model(name: str) -> Model:
    if name == UNKNOWN:
        return replace(_find_model(_STAND_IN_MODEL), name=UNKNOWN, serve_id="YOUR-MODEL")
    listed = _from_catalogue(name)
    # The os.path functions do not raise on an impossible path, where those of Path do.
    path = os.path.expanduser(name)  # noqa: PTH111
    exists = os.path.exists(path)  # noqa: PTH110
    # As in vLLM, a checkpoint on disk comes before a name.
    if exists and (listed is None or Path(path, "config.json").is_file()):
        return _from_config(Path(path))
    if listed is not None:
        return listed
    if name.endswith(".json") or name.startswith(("/", ".", "~")):
        raise InputError(f"{name}: no such file or folder. Give the path of a config.json or its folder.")
    remedy = "For another model, give its Hugging Face id or the path of its config.json."
    if is_hub_id(name):
        try:
            return replace(_from_config(fetch_config(name)), name=name, serve_id=name)
        except HubError as error:
            remedy = f"It is not a path, and Hugging Face gave no config ({error}). A local config.json also works."
    raise unknown_name("model", name, model_names(), remedy)


def _from_config(path: Path) -> Model:
    from fleetfit.hardware.hf_config import read_checkpoint

    return read_checkpoint(path / "config.json" if path.is_dir() else path)


@lru_cache(maxsize=64)
def _from_catalogue(name: str) -> Model | None:
    """If `name` is one of a row's Hugging Face ids, that is the checkpoint to serve."""
    if (row := find_row("models", name)) is None:
        return None
    hub_ids, checkpoints = row.pop("hub_ids"), row.pop("checkpoints", {})
    # An alias that is a quantised copy's id without its owner means that copy.
    ids = {id_.partition("/")[2].lower(): id_ for id_ in checkpoints} | {i.lower(): i for i in (*hub_ids, *checkpoints)}
    serve_id = ids.get(name.strip().lower(), hub_ids[0])
    if serve_id in checkpoints:
        row |= checkpoints[serve_id] | {"name": serve_id}
    row["groups"] = tuple(LAYER_KINDS[group.pop("kind")](**group) for group in map(dict, row["groups"]))
    row["unquantized_parts"] = tuple(row.get("unquantized_parts", ()))
    portions = row.get("portions", ())
    row["portions"] = tuple(Portion(each["part"], _listed_format(each), each.get("share", 1)) for each in portions)
    row["weight_format"] = _listed_format(row)
    return Model(serve_id=serve_id, **row)


def _listed_format(row: Row) -> WeightFormat | None:
    stored = row.get("weight_format")
    return replace(WEIGHT_FORMATS[stored["name"]], **stored) if stored else None


@lru_cache(maxsize=64)
def _with_weight_format(model: Model, spelling: str) -> Model:
    name, stored = FORMAT_ALIASES.get(spelling), model.weight_format
    if name is None:
        raise InputError(
            f"the quantization {spelling!r} is not modelled. Use bf16, fp16, fp32, {', '.join(WEIGHT_FORMATS)}."
        )
    if name == model.quantization or (spelling, model.quantization) in (("fp4", "mxfp4"), ("fp8", "mxfp8")):
        return model
    if stored and (name in _DTYPES or WEIGHT_FORMATS[name].bits > stored.bits):
        raise InputError(
            f"{model.name} is stored in {stored.name} and cannot be served in {name}. "
            "Leave out --quantization, or use the unquantised model."
        )
    if name in _DTYPES:
        dtype, value_bytes = _DTYPES[name]
        return replace(model, value_bytes=value_bytes, serve_flags=("--dtype", dtype))
    wanted = WEIGHT_FORMATS[name]
    if name == "fp8" and stored is None:
        return replace(model, weight_format=wanted, serve_flags=("--quantization", "fp8"))
    # vLLM converts only to FP8 as it loads, so a launch command must not name the original checkpoint.
    return replace(
        model,
        serve_id=quantized_copy_id(model, name),
        weight_format=wanted,
        unquantized_parts=_parts_left_unquantized(model, wanted),
        portions=(),
        # Most 4-bit copies leave the MTP blocks out.
        unquantized_mtp=model.drafts_itself and wanted.bits == 4,
    )


def _parts_left_unquantized(model: Model, wanted: WeightFormat) -> tuple[str, ...]:
    """Most 4-bit copies of a model with experts leave out attention, and any MLP that would not split over a node."""
    if model.experts is None or wanted.bits != 4:
        return ()
    uneven = (
        width.part
        for group in model.groups
        for width in group.sharded_widths(USUAL_NODE_GPUS)
        if width.part in ("mlp", "shared_expert") and width.size % (USUAL_NODE_GPUS * wanted.group_size)
    )
    return ("attention", "linear_attention", *uneven)


# The Hugging Face Hub


class HubError(Exception):
    """Says in a few words why the Hub gave no config."""


def is_hub_id(name: str) -> bool:
    return re.fullmatch(r"\w[\w.-]{0,95}/\w[\w.-]{0,95}", name, re.ASCII) is not None


@cache
def fetch_config(hub_id: str) -> Path:
    """Downloads config.json to the Hub's own cache, with hf_quant_config.json beside it if the model has one."""
    from huggingface_hub import errors, hf_hub_download

    try:
        path = hf_hub_download(hub_id, "config.json")
    except errors.GatedRepoError:
        raise HubError("it is gated: accept its terms and set HF_TOKEN") from None
    except errors.RepositoryNotFoundError:
        raise HubError("there is no such model, or it is private") from None
    except errors.LocalEntryNotFoundError:
        raise HubError("the Hub cannot be reached, or refused the request") from None
    except errors.EntryNotFoundError:
        raise HubError("it has no config.json") from None
    # The library lets through the errors of whichever HTTP client its version uses.
    except Exception as error:
        raise HubError(f"the request failed with {type(error).__name__}") from None
    _fetch_quant_config(hub_id, Path(path).parent)
    return Path(path)


def _fetch_quant_config(hub_id: str, folder: Path) -> None:
    """Only "no such file" means that there is none. Without it, a quantised model would pass for a 16-bit one."""
    from huggingface_hub import errors, hf_hub_download

    from fleetfit.hardware.hf_fields import QUANT_CONFIG_FILE

    try:
        hf_hub_download(hub_id, QUANT_CONFIG_FILE)
    except Exception as error:
        # The library raises a kind of EntryNotFoundError for a Hub that does not answer, too.
        if isinstance(error, errors.EntryNotFoundError) and not isinstance(error, errors.LocalEntryNotFoundError):
            return
        from huggingface_hub import _CACHED_NO_EXIST, try_to_load_from_cache

        if try_to_load_from_cache(hub_id, QUANT_CONFIG_FILE) is not _CACHED_NO_EXIST:
            raise InputError(
                f"{hub_id}: Hugging Face did not say whether it has {QUANT_CONFIG_FILE}, which gives the weight format "
                f"({type(error.__cause__ or error).__name__}). Try again, or if it has none, give --model {folder}."
            ) from None
