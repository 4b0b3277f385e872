"""The patches on Trainer. Each calls straight through unless the user has asked for trainstream."""

import sys
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from ts_integrations import OffloadAdamW, seams
from ts_integrations.config import OffloadConfig
from ts_integrations.engine import checkpoint, find_engine
from ts_integrations.patching import around
from ts_integrations.transformers import refusals
from ts_integrations.transformers.optimizer_name import NAME
from ts_integrations.transformers.request import requested, switches_in_call

if TYPE_CHECKING:
    from ts_integrations.telemetry.monitor import Monitor
    from ts_integrations.transformers.accelerator import OffloadingAccelerator

SEAMS = {
    "__init__": ["args", "callbacks"],
    "_move_model_to_device": ["model", "device"],
    "train": [],
    "log": ["logs"],
    "get_optimizer_cls_and_kwargs": ["args", "model"],
    "_load_optimizer_and_scheduler": ["checkpoint"],
}
_REQUEST = "_trainstream_request"

Method = Callable[..., Any]
_moved: list[str] = []


def patch(trainer_class: Any) -> None:
    _moved[:] = [f"Trainer.{seam}" for seam in seams.missing(trainer_class, SEAMS)]
    around(trainer_class, "__init__", _init)
    if _moved:
        return  # The constructor says so to whoever asks for trainstream.
    around(trainer_class, "train", _train)
    around(trainer_class, "log", _log)
    around(trainer_class, "_move_model_to_device", _move_model)
    around(trainer_class, "_load_optimizer_and_scheduler", _resume)
    around(trainer_class, "get_optimizer_cls_and_kwargs", _choose_optimizer)


def _init(stock: Method, trainer: Any, /, *args: Any, **kwargs: Any) -> None:
    """Trainer moves the model before it looks at its callbacks, so they are read here."""
    training_args, callbacks = switches_in_call(stock, args, kwargs)
    request = requested(training_args, callbacks)
    if request is not None:
        seams.require("transformers", _moved)
        refusals.check_arguments(training_args)
        vars(trainer)[_REQUEST] = request
    stock(trainer, *args, **kwargs)
    if request is not None:
        _accelerator(trainer).place(trainer.model)  # Trainer leaves some models where they are.


def _train(stock: Method, trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A callback may have been added, or the arguments changed, since the Trainer was built."""
    request = requested(trainer.args, trainer.callback_handler.callbacks)
    if request is not None and request != vars(trainer).get(_REQUEST):
        vars(trainer)[_REQUEST] = request
        accelerator = _accelerator(trainer)
        if trainer.model_init is None:  # Otherwise a new model is about to be placed.
            accelerator.place(trainer.model)
    if request is not None:
        _check_checkpoint(trainer, args[0] if args else kwargs.get("resume_from_checkpoint"))
    output = stock(trainer, *args, **kwargs)
    if (monitor := _monitor(trainer)) and trainer.is_world_process_zero() and (line := monitor.conclude()):
        sys.stderr.write(line + "\n")
    return output


def _check_checkpoint(trainer: Any, folder: Any) -> None:
    """Trainer loads the weights long before it looks at the optimizer's file."""
    from transformers.trainer_utils import get_last_checkpoint

    if folder is True and Path(trainer.args.output_dir).is_dir():
        folder = get_last_checkpoint(trainer.args.output_dir)
    if isinstance(folder, str | Path) and (file := Path(folder, "optimizer.pt")).is_file():
        for each in file.parent.glob("*.pt"):
            checkpoint.check_file(each)
        checkpoint.check_format(_mapped(file))


def _mapped(file: Path) -> Any:
    """Mapped, the file is no second copy of the state in RAM."""
    return torch.load(file, "cpu", weights_only=True, mmap=zipfile.is_zipfile(file))


def _log(stock: Method, trainer: Any, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
    """A callback would come too late: the reporting callbacks and the history get the logs before it."""
    if "loss" in logs and (monitor := _monitor(trainer)):
        logs.update(monitor.metrics())
    stock(trainer, logs, *args, **kwargs)


def _monitor(trainer: Any) -> "Monitor | None":
    engine = find_engine(trainer.model) if _REQUEST in vars(trainer) else None
    return None if engine is None else engine.monitor


def _move_model(stock: Method, trainer: Any, model: nn.Module, device: torch.device) -> None:
    if _REQUEST not in vars(trainer):
        stock(trainer, model, device)
        return
    accelerator = _accelerator(trainer)
    if trainer.model_init is not None:
        accelerator.make_room_for(model)
    accelerator.place(model)


def _choose_optimizer(stock: Method, args: Any, model: nn.Module | None = None) -> Any:
    if args.optim != NAME:
        return stock(args, model)
    # Trainer's own parser strips spaces from values, and fails on a trailing comma.
    config = OffloadConfig.parse(args.optim_args)
    betas = (args.adam_beta1, args.adam_beta2)
    settings = {"lr": args.learning_rate, "betas": betas, "eps": args.adam_epsilon}
    if model is not None and any(param.is_meta for param in model.parameters()):
        return torch.optim.AdamW, settings  # FSDP2 has yet to fill this rank's weights. It is converted then.
    return OffloadAdamW, {**settings, "config": config}


def _resume(stock: Method, trainer: Any, folder: str | None) -> None:
    """With several ranks, Trainer would load the whole optimizer state onto each GPU."""
    if _REQUEST in vars(trainer) and folder is not None:
        optimizer, scheduler = Path(folder, "optimizer.pt"), Path(folder, "scheduler.pt")
        if optimizer.is_file() and scheduler.is_file():
            trainer.optimizer.load_state_dict(_mapped(optimizer))
            trainer.lr_scheduler.load_state_dict(torch.load(scheduler, weights_only=True))
            return
    stock(trainer, folder)


def _accelerator(trainer: Any) -> "OffloadingAccelerator":
    # Trainer can be imported where Accelerate is not installed.
    from ts_integrations.transformers import accelerator

    request = vars(trainer)[_REQUEST]
    seams.require("accelerate", accelerator.MOVED)
    refusals.check_accelerator(trainer.accelerator, trainer.args, request.config())
    return accelerator.OffloadingAccelerator.adopt(trainer.accelerator, request)
