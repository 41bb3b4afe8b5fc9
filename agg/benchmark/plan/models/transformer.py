"""A transformer's sizes, and the linear layers that tensor parallelism shards."""

from dataclasses import dataclass
from typing import NamedTuple

EXPERT_LAYERS = ("experts", "experts-down")


class Layer(NamedTuple):
    name: str
    whole: int  # the extent that every rank has in full
    width: int  # the extent that the ranks divide
    blocks: int | None  # how many of the model's blocks have this layer, if the config says


class Latent(NamedTuple):
    """Latent attention. Its projections down are not sharded, so the ranks gather the latents."""

    q_rank: int | None  # None where the queries come straight from the hidden state
    kv_rank: int
    key_size: int  # of a head, without its rotary part
    rotary_size: int


class Experts(NamedTuple):
    total: int
    top_k: int
    width: int  # one routed expert's intermediate size
    shared_width: int = 0  # all shared experts' together
    blocks: int | None = None

    @property
    def active_width(self) -> int:
        """What one token passes through. These experts share one collective, so they make one layer."""
        return self.top_k * self.width + self.shared_width


@dataclass(frozen=True)
class Model:
    name: str
    hidden: int
    intermediate: int | None  # None if every block has experts
    heads: int
    kv_heads: int
    blocks: int | None
    head_size: int = 128  # with latent attention, of the values
    gated: bool = True
    latent: Latent | None = None
    experts: Experts | None = None
    guess: str | None = None  # what agg assumed where the config does not say, and why
    routes_experts: bool = False  # whether ranks hold whole routed experts, so that only the shared ones are sliced

    def column_parallel(self) -> list[Layer]:
        """The ranks divide N. Projections of one input are one GEMM: Q, K and V, or gate and up."""
        mlps = [mlp._replace(width=mlp.width * (2 if self.gated else 1)) for mlp in self._mlps()]
        if not (latent := self.latent):
            qkv = (self.heads + 2 * self.kv_heads) * self.head_size
            return [Layer("qkv", self.hidden, qkv, self.blocks), *mlps]
        queries, keys_and_values = latent.key_size + latent.rotary_size, latent.key_size + self.head_size
        return [
            Layer(
                "q-up" if latent.q_rank else "q", latent.q_rank or self.hidden, self.heads * queries, self.blocks
            ),
            Layer("kv-up", latent.kv_rank, self.heads * keys_and_values, self.blocks),
            *mlps,
        ]

    def row_parallel(self) -> list[Layer]:
        """The ranks divide K."""
        output = Layer("attention-output", self.hidden, self.heads * self.head_size, self.blocks)
        return [output, *(mlp._replace(name=f"{mlp.name}-down") for mlp in self._mlps())]

    def _mlps(self) -> list[Layer]:
        experts, found = self.experts, []
        if self.intermediate:
            dense_blocks = self.blocks and self.blocks - ((experts and experts.blocks) or 0)
            found.append(Layer("mlp", self.hidden, self.intermediate, dense_blocks))
        if experts and not self.routes_experts:
            found.append(Layer(EXPERT_LAYERS[0], self.hidden, experts.active_width, experts.blocks))
        elif experts and experts.shared_width:
            found.append(Layer("shared-experts", self.hidden, experts.shared_width, experts.blocks))
        return found

    def warnings(self, world: int) -> list[str]:
        found = [self.guess] if self.guess else []
        if self.kv_heads % world and not self.latent:
            found.append(
                f"{self.name} has {self.kv_heads} KV heads for {world} ranks. agg divides their columns evenly; "
                "a framework that repeats KV heads has a wider qkv, which you can give with --shapes."
            )
        if (experts := self.experts) and not self.routes_experts:
            shared = f", and {experts.shared_width} shared" if experts.shared_width else ""
            found.append(
                f"{self.name} has {experts.total} experts. They are timed as one GEMM as wide as those that a "
                f"token uses ({experts.top_k} x {experts.width}{shared}), which has their FLOPs and traffic but "
                "reads fewer weights. With --op moe in the sweep, they are routed instead."
            )
        return found
