"""Converts a user's optimizer in place, and back. A replacement would orphan its schedulers."""

import collections
import functools
import weakref
from typing import Any

import torch
from torch.optim import Optimizer

from ts_integrations.config import OffloadConfig
from ts_integrations.errors import UnsupportedError
from ts_integrations.offload.optimizer.adam import OffloadAdam, OffloadAdamW
from ts_integrations.offload.optimizer.base import OffloadedOptimizer

_OFFLOADED: dict[type, type[OffloadedOptimizer]] = {
    torch.optim.AdamW: OffloadAdamW,
    torch.optim.Adam: OffloadAdam,
}


def check_optimizer(optimizer: object) -> None:
    if not isinstance(optimizer, OffloadedOptimizer) and type(optimizer) not in _OFFLOADED:
        kind = type(optimizer)
        raise UnsupportedError(
            f"{kind.__module__}.{kind.__name__} cannot be offloaded. Use torch.optim.AdamW or torch.optim.Adam."
        )
    step = vars(optimizer).get("step")
    if step is not None and not hasattr(step, "_wrapped_by_lr_sched"):
        raise UnsupportedError(
            "This optimizer's step has been replaced, and the replacement would go on calling the stock update. "
            "Wrap the optimizer before anything patches it."
        )


def convert(optimizer: Optimizer, config: OffloadConfig) -> OffloadedOptimizer:
    """If the optimizer is refused, it is left as it was."""
    check_optimizer(optimizer)
    if isinstance(optimizer, OffloadedOptimizer):
        if optimizer.core.config != config or optimizer.core.is_detached:
            optimizer.configure(config)
        return optimizer
    stock = type(optimizer)
    _become(optimizer, _OFFLOADED[stock])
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
                entries[param] = core.stock_entry(param, entries[param], group)
    _become(
        optimizer, next(cls for cls in type(optimizer).__mro__ if not issubclass(cls, OffloadedOptimizer))
    )
    del optimizer.core
    optimizer.state = entries
    if optimizer.defaults.get("fused"):
        vars(optimizer)["_step_supports_amp_scaling"] = True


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
