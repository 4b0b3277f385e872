"""TrainStreamPlugin."""

from typing import Any

from ts_integrations.config import OffloadConfig
from ts_integrations.config.launch import launched_config


class TrainStreamPlugin:
    """Offloads every model and optimizer that an ``Accelerator`` prepares.

    Pass it as ``Accelerator(trainstream_plugin=plugin)``, or in ``kwargs_handlers``.

    Args:
        config: Options as an `OffloadConfig`. By default, the launcher's ``trainstream_config`` block.
        **options: Laid over `config`.
    """

    def __init__(self, *, config: OffloadConfig | None = None, **options: Any) -> None:
        self.config = OffloadConfig.resolve(launched_config() if config is None else config, options)

    def __repr__(self) -> str:
        options = ", ".join(f"{name}={value!r}" for name, value in self.config.to_dict().items())
        return f"{type(self).__name__}({options})"
