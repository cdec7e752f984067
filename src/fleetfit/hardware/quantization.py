"""The formats of quantised weights, and their usual names."""

from dataclasses import dataclass

# The size of group that stands for one scale a row.
WHOLE_ROW = 1 << 20


@dataclass(frozen=True, kw_only=True)
class WeightFormat:
    bits: int
    # Each group of weights shares one scale.
    scale_bits: int = 0
    group_size: int = 128
    # What the products are computed in, where the GPU has both these units and the weights' own.
    arithmetic: str
    # The kernels for experts pad (hidden size, MLP size) to multiples of these.
    expert_tile: tuple[int, int] = (1, 1)


WEIGHT_FORMATS = {
    "fp8": WeightFormat(bits=8, arithmetic="fp8"),
    "int8": WeightFormat(bits=8, arithmetic="int8"),
    "int4": WeightFormat(bits=4, scale_bits=16, arithmetic="bf16"),
    "nvfp4": WeightFormat(bits=4, scale_bits=8, group_size=16, arithmetic="fp4"),
    "mxfp4": WeightFormat(bits=4, scale_bits=8, group_size=32, arithmetic="fp8", expert_tile=(256, 128)),
}
FORMAT_ALIASES = {
    alias: name
    for name, aliases in {
        "bf16": ("bfloat16",),
        "fp16": ("float16", "half"),
        "fp32": ("float32",),
        "fp8": ("fp8_e4m3", "fp8-dynamic", "fbgemm_fp8", "modelopt", "fp8_per_channel_per_token", "fp8_pb_wo"),
        "int8": ("w8a8", "w8a8_sq_per_channel"),
        "int4": ("w4a16", "w4a16_awq", "gptq", "gptq_marlin", "awq", "awq_marlin"),
        "nvfp4": ("fp4", "modelopt_fp4"),
        "mxfp4": (),
    }.items()
    for alias in (name, *aliases)
}
