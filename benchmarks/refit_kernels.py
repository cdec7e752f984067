"""Fits each GPU's cost constants to timings of single kernels, and writes hardware/data/kernel_fits.toml.

    pip download --no-deps --only-binary :all: aisimulate==0.13.0.dev202610270000000085
    python benchmarks/refit_kernels.py aisimulate-*.whl

Only the wheel's kernel tables are read. The timings of vLLM, SGLang and TensorRT-LLM count alike. Each kind of kernel
has the form that it has in hardware/roofline.py, and each fit is robust, in the logarithm of the time.
"""

import argparse
import re
import zipfile
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import polars as pl
from msgspec import structs
from scipy.optimize import least_squares

from fleetfit.hardware import CostConstants, Gpu, load_gpu
from fleetfit.workload.trace import Floats

FITS_FILE = Path(__file__).parents[1] / "src" / "fleetfit" / "hardware" / "data" / "kernel_fits.toml"
SYSTEMS = {
    **{name: f"{name}_sxm" for name in ("h100", "h200", "b200", "b300")},
    **{name: name for name in ("gb200", "gb300", "l40s")},
    "a100-80gb": "a100_sxm",
    "rtx-pro-6000": "rtx_pro_6000_server",
}
# For each format in the tables: the bytes of a weight, and the units that multiply it.
_FORMATS = {
    "bfloat16": (2, "bf16"),
    "fp8": (1, "fp8"),
    "fp8_block": (1, "fp8"),
    "nvfp4": (0.5625, "fp4"),
    "w4a8_mxfp4_mxfp8": (0.53125, "fp8"),
    "w4a16_mxfp4": (0.53125, "bf16"),
    "int4_wo": (0.515625, "bf16"),
}
# Most GPUs were timed with these releases, so where a GPU was, they alone count. GPUs can then be compared.
_RELEASES = ("vllm/0.24.0", "sglang/0.5.14", "trtllm/1.3.0rc20")
_ROWS_PER_TABLE, _NOISE, _PRIOR_DEVIATION = 2_000, 0.1, 0.5
_DOUBLINGS = [1 << power for power in range(15)]
# A block has four GEMMs, and as many norms, rotations and gates, each about as short as the smallest GEMM.
_GEMMS, _SMALL_KERNELS = 4, 4


class GpuFit:
    """Fits one kind of kernel after another. Each may use the constants found so far."""

    def __init__(self, wheel: zipfile.ZipFile, name: str) -> None:
        self._wheel, self._system = wheel, SYSTEMS[name]
        self.gpu: Gpu = load_gpu(name)
        self._bytes_per_s = self.gpu.memory_gb_per_s * 1e9
        self._known = structs.asdict(CostConstants()) | dict.fromkeys(
            ("gemm_s", "quantize_s", "scale_s", "decode_s", "prefill_s", "latent_s"), 3e-6
        )
        self._fitted: set[str] = set()
        # For each kind of kernel, the number of timings and the median absolute error.
        self.errors: dict[str, tuple[int, float]] = {}

    def constants(self) -> dict[str, float]:
        for fit in (self._gemms, self._experts, self._attention, self._latent_attention, self._links):
            fit()
        known = self._known
        values = {name: known[name] for name in CostConstants.__struct_fields__ if name in self._fitted}
        values["layer_s"] = (_GEMMS + _SMALL_KERNELS) * known["gemm_s"] + known["decode_s"]
        for name, part in (("quantizing_layer_s", "quantize_s"), ("block_scaling_layer_s", "scale_s")):
            if part in self._fitted:
                values[name] = _GEMMS * known[part]
        return values

    def _gemms(self) -> None:
        shapes = (
            pl.all_horizontal(pl.col("n", "k").is_between(1_024, 16_384))
            & (pl.col("n") * pl.col("k") >= 1 << 23)
            & pl.col("m").is_in(_DOUBLINGS)
        )
        rows = self._rows("gemm/.*/gemm", shapes & pl.col("gemm_dtype").is_in(list(_FORMATS)))
        kinds = self._formats(rows.gemm_dtype)

        def time_s(c: SimpleNamespace) -> Floats:
            read_s = rows.n * rows.k * kinds.weight_bytes / (self._bytes_per_s * c.memory_efficiency)
            compute_s = 2 * rows.m * rows.n * rows.k / _gemm_flops(kinds, c)
            quantize_s = c.quantize_s + rows.m * rows.k * c.quantizing_bytes / (self._bytes_per_s * c.memory_efficiency)
            other_s = c.gemm_s + quantize_s * (kinds.is_eight | kinds.is_four) + c.scale_s * kinds.is_block
            return other_s + _overlapped(read_s, compute_s, c.knee_sharpness)

        names = "gemm_s quantize_s quantizing_bytes scale_s memory_efficiency matmul_efficiency knee_sharpness"
        narrow = "eight_bit_efficiency four_bit_efficiency widening_efficiency block_scaling_efficiency"
        self._fit("GEMM", rows, time_s, f"{names} {narrow}")

    def _experts(self) -> None:
        """Only an even load on experts that are all on the GPU shows how many of them were read."""
        is_even = (pl.col("distribution") == "balanced") & (pl.col("moe_ep_size") == 1) & (pl.col("moe_tp_size") <= 8)
        is_usual = (pl.col("num_experts") >= 32) & pl.col("num_tokens").is_in(_DOUBLINGS) & (pl.col("topk") <= 10)
        rows = self._rows("moe/.*/moe", is_even & is_usual & pl.col("moe_dtype").is_in(list(_FORMATS)))
        kinds, width = self._formats(rows.moe_dtype), rows.inter_size / rows.moe_tp_size
        weights, visits = 3 * rows.hidden_size * width, rows.num_tokens * rows.topk

        def time_s(c: SimpleNamespace) -> Floats:
            bytes_per_s = self._bytes_per_s * c.memory_efficiency
            reading = c.expert_memory_efficiency * c.expert_four_bit_memory_efficiency ** (kinds.weight_bytes < 1)
            reading *= (c.widening_efficiency * c.expert_widening_memory_efficiency) ** kinds.is_widened
            read_s = np.minimum(visits, rows.num_experts) * weights * kinds.weight_bytes / (bytes_per_s * reading)
            flops = _gemm_flops(kinds, c) * c.expert_matmul_efficiency * width / (width + c.expert_half_speed_width)
            flops *= c.expert_eight_bit_efficiency**kinds.is_eight * c.expert_four_bit_efficiency**kinds.is_four
            flops *= c.expert_widening_efficiency**kinds.is_widened
            traffic_s = visits * (3 * width + 2 * rows.hidden_size) * 2 / bytes_per_s
            sharpness = max(1, c.knee_sharpness * c.expert_knee_factor)
            return c.expert_layer_s + traffic_s + _overlapped(read_s, 2 * visits * weights / flops, sharpness)

        own = [name for name in CostConstants.__struct_fields__ if name.startswith("expert_")]
        self._fit("experts", rows, time_s, " ".join(own))
        # The experts take the place of an MLP's two GEMMs, and add a router's.
        self._known["expert_layer_s"] -= min(self._known["gemm_s"], self._known["expert_layer_s"] / 2)

    def _attention(self) -> None:
        is_usual = (pl.col("head_dim") == 128) & (pl.col("window_size").fill_null(0) == 0) & (pl.col("num_heads") >= 4)
        is_usual &= pl.col("num_key_value_heads") <= 8
        decode = self._rows("attention/.*/generation_attention", is_usual & pl.col("step").is_between(500, 40_000))
        is_fp8 = decode.kv_cache_dtype == "fp8"
        kv_bytes = decode.batch_size * decode.step * decode.num_key_value_heads * 2 * 128 * (2 - is_fp8)

        def decode_s(c: SimpleNamespace) -> Floats:
            return c.decode_s + kv_bytes / (self._bytes_per_s * c.kv_read_efficiency * c.fp8_kv_read_efficiency**is_fp8)

        self._fit("decode attention", decode, decode_s, "decode_s kv_read_efficiency fp8_kv_read_efficiency")
        is_step = (pl.col("isl") >= 1_024) & (pl.col("isl") * pl.col("batch_size") <= 32_768)
        rows = self._rows("attention/.*/context_attention", is_usual & is_step)
        operations = rows.batch_size * rows.isl**2 / 2 * 4 * rows.num_heads * 128

        def prefill_s(c: SimpleNamespace) -> Floats:
            efficiency = c.attention_efficiency * c.fp8_attention_efficiency ** (rows.kv_cache_dtype == "fp8")
            return c.prefill_s + operations / (self.gpu.peak_flops("bf16") * efficiency)

        self._fit("prefill attention", rows, prefill_s, "prefill_s attention_efficiency fp8_attention_efficiency")

    def _latent_attention(self) -> None:
        """These are DeepSeek's heads: a cached vector of 576 values, of which 512 are the value."""
        rows = self._rows("mla/.*/generation_mla", pl.col("step").is_between(500, 40_000) & (pl.col("num_heads") >= 8))
        is_fp8, tokens = rows.kv_cache_dtype == "fp8", rows.batch_size * rows.step

        def time_s(c: SimpleNamespace) -> Floats:
            read_s = 576 * (2 - is_fp8) / (self._bytes_per_s * c.kv_read_efficiency * c.fp8_kv_read_efficiency**is_fp8)
            efficiency = c.attention_efficiency * c.fp8_attention_efficiency**is_fp8 * c.latent_decode_efficiency
            compute_s = 2 * rows.num_heads * (512 + 576) / (self.gpu.peak_flops("bf16") * efficiency)
            return c.latent_s + tokens * np.maximum(read_s, compute_s)

        self._fit("MLA", rows, time_s, "latent_s latent_decode_efficiency")

    def _links(self) -> None:
        in_graph = ~pl.col("kernel_source").str.contains("eager")
        rows = self._rows("comm/.*/custom_allreduce", in_graph & pl.col("message_size").is_between(1 << 12, 1 << 27))
        doublings, message_bytes = np.log2(rows.num_gpus), 2 * rows.message_size
        byte_s = 2 * (rows.num_gpus - 1) / rows.num_gpus / (self.gpu.link_gb_per_s * 1e9)

        def all_reduce_s(c: SimpleNamespace) -> Floats:
            latency_s = c.all_reduce_s + doublings * (c.nvlink_latency_s if self.gpu.nvlink else c.pcie_latency_s)
            efficiency = c.link_efficiency * (1 if self.gpu.nvlink else c.crowded_link_efficiency ** (doublings - 1))
            return latency_s + (message_bytes + np.sqrt(message_bytes * c.link_ramp_bytes)) * byte_s / efficiency

        self._fit("all-reduce", rows, all_reduce_s, "all_reduce_s nvlink_latency_s pcie_latency_s link_ramp_bytes "
                  "link_efficiency crowded_link_efficiency")  # fmt: skip
        if self.gpu.nvlink and self.gpu.generation != "ampere":
            self._all_to_all()

    def _all_to_all(self) -> None:
        """A server takes whichever kernel is quicker at each size."""
        size = ["ep_size", "hidden_size", "topk", "num_experts", "num_tokens"]
        if self.gpu.is_blackwell:
            # All of them have the same NVLink, and its own kernels were timed only in a rack of GB200.
            table = self._table("comm/trtllm/1.3.0rc10/trtllm_alltoall", "gb200").rename({"moe_ep_size": "ep_size"})
            table = table.filter(pl.col("moe_dtype") == "nvfp4", ~pl.col("op_name").str.ends_with("low_precision"))
            totals, value_bytes = table.group_by(*size, "kernel_source").agg(pl.col("latency").sum()), 2.5625
        else:
            # These are DeepEP's, in microseconds. Each kernel has a dispatch and a combine.
            table = self._table("comm/trtllm/.*/moe_a2a").filter(pl.col("comm_dtype") == "fp8")
            totals = table.group_by(*size, "comm_backend").agg(pl.col("latency").sum() / 1e3, phases=pl.len())
            totals, value_bytes = totals.filter(pl.col("phases") == 2), 3
        rows = _columns(totals.group_by(size).agg(pl.col("latency").min()).sort(size))
        copies = (rows.ep_size - 1) * (1 - (1 - 1 / rows.ep_size) ** rows.topk)
        sent_s = rows.num_tokens * copies * rows.hidden_size * value_bytes / (self.gpu.link_gb_per_s * 1e9)
        names = "all_to_all_s all_to_all_efficiency"
        self._fit("all-to-all", rows, lambda c: c.all_to_all_s + sent_s / c.all_to_all_efficiency, names)

    def _formats(self, names: np.ndarray) -> SimpleNamespace:
        gpu = self.gpu
        units = np.array([unit if gpu.has_units(unit) else "bf16" for unit in (_FORMATS[name][1] for name in names)])
        weight_bytes = np.array([_FORMATS[name][0] for name in names])
        return SimpleNamespace(
            weight_bytes=weight_bytes,
            peak_flops=np.array([gpu.peak_flops(unit) for unit in units]),
            is_eight=units == "fp8",
            is_four=units == "fp4",
            is_widened=(units == "bf16") & (weight_bytes < 2),
            is_block=names == "fp8_block",
        )

    def _table(self, pattern: str, system: str = "") -> pl.DataFrame:
        wanted = re.compile(rf"aisimulate_core/systems/data/{system or self._system}/{pattern}_perf\.parquet")
        names = [name for name in self._wheel.namelist() if wanted.fullmatch(name)]
        names = [name for name in names if any(release in name for release in _RELEASES)] or names
        tables = [pl.read_parquet(self._wheel.read(name)) for name in names]
        return pl.concat(tables, how="diagonal_relaxed")

    def _rows(self, pattern: str, condition: pl.Expr) -> SimpleNamespace:
        """Samples equally many timings of each engine."""
        engines = self._table(pattern).filter(condition & (pl.col("latency") > 0)).partition_by("framework")
        return _columns(pl.concat(each.sample(min(len(each), _ROWS_PER_TABLE), seed=0) for each in engines))

    def _fit(self, kind: str, rows: SimpleNamespace, time_s: Callable[[SimpleNamespace], Floats], free: str) -> None:
        def errors(values: dict[str, float]) -> Floats:
            return np.log(time_s(SimpleNamespace(**self._known | values)) / (rows.latency * 1e-3))

        # A constant that no timing depends on is left out.
        here = errors({})
        names = [name for name in free.split() if name in self._known]
        names = [name for name in names if (errors({name: 0.9 * self._known[name]}) != here).any()]

        def values(point: Floats) -> dict[str, float]:
            return {name: self._known[name] * float(np.exp(move)) for name, move in zip(names, point, strict=True)}

        def residuals(point: Floats) -> Floats:
            # The timings of a table err together, so they count as a few hundred against the prior.
            scaled = errors(values(point)) / _NOISE
            return np.concatenate([np.sqrt(200 / len(here) * np.log1p(scaled**2)), point / _PRIOR_DEVIATION])

        found = values(least_squares(residuals, np.zeros(len(names)), ftol=1e-5).x)
        self.errors[kind] = len(here), float(np.median(np.abs(np.expm1(errors(found)))))
        self._known |= found
        self._fitted |= found.keys()


def _columns(table: pl.DataFrame) -> SimpleNamespace:
    columns = table.with_columns(pl.selectors.numeric().cast(pl.Float64)).iter_columns()
    return SimpleNamespace(**{column.name: column.to_numpy() for column in columns})


def _gemm_flops(kinds: SimpleNamespace, c: SimpleNamespace) -> Floats:
    narrow = c.eight_bit_efficiency**kinds.is_eight * c.four_bit_efficiency**kinds.is_four
    narrow *= c.widening_efficiency**kinds.is_widened * c.block_scaling_efficiency**kinds.is_block
    return kinds.peak_flops * c.matmul_efficiency * narrow


def _overlapped(first_s: Floats, second_s: Floats, sharpness: float) -> Floats:
    return (first_s**sharpness + second_s**sharpness) ** (1 / sharpness)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("wheel", type=Path)
    path = parser.parse_args().wheel
    lines = [
        "# Written by benchmarks/refit_kernels.py. hardware/constants.py explains each constant.",
        f"# They are fitted to the kernel timings in NVIDIA's AISimulate {path.name.split('-')[1]} (Apache-2.0).",
    ]
    with zipfile.ZipFile(path) as wheel:
        for name in SYSTEMS:
            fit = GpuFit(wheel, name)
            values = fit.constants()
            errors = ", ".join(f"{kind} {error:.0%}" for kind, (_, error) in fit.errors.items())
            lines += ["", f"# Median errors: {errors}", f"[{name}]"]
            lines += [f"{constant} = {float(f'{value:.3g}')!r}" for constant, value in values.items()]
            print(f"{name}: {errors}", flush=True)
    FITS_FILE.write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    main()
