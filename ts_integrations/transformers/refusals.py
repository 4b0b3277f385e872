"""Set-ups that cannot be offloaded, each with its alternative."""

from typing import Any

import torch
from torch import nn

from ts_integrations.config import OffloadConfig
from ts_integrations.errors import ConfigError, UnsupportedError

_DATA_PARALLEL = ("NO", "MULTI_GPU", "MULTI_CPU")


def check_arguments(args: Any) -> None:
    for name, title in (("deepspeed", "DeepSpeed"), ("fsdp", "FSDP")):
        if getattr(args, name, None):
            _refuse_strategy(title, f"Remove --{name}")


def check_accelerator(accelerator: Any, args: Any, config: OffloadConfig) -> None:
    device, parallelism = accelerator.device, accelerator.parallelism_config
    if accelerator.distributed_type not in _DATA_PARALLEL:
        _refuse_strategy(accelerator.distributed_type.value, "Launch with distributed_type NO or MULTI_GPU")
    if parallelism is not None and parallelism.total_size > parallelism.dp_replicate_size:
        _refuse_strategy("a parallelism_config that splits the model", "Remove it")
    if accelerator.mixed_precision == "fp8":
        raise UnsupportedError(
            "fp8 replaces layers with ones that keep their own copies of the weights, which trainstream "
            "cannot follow. Use bf16."
        )
    if args.n_gpu > 1:
        raise UnsupportedError(
            f"This process sees {args.n_gpu} GPUs, so Trainer would use DataParallel, which copies the "
            "weights to every GPU in each step and cannot be offloaded. Start one process for each GPU with "
            "torchrun, or choose one GPU with CUDA_VISIBLE_DEVICES."
        )
    if device.type not in ("cuda", "cpu"):
        raise UnsupportedError(
            f"Trainer computes on {device}, and trainstream works on CUDA devices and the CPU. "
            "Pass --use_cpu, or train without trainstream."
        )
    if config.device is not None and not _is_same(config.device, device):
        raise ConfigError(
            f"device={config.device} was asked for, and Trainer computes on {device}. Leave the option out, "
            "and choose the device with CUDA_VISIBLE_DEVICES or --use_cpu."
        )


def check_placement(model: nn.Module, device: torch.device) -> None:
    if getattr(model, "is_distributed_loading_by_transformers", False):
        _refuse_strategy("a model that was sharded as it was loaded", "Load it without distributed_config")
    places = set((getattr(model, "hf_device_map", None) or {}).values())
    places = places if len(places) > 1 or "disk" in places else set()
    places |= {p.device for p in model.parameters() if p.is_cuda and not _is_same(p.device, device)}
    if places and (device.type == "cuda" or "disk" in places):
        raise UnsupportedError(
            f"The model was placed on {', '.join(sorted(map(str, places)))}, and trainstream streams it from "
            f"the CPU to {device}. Load it without device_map; in TRL, pass its name and no device_map."
        )


def _is_same(one: torch.device, other: torch.device) -> bool:
    return one.type == other.type and (one.index is None or other.index is None or one.index == other.index)


def _refuse_strategy(title: str, remedy: str) -> None:
    raise UnsupportedError(
        f"trainstream cannot be combined with {title}: both decide where weights and optimizer state live. "
        f"{remedy} to train on one GPU or with DDP, or train without trainstream."
    )
