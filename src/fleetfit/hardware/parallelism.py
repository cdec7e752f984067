"""How one replica's model is spread over its GPUs."""

from dataclasses import dataclass

from fleetfit.scenario.settings import Hardware


@dataclass(frozen=True)
class Parallelism:
    """The parallel layout of a replica, in vLLM's terms."""

    # Tensor parallelism: every matrix is cut into this many shards, one per GPU.
    tp: int = 1
    # Data parallelism: this many ranks each attend to their own requests.
    dp: int = 1
    # Pipeline parallelism: the layers are divided into this many stages.
    pp: int = 1
    # Expert parallelism: each GPU holds some experts whole, in place of a shard of each. It takes no more GPUs.
    ep: bool = False

    @classmethod
    def of(cls, hardware: Hardware) -> "Parallelism":
        """Returns the layout that these settings ask for."""
        return cls(hardware.tp or 1, hardware.dp or 1, hardware.pp or 1, bool(hardware.enable_expert_parallel))

    def __str__(self) -> str:
        """Words the layout as `tp 4`, `dp 16, ep` or `tp 8, pp 2`."""
        sizes = [f"{name} {size}" for name, size in (("tp", self.tp), ("dp", self.dp), ("pp", self.pp)) if size > 1]
        return ", ".join((sizes or ["tp 1"]) + ["ep"] * (self.ep and self.stage_gpus > 1))

    @property
    def gpus(self) -> int:
        """The GPUs per replica."""
        return self.tp * self.dp * self.pp

    @property
    def stage_gpus(self) -> int:
        """The GPUs of one pipeline stage, over which the experts of its layers are spread."""
        return self.tp * self.dp

    @property
    def expert_ranks(self) -> int:
        """The number of GPUs that the experts are dealt out among."""
        return self.stage_gpus if self.ep else 1

    @property
    def expert_shards(self) -> int:
        """The number of shards that each expert is cut into."""
        return 1 if self.ep else self.stage_gpus

    def stage_layers(self, layers: int) -> list[int]:
        """The layers of each stage. vLLM deals out the remainder backwards from the last stage but one."""
        each, remainder = divmod(layers, self.pp)
        return [each + (1 <= self.pp - 1 - stage <= remainder) for stage in range(self.pp)]


ONE_GPU = Parallelism()
