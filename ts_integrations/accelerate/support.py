"""The Accelerate set-ups that cannot be offloaded, and what to use instead."""

from typing import Any

import torch
from torch import nn

from ts_integrations.config import OffloadConfig
from ts_integrations.errors import ConfigError, UnsupportedError

_DISTRIBUTED_TYPES = ("NO", "MULTI_GPU", "MULTI_CPU")
_OWNERS = {"DEEPSPEED": "DeepSpeed", "FSDP": "FSDP", "MEGATRON_LM": "Megatron-LM"}


def check_launch(launch: Any) -> None:
    """`launch` is the launcher's file, as Accelerate has read it."""
    if launch.compute_environment.value != "LOCAL_MACHINE":
        raise UnsupportedError(
            "Accelerate's SageMaker launcher does not pass trainstream_config on to the job. Remove the "
            "block, and give the script's Accelerator a TrainStreamPlugin."
        )
    _check_distributed_type(launch.distributed_type.value)


def check_accelerator(accelerator: Any, config: OffloadConfig) -> None:
    _check_distributed_type(accelerator.distributed_type.value)
    parallelism = accelerator.parallelism_config
    if parallelism is not None and parallelism.total_size != parallelism.dp_replicate_size:
        raise UnsupportedError(
            "parallelism_config splits the model or its sequences over GPUs, and trainstream needs them "
            "whole in each process. Remove one of the two."
        )
    if accelerator.fp8_enabled:
        raise UnsupportedError(
            "mixed_precision='fp8' replaces layers with ones that keep their own copies of the weights, "
            "which trainstream cannot follow. Use bf16."
        )
    device = accelerator.device
    if device.type not in ("cuda", "cpu"):
        raise UnsupportedError(
            f"Accelerate chose the device {device}, and trainstream works with CUDA or the CPU. "
            "Pass cpu=True, or turn trainstream off."
        )
    if config.device is not None and not _names(config.device, device):
        raise ConfigError(
            f"Option device={config.device} was given, and Accelerate puts batches on {device}. Leave the "
            "option out, and choose the device with gpu_ids or use_cpu in the launcher's file."
        )


def check_model(model: nn.Module) -> None:
    for module in model.modules():
        places = set(map(str, (getattr(module, "hf_device_map", None) or {}).values()))
        if len(places) > 1:
            raise UnsupportedError(
                f"device_map has split this model over {', '.join(sorted(places))}, and trainstream places "
                "the weights itself. Load the model on the CPU, with device_map=None. Where TRL loads it "
                "by name, pass --optim trainstream_adamw."
            )


def _check_distributed_type(name: str) -> None:
    if name in _OWNERS:
        raise UnsupportedError(
            f"trainstream cannot run with {_OWNERS[name]}, which manages the same weights and optimizer "
            "state. Use distributed_type MULTI_GPU or NO, or turn trainstream off."
        )
    if name not in _DISTRIBUTED_TYPES:
        raise UnsupportedError(
            f"trainstream works with CUDA or the CPU, and distributed_type is {name}. "
            f"Use one of {', '.join(_DISTRIBUTED_TYPES)}, or turn trainstream off."
        )


def _names(given: torch.device, device: torch.device) -> bool:
    if given.type != device.type or given.index is None:
        return given.type == device.type
    return given.index == (torch.cuda.current_device() if device.index is None else device.index)
