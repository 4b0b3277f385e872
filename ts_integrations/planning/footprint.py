"""The sizes that a plan is made from: a model's weights, and one batch's passage through it."""

import dataclasses
import math
from collections.abc import Collection, Sequence
from typing import NamedTuple, Self

import torch
from torch import nn

from ts_integrations.config import OffloadConfig
from ts_integrations.offload.dtensors import local_of
from ts_integrations.offload.weights import movable_weights


class Weight(NamedTuple):
    numel: int
    dtype: torch.dtype
    trains: bool
    block: int | None
    """The block with which it can stream."""

    @property
    def nbytes(self) -> int:
        return self.numel * self.dtype.itemsize


@dataclasses.dataclass
class Life:
    """One allocation on the device. Times are counts of the events before them."""

    nbytes: int
    born: int
    released: float = math.inf
    """When nothing but autograd or ``.grad`` held it any longer."""


@dataclasses.dataclass(eq=False)
class Saved:
    """An allocation that autograd keeps for backward."""

    life: Life
    nbytes: int
    """The part that travels."""
    block: int | None = None
    """None outside the blocks, where nothing leaves."""
    queued: int = 0
    """From when it may leave."""
    dropped: float = math.inf


@dataclasses.dataclass(eq=False)
class Passage:
    """A forward and a backward pass, whatever is offloaded."""

    lives: list[Life] = dataclasses.field(default_factory=list)
    saves: list[Saved] = dataclasses.field(default_factory=list)
    """In the order of saving. One that is saved twice is listed twice."""
    save_blocks: list[int] = dataclasses.field(default_factory=list)
    """For each of `saves`, how many blocks had ended by then."""
    uses: list[tuple[int, int]] = dataclasses.field(default_factory=list)
    """When backward asked for which of `saves`."""
    gradients: list[tuple[int, Life]] = dataclasses.field(default_factory=list)
    """When each parameter's was complete."""
    forward_operations: int = 0
    backward_operations: int = 0
    computes_in_16_bits: bool = False


@dataclasses.dataclass(frozen=True, kw_only=True)
class Footprint:
    weights: Sequence[Weight]
    buffer_bytes: int
    blocks: int
    passage: Passage | None = None
    """Without one, a plan is a lower bound that holds for any batch."""

    @classmethod
    def of(
        cls, model: nn.Module, blocks: Sequence[nn.Module], trained: Collection[int] | None = None
    ) -> Self:
        """`trained` holds the ids of the parameters that Adam updates. By default, it has them all."""
        owners = {id(p): i for i, params in enumerate(movable_weights(model, blocks)) for p in params}
        weights = [
            Weight(
                local_of(p).numel(),
                p.dtype,
                p.requires_grad and (trained is None or id(p) in trained),
                owners.get(id(p)),
            )
            for p in model.parameters()
        ]
        return cls(weights=weights, buffer_bytes=sum(b.nbytes for b in model.buffers()), blocks=len(blocks))

    @property
    def block_weights(self) -> list[int]:
        sizes = [0] * self.blocks
        for weight in self.weights:
            if weight.block is not None:
                sizes[weight.block] += weight.nbytes
        return sizes

    @property
    def fixed_weight_bytes(self) -> int:
        return self.buffer_bytes + sum(weight.nbytes for weight in self.weights if weight.block is None)

    @property
    def gradient_sizes(self) -> list[int]:
        return [weight.nbytes for weight in self.weights if weight.trains]


class Workload(NamedTuple):
    """How batches make up a step."""

    accumulation: int = 1
    ranks: int = 1
    """Of DDP, on this host."""
    nodes: int = 1

    def shards(self, config: OffloadConfig) -> int:
        """Among how many ranks the state and the update are divided."""
        return self.ranks * self.nodes if config.shard else 1
