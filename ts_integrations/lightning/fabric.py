"""Maps Fabric's set-up calls onto engines, one for each model. They live as long as their models."""

import contextlib
import functools
import logging
import weakref
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.optim import Optimizer

from ts_integrations.config import OffloadConfig
from ts_integrations.engine import Engine, find_engine, wrap
from ts_integrations.lightning.namespaces import Namespace

if TYPE_CHECKING:
    from lightning.fabric.strategies import SingleDeviceStrategy as _Stock
else:
    _Stock = object


class FabricLifecycle(_Stock):
    """Comes before Fabric's ``SingleDeviceStrategy`` or ``DDPStrategy`` in a class's bases.

    It leaves ``backward`` alone: with that overridden, Fabric would refuse a plain ``loss.backward()``.
    """

    config: OffloadConfig
    _namespace: Namespace

    @functools.cached_property
    def _engines(self) -> list[weakref.ref[Engine]]:
        return []

    @functools.cached_property
    def _early_optimizers(self) -> list[weakref.ref[Optimizer]]:
        """Those that were set up before any model that holds their parameters."""
        return []

    @contextlib.contextmanager
    def module_init_context(self, empty_init: bool | None = None) -> Iterator[None]:
        """``init_module`` builds on the CPU, since the model may not fit the GPU."""
        device = torch.device("cpu") if self.config.weights else self.root_device
        with super().module_init_context(empty_init), device:
            yield

    def module_to_device(self, module: nn.Module) -> None:
        if isinstance(module, self._namespace.module.wrappers._FabricModule):
            module = module.module
        wrap(module, config=self.config.replace(device=self.root_device))
        super().module_to_device(module)  # Moves nothing now, but sets LightningModule.device.

    def setup_module(self, module: nn.Module) -> nn.Module:
        engine = self._add_model(module)
        early = [ref() for ref in self._early_optimizers]
        self._early_optimizers.clear()
        trained = {self._add_optimizer(optimizer) for optimizer in early if optimizer is not None}
        if engine in trained or not any(param.requires_grad for param in module.parameters()):
            self._log([engine])  # Otherwise the line waits for the optimizer.
        return super().setup_module(module)

    def setup_optimizer(self, optimizer: Optimizer) -> Optimizer:
        self._log([self._add_optimizer(optimizer)])
        return optimizer

    def setup_module_and_optimizers(
        self, module: nn.Module, optimizers: list[Optimizer], scheduler: Any = None
    ) -> tuple[nn.Module, list[Optimizer], Any]:
        module = self.setup_module(module)
        self._log({self._add_optimizer(optimizer) for optimizer in optimizers})
        return module, optimizers, scheduler

    def _add_model(self, module: nn.Module) -> Engine:
        # With move_to_device=False it has no engine yet, and computes where the user has put it.
        engine = find_engine(module) or find_engine(wrap(module, config=self.config.replace(device=None)))
        assert engine is not None
        self._engines.append(weakref.ref(engine))
        return engine

    def _add_optimizer(self, optimizer: Optimizer) -> Engine | None:
        """Attach it to the engine whose model holds most of its parameters, if any holds one."""
        trained = {id(param) for group in optimizer.param_groups for param in group["params"]}

        def share(engine: Engine) -> int:
            return sum(param.nbytes for param in engine.model.parameters() if id(param) in trained)

        engines = [engine for ref in self._engines if (engine := ref()) is not None and share(engine)]
        if not engines:
            alone = self.config.replace(activations="auto", weights="auto", blocks=None, device=None)
            wrap(nn.Module(), optimizer, config=alone)
            self._early_optimizers.append(weakref.ref(optimizer))
            return None
        engine = max(engines, key=share)
        wrap(engine.model, optimizer)
        return engine

    def _log(self, engines: Iterable[Engine | None]) -> None:
        for engine in filter(None, engines):
            if self.is_global_zero:
                logging.getLogger(self._namespace.name).info(engine.summary())
