"""Checkpoint files that pass through RAM a piece at a time.

Lightning's own plugin builds the whole file in memory, and reads it whole. With offloading, RAM may have
no room for that second copy of the state.
"""

import copy
import functools
import os
import zipfile
from collections.abc import Collection, Mapping
from pathlib import Path
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

import torch

from ts_integrations.engine import OffloadedOptimizer
from ts_integrations.engine import checkpoint as optimizer_checkpoint
from ts_integrations.lightning.namespaces import Namespace

if TYPE_CHECKING:
    from lightning.fabric.plugins.io.torch_io import TorchCheckpointIO as _StockIO
else:
    _StockIO = object


class DefaultCheckpointIO:
    """Comes before a strategy in a class's bases. A plugin that the user has given is used as it is."""

    _namespace: Namespace
    _checkpoint_io: Any
    _mapped_keys: Collection[str] = ()  # The entries that loading copies from, and then drops.
    _loading_optimizers: Mapping[str, OffloadedOptimizer] = MappingProxyType({})  # By their entries' keys.

    @property
    def checkpoint_io(self) -> Any:
        if self._checkpoint_io is not None:
            return super().checkpoint_io  # type: ignore[misc]
        # Never stored: pickle cannot name its class.
        return _io_class(self._namespace)(self._mapped_keys, self._loading_optimizers)

    @checkpoint_io.setter
    def checkpoint_io(self, io: Any) -> None:
        self._checkpoint_io = io


class _LocalFiles(_StockIO):
    """Comes before ``TorchCheckpointIO``, which still serves URLs and raises the usual errors."""

    def __init__(self, mapped_keys: Collection[str], optimizers: Mapping[str, OffloadedOptimizer]) -> None:
        super().__init__()
        self._mapped_keys, self._optimizers = mapped_keys, optimizers

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        target = _local(path)
        if target is None or storage_options is not None:
            super().save_checkpoint(checkpoint, path, storage_options)
            return
        target.parent.mkdir(parents=True, exist_ok=True)
        partial = target.with_name(f".{target.name}.{os.getpid()}.partial")
        try:
            with partial.open("wb") as file:
                torch.save(checkpoint, file)
            partial.replace(target)  # As in stock, an interrupted save leaves the earlier file whole.
        finally:
            partial.unlink(missing_ok=True)

    def load_checkpoint(self, path: Any, *args: Any, **kwargs: Any) -> dict[str, Any]:
        source = _local(path)
        is_plain_call = not args and kwargs.keys() <= {"weights_only"}
        if not (is_plain_call and self._mapped_keys and source and zipfile.is_zipfile(source)):
            return super().load_checkpoint(path, *args, **kwargs)
        loaded: dict[str, Any] = torch.load(source, "cpu", mmap=True, **kwargs)
        for key, optimizer in self._optimizers.items():  # Fabric may load the weights before these.
            if key in loaded:
                optimizer_checkpoint.check(optimizer, optimizer.core, loaded[key])
        # Whatever may be kept has to outlive the file.
        loaded.update(copy.deepcopy({key: loaded[key] for key in loaded if key not in self._mapped_keys}))
        return loaded


def check_file(path: Any) -> None:
    if (source := _local(path)) is not None and source.is_file():
        optimizer_checkpoint.check_file(source)


def _local(path: Any) -> Path | None:
    name = str(path)
    return None if "://" in name or "::" in name or name.startswith("file:") else Path(name).expanduser()


@functools.cache
def _io_class(namespace: Namespace) -> type[Any]:
    return type("LocalCheckpointIO", (_LocalFiles, namespace.module.plugins.TorchCheckpointIO), {})
