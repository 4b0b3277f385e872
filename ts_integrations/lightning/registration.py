"""Makes the strategy known to each Lightning namespace as it is imported."""

from types import ModuleType

from ts_integrations.lightning.namespaces import NAMESPACES
from ts_integrations.lightning.strategy import TrainStreamStrategy


def on_import(module: ModuleType) -> None:
    """Called once for each module that the autoloader watches."""
    strategies = module.strategies
    strategies.Strategy.register(TrainStreamStrategy)  # A virtual subclass, so one class serves them all.
    getattr(strategies, NAMESPACES[module.__name__].registry).register(
        TrainStreamStrategy.strategy_name,
        TrainStreamStrategy,
        description="Keeps optimizer state, and whatever else does not fit the GPU, in host memory",
        override=True,
    )
