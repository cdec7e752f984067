"""The formats in which quantised weights are stored, and the names that they go by."""

from dataclasses import dataclass
from typing import NamedTuple

# This group size stands for one scale per row, however long the row is.
WHOLE_ROW = 1 << 20


@dataclass(frozen=True, kw_only=True)
class WeightFormat:
    """One of `WEIGHT_FORMATS`, with whatever details a checkpoint changes."""

    name: str
    bits: int
    # Each group of weights along a matrix's input shares one scale of this many bits. 0 means too few to count.
    scale_bits: int = 0
    group_size: int = 128
    # Above 1, each square block of this many rows and columns shares one scale, as in DeepSeek's FP8.
    block_size: int = 1
    # Products are computed in this format, on a GPU that has units for it and for the weights' own.
    arithmetic: str
    # The activations are not quantised, so products are computed in 16 bits on any GPU.
    weight_only: bool = False
    # The kernels for experts pad the hidden size and an expert's width to multiples of these.
    expert_tile: tuple[int, int] = (1, 1)

    @property
    def bytes_per_weight(self) -> float:
        return (self.bits + self.scale_bits / self.group_size) / 8

    @property
    def weights_per_scale(self) -> int:
        """The run of weights along a matrix's input that tensor parallelism cannot cut through."""
        if self.group_size == WHOLE_ROW:
            return 1
        is_grouped = self.scale_bits or (self.name == "int8" and self.weight_only)
        return self.group_size if is_grouped else self.block_size


class Portion(NamedTuple):
    """A share of the weights of one part of a model, and their format. None means that they are not quantised."""

    part: str
    weight_format: WeightFormat | None
    share: float = 1


WEIGHT_FORMATS = {
    weight_format.name: weight_format
    for weight_format in (
        WeightFormat(name="fp8", bits=8, arithmetic="fp8"),
        WeightFormat(name="mxfp8", bits=8, scale_bits=8, group_size=32, arithmetic="fp8"),
        WeightFormat(name="int8", bits=8, arithmetic="int8"),
        WeightFormat(name="int4", bits=4, scale_bits=16, arithmetic="bf16"),
        WeightFormat(name="nvfp4", bits=4, scale_bits=8, group_size=16, arithmetic="fp4"),
        WeightFormat(name="mxfp4", bits=4, scale_bits=8, group_size=32, arithmetic="fp8", expert_tile=(256, 128)),
    )
}

# Maps each spelling that flags and checkpoints use to a key of `WEIGHT_FORMATS`, or to an unquantised type.
FORMAT_ALIASES = {
    alias: name
    for name, aliases in {
        "bf16": ("bfloat16",),
        "fp16": ("float16", "half"),
        "fp32": ("float32",),
        "fp8": ("fp8_e4m3", "fp8-dynamic", "fbgemm_fp8", "modelopt", "fp8_per_channel_per_token", "fp8_pb_wo"),
        "mxfp8": ("modelopt_mxfp8",),
        "int8": ("w8a8", "w8a8_sq_per_channel"),
        "int4": ("w4a16", "w4a16_awq", "gptq", "gptq_marlin", "awq", "awq_marlin"),
        "nvfp4": ("fp4", "modelopt_fp4"),
        "mxfp4": (),
    }.items()
    for alias in (name, *aliases)
}
