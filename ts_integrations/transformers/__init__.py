"""The transformers front door: ``--optim trainstream_adamw`` and `TrainStreamCallback`."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ts_integrations.transformers.callback import TrainStreamCallback

__all__ = ["TrainStreamCallback"]


def __getattr__(name: str) -> object:
    # Registration imports this package while transformers is half imported.
    if name == "TrainStreamCallback":
        from ts_integrations.transformers.callback import TrainStreamCallback

        return TrainStreamCallback
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
