"""Puts the simulator in place around the import of torch, in this process and in its children."""

import atexit
import importlib.abc
import importlib.machinery
import os
import sys
from pathlib import Path

LIBRARY = "TS_SIMULATOR_LIBRARY"
CAPACITY = "TS_SIMULATOR_CAPACITY"
DEVICES = "TS_SIMULATOR_DEVICES"

loaded: Path | None = None


class TorchImportHook(importlib.abc.MetaPathFinder):
    """torch asks for its CUDA hooks once, while it is imported, but can be patched only afterwards."""

    def __init__(self, library: Path) -> None:
        self.library = library

    def find_spec(self, name, path=None, target=None):
        if name != "torch" or loaded or not (spec := importlib.machinery.PathFinder.find_spec(name, path)):
            return None
        # Wait for the import itself: libraries also look a package up just to learn that it exists.
        execute = spec.loader.exec_module

        def execute_with_simulator(module):
            from . import handoffs, native

            native.load(self.library)
            handoffs.install()
            execute(module)
            _attach(self.library)

        spec.loader.exec_module = execute_with_simulator
        return spec


def install_at_import(library: Path) -> None:
    sys.meta_path.insert(0, TorchImportHook(library))


def _attach(library: Path) -> None:
    global loaded
    from . import collectives, handoffs, operators, torch_cuda
    from .native import lib

    devices = _device_count()
    lib.register_backend(devices)
    operators.install()  # First, since the rest claims every operator that is still free.
    lib.register_kernels()
    torch_cuda.install(devices)
    handoffs.install_for_autograd()
    collectives.install()
    if CAPACITY in os.environ:
        lib.set_capacity(int(os.environ[CAPACITY]))
    loaded = library


def _device_count() -> int:
    """One for each local rank. Not more, or Trainer would wrap a single process in DataParallel."""
    for name in (DEVICES, "LOCAL_WORLD_SIZE", "WORLD_SIZE"):
        if name in os.environ:
            return int(os.environ[name])
    return int(os.environ.get("LOCAL_RANK", "0")) + 1


def start_child() -> None:
    if LIBRARY in os.environ:
        install_at_import(Path(os.environ[LIBRARY]))
        atexit.register(_fail_on_reports)  # Registered first, so it runs last.


def _fail_on_reports() -> None:
    if not loaded:
        return
    from . import reports

    sys.modules["torch"].cuda.synchronize()  # Copies are checked as they land.
    if found := reports():
        sys.stdout.flush()
        print("The CUDA simulator reported:", *found, sep="\n  ", file=sys.stderr, flush=True)
        os._exit(1)  # An exit handler has no other way to change the status.
