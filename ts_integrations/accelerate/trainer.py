"""What a transformers Trainer puts on the device without asking its Accelerator."""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from ts_integrations import seams
from ts_integrations.accelerate.patching import around
from ts_integrations.accelerate.session import session_of
from ts_integrations.errors import UnsupportedError

SEAMS = {
    "Trainer._move_model_to_device": ["model", "device"],
    "Trainer._wrap_model": [],
    "Trainer._load_optimizer_and_scheduler": [],
}


def register() -> None:
    """A Trainer makes its Accelerator before it moves its model, so this can wait for that moment."""
    module = sys.modules.get("transformers.trainer")
    if module is not None:
        seams.require("transformers", seams.missing(module, SEAMS))
        around(module.Trainer, "_move_model_to_device", _move_model_to_device)
        around(module.Trainer, "_wrap_model", _wrap_model)
        around(module.Trainer, "_load_optimizer_and_scheduler", _load_optimizer_and_scheduler)


def _move_model_to_device(
    original: Callable[..., Any], self: Any, model: nn.Module, device: torch.device
) -> Any:
    if session := session_of(getattr(self, "accelerator", None)):
        # The last model from model_init is still alive, and has grown to fill the device.
        previous = getattr(self, "model_wrapped", None)
        if previous is not None and self.model_init is not None:
            session.evict(previous)
        session.add_model(model, device)
    return original(self, model, device)


def _wrap_model(original: Callable[..., Any], self: Any, *args: Any, **kwargs: Any) -> Any:
    model = original(self, *args, **kwargs)
    if isinstance(model, nn.DataParallel) and session_of(self.accelerator):  # It bypasses prepare.
        raise UnsupportedError(
            f"Trainer sees {self.args.n_gpu} GPUs from one process and would use DataParallel, which cannot "
            "be offloaded. In the launcher's file, choose one GPU with gpu_ids, or use MULTI_GPU."
        )
    return model


def _load_optimizer_and_scheduler(original: Callable[..., Any], self: Any, *args: Any, **kwargs: Any) -> Any:
    """With several GPUs, Trainer reads the optimizer's whole file onto ``args.device``."""
    if not session_of(self.accelerator):
        return original(self, *args, **kwargs)
    arguments, self.args = self.args, _OnTheCpu(self.args)
    try:
        return original(self, *args, **kwargs)
    finally:
        self.args = arguments


class _OnTheCpu:
    """Training arguments that differ only in their device."""

    device = torch.device("cpu")

    def __init__(self, arguments: object) -> None:
        self._arguments = arguments

    def __getattr__(self, name: str) -> Any:
        return getattr(self._arguments, name)
