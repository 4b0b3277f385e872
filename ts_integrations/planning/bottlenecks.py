"""What relieves each bottleneck. A plan and a finished run give the same advice."""

from ts_integrations.config import OffloadConfig

NAMES = {
    "compute": "the model's own compute",
    "update": "the optimizer's update",
    "copies": "copies between host and device",
    "disk": "the disk",
    "data": "the data loader",
}


def relief(bottleneck: str, config: OffloadConfig) -> str:
    """One sentence. It suggests no option that is already in force."""
    if bottleneck == "compute":
        return "No offloading option would make it much faster."
    is_float32 = config.state_dtype == "float32"
    fewer_bytes = {
        "set state_dtype=bfloat16 (lossy)": is_float32 and config.update == "cpu" and config.state is True,
        "set state_dtype=int8 (lossy)": config.state_dtype == "bfloat16",
        "accumulate more batches in each step": True,
    }
    offloaders = {name: getattr(config, name) for name in ("gradients", "activations", "weights")}
    ways = {
        "update": {
            "set overlap=true": not config.overlap,
            "set state=auto if the GPU has memory to spare": config.state is True and is_float32,
            "give the process more cores": config.threads is None and config.update == "cpu",
            "raise threads": config.threads is not None and config.update == "cpu",
            **fewer_bytes,
        },
        "copies": {
            **{f"set {name}=auto": value not in ("auto", False) for name, value in offloaders.items()},
            "raise device_memory": config.device_memory is not None,
            "set chunked_loss=true for a causal language model": not config.chunked_loss,
            "turn on gradient checkpointing": True,
        },
        "disk": {
            "set host_memory to keep some state in RAM": config.host_memory is None,
            "raise host_memory": config.host_memory is not None,
            **fewer_bytes,
        },
        "data": {"raise the loader's num_workers": True, "read ahead with ts.prefetch": True},
    }[bottleneck]
    return f"To relieve it, {', or '.join(way for way in ways if ways[way])}."
