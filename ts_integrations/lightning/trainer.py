"""Maps the Trainer's lifecycle onto the engine, which lives from the strategy's set-up to its teardown."""

import contextlib
import logging
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch.optim import Optimizer

from ts_integrations.config import OffloadConfig
from ts_integrations.engine import Engine, find_engine, wrap
from ts_integrations.engine import checkpoint as optimizer_checkpoint
from ts_integrations.lightning.checkpoints import check_file
from ts_integrations.lightning.namespaces import Namespace

if TYPE_CHECKING:
    from lightning.pytorch import Trainer
    from lightning.pytorch.strategies import SingleDeviceStrategy as _Stock
else:
    _Stock = object


class TrainerLifecycle(_Stock):
    """Comes before a Trainer's ``SingleDeviceStrategy`` or ``DDPStrategy`` in a class's bases."""

    config: OffloadConfig
    _namespace: Namespace
    _logged_steps = 0
    _mapped_keys = ("state_dict", "optimizer_states")

    @property
    def _engine(self) -> Engine | None:
        return None if self.lightning_module is None else find_engine(self.lightning_module)

    # Set-up and teardown

    @contextlib.contextmanager
    def tensor_init_context(self, empty_init: bool | None = None) -> Iterator[None]:
        """``configure_model`` and ``init_module`` build on the CPU, since the model may not fit the GPU."""
        device = torch.device("cpu") if self.config.weights else self.root_device
        with super().tensor_init_context(empty_init), device:
            yield

    def setup(self, trainer: "Trainer") -> None:
        self._set_aside: list[Optimizer] = []
        super().setup(trainer)
        self._optimizers, self._set_aside = self._set_aside, []
        if self.is_global_zero and self._engine is not None:
            logging.getLogger(self._namespace.name).info(self._engine.summary())

    def setup_precision_plugin(self) -> None:
        super().setup_precision_plugin()
        # The stock set-up goes on to move the state of every optimizer that it can see to the device.
        self._optimizers, self._set_aside = [], self._optimizers

    def model_to_device(self) -> None:
        assert self.lightning_module is not None
        wrap(self.lightning_module, config=self.config.replace(device=self.root_device))
        super().model_to_device()  # Moves nothing now, but sets LightningModule.device.

    def teardown(self) -> None:
        if self._engine is not None:
            self._engine.close(torch.device("cpu"))
        super().teardown()

    # Optimizers

    @property
    def optimizers(self) -> list[Optimizer]:
        return super().optimizers

    @optimizers.setter
    def optimizers(self, optimizers: list[Optimizer]) -> None:
        """Every optimizer passes here: those of set-up, the Tuner's, and any that a callback swaps in."""
        module, stock = self.lightning_module, self._namespace.module
        # Evaluation after a fit sets that fit's optimizers again, and must leave them idle.
        if module is not None and self._engine is not None and module.trainer.state.fn == "fit":
            for optimizer in optimizers:
                if isinstance(optimizer, stock.core.optimizer.LightningOptimizer):
                    optimizer = optimizer.optimizer
                if not isinstance(optimizer, stock.core.optimizer._MockOptimizer):
                    wrap(module, optimizer)
        stock.strategies.Strategy.optimizers.fset(self, optimizers)

    # Checkpoints

    def lightning_module_state_dict(self) -> dict[str, Any]:
        state = super().lightning_module_state_dict()
        if isinstance(self._checkpoint_io, self._namespace.module.plugins.AsyncCheckpointIO):
            # It clones every tensor where it is, and the GPU may have no room for the weights.
            state.update({name: value.cpu() for name, value in state.items() if torch.is_tensor(value)})
        return state

    def load_checkpoint(self, checkpoint_path: Any, *args: Any, **kwargs: Any) -> dict[str, Any]:
        """Lightning loads the weights before it has built the optimizers, so check what can be now."""
        check_file(checkpoint_path)
        loaded = super().load_checkpoint(checkpoint_path, *args, **kwargs)
        for state in loaded.get("optimizer_states", ()):
            optimizer_checkpoint.check_format(state)
        return loaded

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        """As in stock, without then moving the state to the device."""
        for optimizer, state in zip(self.optimizers, checkpoint["optimizer_states"], strict=False):
            optimizer.load_state_dict(state)

    # Telemetry

    def on_train_batch_start(self, *args: Any, **kwargs: Any) -> None:
        self._log_metrics()
        super().on_train_batch_start(*args, **kwargs)

    def on_train_end(self) -> None:
        self._log_metrics()
        monitor = None if self._engine is None else self._engine.monitor
        if monitor is not None and self.is_global_zero and (line := monitor.conclude()):
            logging.getLogger(self._namespace.name).info(line)
        super().on_train_end()

    def _log_metrics(self) -> None:
        """For the step that has just ended, if Lightning logged that one, and under the same number."""
        if self.lightning_module is None or self._engine is None or self._engine.monitor is None:
            return
        trainer: Any = self.lightning_module.trainer
        steps, every = trainer.fit_loop.epoch_loop._batches_that_stepped, trainer.log_every_n_steps
        if every and steps % every == 0 and steps > self._logged_steps and trainer.loggers:
            self._logged_steps = steps
            self._engine.monitor.report_to(
                lambda metrics: [logger.log_metrics(metrics, step=steps - 1) for logger in trainer.loggers]
            )

    def on_train_start(self) -> None:
        assert self.lightning_module is not None
        self._logged_steps = self.lightning_module.trainer.fit_loop.epoch_loop._batches_that_stepped
        super().on_train_start()

    # Steps

    def pre_backward(self, closure_loss: torch.Tensor) -> None:
        module = self.lightning_module
        if module is not None and self._engine is not None:
            is_known = module.automatic_optimization
            self._engine.announce_backward(
                not module.trainer.fit_loop._should_accumulate() if is_known else None
            )
        super().pre_backward(closure_loss)

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._run_step(super().training_step, *args, **kwargs)

    def validation_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._run_step(super().validation_step, *args, **kwargs)

    def test_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._run_step(super().test_step, *args, **kwargs)

    def predict_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._run_step(super().predict_step, *args, **kwargs)

    def _run_step(self, step: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """A step may call the blocks without calling the module, so it counts as the forward pass."""
        if self._engine is None:
            return step(*args, **kwargs)
        with self._engine.scope() as observe:
            output = step(*args, **kwargs)
            observe(output)
            return output
