"""The bytes that each tier holds under one placement."""

import dataclasses
import math
from typing import NamedTuple

import torch

from ts_integrations.config import OffloadConfig
from ts_integrations.offload.activations.slabs import next_slab_bytes
from ts_integrations.offload.optimizer.buckets import update_bucket_bytes
from ts_integrations.offload.optimizer.residence import choose_resident, resident_bytes
from ts_integrations.offload.optimizer.sharding import part_of
from ts_integrations.offload.optimizer.slot import columns_of
from ts_integrations.planning.footprint import Footprint, Weight, Workload
from ts_integrations.planning.placement import Placement, share_of, streamed_blocks, weight_bytes
from ts_integrations.planning.replay import Outcome, Rules, replay
from ts_integrations.runtime.disk_queues import DiskRing
from ts_integrations.runtime.queues import StagingRing, bucket_bytes

Bytes = dict[str, int]
"""By kind."""


class Tiers(NamedTuple):
    """Of one rank."""

    device: Bytes
    host: Bytes
    disk: Bytes
    sent_activations: int
    """For each batch."""


def with_gpu(footprint: Footprint, workload: Workload, config: OffloadConfig, placement: Placement) -> Tiers:
    buckets = _ddp_bucket_bytes(footprint, workload)
    staying, footprint = split_state(footprint, workload, config, placement)
    tiers = _with_state_offloaded(footprint, workload, config, placement)
    tiers.device["gradients"] += buckets
    if staying:
        tiers.device["gradients"] += 0 if buckets else sum(weight.nbytes for weight in staying)
        tiers.device["state"] = sum(
            state_bytes(own_part(weight, workload, config), config) for weight in staying
        )
    return tiers


def state_costs(footprint: Footprint, workload: Workload, config: OffloadConfig) -> list[int]:
    """What keeping each weight's state on the device takes there."""
    return [
        w.trains * resident_bytes(w.numel, own_part(w, workload, config).numel, w.dtype)
        for w in footprint.weights
    ]


def split_state(
    footprint: Footprint, workload: Workload, config: OffloadConfig, placement: Placement
) -> tuple[list[Weight], Footprint]:
    """The weights whose state stays on the device, and a footprint in which only the others train."""
    if config.state is True:
        return [], footprint
    costs, weights = state_costs(footprint, workload, config), footprint.weights
    allowance = placement.resident_state if config.state == "auto" else (1 - config.state) * sum(costs)
    chosen = set(choose_resident([weight.numel for weight in weights], costs, allowance))
    others = [weight._replace(trains=False) if i in chosen else weight for i, weight in enumerate(weights)]
    return [weights[i] for i in chosen if weights[i].trains], dataclasses.replace(footprint, weights=others)


def _with_state_offloaded(
    footprint: Footprint, workload: Workload, config: OffloadConfig, placement: Placement
) -> Tiers:
    gradient_bytes = sum(footprint.gradient_sizes)
    piece = bucket_bytes(gradient_bytes)
    window = 2 * piece + placement.gradient_window
    rules = Rules(
        leaving_blocks=share_of(
            True if config.activations == "auto" else config.activations, footprint.blocks
        ),
        kept_activations=placement.kept_activations,
        activation_window=placement.activation_window,
        gradient_window=window if config.gradients else math.inf,
    )
    outcome = _replayed(footprint, rules)
    summed = 0
    if workload.accumulation > 1:  # A gradient that is added on the host is cloned for the way.
        clone = min(window, max(footprint.gradient_sizes, default=0))
        summed += placement.held_gradients + clone if config.gradients else gradient_bytes
    # As views of DDP's buckets, the last batch's gradients take no room of their own.
    passing = min(outcome.gradients, window) if workload.shards(config) > 1 else outcome.gradients
    device = {
        "weights": footprint.fixed_weight_bytes
        + weight_bytes(footprint.block_weights, placement.resident_blocks),
        "gradients": passing + summed,
        "activations": outcome.activations,
        "working": outcome.working,
    }

    streamed = streamed_blocks(footprint.blocks, placement.resident_blocks)
    host = {
        "weights": sum(weight.nbytes for weight in footprint.weights if weight.block in streamed),
        "gradients": _own_gradient_bytes(footprint, workload, config),
        "activations": 0,
    }
    while host["activations"] < outcome.sent_activations:
        host["activations"] += next_slab_bytes(host["activations"])
    resident = [weight for weight in footprint.weights if weight.trains and weight.block not in streamed]
    mirrored = {id(weight) for weight in resident if weight.dtype == torch.float32 and config.update == "cpu"}
    host["state"], on_disk = _divide_state(footprint, workload, config, sum(host.values()), mirrored)
    slots = piece * (workload.accumulation > 1 and bool(config.gradients))
    if len(mirrored) < len(resident) or (resident and on_disk):
        slots += update_bucket_bytes(config, gradient_bytes)
    slots *= config.update == "cpu" or on_disk > 0
    host["buffers"] = StagingRing.SLOTS * slots + _ring_bytes(on_disk)
    return Tiers(device, host, {"state": on_disk}, outcome.sent_activations)


def without_gpu(footprint: Footprint, workload: Workload, config: OffloadConfig) -> Tiers:
    has_disk, gradient_bytes = config.offload_dir is not None, sum(footprint.gradient_sizes)
    spills_gradients = has_disk and config.gradients is True
    share = config.activations if has_disk and config.activations != "auto" else False
    outcome = _replayed(
        footprint, Rules(share_of(share, footprint.blocks), 0, 0, 0 if spills_gradients else math.inf)
    )
    summed = gradient_bytes if workload.accumulation > 1 and not spills_gradients else 0
    in_ram, on_disk = _divide_state(footprint, workload, config, 0, set())
    host = {
        "weights": footprint.fixed_weight_bytes + sum(footprint.block_weights),
        "gradients": outcome.gradients + summed + _ddp_bucket_bytes(footprint, workload),
        "activations": outcome.activations,
        "working": outcome.working,
        "state": in_ram,
        "buffers": _ring_bytes(on_disk),
    }
    if footprint.passage is None and not spills_gradients:
        host["gradients"] += gradient_bytes
    disk = {
        "state": on_disk,
        "gradients": gradient_bytes * spills_gradients,
        "activations": outcome.sent_activations,
    }
    return Tiers({}, host, disk, outcome.sent_activations)


def own_part(weight: Weight, workload: Workload, config: OffloadConfig) -> Weight:
    """What the first rank updates. No other has more."""
    shards = workload.shards(config)
    return (
        weight
        if shards == 1
        else weight._replace(numel=len(part_of(weight.numel, 0, shards, config.state_dtype)))
    )


def updated_bytes(footprint: Footprint, workload: Workload, config: OffloadConfig) -> int:
    """Of the weights that one rank updates."""
    return sum(own_part(weight, workload, config).nbytes for weight in footprint.weights if weight.trains)


def _own_gradient_bytes(footprint: Footprint, workload: Workload, config: OffloadConfig) -> int:
    """Until a step has been measured, batches that DDP does not reduce are summed on the host, whole."""
    is_summed = workload.shards(config) > 1 and workload.accumulation > 1 and bool(config.gradients)
    return updated_bytes(footprint, workload, config) + is_summed * sum(footprint.gradient_sizes)


def state_bytes(weight: Weight, config: OffloadConfig) -> int:
    """Moments, and a 16-bit weight's master."""
    columns = columns_of(weight.dtype, config.state_dtype).values()
    return sum(column.nbytes(weight.numel) for column in columns) if weight.trains else 0


def _ddp_bucket_bytes(footprint: Footprint, workload: Workload) -> int:
    """Not in a lower bound, since ranks need not use DDP."""
    return (
        sum(footprint.gradient_sizes)
        if workload.ranks * workload.nodes > 1 and footprint.passage is not None
        else 0
    )


def _replayed(footprint: Footprint, rules: Rules) -> Outcome:
    return Outcome(0, 0, 0, 0) if footprint.passage is None else replay(footprint.passage, rules)


def _divide_state(
    footprint: Footprint, workload: Workload, config: OffloadConfig, others: int, mirrored: set[int]
) -> tuple[int, int]:
    """Bytes in RAM and on disk. State gets what `others` leave of ``host_memory``."""
    room = math.inf if config.offload_dir is None else (config.host_memory or 0) - others
    in_ram = on_disk = 0
    for weight in footprint.weights:
        state = state_bytes(part := own_part(weight, workload, config), config)
        need = state + part.nbytes * (id(weight) in mirrored)
        if in_ram + need <= room:
            in_ram += need
        else:
            on_disk += state
    return in_ram, on_disk


def _ring_bytes(on_disk: int) -> int:
    return DiskRing.SLOTS * DiskRing.SLOT_BYTES if on_disk else 0
