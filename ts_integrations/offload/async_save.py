"""Lets ``torch.distributed.checkpoint.async_save`` take its snapshot of tensors that have no storage.

Its stager copies a tensor's storage and attributes itself, and asks no subclass. This is a patch of it.
"""

import functools
from types import ModuleType
from typing import Any

import _trainstream_autoload
import torch

STAGER = "torch.distributed.checkpoint._state_dict_stager"


@functools.cache
def teach(kind: type[torch.Tensor]) -> None:
    """From now on, tensors of this class are staged as their copies on the CPU."""
    _trainstream_autoload.after_import(STAGER, functools.partial(_patch, kind))


def _patch(kind: type[torch.Tensor], module: ModuleType) -> None:
    stock = module.StateDictStager._offload_tensor

    @functools.wraps(stock)
    def offload_tensor(
        self: Any, tensor: torch.Tensor, memo: dict[int, Any], *args: Any, **kwargs: Any
    ) -> Any:
        if not isinstance(tensor, kind):
            return stock(self, tensor, memo, *args, **kwargs)
        copy = tensor.detach().to("cpu", copy=True)
        memo[id(tensor)] = copy.share_memory_() if self.share_memory else copy
        return copy

    module.StateDictStager._offload_tensor = offload_tensor
