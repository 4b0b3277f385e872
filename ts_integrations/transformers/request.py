"""Finds out whether a user has asked for trainstream, and with which options."""

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from ts_integrations.config import OffloadConfig
from ts_integrations.errors import ConfigError
from ts_integrations.transformers.callback import TrainStreamCallback
from ts_integrations.transformers.optimizer_name import NAME


def requested(args: Any, callbacks: Iterable[object] | None) -> OffloadConfig | None:
    """The options of ``--optim_args`` and of the callbacks together, or None if nobody has asked."""
    configs = [OffloadConfig.parse(args.optim_args)] if getattr(args, "optim", None) == NAME else []
    for callback in callbacks or ():
        if isinstance(callback, type) and issubclass(callback, TrainStreamCallback):
            callback = callback()  # Trainer takes classes too.
        if isinstance(callback, TrainStreamCallback):
            configs.append(callback.config)
    options: dict[str, Any] = {}
    for config in configs:
        for name, value in config.to_dict().items():
            if options.setdefault(name, value) != value:
                raise ConfigError(
                    f"Option '{name}' is given twice, as {options[name]!r} and {value!r}. "
                    "Give it either in optim_args or to one TrainStreamCallback."
                )
    return OffloadConfig(**options) if configs else None


def switches_in_call(
    init: Callable[..., None], positional: Sequence[object], keywords: Mapping[str, Any]
) -> tuple[Any, Any]:
    """``args`` and ``callbacks`` in a call of a trainer's constructor, which may yet refuse the call."""
    _, *names = inspect.signature(init).parameters
    given = {**dict(zip(names, positional, strict=False)), **keywords}
    return given.get("args"), given.get("callbacks")
