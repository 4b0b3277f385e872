"""Makes ``Accelerator.load_state`` check optimizer state first, and read it without a second copy."""

import contextvars
import functools
import sys
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ts_integrations.accelerate.session import session_of
from ts_integrations.engine import OffloadedOptimizer, checkpoint

_maps_state = contextvars.ContextVar("maps_state", default=False)


def load_state(original: Callable[..., Any], self: Any, *args: Any, **kwargs: Any) -> Any:
    if not session_of(self):
        return original(self, *args, **kwargs)
    if kwargs.get("map_location") in (None, "on_device"):  # With several GPUs, the default is the device.
        kwargs["map_location"] = "cpu"
    # A stock optimizer would keep the mapped tensors, and the next save_state may overwrite their file.
    token = _maps_state.set(all(isinstance(each.optimizer, OffloadedOptimizer) for each in self._optimizers))
    options = kwargs.get("load_kwargs") or (args[1] if len(args) > 1 else None) or {}
    try:
        with self.register_load_state_pre_hook(functools.partial(_check_files, self, options)):
            return original(self, *args, **kwargs)
    finally:
        _maps_state.reset(token)


def _check_files(accelerator: Any, options: dict[str, Any], models: object, folder: str) -> None:
    """Accelerate loads the weights before it looks at the optimizers' files. FSDP2 has read both by now."""
    for index, wrapper in enumerate(() if accelerator.is_fsdp2 else accelerator._optimizers):
        file = Path(folder, f"optimizer_{index}.bin" if index else "optimizer.bin")
        if file.is_file() and isinstance(optimizer := wrapper.optimizer, OffloadedOptimizer):
            checkpoint.check_file(file)
            saved = sys.modules["accelerate"].checkpointing.load(file, map_location="cpu", **options)
            checkpoint.check(optimizer, optimizer.core, saved)


def load_file(original: Callable[..., Any], file: Any, *args: Any, **kwargs: Any) -> Any:
    if _maps_state.get() and Path(file).match("optimizer*.bin"):
        kwargs.setdefault("mmap", zipfile.is_zipfile(file))
    return original(file, *args, **kwargs)
