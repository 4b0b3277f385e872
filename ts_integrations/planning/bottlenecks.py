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
    compact = [f"set state_dtype={_SMALLER[config.state_dtype]} (lossy)"] * (config.state_dtype in _SMALLER)
    accumulate = "accumulate more batches in each step"
    if bottleneck == "update":
        threads = "give the process more cores" if config.threads is None else "raise threads"
        ways = ["set overlap=true"] * (not config.overlap) + [threads, *compact, accumulate]
    elif bottleneck == "copies":
        names = ("gradients", "activations", "weights")
        ways = [f"set {name}=auto" for name in names if getattr(config, name) not in ("auto", False)]
        ways += ["raise device_memory"] * (config.device_memory is not None)
        ways += ["set chunked_loss=true for a causal language model"] * (not config.chunked_loss)
        ways += ["turn on gradient checkpointing"]
    elif bottleneck == "disk":
        budget = "set" if config.host_memory is None else "raise"
        ways = [f"{budget} host_memory to keep more state in RAM", *compact, accumulate]
    else:
        ways = ["raise the loader's num_workers", "read ahead with ts.prefetch"]
    return f"To relieve it, {', or '.join(ways)}."


_SMALLER = {"float32": "bfloat16", "bfloat16": "int8"}
