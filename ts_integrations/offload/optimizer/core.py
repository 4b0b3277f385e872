"""What an offloaded optimizer is made of, whichever way it computes its update."""

import abc
import collections
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from ts_integrations.config import OffloadConfig
from ts_integrations.offload import support
from ts_integrations.offload.gradients import GradientOffloader

Group = dict[str, Any]


class Core(abc.ABC):
    """All of an optimizer's offloading state is in this one object.

    Lightning's and Fabric's wrappers run the optimizer's methods with themselves as ``self``, and would
    keep any attribute that a method assigned.
    """

    def __init__(self, config: OffloadConfig, groups: Sequence[Group]) -> None:
        self.config = config
        for group in groups:
            self._check(group)
        self.gradients = GradientOffloader((), threads=config.threads)
        self.is_detached = False
        self.before_update: Callable[[], None] | None = None
        """Set by the engine of the model that this optimizer trains."""
        for group in groups:
            self.gradients.add(group["params"], stream=bool(config.gradients))

    def add_group(self, group: Group) -> None:
        self._check(group)
        self.gradients.add(group["params"], stream=bool(self.config.gradients))

    def detach(self) -> None:
        """Take every hook off the parameters. The state stays readable, and step() still works."""
        self.finish()
        self.gradients.remove()
        self.is_detached = True

    def _check(self, group: Group) -> None:
        self.check_group(group)
        for param in group["params"]:
            if param.requires_grad:
                support.check_parameter(param)

    @property
    @abc.abstractmethod
    def entries(self) -> collections.defaultdict[Any, dict[str, Any]]:
        """``optimizer.state``, with no update under way."""

    @property
    @abc.abstractmethod
    def host_bytes(self) -> int: ...

    @abc.abstractmethod
    def replace(self, entries: Mapping[Any, dict[str, Any]]) -> None: ...

    @abc.abstractmethod
    def adopt(self) -> None:
        """Move what `entries` holds to the host now, and not at the next step."""

    @abc.abstractmethod
    def check_group(self, group: Group) -> None: ...

    @abc.abstractmethod
    def check_entry(self, param: torch.Tensor, entry: object) -> None: ...

    @abc.abstractmethod
    def stock_entry(self, param: torch.Tensor, entry: dict[str, Any], group: Group) -> dict[str, Any]:
        """The entry as the stock optimizer needs it."""

    @abc.abstractmethod
    def update(self, groups: Sequence[Group]) -> None: ...

    @abc.abstractmethod
    def synchronize(self) -> None:
        """Wait for the update under way."""

    @abc.abstractmethod
    def finish(self) -> None:
        """Wait for the update under way, and leave no trace of it on the parameters."""
