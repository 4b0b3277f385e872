"""Set-ups of a Trainer that cannot be offloaded, each with its alternative."""

import shlex
import sys
from typing import Any

import torch
from torch import nn

from ts_integrations.config import OffloadConfig, setups
from ts_integrations.errors import UnsupportedError


def check_arguments(args: Any) -> None:
    if getattr(args, "deepspeed", None):
        setups.refuse_sharding("DeepSpeed", "Remove --deepspeed")


def check_accelerator(accelerator: Any, args: Any, config: OffloadConfig) -> None:
    setups.check_accelerator(accelerator)
    if args.n_gpu > 1:
        raise UnsupportedError(
            f"This process sees {args.n_gpu} GPUs, so Trainer would use DataParallel, which copies the "
            "weights to every GPU in each step and cannot be offloaded. Start one process for each GPU: "
            f"`torchrun --nproc-per-node {args.n_gpu} {shlex.join(sys.argv)}`, or Accelerate's MULTI_GPU. "
            "Or choose one GPU with CUDA_VISIBLE_DEVICES=0."
        )
    choose_with = "CUDA_VISIBLE_DEVICES or --use_cpu"
    setups.check_device(accelerator.device, config, chooser="Trainer", choose_with=choose_with)


def check_placement(model: nn.Module, device: torch.device) -> None:
    setups.check_loading(model)
    if device.type != "cuda":
        return
    for place in {param.device for param in model.parameters() if param.is_cuda}:
        if not setups.is_same_device(place, device):
            raise UnsupportedError(
                f"The model has weights on {place}, and Trainer computes on {device}. "
                "Load the model on the CPU, without device_map."
            )
