"""Session: pairs the models and optimizers that one Accelerator prepares, in whatever order they come."""

import contextlib
import sys
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from ts_integrations.config import OffloadConfig, setups
from ts_integrations.engine import Engine, OffloadedOptimizer, find_engine, share_options, wrap
from ts_integrations.telemetry.monitor import Monitor

_ALONE = (
    "trainstream: no model was prepared, so only optimizer state and gradients move to host RAM. "
    "Pass the model to prepare() to offload weights and activations too."
)

# Not an attribute of the Accelerator, which can be pickled.
_sessions: "weakref.WeakKeyDictionary[Any, Session]" = weakref.WeakKeyDictionary()


def session_of(accelerator: Any) -> "Session | None":
    """None unless this Accelerator was asked to offload."""
    plugin = getattr(accelerator, "trainstream_plugin", None)
    if plugin is None:
        return None
    if accelerator not in _sessions:
        _sessions[accelerator] = Session(plugin.config, speaks=accelerator.is_main_process)
    return _sessions[accelerator]


class Session:
    """Keeps nothing alive, so that ``Accelerator.free_memory`` still frees it."""

    def __init__(self, config: OffloadConfig, *, speaks: bool) -> None:
        self._config, self._speaks = config, speaks
        self._models: list[weakref.ref[nn.Module]] = []
        self._unreported: weakref.WeakSet[Engine] = weakref.WeakSet()
        self._optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._has_run_backward = self._has_news = False

    def add_model(self, model: nn.Module, device: torch.device | None) -> None:
        """Place the model on `device`, or with None leave it where it is. A wrapped one keeps its options."""
        if next(model.parameters(), None) is None:
            return
        engine = find_engine(model)
        if engine is None:
            setups.check_loading(model)
            engine = find_engine(wrap(model, config=share_options(self._config, model), device=device))
            assert engine is not None
            self._unreported.add(engine)
        if engine not in self._live_engines():
            self._models.append(weakref.ref(engine.model))
        self._pair()

    def add_optimizer(self, optimizer: Optimizer) -> None:
        self._optimizers.add(optimizer)
        self._pair()
        if not isinstance(optimizer, OffloadedOptimizer):
            # Its model may come later or never, and Accelerate is about to keep a reference to its step.
            wrap(
                nn.Module(),
                optimizer,
                config=self._config.replace(blocks=None, device=None, chunked_loss=False),
            )

    def report_ready(self) -> None:
        """Print the summary of each model that is not waiting for an optimizer."""
        for engine in self._live_engines():
            if engine.offloaders.optimizers or not any(p.requires_grad for p in engine.model.parameters()):
                self._report(engine)

    @contextlib.contextmanager
    def backward(self, is_last: bool) -> Iterator[None]:
        engines = self._live_engines()
        if self._optimizers and not engines and not self._has_run_backward:
            self._say(_ALONE)
        self._has_run_backward = self._has_news = True
        for engine in engines:
            self._report(engine)
            engine.announce_backward(is_last)
        try:
            yield
        finally:
            for engine in engines:
                engine.announce_backward(None)

    def new_metrics(self) -> dict[str, float]:
        """Those of the first model that trains, unless there has been no backward since the last call."""
        monitors, has_news, self._has_news = self._monitors(), self._has_news, False
        return monitors[0].metrics() if monitors and has_news else {}

    def conclude(self) -> None:
        for monitor in self._monitors()[:1]:
            if line := monitor.conclude():
                self._say(line)

    def _monitors(self) -> list[Monitor]:
        return [engine.monitor for engine in self._live_engines() if engine.monitor is not None]

    def _pair(self) -> None:
        for engine in self._live_engines():
            own = set(map(id, engine.model.parameters()))
            for optimizer in self._optimizers:
                trained = (id(param) for group in optimizer.param_groups for param in group["params"])
                if optimizer not in engine.offloaders.optimizers and not own.isdisjoint(trained):
                    wrap(engine.model, optimizer)

    def _live_engines(self) -> list[Engine]:
        """Wrapping a model again may have replaced its engine, and unwrapping has removed it."""
        models = (reference() for reference in self._models)
        return [engine for model in models if model is not None and (engine := find_engine(model))]

    def _report(self, engine: Engine) -> None:
        if engine in self._unreported:
            self._unreported.remove(engine)
            self._say(engine.summary())

    def _say(self, line: str) -> None:
        if self._speaks:  # Accelerate's loggers show nothing below a warning unless a script sets them up.
            sys.stderr.write(line + "\n")
