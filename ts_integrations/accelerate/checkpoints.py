"""Makes ``Accelerator.load_state`` read optimizer state without a second copy, on the GPU or in RAM."""

import contextvars
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ts_integrations.accelerate.session import session_of
from ts_integrations.engine import OffloadedOptimizer

_maps_state = contextvars.ContextVar("maps_state", default=False)


def load_state(original: Callable[..., Any], self: Any, *args: Any, **kwargs: Any) -> Any:
    if not session_of(self):
        return original(self, *args, **kwargs)
    if kwargs.get("map_location") in (None, "on_device"):  # With several GPUs, the default is the device.
        kwargs["map_location"] = "cpu"
    # A stock optimizer would keep the mapped tensors, and the next save_state may overwrite their file.
    token = _maps_state.set(all(isinstance(each.optimizer, OffloadedOptimizer) for each in self._optimizers))
    try:
        return original(self, *args, **kwargs)
    finally:
        _maps_state.reset(token)


def load_file(original: Callable[..., Any], file: Any, *args: Any, **kwargs: Any) -> Any:
    if _maps_state.get() and Path(file).match("optimizer*.bin"):
        kwargs.setdefault("mmap", True)
    return original(file, *args, **kwargs)
