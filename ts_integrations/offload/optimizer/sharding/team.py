"""Team: which of an optimizer's parameters are sharded, and among whom."""

import warnings
from collections.abc import Sequence

import torch
from torch.nn.parallel import DistributedDataParallel

from ts_integrations.config import OffloadConfig
from ts_integrations.errors import TrainStreamWarning
from ts_integrations.offload import replicas
from ts_integrations.offload.optimizer.sharding.ledger import Ledger, Share
from ts_integrations.runtime import ranks


class Team:
    def __init__(self, config: OffloadConfig) -> None:
        self._state_dtype, self._is_willing = config.state_dtype, config.shard
        self.ledger: Ledger | None = None
        self._shares: dict[int, Share] = {}
        self._known: list[tuple[int, int]] = []
        self.has_formed = False
        """Whether anything has ever been sharded."""
        self.has_changed = False
        """Whether any share has, since this was last cleared."""

    def review(self, params: Sequence[torch.Tensor]) -> None:
        """Shard those of the optimizer's parameters that a DDP replicates now. This does not communicate."""
        is_possible = self._is_willing and replicas.any_ddp()
        owned = [(p, ddp) for p in params if (ddp := replicas.ddp_of(p))] if is_possible else []
        if any(map(_has_uneven_inputs, {ddp for _, ddp in owned})):
            self.disband("may take different numbers of steps, since DDP's join is in use")
            return
        if not owned:
            self.reset()
            return
        group, device = owned[0][1].process_group, owned[0][0].device
        members = [param for param, ddp in owned if ddp.process_group is group]
        if self.ledger is None or self.ledger.group is not group:
            self.reset()
            self.ledger, self.has_formed = Ledger(group, device, self._state_dtype), True
        if (known := [(id(param), param.numel()) for param in members]) != self._known:
            self._known, self.has_changed = known, True
            names = {id(p): name for ddp in {ddp for _, ddp in owned} for name, p in ddp.named_parameters()}
            self._shares = {
                key: Share(self.ledger, number, names.get(key, ""), self.ledger.parts(numel)[group.rank()])
                for number, (key, numel) in enumerate(known)
            }

    def reset(self) -> None:
        """Start a new ledger at the next review. The old one lives while any rank shows its values."""
        self.has_changed |= self.ledger is not None
        self.ledger, self._shares, self._known = None, {}, []

    def disband(self, how_they_differ: str) -> None:
        warnings.warn(
            f"The ranks {how_they_differ}, so they cannot share one update. From now on each keeps the whole "
            "optimizer state, which gives stock DDP's result in more RAM. If this is meant, set shard=False.",
            TrainStreamWarning,
            stacklevel=2,
        )
        self._is_willing = False
        self.reset()

    def share_of(self, param: torch.Tensor) -> Share | None:
        return self._shares.get(id(param))

    def elements(self, param: torch.Tensor) -> int:
        """Of which this rank keeps the state."""
        return param.numel() if (share := self.share_of(param)) is None else len(share.part)

    def fewest_elements(self, param: torch.Tensor) -> int:
        return self.elements(param) // (self.most_ranks() if self.ledger is None else 1)

    def most_ranks(self) -> int:
        """Allowing for a DDP that is yet to be built."""
        if self.ledger is not None:
            return self.ledger.group.size()
        return ranks.world_size() if self._is_willing else 1


def _has_uneven_inputs(ddp: DistributedDataParallel) -> bool:
    return bool(ddp._join_config.enable)
