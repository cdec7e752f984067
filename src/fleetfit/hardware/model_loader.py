"""Finds a model by name, path or Hugging Face id, and sets its weight format."""

import os
import re
from dataclasses import replace
from functools import cache
from pathlib import Path

from fleetfit.errors import InputError, unknown_name
from fleetfit.hardware.catalogue import STAND_IN_MODEL, UNKNOWN, Row, find_row, read_catalogue
from fleetfit.hardware.gpus import GPUS_PER_NODE
from fleetfit.hardware.hf_config import read_json_fields, read_shape, split_config
from fleetfit.hardware.hf_quantization import SIDE_FILE, with_stored_quantization
from fleetfit.hardware.layers import Experts, LatentAttention, LinearAttention, SparseIndex, Window
from fleetfit.hardware.model import Model
from fleetfit.hardware.quantization import FORMAT_ALIASES, WEIGHT_FORMATS

_DTYPES = {"bf16": ("bfloat16", 2), "fp16": ("float16", 2), "fp32": ("float32", 4)}
_NESTED_FIELDS = {
    "experts": Experts,
    "window": Window,
    "latent": LatentAttention,
    "sparse_index": SparseIndex,
    "linear_attention": LinearAttention,
    "unquantized_parts": tuple,
}


def model_names() -> tuple[str, ...]:
    return tuple(read_catalogue("models"))


def load_model(name: str, quantization: str | None = None) -> Model:
    """`name` is a catalogue name, a config.json or its folder, or a Hugging Face id.

    Only an id that is not in the catalogue uses the network.
    """
    model = _find_model(name)
    spelling = (quantization or "auto").strip().lower()
    return model if spelling == "auto" else _with_weight_format(model, spelling)


def _find_model(name: str) -> Model:
    if name == UNKNOWN:
        return replace(_find_model(STAND_IN_MODEL), name=UNKNOWN, serve_id="YOUR-MODEL")
    row = find_row("models", name)
    # The os.path functions do not raise on an impossible path, where those of Path do.
    path = os.path.expanduser(name)  # noqa: PTH111
    exists = os.path.exists(path)  # noqa: PTH110
    # As in vLLM, a checkpoint on disk comes before a name.
    if exists and (row is None or Path(path, "config.json").is_file()):
        return read_model(Path(path))
    if row is not None:
        return _from_row(row, name)
    if name.endswith(".json") or name.startswith(("/", ".", "~")):
        raise InputError(f"{name}: no such file or folder. Give the path of a config.json or its folder.")
    remedy = "For another model, give its Hugging Face id or the path of its config.json."
    if is_hub_id(name):
        try:
            return replace(read_model(fetch_config(name)), name=name, serve_id=name)
        except HubError as error:
            remedy = f"It is not a path, and Hugging Face gave no config ({error}). A local config.json also works."
    raise unknown_name("model", name, model_names(), remedy)


def read_model(path: Path) -> Model:
    """`path` is a config.json or its folder."""
    whole = read_json_fields(path / "config.json" if path.is_dir() else path)
    config, _ = split_config(whole)
    return with_stored_quantization(read_shape(whole), config if config.get("quantization_config") else whole)


def _from_row(row: Row, name: str) -> Model:
    hub_ids, checkpoints = row.pop("hub_ids"), row.pop("checkpoints", {})
    serve_id = next((id_ for id_ in (*hub_ids, *checkpoints) if id_.lower() == name.strip().lower()), hub_ids[0])
    if serve_id in checkpoints:
        row |= checkpoints[serve_id] | {"name": serve_id}
    for field in row.keys() & _NESTED_FIELDS:
        kind, value = _NESTED_FIELDS[field], row[field]
        row[field] = kind(**value) if isinstance(value, dict) else kind(value)
    return Model(serve_id=serve_id, **row)


def _with_weight_format(model: Model, spelling: str) -> Model:
    name = FORMAT_ALIASES.get(spelling)
    if name is None:
        raise InputError(
            f"the quantization {spelling!r} is not modelled. Use bf16, fp16, fp32, fp8, int8, int4, fp4 or mxfp4."
        )
    if name == model.quantization or (spelling, model.quantization) == ("fp4", "mxfp4"):
        return model
    if model.quantization and (name in _DTYPES or WEIGHT_FORMATS[name].bits > WEIGHT_FORMATS[model.quantization].bits):
        raise InputError(
            f"{model.name} is stored in {model.quantization} and cannot be served in {name}. "
            "Leave out --quantization, or use the unquantised model."
        )
    if name in _DTYPES:
        dtype, value_bytes = _DTYPES[name]
        return replace(model, value_bytes=value_bytes, serve_flags=("--dtype", dtype))
    if name == "fp8" and model.quantization is None:
        return replace(model, quantization="fp8", serve_flags=("--quantization", "fp8"))
    # vLLM converts only to FP8 as it loads, so a launch command must not name the original checkpoint.
    return replace(
        model,
        serve_id=f"YOUR-{name.upper()}-COPY-OF-{model.name.rpartition('/')[2]}",
        quantization=name,
        unquantized_parts=_parts_left_unquantized(model, name),
        quantization_group=None,
        quantization_block=1,
        weight_only=False,
    )


def _parts_left_unquantized(model: Model, name: str) -> tuple[str, ...]:
    """Most 4-bit copies of a model with experts leave out attention, and any MLP that would not split over a node."""
    stored = WEIGHT_FORMATS[name]
    if model.experts is None or stored.bits != 4:
        return ()
    widths = {"mlp": model.mlp_size, "shared_expert": model.experts.shared_mlp_size}
    uneven = (part for part, width in widths.items() if width % (GPUS_PER_NODE * stored.group_size))
    return ("attention", "linear_attention", *uneven)


class HubError(Exception):
    """Says in a few words why there is no config."""


def is_hub_id(name: str) -> bool:
    return re.fullmatch(r"\w[\w.-]{0,95}/\w[\w.-]{0,95}", name, re.ASCII) is not None


@cache
def fetch_config(hub_id: str) -> Path:
    """The config.json in the Hub's own cache, beside the model's quantisation file if it has one."""
    try:
        from huggingface_hub import errors, hf_hub_download
    except ImportError:
        raise HubError("the huggingface_hub package is not installed") from None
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
    _fetch_side_file(hub_id, Path(path).parent)
    return Path(path)


def _fetch_side_file(hub_id: str, folder: Path) -> None:
    """Only "no such file" means that there is none. Without it, a quantised model would pass for a 16-bit one."""
    from huggingface_hub import errors, hf_hub_download

    try:
        hf_hub_download(hub_id, SIDE_FILE)
    except Exception as error:
        # The library raises a kind of EntryNotFoundError for a Hub that does not answer, too.
        if isinstance(error, errors.EntryNotFoundError) and not isinstance(error, errors.LocalEntryNotFoundError):
            return
        from huggingface_hub import _CACHED_NO_EXIST, try_to_load_from_cache

        if try_to_load_from_cache(hub_id, SIDE_FILE) is not _CACHED_NO_EXIST:
            raise InputError(
                f"{hub_id}: Hugging Face did not say whether it has {SIDE_FILE}, which gives the weight format "
                f"({type(error.__cause__ or error).__name__}). Try again, or if it has none, give --model {folder}."
            ) from None
