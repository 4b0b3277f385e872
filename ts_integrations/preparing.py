"""What both doors that go through an ``Accelerator`` do to the things that it prepares."""

import dataclasses
import sys
from typing import Any

from ts_integrations.config import OffloadConfig


def prefer_bucket_views(accelerator: Any, config: OffloadConfig) -> None:
    """Gradients then stay in DDP's buckets, which hold a copy anyway. Each rank downloads its part."""
    if config.shard and accelerator.num_processes > 1:
        handler = accelerator.ddp_handler or sys.modules["accelerate"].DistributedDataParallelKwargs()
        accelerator.ddp_handler = dataclasses.replace(handler, gradient_as_bucket_view=True)


def rebind(wrapper: Any) -> None:
    """An AcceleratedOptimizer keeps the step that its optimizer had before that was converted."""
    wrapper.__init__(wrapper.optimizer, device_placement=False, scaler=wrapper.scaler)
