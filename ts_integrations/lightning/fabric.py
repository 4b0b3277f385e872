"""Maps Fabric's set-up calls onto engines, one for each model. They live as long as their models."""

import contextlib
import functools
import logging
import weakref
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.optim import Optimizer

from ts_integrations.config import OffloadConfig
from ts_integrations.engine import Engine, OffloadedOptimizer, find_engine, share_options, wrap
from ts_integrations.lightning.checkpoints import check_file
from ts_integrations.lightning.namespaces import Namespace

if TYPE_CHECKING:
    from lightning.fabric.strategies.single_device import SingleDeviceStrategy as _Stock
else:
    _Stock = object


class FabricLifecycle(_Stock):
    """Comes before Fabric's ``SingleDeviceStrategy`` or ``DDPStrategy`` in a class's bases.

    It leaves ``backward`` alone: with that overridden, Fabric would refuse a plain ``loss.backward()``.
    """

    config: OffloadConfig
    _namespace: Namespace
    _loading_optimizers: Mapping[str, OffloadedOptimizer]

    @functools.cached_property
    def _engines(self) -> weakref.WeakSet[Engine]:
        return weakref.WeakSet()

    @functools.cached_property
    def _optimizers(self) -> weakref.WeakSet[Optimizer]:
        return weakref.WeakSet()

    @contextlib.contextmanager
    def module_init_context(self, empty_init: bool | None = None) -> Iterator[None]:
        """``init_module`` builds on the CPU, since the model may not fit the GPU."""
        device = torch.device("cpu") if self.config.weights else self.root_device
        with super().module_init_context(empty_init), device:
            yield

    def module_to_device(self, module: nn.Module) -> None:
        if isinstance(module, self._namespace.module.wrappers._FabricModule):
            module = module.module
        wrap(module, config=share_options(self.config, module), device=self.root_device)
        super().module_to_device(module)  # Moves nothing now, but sets LightningModule.device.

    def setup_module(self, module: nn.Module) -> nn.Module:
        engine = self._add_model(module)
        if engine.offloaders.optimizers or not any(param.requires_grad for param in module.parameters()):
            self._log([engine])  # Otherwise the line waits for the optimizer.
        return super().setup_module(module)

    def setup_optimizer(self, optimizer: Optimizer) -> Optimizer:
        self._log(self._add_optimizer(optimizer))
        return optimizer

    def setup_module_and_optimizers(
        self, module: nn.Module, optimizers: list[Optimizer], scheduler: Any = None
    ) -> tuple[nn.Module, list[Optimizer], Any]:
        engine = self._add_model(module)
        for optimizer in optimizers:
            self._add_optimizer(optimizer)
        self._log([engine])
        return super().setup_module(module), optimizers, scheduler

    def load_checkpoint(self, path: Any, state: Any = None, *args: Any, **kwargs: Any) -> dict[str, Any]:
        check_file(path)
        entries = state.items() if isinstance(state, dict) else ()
        self._loading_optimizers = {
            key: item for key, item in entries if isinstance(item, OffloadedOptimizer)
        }
        self._mapped_keys = [key for key, item in entries if isinstance(item, nn.Module | OffloadedOptimizer)]
        try:
            return super().load_checkpoint(path, state, *args, **kwargs)
        finally:
            del self._mapped_keys, self._loading_optimizers

    def _add_model(self, module: nn.Module) -> Engine:
        # With move_to_device=False it has no engine yet, and computes where the user has put it.
        engine = find_engine(module) or find_engine(
            wrap(module, config=share_options(self.config, module), device=None)
        )
        assert engine is not None
        self._engines.add(engine)
        for optimizer in self._optimizers:
            if _trains(optimizer, module):
                wrap(module, optimizer)
        return engine

    def _add_optimizer(self, optimizer: Optimizer) -> list[Engine]:
        """Returns the engines of the models that it trains. More may be set up later."""
        engines = [engine for engine in self._engines if _trains(optimizer, engine.model)]
        for engine in engines:
            wrap(engine.model, optimizer)
        if not engines:
            alone = self.config.replace(
                activations="auto", weights="auto", blocks=None, device=None, chunked_loss=False
            )
            wrap(nn.Module(), optimizer, config=alone)
        self._optimizers.add(optimizer)
        return engines

    def _log(self, engines: list[Engine]) -> None:
        if self.is_global_zero:
            for engine in engines:
                logging.getLogger(self._namespace.name).info(engine.summary())


def _trains(optimizer: Optimizer, module: nn.Module) -> bool:
    trained = {id(param) for group in optimizer.param_groups for param in group["params"]}
    return any(id(param) in trained for param in module.parameters())
