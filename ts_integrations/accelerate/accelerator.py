"""The patches of ``Accelerator``. Only its constructor is wrapped before somebody asks for trainstream."""

import functools
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from torch import nn

from ts_integrations import seams
from ts_integrations.accelerate import checkpoints
from ts_integrations.accelerate.plugin import TrainStreamPlugin
from ts_integrations.accelerate.session import session_of
from ts_integrations.config import launch, setups
from ts_integrations.errors import ConfigError
from ts_integrations.patching import around, rebind
from ts_integrations.runtime.prefetch import Prefetcher

Method = Callable[..., Any]

SEAMS = {
    "Accelerator.__init__": ["kwargs_handlers"],
    "Accelerator.prepare": [],
    "Accelerator.prepare_model": ["model", "device_placement"],
    "Accelerator.prepare_optimizer": ["optimizer", "device_placement"],
    "Accelerator.backward": [],
    "Accelerator.sync_gradients": [],
    "Accelerator.log": [],
    "Accelerator.end_training": [],
    "Accelerator.load_state": [],
    "Accelerator.register_load_state_pre_hook": ["hook"],
    "AcceleratedOptimizer": ["optimizer", "device_placement"],
}
PACKAGE_SEAMS = {"checkpointing.load": ["f"]}


def register(module: ModuleType) -> None:
    around(module.Accelerator, "__init__", functools.partial(_init, module))


def _init(module: ModuleType, original: Method, self: Any, *args: Any, **kwargs: Any) -> None:
    plugin = _take_plugin(kwargs)
    if plugin is None:
        original(self, *args, **kwargs)
        return
    package = sys.modules["accelerate"]
    seams.require("accelerate", seams.missing(module, SEAMS) + seams.missing(package, PACKAGE_SEAMS))
    original(self, *args, **kwargs)
    setups.check_accelerator(self)
    choose_with = "the launcher's gpu_ids or use_cpu"
    setups.check_device(self.device, plugin.config, chooser="Accelerate", choose_with=choose_with)
    around(module.Accelerator, "prepare", _prepare)
    around(module.Accelerator, "prepare_model", _prepare_model)
    around(module.Accelerator, "prepare_optimizer", functools.partial(_prepare_optimizer, module))
    around(module.Accelerator, "backward", _backward)
    around(module.Accelerator, "log", _log)
    around(module.Accelerator, "end_training", _end_training)
    around(module.Accelerator, "load_state", checkpoints.load_state)
    around(package.checkpointing, "load", checkpoints.load_file)
    self.trainstream_plugin = plugin


def _take_plugin(kwargs: dict[str, Any]) -> TrainStreamPlugin | None:
    """Remove the plugin from the constructor's arguments, where Accelerate would reject it."""
    handlers = kwargs.get("kwargs_handlers")
    plugins = []
    if isinstance(handlers, list | tuple):
        plugins = [each for each in handlers if isinstance(each, TrainStreamPlugin)]
    if plugins:
        kwargs["kwargs_handlers"] = [each for each in kwargs["kwargs_handlers"] if each not in plugins]
    if (given := kwargs.pop("trainstream_plugin", None)) is not None:
        if not isinstance(given, TrainStreamPlugin):
            raise ConfigError(
                f"trainstream_plugin is {given!r}. Pass TrainStreamPlugin(**options), "
                "from ts_integrations.accelerate."
            )
        plugins.append(given)
    if len(plugins) > 1:
        raise ConfigError(f"An Accelerator takes one TrainStreamPlugin, and was given {plugins}. Keep one.")
    if plugins:
        return plugins[0]
    config = launch.launched_config()
    return None if config is None else TrainStreamPlugin(config=config)


def _prepare(original: Method, self: Any, *args: Any, **kwargs: Any) -> Any:
    if any(isinstance(item, Prefetcher) for item in args):
        raise ConfigError(
            "Accelerate cannot shard a loader inside ts.prefetch. Prepare the DataLoader itself, with "
            "pin_memory=True and DataLoaderConfiguration(non_blocking=True)."
        )
    prepared = original(self, *args, **kwargs)
    if session := session_of(self):
        if self.is_fsdp2:  # Only now are the parameters the ones that will train.
            items = prepared if len(args) > 1 else [prepared]
            for item in items:
                if isinstance(item, nn.Module):
                    session.add_model(item, None)
            for item in items:
                if any(item is each for each in self._optimizers):
                    session.add_optimizer(item.optimizer)
                    rebind(item)
        session.report_ready()
    return prepared


def _prepare_model(
    original: Method,
    self: Any,
    model: nn.Module,
    device_placement: bool | None = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Place the model before Accelerate's ``model.to(device)``, which then has nothing left to move."""
    if (session := session_of(self)) and not self.is_fsdp2:
        places = self.device_placement if device_placement is None else device_placement
        session.add_model(model, self.device if places else None)
    return original(self, model, device_placement, *args, **kwargs)


def _prepare_optimizer(
    module: ModuleType,
    original: Method,
    self: Any,
    optimizer: Any,
    device_placement: bool | None = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    if session := session_of(self):
        inner = optimizer
        while isinstance(inner, module.AcceleratedOptimizer):
            inner = inner.optimizer
        if not self.is_fsdp2:
            session.add_optimizer(inner)
        device_placement = False  # Otherwise Accelerate copies the optimizer's state to the device.
    return original(self, optimizer, device_placement, *args, **kwargs)


def _log(original: Method, self: Any, values: Any, *args: Any, **kwargs: Any) -> Any:
    if (session := session_of(self)) and isinstance(values, dict):
        values = {**values, **session.new_metrics()}
    return original(self, values, *args, **kwargs)


def _end_training(original: Method, self: Any) -> Any:
    if session := session_of(self):
        session.conclude()
    return original(self)


def _backward(original: Method, self: Any, *args: Any, **kwargs: Any) -> Any:
    if session := session_of(self):
        with session.backward(is_last=self.sync_gradients):
            return original(self, *args, **kwargs)
    return original(self, *args, **kwargs)
