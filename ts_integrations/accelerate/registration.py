"""Makes ``trainstream_config`` and ``trainstream_plugin`` known to Accelerate."""

from types import ModuleType

from ts_integrations.accelerate import accelerator, launcher


def on_import(module: ModuleType) -> None:
    """Called once for each module that the autoloader watches."""
    if module.__name__ == "accelerate.accelerator":
        accelerator.register(module)
    else:
        launcher.register(module)
