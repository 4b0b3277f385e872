"""ActivationOffloader: activation offloading alone, for any optimizer."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any, Self

from torch import nn

from ts_integrations.config import OffloadConfig
from ts_integrations.errors import ConfigError
from ts_integrations.offload import casts, support
from ts_integrations.offload.activations.depots import HostDepot
from ts_integrations.offload.activations.tape import Tape
from ts_integrations.offload.blocks import require_blocks, resolve_blocks
from ts_integrations.offload.calls import BlockCalls


class ActivationOffloader:
    """Keeps what a model saves for backward in pinned host memory. No bit of any gradient changes.

    It takes effect at once. `remove`, or leaving a ``with`` block, undoes it.

    Args:
        model: A model on a CUDA device.
        activations: The share of blocks, from the first, whose saved tensors leave.
        blocks: The repeated layers, as modules or by class name. By default, `find_blocks`.
    """

    def __init__(self, model: nn.Module, *, activations: bool | float = True, blocks: Any = None) -> None:
        config = OffloadConfig(activations=activations, blocks=blocks)
        device = support.cuda_device(model.parameters())
        if device is None:
            raise ConfigError("ActivationOffloader needs a model on a CUDA device. Call model.cuda() first.")
        if config.activations == "auto":
            raise ConfigError("ActivationOffloader takes true or a fraction. For auto, use ts.wrap(model).")
        self.blocks = resolve_blocks(model, config.blocks)
        require_blocks(self.blocks, "activations")
        self._tape = Tape(HostDepot(device), math.ceil(config.activations * len(self.blocks)))
        self._calls = BlockCalls(model, self.blocks, self._tape.forward, self._block)

    @property
    def host_bytes(self) -> int:
        return self._tape.depot.nbytes

    def remove(self) -> None:
        """Stop offloading. Graphs that were built meanwhile can still run backward."""
        self._calls.remove()
        self._tape.drain()
        self._tape.depot.trim()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()

    @contextlib.contextmanager
    def _block(self, index: int, inputs: object) -> Iterator[None]:
        with self._tape.block(index), casts.uncached(), casts.recast_in_backward():
            yield
