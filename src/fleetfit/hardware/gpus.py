"""The catalogue in data/, and a GPU's datasheet figures: from there, or from a user's own TOML file."""

import os
import tomllib
from dataclasses import MISSING, dataclass, fields, replace
from functools import cache
from pathlib import Path
from typing import Any

from fleetfit.errors import InputError, unknown_name
from fleetfit.scenario.loading import TomlFile
from fleetfit.units import GIB

Row = dict[str, Any]

# A profile has this name for a model or GPU that its measurements did not state. One from the catalogue stands in
# for it, and only the fitted times mean anything.
UNKNOWN = "unknown"


@cache
def read_catalogue(table: str) -> dict[str, Row]:
    with (Path(__file__).parent / "data" / f"{table}.toml").open("rb") as file:
        return tomllib.load(file)


def find_row(table: str, name: str) -> Row | None:
    """Returns a copy of the row with this name, alias or Hugging Face id, in any letter case, with its `name` added."""
    for row_name, row in read_catalogue(table).items():
        spellings = (row_name, *row.get("aliases", ()), *row.get("hub_ids", ()), *row.get("checkpoints", ()))
        if name.strip().lower() in map(str.lower, spellings):
            return {"name": row_name} | {key: value for key, value in row.items() if key != "aliases"}
    return None


# Unless a GPU says otherwise, a host has this many, and each has one 400 Gbit/s network port.
USUAL_NODE_GPUS, USUAL_NETWORK_GB_PER_S = 8, 50
GENERATIONS = ("ampere", "ada", "hopper", "blackwell", "blackwell-rtx", "cdna3", "cdna4", "other")
_PCIE_4_GB_PER_S = 32
# These are wide enough for any GPU, and narrow enough to catch a figure in the wrong unit.
_RANGES = {
    "price_per_hour": (0.001, 1_000),
    "memory_gib": (1, 4_096),
    "memory_gb_per_s": (20, 200_000),
    "link_gb_per_s": (1, 20_000),
    "network_gb_per_s": (0.1, 2_000),
    "link_latency_us": (0.1, 1_000),
    "network_latency_us": (0.1, 10_000),
    **{f"{kind}_tflops": (1, 500_000) for kind in ("fp32", "bf16", "fp8", "int8", "fp4")},
}


@dataclass(frozen=True, kw_only=True)
class Gpu:
    """One type of GPU. Its peaks are the datasheet's, without sparsity. data/gpus.toml explains each field."""

    # `load_gpu` gives this GPU for this name. That of a user's own GPU is the path of its file.
    name: str
    description: str = ""
    generation: str = "other"
    rentable: bool = True
    price_per_hour: float
    memory_gib: float
    memory_gb_per_s: float
    fp32_tflops: float | None = None
    bf16_tflops: float
    fp8_tflops: float | None = None
    int8_tflops: float | None = None
    fp4_tflops: float | None = None
    nvlink: bool
    mesh_links: bool = False
    link_gb_per_s: float
    pcie_generation: int = 4
    node_gpus: int = USUAL_NODE_GPUS
    rack_gpus: int | None = None
    network_gb_per_s: float = USUAL_NETWORK_GB_PER_S
    link_latency_us: float | None = None
    network_latency_us: float | None = None

    @property
    def domain_gpus(self) -> int:
        """The GPUs that reach each other without the network: those of a rack that NVLink joins, or else of a node."""
        return self.rack_gpus or self.node_gpus

    @property
    def memory_bytes(self) -> int:
        return round(self.memory_gib * GIB)

    @property
    def is_amd(self) -> bool:
        return self.generation.startswith("cdna")

    @property
    def is_blackwell(self) -> bool:
        """Whether it is a data-centre Blackwell. RTX Blackwell runs other kernels."""
        return self.generation == "blackwell"

    @property
    def family(self) -> str:
        """A family is the GPUs that run the same kernels over the same kind of link."""
        # An AMD card has AMD's kernels, whatever its links.
        if not self.nvlink and not self.is_amd:
            return "pcie"
        return self.generation if self.generation in ("hopper", "blackwell", "cdna3", "cdna4", "ampere") else "other"

    @property
    def host_link_gb_per_s(self) -> float:
        """The bandwidth to host memory, in one direction."""
        return _PCIE_4_GB_PER_S * 2.0 ** (self.pcie_generation - 4)

    def link_bytes_per_s(self, gpus: int) -> float:
        """The bandwidth from one GPU to the others in a group of this size, in one direction."""
        share = max(1, gpus - 1) / max(1, self.domain_gpus - 1) if self.mesh_links else 1
        return self.link_gb_per_s * 1e9 * share

    def with_figures(self, figures: Row) -> "Gpu":
        """Returns the GPU with those of these figures that a GPU file could have."""
        known = (field.name for field in fields(Gpu) if field.name in figures)
        return replace(self, **{key: figures[key] for key in known if not _unmet_expectation(key, figures[key])})

    def has_units(self, arithmetic: str) -> bool:
        return getattr(self, f"{arithmetic}_tflops") is not None

    def peak_flops(self, arithmetic: str) -> float:
        """Operations per second in fp32, bf16, fp8, int8 or fp4. A narrow format without units has the 16-bit peak."""
        if arithmetic == "fp32" and self.fp32_tflops is None:
            raise InputError(f"{self.name}: fp32_tflops is missing. Add it, or serve the model in 16 bits.")
        return float(getattr(self, f"{arithmetic}_tflops") or self.bf16_tflops) * 1e12


def gpu_names() -> tuple[str, ...]:
    return tuple(read_catalogue("gpus"))


def rentable_gpu_names() -> tuple[str, ...]:
    """The data-centre types, which `plan` searches by default."""
    return tuple(name for name in gpu_names() if load_gpu(name).rentable)


def load_gpu(name: str) -> Gpu:
    """`name` is a catalogue name, or a TOML file with the fields of one row."""
    if name.lower().endswith(".toml"):
        return _read_gpu_file(name)
    if name == UNKNOWN:
        # It has no price, and its memory limits nothing: a profile has the cache's size if the measurements showed it.
        stand_in = replace(load_gpu("h100"), name=UNKNOWN, description="the measured server", rentable=False)
        return replace(stand_in, price_per_hour=0.0, memory_gib=4_096)
    row = find_row("gpus", name)
    if row is None:
        raise unknown_name("GPU", name, gpu_names(), "For another GPU, give a .toml file that describes it.")
    return Gpu(**row)


def _read_gpu_file(path: str) -> Gpu:
    file = TomlFile(Path(os.path.expanduser(path)))  # noqa: PTH111 (it never raises)
    row, known = file.tables, {field.name: field for field in fields(Gpu) if field.name != "name"}
    for key, value in row.items():
        if key not in known:
            raise InputError(f"{file.place(key)}: {unknown_name('field', key, known)}")
        if expected := _unmet_expectation(key, value):
            raise InputError(f"{file.place(key)} is {value!r}. Set it to {expected}.")
    if missing := [key for key, field in known.items() if field.default is MISSING and key not in row]:
        raise InputError(f"{path} lacks {', '.join(missing)}. docs/hardware.md has an example.")
    gpu = Gpu(name=path, description=row.pop("description", Path(path).stem), **row)
    if gpu.domain_gpus % gpu.node_gpus:
        raise InputError(f"{path}: rack_gpus is {gpu.rack_gpus}. Set it to a multiple of node_gpus, {gpu.node_gpus}.")
    return gpu


def _unmet_expectation(key: str, value: object) -> str | None:
    """Says what this field should be, if `value` is not that."""
    if key in _RANGES:
        least, most = _RANGES[key]
        is_valid = isinstance(value, int | float) and not isinstance(value, bool) and least <= value <= most
        return None if is_valid else f"a number from {least:,} to {most:,}"
    if key == "generation":
        return None if value in GENERATIONS else f"one of {', '.join(GENERATIONS)}"
    if key == "pcie_generation":
        return None if value in (3, 4, 5, 6, 7) else "a whole number from 3 to 7"
    if key in ("node_gpus", "rack_gpus"):
        return None if type(value) is int and 1 <= value <= 1_024 else "a whole number from 1 to 1,024"
    if key == "description":
        return None if isinstance(value, str) else "text in quotes"
    return None if isinstance(value, bool) else "true or false"
