"""The Lightning front door: ``Trainer(strategy="trainstream")`` and ``Fabric(strategy="trainstream")``."""

from ts_integrations.lightning.strategy import TrainStreamStrategy

__all__ = ["TrainStreamStrategy"]
