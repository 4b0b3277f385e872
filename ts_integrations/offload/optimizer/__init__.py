"""Keeps optimizer state on the host, and updates it there."""

from ts_integrations.offload.optimizer.adam import OffloadAdamW
from ts_integrations.offload.optimizer.base import OffloadedOptimizer
from ts_integrations.offload.optimizer.convert import check_optimizer, convert, revert
from ts_integrations.offload.optimizer.kinds import allow_optimizer

__all__ = ["OffloadAdamW", "OffloadedOptimizer", "allow_optimizer", "check_optimizer", "convert", "revert"]
