"""Wires offloaders to a model by a plan. The front doors offload through this alone."""

from ts_integrations.engine.api import (
    find_engine,
    memory_report,
    share_options,
    step_metrics,
    step_summary,
    unwrap,
    wrap,
)
from ts_integrations.engine.engine import Engine
from ts_integrations.offload.optimizer import OffloadedOptimizer, checkpoint

__all__ = [
    "Engine",
    "OffloadedOptimizer",
    "checkpoint",
    "find_engine",
    "memory_report",
    "share_options",
    "step_metrics",
    "step_summary",
    "unwrap",
    "wrap",
]
