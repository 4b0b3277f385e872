"""OffloadAdamW: the offloaded optimizer that users construct themselves."""

from typing import Any

import torch
from torch.optim.optimizer import ParamsT

from ts_integrations.config import OffloadConfig
from ts_integrations.offload.optimizer.base import OffloadedOptimizer

_TORCH_FLAGS = ("maximize", "foreach", "capturable", "differentiable", "fused")


class OffloadAdamW(OffloadedOptimizer, torch.optim.AdamW):
    """``torch.optim.AdamW`` with its state in host memory, updated there by a fused kernel.

    Gradients of CUDA parameters stream to the host during backward. 16-bit parameters get float32
    master weights. `state_dict` has AdamW's layout, so checkpoints move both ways.

    Besides AdamW's arguments it takes an `OffloadConfig`, or its options as keywords. Those that
    concern the model take effect through ``ts.wrap(model, optimizer)``.
    """

    stock = torch.optim.AdamW

    def __init__(
        self,
        params: ParamsT,
        lr: float | torch.Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        config: OffloadConfig | None = None,
        **options: Any,
    ) -> None:
        flags = {name: options.pop(name) for name in _TORCH_FLAGS if name in options}
        config = OffloadConfig.resolve(config, options)
        torch.optim.AdamW.__init__(self, params, lr, betas, eps, weight_decay, amsgrad, **flags)
        self.configure(config)
