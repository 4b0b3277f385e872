"""The memory report, and the one line that each front door logs."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import nn

from ts_integrations.config import OffloadConfig, format_bytes
from ts_integrations.offload import replicas
from ts_integrations.offload.activations import Tape
from ts_integrations.offload.dtensors import local_of
from ts_integrations.offload.optimizer.core import Core
from ts_integrations.offload.standin import StandIn
from ts_integrations.offload.weights import WeightStreamer, home_of

TIERS = ("device_bytes", "host_bytes", "disk_bytes")
KINDS = ("state", "gradients", "activations", "weights")


class Parts(NamedTuple):
    """What is offloading one model."""

    optimizers: Sequence[Core]
    activations: Tape | None
    weights: WeightStreamer | None
    blocks: int


class MemoryReport(dict[str, dict[str, int]]):
    """Bytes by tier and kind. Optimizer state appears with the first step, as it does in stock.

    On the device, activations are the most that the blocks kept there during the last forward pass.
    """

    def __repr__(self) -> str:
        rows = [["", *(tier.removesuffix("_bytes") for tier in TIERS)]]
        rows += [[kind, *(format_bytes(self[tier][kind]) for tier in TIERS)] for kind in KINDS]
        rows += [["total", *(format_bytes(sum(self[tier].values())) for tier in TIERS)]]
        return "\n".join(f"{name:<12}" + "".join(f"{cell:>12}" for cell in cells) for name, *cells in rows)


def measure(model: nn.Module, parts: Parts) -> MemoryReport:
    report = MemoryReport({tier: dict.fromkeys(KINDS, 0) for tier in TIERS})
    device, host, disk = (report[tier] for tier in TIERS)
    with torch._C.DisableTorchFunctionSubclass():  # A pending weight would answer through Python.
        for tensor in itertools.chain(model.parameters(), model.buffers()):
            if (home := home_of(tensor)) is not None:
                host["weights"] += home.layout.nbytes
                device["weights"] += home.device_bytes
            else:
                (host if tensor.is_cpu else device)["weights"] += local_of(tensor).nbytes
            grad = local_of(tensor.grad) if tensor.is_leaf else None
            if grad is not None and not isinstance(grad, StandIn) and not grad.is_sparse:
                (host if grad.is_cpu else device)["gradients"] += grad.nbytes
    for core in parts.optimizers:
        device["state"] += core.device_bytes
        host["state"] += core.host_bytes
        host["gradients"] += core.gradients.host_bytes
        device["gradients"] += core.gradients.held_bytes
        disk["state"] += core.tiers.disk_bytes
        disk["gradients"] += core.gradients.disk_bytes
    if (tape := parts.activations) is not None:
        source, target = (device, host) if tape.depot.device.type == "cuda" else (host, disk)
        source["activations"], target["activations"] = tape.peak_bytes, tape.depot.nbytes
    return report


def summarize(model: nn.Module, config: OffloadConfig, device: torch.device, parts: Parts) -> str:
    trained = [param for core in parts.optimizers for param in core.gradients.trainable]
    clauses = []
    if trained:
        threads = parts.optimizers[0].gradients.worker.threads
        count = sum(param.numel() for param in trained)
        moments = "" if config.state_dtype == "float32" else f" with {config.state_dtype} moments"
        place = _place_of_state(config, parts.optimizers[0])
        if (ranks := parts.optimizers[0].ranks) > 1:
            place += f", sharded over {ranks} ranks"
        elif any(map(replicas.ddp_of, trained)):
            place += ", whole on each rank"
        place += (
            ", updated by a CUDA kernel" if config.update == "gpu" else f", updated on {threads} CPU threads"
        )
        if config.state is not True and device.type == "cuda":
            staying = "what fits" if config.state == "auto" else f"{1 - config.state:.0%}"
            place += f", apart from {staying} on the GPU"
        clauses.append(f"optimizer state of {count:,} parameters{moments} {place}")
    if device.type != "cuda":
        spills = {
            "weights": False,
            "gradients": any(core.gradients.spills for core in parts.optimizers),
            "activations": parts.activations is not None,
        }
        if leaving := [kind for kind in spills if spills[kind]]:
            clauses.append(f"{_listed(leaving)} go to {config.offload_dir}")
        staying = _listed([kind for kind in spills if not spills[kind]])
        clauses.append(f"no GPU is in use, so {staying} stay where they are")
        return f"trainstream on cpu: {'; '.join(clauses)}."
    if trained:
        size = format_bytes(sum(param.nbytes for param in trained))
        clauses.append(
            f"gradients ({size}) {'stream to host RAM' if config.gradients else 'stay on the GPU'}"
        )
    streamed = 0 if parts.weights is None else len(parts.weights.streamed)
    weights = f"weights of {streamed} of {parts.blocks} blocks stream from host RAM"
    if config.weights == "auto":
        weights += " until a step is measured"
    clauses.append(weights if streamed else "weights on the GPU")
    if parts.activations is None:
        clauses.append("activations on the GPU")
    elif config.activations == "auto":
        clauses.append("activations go to host RAM where they do not fit")
    else:
        clauses.append(f"activations of {parts.activations.leaving} of {parts.blocks} blocks go to host RAM")
    return f"trainstream on {device}: {'; '.join(clauses)}."


def _place_of_state(config: OffloadConfig, core: Core) -> str:
    if (file := core.tiers.file) is None:
        return "in host RAM"
    on_disk = f"in {file.folder} ({'direct' if file.is_direct else 'buffered'} I/O)"
    if config.host_memory is None:
        return on_disk
    return f"in host RAM up to {format_bytes(config.host_memory)} and then {on_disk}"


def _listed(words: Sequence[str]) -> str:
    return " and ".join(filter(None, (", ".join(words[:-1]), words[-1])))
