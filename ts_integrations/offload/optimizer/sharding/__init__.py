"""Divides Adam's state among the ranks of DDP: each keeps and updates its part of every parameter."""

from ts_integrations.offload.optimizer.sharding.agreement import Proposal, find_difference
from ts_integrations.offload.optimizer.sharding.gather import Updated, gather_weights
from ts_integrations.offload.optimizer.sharding.ledger import Ledger, Share, SharedValue, part_of
from ts_integrations.offload.optimizer.sharding.team import Team

__all__ = [
    "Ledger",
    "Proposal",
    "Share",
    "SharedValue",
    "Team",
    "Updated",
    "find_difference",
    "gather_weights",
    "part_of",
]
