"""The planner: a pure function of a model's footprint, the workload, the hardware and the options."""

import dataclasses
import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from ts_integrations.config import OffloadConfig, format_bytes
from ts_integrations.planning import memory
from ts_integrations.planning.footprint import Footprint, Workload
from ts_integrations.planning.hardware import Hardware
from ts_integrations.planning.memory import Bytes, Tiers
from ts_integrations.planning.placement import USABLE, Demand, Placement, place, safe_placement
from ts_integrations.planning.replay import largest_block
from ts_integrations.planning.timing import Estimate, estimate
from ts_integrations.planning.traffic import Traffic, step_traffic
from ts_integrations.runtime.host_memory import round_up

_MiB = 1 << 20
_PLACES = {"device": "device memory", "host": "host RAM", "disk": "disk space"}
ANY_FOLDER = "FOLDER"


class Shortfall(NamedTuple):
    tier: str
    needed: int
    available: int
    budget: str | None
    """The option that sets `available`, unless that is all there is."""

    def __str__(self) -> str:
        mebibytes = math.ceil(self.needed / _MiB)
        needed = f"{mebibytes} MiB" if mebibytes < 1024 else format_bytes(self.needed)
        available = format_bytes(self.available)
        limit = f"{self.budget} is {available}" if self.budget else f"{available} is available"
        return f"needs at least {needed} of {_PLACES[self.tier]}, and {limit}"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Plan:
    """Peaks over the whole run: of one GPU, and of all this host's ranks in RAM and on disk."""

    device: Bytes
    host: Bytes
    disk: Bytes
    placement: Placement
    shortfalls: list[Shortfall]
    remedies: list[dict[str, Any]]
    """Each is a change of options with which the run fits."""
    estimate: Estimate | None
    traffic: Traffic
    """Of one rank, in each step after the first."""

    @property
    def fits(self) -> bool:
        return not self.shortfalls


def plan(footprint: Footprint, workload: Workload, hardware: Hardware, config: OffloadConfig) -> Plan:
    result = _plan(footprint, workload, hardware, config)
    if result.fits:
        return result
    return dataclasses.replace(
        result, remedies=list(_remedies(footprint, workload, hardware, config, result))
    )


def spell(options: dict[str, Any]) -> str:
    """As ``--optim_args`` takes them."""
    return ",".join(f"{name}={spell_value(name, value)}" for name, value in options.items())


def spell_value(name: str, value: Any) -> str:
    if name.endswith("_memory") and value % _MiB == 0:
        return f"{value >> 30}GiB" if value % (1 << 30) == 0 else f"{value >> 20}MiB"
    if isinstance(value, list):
        return "+".join(value)
    return str(value).lower() if isinstance(value, bool) else str(value)


def _plan(footprint: Footprint, workload: Workload, hardware: Hardware, config: OffloadConfig) -> Plan:
    shortfalls: list[Shortfall] = []

    def check(tier: str, needed: int, available: int | None, budget: str | None = None) -> None:
        if available is not None and needed > available and tier not in [s.tier for s in shortfalls]:
            shortfalls.append(Shortfall(tier, needed, available, budget))

    if hardware.has_gpu:
        budget = min(hardware.device_memory or 2**63, config.device_memory or 2**63)
        first, placement, later = _steps_on_gpu(footprint, workload, config, budget)
        least = _with_headroom(first.device, footprint, math.inf)
        check(
            "device", sum(least.values()), budget, "device_memory" if budget == config.device_memory else None
        )
        highest = max(first.device, later.device, key=lambda kinds: sum(kinds.values()))
        device = least if shortfalls else _with_headroom(highest, footprint, budget)
    else:
        first = later = memory.without_gpu(footprint, workload, config)
        device, placement = {}, Placement(resident_blocks=footprint.blocks)

    # The first step offloads the most, and that is when the host and the disk are fullest.
    host, disk = ({kind: n * workload.ranks for kind, n in tier.items()} for tier in (first.host, first.disk))
    check("host", sum(host.values()), hardware.host_memory)
    if config.offload_dir is None:
        offloaded = (
            sum(first.host.values()) - first.host["buffers"] if hardware.has_gpu else first.host["state"]
        )
        check("host", offloaded, config.host_memory, "host_memory")
    check("disk", sum(disk.values()), hardware.disk_space)
    offloaded_part = (
        memory.split_state(footprint, workload, config, placement)[1] if hardware.has_gpu else footprint
    )
    traffic = step_traffic(footprint, offloaded_part, workload, config, placement, later)
    timing = None if shortfalls else estimate(offloaded_part, workload, hardware, config, traffic, later)
    return Plan(
        device=device,
        host=host,
        disk=disk,
        placement=placement,
        shortfalls=shortfalls,
        remedies=[],
        estimate=timing,
        traffic=traffic,
    )


def _steps_on_gpu(
    footprint: Footprint, workload: Workload, config: OffloadConfig, budget: int
) -> tuple[Tiers, Placement, Tiers]:
    """As the governor goes about it: a first step from the safe side, and then as little as fits."""
    safe = safe_placement(config, footprint.block_weights, budget)
    first = memory.with_gpu(footprint, workload, config, safe)
    if footprint.passage is None:
        if config.state == "auto":  # At best, it fills the device.
            roomy = dataclasses.replace(safe, resident_state=max(budget - sum(first.device.values()), 0))
            first = memory.with_gpu(footprint, workload, config, roomy)._replace(device=first.device)
        return first, safe, first
    demand = Demand(
        fixed=sum(first.device.values()) - first.device["weights"] + footprint.fixed_weight_bytes,
        block_weights=footprint.block_weights,
        block_activations=largest_block(footprint.passage),
        accumulated_gradients=sum(footprint.gradient_sizes) * (workload.accumulation > 1),
        largest_gradient=max(footprint.gradient_sizes, default=0),
        state=sum(memory.state_costs(footprint, workload, config)),
    )
    placement = place(demand, config, int(USABLE * budget), safe.resident_blocks, may_grow=True)
    later = memory.with_gpu(footprint, workload, config, placement)
    if config.state == "auto":  # The first step's gradients leave, and its state is made where it will stay.
        first = first._replace(host={**first.host, "state": later.host["state"]}, disk=later.disk)
    return first, placement, later


def _with_headroom(device: Bytes, footprint: Footprint, budget: float) -> Bytes:
    """A plan without a batch gets none: it refuses only what is certain to fail."""
    used = sum(device.values())
    wanted = used if footprint.passage is None else math.ceil(used / USABLE)
    return {**device, "headroom": max(int(min(wanted, budget)) - used, 0)}


def _remedies(
    footprint: Footprint, workload: Workload, hardware: Hardware, config: OffloadConfig, refused: Plan
) -> Iterator[dict[str, Any]]:
    """The smallest changes that fit, the lossless ones first."""
    budgets = {s.budget: round_up(s.needed, _MiB) for s in refused.shortfalls if s.budget}
    changes: list[dict[str, Any]] = [{name: size} for name, size in budgets.items()]
    if hardware.has_gpu:
        changes += [{name: "auto"} for name in ("gradients", "activations", "weights")]
        changes += [{"state": True}]
        changes += [{"weights": True}, {"weights": False}]
        if footprint.passage is not None:
            changes.append({"activations": False})
    else:
        changes += [{"gradients": True}, {"activations": True}]
    changes += [{"offload_dir": config.offload_dir or ANY_FOLDER}]
    if config.state is True and config.update == "cpu":
        changes += [{"state_dtype": "bfloat16"}, {"state_dtype": "int8"}]
    changes = [change for change in changes if config.replace(**change) != config]

    found: list[dict[str, Any]] = []
    for count in (1, 2, 3):
        for chosen in itertools.combinations(changes, count):
            options = {name: value for change in chosen for name, value in change.items()}
            is_new = len(options) == count and not any(known.keys() <= options.keys() for known in found)
            if is_new and _plan(footprint, workload, hardware, config.replace(**options)).fits:
                found.append(options)
                yield options
        if found:
            return
