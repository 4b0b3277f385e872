"""TrainStreamStrategy: holds the options until Lightning has chosen its devices, then becomes a strategy."""

import dataclasses
import functools
import inspect
import sys
from typing import TYPE_CHECKING, Any

import torch
from torch.nn.parallel import DistributedDataParallel

from ts_integrations.config import OffloadConfig, setups
from ts_integrations.lightning.checkpoints import DefaultCheckpointIO
from ts_integrations.lightning.fabric import FabricLifecycle
from ts_integrations.lightning.namespaces import NAMESPACES, Namespace, namespace_of
from ts_integrations.lightning.trainer import TrainerLifecycle
from ts_integrations.runtime import ranks

if TYPE_CHECKING:
    _AnyStrategy = Any  # Every namespace's Trainer and Fabric accepts it.
else:
    _AnyStrategy = object

_CHOOSERS = "accelerator= and devices="
_OPTIONS = tuple(field.name for field in dataclasses.fields(OffloadConfig))
_DDP_ARGUMENTS = (
    "start_method",
    "process_group_backend",
    "timeout",
    "ddp_comm_state",
    "ddp_comm_hook",
    "ddp_comm_wrapper",
    *(
        name
        for name in inspect.signature(DistributedDataParallel).parameters
        if name not in ("module", "device_ids")
    ),
)


class TrainStreamStrategy(_AnyStrategy):  # type: ignore[misc]
    """Keeps optimizer state, and whatever else does not fit the GPU, in host memory.

    It serves ``Trainer`` and ``Fabric``, from ``lightning`` or ``pytorch_lightning``. Given to one, it
    becomes a subclass of that one's ``SingleDeviceStrategy``, or of its ``DDPStrategy`` for several devices.

    Args:
        config: Options as an `OffloadConfig`, a mapping or ``"key=value,key=value"``.
        **options: Laid over `config`, except those that are None. ``DDPStrategy``'s arguments, such as
            ``find_unused_parameters``, are passed on to it when there are several devices.
    """

    strategy_name = "trainstream"

    def __init__(self, *, config: OffloadConfig | None = None, **options: Any) -> None:
        ddp = {name: options.pop(name, None) for name in _DDP_ARGUMENTS}
        self._ddp_arguments = {name: value for name, value in ddp.items() if value is not None}
        given = {name: value for name, value in options.items() if value is not None or name not in _OPTIONS}
        self.config = OffloadConfig.resolve(config, given)
        # Lightning's connectors read these, and fill in those that a strategy has.
        self._accelerator: Any = None
        self._checkpoint_io = self._precision_plugin = self._precision = None
        self.checkpoint_io = self.cluster_environment = self._layer_sync = None
        self.parallel_devices: list[torch.device] = []
        self.num_nodes = 1

    @property
    def accelerator(self) -> Any:
        return self._accelerator

    @accelerator.setter
    def accelerator(self, accelerator: Any) -> None:
        self._namespace = namespace_of(accelerator)  # The first sign of who is asking.
        self._namespace.require_seams()
        self._accelerator = accelerator

    def _configure_launcher(self) -> None:
        """The connector's last call, by which the devices are known."""
        if not isinstance(self, TrainerLifecycle | FabricLifecycle):
            self._become_strategy()
        super()._configure_launcher()

    def setup_environment(self) -> None:
        super().setup_environment()
        if devices := getattr(self, "parallel_devices", None):
            ranks.declare_local_ranks(len(devices))  # Lightning's launchers set no variable for it.

    def _become_strategy(self) -> None:
        # DDPStrategy is wrong for one device: it would shuffle through a DistributedSampler, and
        # Tuner.scale_batch_size refuses it.
        namespace, devices, layer_sync = self._namespace, self.parallel_devices, self._layer_sync
        for device in devices:
            setups.check_device(device, self.config, chooser="Lightning", choose_with=_CHOOSERS)
        filled = self.__dict__
        num_nodes = filled.pop("_num_nodes", self.num_nodes)  # Fabric sets the private name.
        is_parallel = len(devices) > 1 or num_nodes > 1
        precision = "precision" if namespace.is_fabric else "precision_plugin"
        plugins = {name: filled.pop(name) for name in ("checkpoint_io", precision)}
        cluster = {name: filled.pop(name) for name in ("parallel_devices", "cluster_environment")}
        del filled["num_nodes"], filled["_layer_sync"]

        requested: type = type(self)
        self.__class__ = _strategy_class(requested, namespace, is_parallel)
        initialize = functools.partial(super().__init__, accelerator=self.accelerator, **plugins)
        if not is_parallel:
            initialize(device=devices[0])
            return
        is_interactive = hasattr(sys, "ps1") or sys.flags.interactive
        defaults = {"start_method": "fork" if is_interactive else "popen"}
        initialize(**cluster, **defaults | self._ddp_arguments)
        self.num_nodes, self._layer_sync = num_nodes, layer_sync
        (self._set_world_ranks if namespace.is_fabric else self.set_world_ranks)()


@functools.cache
def _strategy_class(requested: type, namespace: Namespace, is_parallel: bool) -> type[Any]:
    """`requested` is TrainStreamStrategy or a user's subclass, whose overrides come first."""
    strategies = namespace.module.strategies
    stock = strategies.DDPStrategy if is_parallel else strategies.SingleDeviceStrategy
    lifecycle = FabricLifecycle if namespace.is_fabric else TrainerLifecycle

    def reduce(self: Any) -> tuple[Any, ...]:  # For start_method="spawn": pickle cannot name this class.
        return _blank, (requested, namespace.name, is_parallel), self.__getstate__()

    members = {"__module__": requested.__module__, "__reduce__": reduce}
    return type(requested.__name__, (requested, lifecycle, DefaultCheckpointIO, stock), members)


def _blank(requested: type, name: str, is_parallel: bool) -> object:
    __import__(name)
    return object.__new__(_strategy_class(requested, NAMESPACES[name], is_parallel))


# LightningCLI accepts as init_args only what a signature names.
TrainStreamStrategy.__init__.__signature__ = inspect.Signature(  # type: ignore[attr-defined]
    [
        inspect.Parameter("self", inspect.Parameter.POSITIONAL_OR_KEYWORD),
        *(
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=Any)
            for name in ("config", *_OPTIONS, *_DDP_ARGUMENTS)
        ),
    ]
)
