"""Which options a user has named. An OffloadConfig cannot tell ``weights=auto`` from leaving it out."""

from collections.abc import Mapping
from typing import Any

from ts_integrations.config.options import OffloadConfig, by_name, split_options


def given_options(options: str | Mapping[Any, Any] | None) -> dict[str, Any]:
    """Read as `OffloadConfig.parse` does, and return the options that were named, even at their defaults."""
    config = OffloadConfig.parse(options)
    pairs = split_options(options) if isinstance(options, str) else (options or {}).items()
    return {name: getattr(config, name) for name in by_name(pairs)}
