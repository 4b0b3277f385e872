"""What both doors that go through an ``Accelerator`` do to the things that it prepares."""

import dataclasses
import sys
from typing import Any

from ts_integrations.config import OffloadConfig


def prefer_bucket_views(accelerator: Any, config: OffloadConfig) -> None:
    """Gradients then stay in DDP's buckets, which hold a copy anyway. Each rank downloads its part."""
    if config.shard and accelerator.ddp_handler is None and accelerator.num_processes > 1:
        accelerator.ddp_handler = sys.modules["accelerate"].DistributedDataParallelKwargs()
    if config.shard and accelerator.ddp_handler is not None:
        accelerator.ddp_handler = dataclasses.replace(accelerator.ddp_handler, gradient_as_bucket_view=True)


def rebind(wrapper: Any) -> None:
    """An AcceleratedOptimizer keeps the step that its optimizer had before that was converted."""
    wrapper.__init__(wrapper.optimizer, device_placement=False, scaler=wrapper.scaler)
