"""Wires offloaders to a model by a plan. The front doors use nothing below this."""

from ts_integrations.engine.api import find_engine, memory_report, unwrap, wrap
from ts_integrations.engine.engine import Engine

__all__ = ["Engine", "find_engine", "memory_report", "unwrap", "wrap"]
