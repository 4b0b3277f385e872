"""What an offloaded optimizer is made of, whichever way it computes its update."""

import abc
import collections
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.optim import Optimizer

from ts_integrations.config import OffloadConfig
from ts_integrations.offload import support
from ts_integrations.offload.gradients import GradientOffloader
from ts_integrations.offload.optimizer.tiers import Tiers

Group = dict[str, Any]
Entry = dict[str, Any]
"""One parameter's value in ``optimizer.state``."""
MASTER = "master_weight"
"""The key of a 16-bit parameter's float32 copy in its entry."""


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
        self.gradients.spills = config.gradients is True and config.offload_dir is not None
        self.tiers = Tiers(config, self.gradients)
        self.is_detached = False
        self._finalizer: weakref.finalize[[], Optimizer] | None = None
        self.before_update: dict[int, weakref.WeakMethod[Callable[[], None]]] = {}
        """For each model that this optimizer trains, by its id, a method of that model's engine. Weak, or
        `unhook_after` would keep for ever a model that refers to its optimizer."""
        for group in groups:
            self.gradients.add(group["params"], stream=bool(config.gradients))

    def add_group(self, group: Group) -> None:
        self._check(group)
        self.gradients.add(group["params"], stream=bool(self.config.gradients))

    def follow(self, groups: Sequence[Group]) -> None:
        if not self.is_detached:
            params = [param for group in groups for param in group["params"]]
            self.gradients.follow(params, stream=bool(self.config.gradients))

    def detach(self) -> None:
        """Take every hook off the parameters. The state stays readable, and step() still works."""
        self.finish()
        self.unhook()
        self.is_detached = True
        if self._finalizer is not None:
            self._finalizer.detach()  # It would keep all this for as long as the optimizer lives.

    def unhook_after(self, optimizer: Optimizer) -> None:
        """Hooks would outlive the optimizer on the parameters. Its update keeps its own guards."""
        self._finalizer = weakref.finalize(optimizer, self.unhook)
        self._finalizer.atexit = False

    def unhook(self) -> None:
        self.gradients.remove()

    def _check(self, group: Group) -> None:
        self.check_group(group)
        for param in group["params"]:
            if param.requires_grad:
                support.check_parameter(param)

    @property
    def ranks(self) -> int:
        """Among how many the state is divided."""
        return 1

    @property
    def device_bytes(self) -> int:
        return 0

    @property
    def resident_demand(self) -> tuple[int, int]:
        """Device bytes for state that stays there, with its gradients: as chosen now, and for all of it."""
        return 0, 0

    def keep_resident(self, nbytes: int) -> None:  # noqa: B027
        """Under ``state=auto``. State beyond this leaves at once, and more comes at the next step."""

    @property
    @abc.abstractmethod
    def entries(self) -> collections.defaultdict[Any, Entry]:
        """``optimizer.state``, with no update under way."""

    @property
    @abc.abstractmethod
    def host_bytes(self) -> int: ...

    @abc.abstractmethod
    def replace(self, entries: collections.defaultdict[Any, Entry]) -> None: ...

    @abc.abstractmethod
    def adopt(self) -> None:
        """Move what `entries` holds to its tier now, and not at the next step. Reserve room for the rest."""

    @abc.abstractmethod
    def check_group(self, group: Group) -> None: ...

    @abc.abstractmethod
    def check_entry(self, param: torch.Tensor, entry: object) -> None: ...

    @abc.abstractmethod
    def update(self, optimizer: Optimizer) -> None: ...

    @abc.abstractmethod
    def synchronize(self) -> None:
        """Wait for the update under way."""

    @abc.abstractmethod
    def finish(self) -> None:
        """Wait for the update under way, and leave no trace of it on the parameters."""
