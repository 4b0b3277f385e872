"""The Accelerator of a Trainer that has asked for trainstream.

Every model and optimizer passes through it, however a subclass of Trainer has built them.
"""

import dataclasses
import sys
import weakref
from typing import Any

import torch
from accelerate import Accelerator, DistributedDataParallelKwargs
from accelerate.optimizer import AcceleratedOptimizer
from torch import nn
from torch.optim import Optimizer

from ts_integrations import patching, seams
from ts_integrations.engine import Engine, find_engine, wrap
from ts_integrations.errors import UnsupportedError
from ts_integrations.transformers import refusals
from ts_integrations.transformers.request import Request

_SEAMS = {
    "prepare_model": ["model", "device_placement", "evaluation_mode"],
    "prepare_optimizer": ["optimizer", "device_placement"],
    "backward": ["loss"],
}
MOVED = [f"Accelerator.{seam}" for seam in seams.missing(Accelerator, _SEAMS)]


class _Models(weakref.WeakSet[nn.Module]):
    def __reduce__(self) -> tuple[Any, ...]:
        return _Models, ()  # Ray's search pickles the Trainer. The copy's models are placed anew.


class OffloadingAccelerator(Accelerator):  # type: ignore[misc]
    _request: Request
    _offloaded: _Models
    _trained: _Models
    ddp_handler: Any

    @classmethod
    def adopt(cls, accelerator: Accelerator, request: Request) -> "OffloadingAccelerator":
        """Convert it in place: Trainer has already handed out its bound methods."""
        if not isinstance(accelerator, cls):
            stock = type(accelerator)
            accelerator.__class__ = cls if stock is Accelerator else type(stock.__name__, (cls, stock), {})
            accelerator._offloaded, accelerator._trained = _Models(), _Models()
            vars(accelerator).pop("trainstream_plugin", None)  # The launcher's block is in `request`.
        assert isinstance(accelerator, cls)
        accelerator._request = request
        return accelerator

    def place(self, model: nn.Module, *, trains: bool = True) -> None:
        """Put the model on the device as far as it fits. Options that it was wrapped with before stay."""
        if self.is_fsdp2 and trains:
            return  # FSDP2 places it, in `prepare`.
        refusals.check_placement(model, self.device)
        engine = find_engine(model)
        wrapped = None if engine is None else engine.config
        config = self._request.config(wrapped)
        if not trains:  # The request names the layers of the model that trains.
            config = config.replace(blocks=None if wrapped is None else wrapped.blocks, chunked_loss=False)
        wrap(model, config=config, device=self.device)
        self._offloaded.add(model)
        if trains:
            self._trained.add(model)

    def make_room_for(self, model: nn.Module) -> None:
        """Move the models that this one replaces to the CPU. They may have been given the whole device."""
        for other in self._trained:
            if other is not model and (engine := find_engine(other)) is not None:
                engine.close(torch.device("cpu"))

    def prepare(self, *args: Any, **kwargs: Any) -> Any:
        prepared = super().prepare(*args, **kwargs)
        if self.is_fsdp2:  # Only now are the parameters the ones that will train.
            for item in prepared if len(args) > 1 else [prepared]:
                if isinstance(item, nn.Module):
                    engine = find_engine(item)
                    self._offloaded.add(
                        wrap(item, config=self._request.config(None if engine is None else engine.config))
                    )
                elif isinstance(item, AcceleratedOptimizer) and self._attach(item.optimizer):
                    patching.rebind(item)
        return prepared

    def prepare_model(
        self, model: nn.Module, device_placement: bool | None = None, evaluation_mode: bool = False
    ) -> Any:
        if device_placement is not False and (model not in self._offloaded or find_engine(model) is None):
            self.place(model, trains=not evaluation_mode)
        if self._request.config().shard and self.num_processes > 1:
            # Each rank then downloads only its part of the gradients. Trainer keeps none past a step.
            handler = self.ddp_handler or DistributedDataParallelKwargs()
            self.ddp_handler = dataclasses.replace(handler, gradient_as_bucket_view=True)
        return super().prepare_model(model, device_placement=False, evaluation_mode=evaluation_mode)

    def prepare_optimizer(self, optimizer: Optimizer, device_placement: bool | None = None) -> Any:
        raw = optimizer
        while isinstance(raw, AcceleratedOptimizer):
            raw = raw.optimizer
        if not self.is_fsdp2 and self._attach(raw):
            optimizer = raw  # An older wrapper would go on calling the stock step.
        # With placement on, Accelerate would carry the whole state to the device.
        return super().prepare_optimizer(optimizer, device_placement=False)

    def backward(self, loss: torch.Tensor, **kwargs: Any) -> None:
        for engine in self._engines():
            engine.announce_backward(self.sync_gradients)
        super().backward(loss, **kwargs)

    def _attach(self, optimizer: Optimizer) -> bool:
        """Whether it is new to its model."""
        engine = self._engine_for(optimizer)
        if optimizer in engine.offloaders.optimizers:
            return False
        wrap(engine.model, optimizer)
        if self.is_main_process:
            sys.stderr.write(engine.summary() + "\n")  # transformers hides its log below warnings.
        return True

    def _engines(self) -> list[Engine]:
        return [engine for engine in map(find_engine, self._offloaded) if engine is not None]

    def _engine_for(self, optimizer: Optimizer) -> Engine:
        trained = {id(param) for group in optimizer.param_groups for param in group["params"]}
        for engine in self._engines():
            if any(id(param) in trained for param in engine.model.parameters()):
                return engine
        raise UnsupportedError(
            "The optimizer holds none of the model's parameters, so training would change nothing. "
            "Build it from the model that the Trainer was given, and unfreeze some parameters."
        )
