"""Keeps optimizer state on the host, and updates it there."""

from ts_integrations.offload.optimizer.adam import OffloadAdam, OffloadAdamW
from ts_integrations.offload.optimizer.base import OffloadedOptimizer
from ts_integrations.offload.optimizer.convert import check_optimizer, convert, revert

__all__ = ["OffloadAdam", "OffloadAdamW", "OffloadedOptimizer", "check_optimizer", "convert", "revert"]
