"""Converts a user's optimizer in place, and back. A replacement would orphan its schedulers."""

import collections
import functools
import weakref
from typing import Any

import torch
from torch.optim import Optimizer
from torch.utils import _pytree as pytree

from ts_integrations.config import OffloadConfig
from ts_integrations.errors import UnsupportedError
from ts_integrations.offload.dtensors import is_dtensor, local_of, spread_like
from ts_integrations.offload.optimizer.adam import OffloadAdamW
from ts_integrations.offload.optimizer.base import OffloadedOptimizer
from ts_integrations.offload.optimizer.core import MASTER, Entry, Group
from ts_integrations.offload.optimizer.kinds import check_kind
from ts_integrations.offload.optimizer.local import LocalCore


def check_optimizer(optimizer: object) -> None:
    if isinstance(optimizer, OffloadedOptimizer):
        return
    check_kind(type(optimizer))
    step = vars(optimizer).get("step")
    if step is not None and not hasattr(step, "_wrapped_by_lr_sched"):
        raise UnsupportedError(
            "This optimizer's step has been replaced, and would go on calling the stock update. "
            "Wrap the optimizer before anything patches it."
        )


def convert(optimizer: Optimizer, config: OffloadConfig) -> OffloadedOptimizer:
    """If the optimizer is refused, it is left as it was."""
    check_optimizer(optimizer)
    if isinstance(optimizer, OffloadedOptimizer):
        was_sharded_since = optimizer.has_dtensors and not isinstance(optimizer.core, LocalCore)
        if optimizer.core.config != config or optimizer.core.is_detached or was_sharded_since:
            optimizer.configure(config)
        return optimizer
    stock: type = type(optimizer)
    _become(optimizer, _offloaded_class(stock))
    assert isinstance(optimizer, OffloadedOptimizer)
    try:
        optimizer.configure(config)
    except BaseException:
        _become(optimizer, stock)
        raise
    return optimizer


def revert(optimizer: OffloadedOptimizer) -> None:
    """Make it the stock optimizer again, with its state beside its parameters."""
    core = optimizer.core
    core.detach()
    entries = collections.defaultdict(dict, core.entries)
    for group in optimizer.param_groups:
        for param in group["params"]:
            if entries.get(param):
                entries[param] = _stock_entry(param, entries[param], group)
    _become(optimizer, optimizer.stock)
    del optimizer.core
    optimizer.state = entries
    if optimizer.defaults.get("fused"):
        vars(optimizer)["_step_supports_amp_scaling"] = True


def _stock_entry(param: torch.Tensor, entry: Entry, group: Group) -> Entry:
    def place(tensor: torch.Tensor) -> torch.Tensor:
        if is_dtensor(tensor):
            return spread_like(param, place(local_of(tensor)))
        if tensor.dim() == 0 and (param.dim() or tensor is entry.get("step")):
            return tensor.to(
                param.device if group.get("fused") or group.get("capturable") else "cpu", copy=True
            )
        is_resident = type(tensor) is torch.Tensor and tensor.is_cuda  # There may be no room for a copy.
        dtype = param.dtype if tensor.is_floating_point() else None
        return tensor.to(param.device, dtype, copy=not is_resident)

    return {
        key: pytree.tree_map_only(torch.Tensor, place, value) for key, value in entry.items() if key != MASTER
    }


@functools.cache
def _offloaded_class(stock: type) -> type[OffloadedOptimizer]:
    if stock is torch.optim.AdamW:
        return OffloadAdamW

    def reduce(self: OffloadedOptimizer, protocol: int) -> tuple[Any, ...]:
        return _new_offloaded, (stock,), self.__getstate__()  # The class has no name to be imported by.

    namespace = {"stock": stock, "__reduce_ex__": reduce, "__module__": __name__}
    return type(f"Offload{stock.__name__}", (OffloadedOptimizer, stock), namespace)


def _new_offloaded(stock: type) -> OffloadedOptimizer:
    return object.__new__(_offloaded_class(stock))


def _become(optimizer: Optimizer, kind: type[Optimizer]) -> None:
    optimizer.__class__ = kind
    optimizer._patch_step_function()  # Step hooks and the profiler label.
    if "step" not in vars(optimizer):
        return
    # A scheduler has left a wrapper here that calls the old class's step, to learn that it was called.
    reference = weakref.ref(optimizer)

    @functools.wraps(kind.step)
    def step(*args: Any, **kwargs: Any) -> Any:
        self = reference()
        assert self is not None
        vars(self)["_opt_called"] = True
        return kind.step(self, *args, **kwargs)

    vars(step)["_wrapped_by_lr_sched"] = True
    vars(optimizer)["step"] = step
