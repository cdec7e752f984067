"""Reads single fields of a Hugging Face config, and finds those that nothing has read but that may matter."""

import json
import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from msgspec import Struct, convert

from fleetfit.errors import InputError
from fleetfit.hardware.gpus import read_catalogue

# NVIDIA's ModelOpt writes the format to this file, beside config.json.
QUANT_CONFIG_FILE = "hf_quant_config.json"

MAX_LAYERS = 4_096
MAX_HEADS = 4_096
MAX_HEAD_SIZE = 16_384
_MAX_WIDTH = 1 << 20
MAX_POSITION_TOKENS = 1 << 30
# A config that names the format of every expert's matrices runs to tens of megabytes.
MAX_FILE_BYTES = 128 << 20


def _any_word(words: str) -> re.Pattern[str]:
    """Matches a field's name if one of these patterns is a whole word of it, or a run of words."""
    return re.compile(rf"(?:^|_)(?:{'|'.join(words.split())})(?:_|$)")


# Fields with these words change neither memory nor time to speak of. In turn they are about tokens and files, sampling,
# training, positions, scaling, the choice of experts, drafters that are not loaded, and inputs other than text.
_HARMLESS = _any_word(r"""
    token_ids? token_index tokenizer\w* architectures auto_map version name id2label label2id labels
    ^output_[a-z_]*s ^return use_cache cache_implementation torchscript quantization_config compression_config
    unsloth ep_size tp_plan ignore
    ^top_[kp] beams? ^do_sample no_repeat_ngram_size penalty ^m(?:ax|in)_length logits? suppress is_decoder
    dropout pdrop init initializer loss aux jitter pretraining checkpointing chunk_size_feed_forward ^chunk_size
    rope rotary yarn mrope nope position theta alibi seq_len max_model_len interleave
    norm layernorm eps epsilon scale scaling scalar multiplier softcapping clip limits? clamp alpha beta bias bound
    temperature sinkhorn time_step dt impl implementation kernels fp32 overlap
    router routing scoring topk_method topk_group n_group expert_group grouped_topk renormalize hash
    mtp nextn dspark dflash eagle draft confidence
    vision visual image img video audio media mm multimodal projector language_model_only
""")
# A number, list or section with one of these words in its name gives the size or the layout of something.
_STRUCTURAL = _any_word(r"""
    dims? sizes? width depth rank heads? layers? blocks? experts? topk top_k window groups? ratios? freq pattern
    interval mult loops? streams? attn attention mla mamba ssm conv moe mlp ffn ngram engram index\w* sparse
    compress\w* latent lora hc configs?
""")
# Most fractions are coefficients. One with any of these words gives a size.
_OF_A_SIZE = _any_word(r"dims? sizes? width rank ratios? ngram engram")
# Beside a decoder's section, most sizes are those of encoders. A field with one of these words is the decoder's.
_OF_A_DECODER = _any_word(r"ngram engram experts? moe mla mamba ssm loops? hc sparse kv")
# Any field with one of these words bears on the cache.
_OF_THE_CACHE = _any_word(r"kv cla cross_attention encoder_decoder")


class Family(Struct, frozen=True, forbid_unknown_fields=True):
    """A row of data/families.toml. The fields say what a model is made of, and this adds what its code assumes."""

    model_types: tuple[str, ...] = ()
    # The first release of vLLM that has it.
    vllm_since: str = "0.9"
    # Its code assumes these values of the decoder's fields, and of the image encoder's, where a config is silent.
    defaults: dict[str, Any] = {}
    vision_defaults: dict[str, Any] = {}
    # Its maker's instructions run the checkpoint's own code. No other family's code is trusted, as none needs it.
    runs_own_code: bool = False

    @staticmethod
    def of(model_type: str) -> "Family | None":
        """A decoder's own type may add `_text` to that of the whole model."""
        rows, name = read_catalogue("families").values(), model_type.removesuffix("_text")
        return next((convert(row, Family) for row in rows if name in row["model_types"]), None)


@dataclass(frozen=True)
class Config:
    """One JSON object from a model's files. A null field counts as absent, and errors name the file and the field.

    There is no fixed schema, as families spell one field in several ways and need different ones.
    """

    path: Path
    values: dict[str, Any]
    # The way to this object from the top of the file, such as "text_config.".
    prefix: str = ""
    # The fields that have been asked for. Copies with other defaults share it.
    asked: set[str] = field(default_factory=set)

    @staticmethod
    def read(path: Path) -> "Config":
        try:
            if path.stat().st_size > MAX_FILE_BYTES:
                raise InputError(f"{path} is too large for a config. Give the model's config.json, not its weights.")
            with path.open("rb") as file:
                content = file.read(MAX_FILE_BYTES)
        except OSError as error:
            raise InputError(f"{path}: {error.strerror}. Give a readable config.json or its folder.") from None
        remedy = "Use the file as it was published with the model."
        try:
            # Some published configs hold Infinity, which Python's reader takes and stricter ones do not.
            values = json.loads(content)
        except (ValueError, RecursionError) as error:
            raise InputError(f"{path} is not valid JSON ({error}). {remedy}") from None
        if not isinstance(values, dict):
            raise InputError(f"{path} does not hold a JSON object. {remedy}")
        return Config(path, values)

    @property
    def decoder(self) -> "Config":
        """The decoder's fields, which a model with an image encoder keeps in a section."""
        key = self.spelling("text_config", "llm_config")
        return self.section(key) if self.get(key) else self

    def family_and_decoder(self) -> tuple[Family, "Config"]:
        """Returns the family of the model or else of its decoder, and the decoder's fields with their defaults."""
        name, decoder = self.text("model_type"), self.decoder
        if not name:
            raise self.error("model_type", "the model's family, such as llama")
        decoder_family = Family.of(decoder.text("model_type"))
        family = Family.of(name) or decoder_family or Family()
        # Older designs differ from Llama's in ways that no field states, such as an MLP without a gate.
        if not family.model_types and not decoder.get("rms_norm_eps", "hybrid_override_pattern", "layers_block_type"):
            raise self.refusal(f"the architecture {name!r}, with no rms_norm_eps,")
        inherited = {"tie_word_embeddings": self.get("tie_word_embeddings"), "model_type": name}
        return family, decoder.with_defaults(inherited).with_defaults((decoder_family or family).defaults)

    def with_defaults(self, defaults: dict[str, Any]) -> "Config":
        return replace(self, values=defaults | {key: value for key, value in self.values.items() if value is not None})

    def with_values(self, values: dict[str, Any]) -> "Config":
        changes = {key: value for key, value in values.items() if value is not None}
        return replace(self, values=self.values | changes) if changes else self

    def get(self, *keys: str) -> Any:
        """Returns the field under any of these spellings, or None."""
        return self.values.get(self.spelling(*keys))

    def spelling(self, *keys: str) -> str:
        """Returns the first of these keys that is present, or else the first of them."""
        self.asked.update(keys)
        return next((key for key in keys if self.values.get(key) is not None), keys[0])

    def count(self, *keys: str, most: int = _MAX_WIDTH, default: int | None = None) -> int:
        """Returns a positive whole number, under any of these spellings."""
        key = self.spelling(*keys)
        value = default if self.values.get(key) is None else self.values[key]
        if type(value) is not int or not 1 <= value <= most:
            raise self.error(key, f"a whole number from 1 to {most:,}")
        return value

    def count_or_zero(self, *keys: str, most: int = _MAX_WIDTH) -> int:
        return self.count(*keys, most=most) if self.get(*keys) else 0

    def flag(self, *keys: str) -> bool:
        return bool(self._typed(keys, bool, "true or false"))

    def text(self, *keys: str) -> str:
        """Returns a name in lower case, or "" if it is absent."""
        return str(self._typed(keys, str, "a name in quotes")).lower()

    def items(self, *keys: str) -> list[Any]:
        return list(self._typed(keys, list, "a list"))

    def section(self, *keys: str) -> "Config":
        return Config(self.path, self._typed(keys, dict, "an object"), f"{self.prefix}{self.spelling(*keys)}.")

    def error(self, key: str, expected: str) -> InputError:
        found = "is missing" if self.get(key) is None else self._quoted(key)
        return InputError(f"{self.path}: {self.prefix}{key} {found}. Set it to {expected}.")

    def not_modelled(self, *keys: str) -> InputError:
        fields = ", ".join(f"{self.prefix}{key} {self._quoted(key)}" for key in keys[:4])
        return self.refusal(f"{fields}, which may change the model's cost or memory and")

    def refusal(self, what: str) -> InputError:
        remedy = "Use a model that docs/hardware.md describes, or give measured costs with --step-time."
        return InputError(f"{self.path}: {what} is not modelled. {remedy}")

    def check_all_read(self, *, is_strict: bool = False) -> None:
        """Refuses the fields that nobody asked for, if they are switched on and their names say that they may matter.

        When strict, every switch, count, list and section may matter unless it is known to be harmless.
        """

        def may_matter(key: str, value: Any) -> bool:
            if not value or value == -1 or key.startswith("_") or _HARMLESS.search(key):
                return False
            if _OF_THE_CACHE.search(key):
                return True
            if isinstance(value, float) and value != 1 and _OF_A_SIZE.search(key):
                return True
            if is_strict:
                return not isinstance(value, str | float) or bool(_STRUCTURAL.search(key))
            return type(value) in (int, list, dict) and bool(_STRUCTURAL.search(key))

        if unread := [key for key, value in self.values.items() if key not in self.asked and may_matter(key, value)]:
            raise self.not_modelled(*unread)

    def check_beside_decoder(self) -> None:
        """Refuses the fields that are about the decoder, but that stand beside its section and not in it."""
        inside = self.decoder.values
        beside = {key: value for key, value in self.values.items() if key not in inside and _OF_A_DECODER.search(key)}
        replace(self, values=beside).check_all_read()

    def _quoted(self, key: str) -> str:
        return f"is {json.dumps(self.get(key))[:60]}"

    def _typed(self, keys: tuple[str, ...], kind: type, expected: str) -> Any:
        """Returns the field, or the type's empty value if it is absent."""
        value = kind() if self.get(*keys) is None else self.get(*keys)
        if not isinstance(value, kind):
            raise self.error(self.spelling(*keys), expected)
        return value
