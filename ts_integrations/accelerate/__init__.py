"""The Accelerate front door: `TrainStreamPlugin`, or ``trainstream_config:`` in the launcher's file."""

from ts_integrations.accelerate.plugin import TrainStreamPlugin

__all__ = ["TrainStreamPlugin"]
