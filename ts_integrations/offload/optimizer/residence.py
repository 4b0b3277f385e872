"""Chooses the parameters whose state stays on the device."""

import math
from collections.abc import Sequence, Set

import torch

from ts_integrations.config import OffloadConfig
from ts_integrations.errors import ConfigError
from ts_integrations.offload import replicas
from ts_integrations.offload.gradients import GradientOffloader
from ts_integrations.offload.optimizer.sharding import Team

SMALL_ELEMENTS = 1 << 16
"""A smaller tensor's trip costs more in launches and in Python than in bytes."""


def resident_bytes(numel: int, own: int, dtype: torch.dtype) -> int:
    """Float32 state for `own` of a parameter's elements, and its gradient, which stays too."""
    return own * (8 if dtype is torch.float32 else 12) + numel * dtype.itemsize


def choose_resident(numels: Sequence[int], costs: Sequence[int], allowance: float) -> list[int]:
    """Indices into parameters in forward order: first the small, then those that forward needs first.

    The host then has the time of those layers to update the later ones.
    """
    chosen = []
    for index in sorted(range(len(numels)), key=lambda index: numels[index] >= SMALL_ELEMENTS):
        if costs[index] <= allowance:
            chosen.append(index)
            allowance -= costs[index]
    return chosen


class Residence:
    """One optimizer's choice."""

    def __init__(self, config: OffloadConfig, gradients: GradientOffloader, team: Team) -> None:
        self._share, self._gradients, self._team = config.state, gradients, team
        self._is_unsharded = not config.shard
        self._trained: set[int] = set()
        self._allowance = 0
        self._chosen: dict[int, int] = {}
        self._order: dict[int, int] = {}

    @property
    def wanted_bytes(self) -> int:
        """With everything resident."""
        return sum(map(self._cost, self._candidates()))

    @property
    def chosen_bytes(self) -> int:
        return sum(self._chosen.values())

    def allow(self, nbytes: int) -> bool:
        """For ``state=auto``. Returns whether the choice may have to change."""
        is_new, self._allowance = nbytes not in (self._allowance, self.chosen_bytes), nbytes
        return is_new

    def choose(self) -> Set[int]:
        """The ids of the resident parameters."""
        if self._share is True:
            return frozenset()
        if self._is_unsharded and any(map(replicas.ddp_of, self._gradients.params)):
            self._choose_as_other_ranks_do()
        else:  # Gradients arrive in the reverse of forward's order. Until some have, the optimizer's serves.
            self._order = self._order or self._gradients.forward_order()
        params = sorted(self._candidates(), key=lambda param: self._order.get(id(param), math.inf))
        costs = list(map(self._cost, params))
        allowance = self._allowance if self._share == "auto" else (1 - self._share) * sum(costs)
        chosen = choose_resident([param.numel() for param in params], costs, allowance)
        self._chosen = {id(params[index]): costs[index] for index in chosen}
        self._gradients.keep_on_device(self._chosen.keys())
        return self._chosen.keys()

    def note_step(self) -> None:
        """What is trained now keeps its place if it is frozen during another optimizer's turn."""
        if self._share is not True:
            self._trained = set(map(id, self._gradients.trainable))

    def _choose_as_other_ranks_do(self) -> None:
        """The two kernels differ in the last bit, and without sharding nothing makes replicas equal again."""
        if self._share == "auto":
            raise ConfigError(
                "With shard=False, state=auto would let each rank choose for itself, and DDP's replicas "
                "would drift apart. Give state a fraction, or leave shard out."
            )
        self._order = {}

    def _candidates(self) -> list[torch.Tensor]:
        return [
            p for p in self._gradients.params if p.is_cuda and (p.requires_grad or id(p) in self._trained)
        ]

    def _cost(self, param: torch.Tensor) -> int:
        return resident_bytes(param.numel(), self._team.elements(param), param.dtype)
