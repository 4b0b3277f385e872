"""Set-ups that several frameworks can arrive at, and that cannot be offloaded."""

from typing import Any, NoReturn

import torch
from torch import nn

from ts_integrations.config.options import OffloadConfig
from ts_integrations.errors import ConfigError, UnsupportedError

_DATA_PARALLEL = ("NO", "MULTI_GPU", "MULTI_CPU")
_SHARDERS = {"DEEPSPEED": "DeepSpeed", "MEGATRON_LM": "Megatron-LM"}


def check_device(device: object, config: OffloadConfig, *, chooser: str, choose_with: str) -> None:
    """`device` is where the framework named `chooser` computes."""
    if not isinstance(device, torch.device) or device.type not in ("cuda", "cpu"):
        raise UnsupportedError(
            f"{chooser} chose {device}, and trainstream works with CUDA or the CPU. "
            f"Choose one of those with {choose_with}, or train without trainstream."
        )
    if config.device is not None and not is_same_device(config.device, device):
        raise ConfigError(
            f"Option device={config.device} was given, and {chooser} computes on {device}. "
            f"Leave the option out, and choose the device with {choose_with}."
        )


def is_same_device(given: torch.device, device: torch.device) -> bool:
    if given.type != device.type or given.type != "cuda" or given.index is None:
        return given.type == device.type
    return given.index == (torch.cuda.current_device() if device.index is None else device.index)


def check_accelerator(accelerator: Any) -> None:
    """`accelerator` is Accelerate's, which a transformers Trainer has too."""
    check_distributed_type(accelerator.distributed_type.value, 2 if accelerator.is_fsdp2 else 1)
    parallelism = accelerator.parallelism_config
    if parallelism is not None and parallelism.non_data_parallel_size > 1:
        refuse_sharding("a parallelism_config that splits the model or its sequences", "Remove it")
    if accelerator.fp8_enabled:
        raise UnsupportedError(
            "fp8 replaces layers with ones that keep their own copies of the weights, which trainstream "
            "cannot follow. Use bf16."
        )


def check_distributed_type(name: str, fsdp_version: object) -> None:
    if name == "FSDP":
        if str(fsdp_version) != "2":
            refuse_fsdp1("Set fsdp_version to 2, or launch with distributed_type MULTI_GPU")
        return
    if name in _SHARDERS:
        refuse_sharding(_SHARDERS[name], "Launch with distributed_type NO or MULTI_GPU")
    if name not in _DATA_PARALLEL:
        raise UnsupportedError(
            f"trainstream works with CUDA or the CPU, and distributed_type is {name}. "
            f"Use one of {', '.join(_DATA_PARALLEL)}, or train without trainstream."
        )


def check_engines(model: nn.Module) -> None:
    """Refuse a model that is inside another package's engine."""
    if any(kind.__name__ == "DeepSpeedEngine" for kind in type(model).__mro__):
        refuse_sharding("DeepSpeed", "Leave out deepspeed.initialize")
    if any(type(module).__name__ == "FullyShardedDataParallel" for module in model.modules()):
        refuse_fsdp1("Shard with torch.distributed.fsdp.fully_shard")


def check_loading(model: nn.Module) -> None:
    """Refuse a model that ``from_pretrained`` has spread over devices, wherever it sits inside `model`."""
    for module in model.modules():
        if getattr(module, "is_distributed_loading_by_transformers", False):
            refuse_sharding("a model that was sharded as it was loaded", "Load it without distributed_config")
        places = set(map(str, (getattr(module, "hf_device_map", None) or {}).values()))
        if len(places) > 1 or "disk" in places:
            raise UnsupportedError(
                f"device_map has placed this model on {', '.join(sorted(places))}, and trainstream places "
                "the weights itself. Load the model on the CPU, without device_map."
            )


def refuse_fsdp1(remedy: str) -> NoReturn:
    raise UnsupportedError(
        "trainstream cannot run with FSDP1, which keeps flat copies of the weights and swaps them in and out "
        f"of the parameters. It works with FSDP2 and with DDP. {remedy}."
    )


def refuse_sharding(title: str, remedy: str) -> NoReturn:
    raise UnsupportedError(
        f"trainstream cannot run with {title}: both decide where weights and optimizer state live. "
        f"{remedy} to train on one GPU or with DDP, or train without trainstream."
    )
