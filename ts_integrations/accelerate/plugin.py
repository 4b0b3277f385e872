"""TrainStreamPlugin, and the variable that carries the launcher's block to each process."""

import json
import os
from typing import Any

from ts_integrations.config import OffloadConfig
from ts_integrations.errors import ConfigError

VARIABLE = "ACCELERATE_TRAINSTREAM_CONFIG"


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


def launched_config() -> OffloadConfig | None:
    """The options that this process was launched with, or None if it was launched without trainstream."""
    text = os.environ.get(VARIABLE, "").strip()
    if not text:
        return None
    try:
        return read_block(json.loads(text) if text.startswith("{") else text)
    except (ConfigError, json.JSONDecodeError) as error:
        raise ConfigError(f"In the environment variable {VARIABLE}: {error}") from None


def read_block(block: Any) -> OffloadConfig | None:
    """Options, or one word that turns the defaults on or everything off. An empty block means on."""
    word = str(block).strip().lower()
    if word in ("false", "no", "off", "0"):
        return None
    return OffloadConfig.parse(None if word in ("true", "yes", "on", "1") else block)
