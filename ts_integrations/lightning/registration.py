"""Registers the front door."""

from types import ModuleType


def on_import(module: ModuleType) -> None:
    """Called once for each module that the autoloader watches."""
