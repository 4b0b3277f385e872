"""Registers the front door."""

from types import ModuleType


def on_import(module: ModuleType) -> None:
    """Called once for each module that the autoloader watches."""
    if module.__name__ == "transformers.training_args":
        from ts_integrations.transformers import optimizer_name

        optimizer_name.add_to(module.OptimizerNames)
    else:
        from ts_integrations.transformers import trainer, trl_loading

        trainer.patch(module.Trainer)
        trl_loading.watch_subclasses(module.Trainer)
