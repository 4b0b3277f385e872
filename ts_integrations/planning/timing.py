"""A model of a step's time: bytes and operations over rates. It has not been compared with a GPU."""

from typing import NamedTuple

from ts_integrations.config import OffloadConfig
from ts_integrations.planning.footprint import Footprint, Workload
from ts_integrations.planning.hardware import Hardware
from ts_integrations.planning.memory import Tiers, state_bytes
from ts_integrations.planning.traffic import Traffic

MATMUL_SHARE = 0.6
"""Of the rate of a large matrix product, which a whole model is taken to reach."""
_FLOAT32_UPDATE_BYTES = 28  # The weight and both moments are read and written, and the gradient is read.
_FLOAT32_MAPPED_BYTES = 12  # Both moments and the gradient come over the link.


class Estimate(NamedTuple):
    """Seconds for one step."""

    seconds: float
    parts: dict[str, float]
    """What each resource would take alone. They overlap."""

    @property
    def bottleneck(self) -> str:
        return max(self.parts, key=self.parts.__getitem__)


def estimate(
    footprint: Footprint,
    workload: Workload,
    hardware: Hardware,
    config: OffloadConfig,
    traffic: Traffic,
    tiers: Tiers,
) -> Estimate | None:
    """None without a passage, or without a rate that the run depends on."""
    passage, rates, (batches, ranks, _) = footprint.passage, hardware.rates, workload
    if passage is None:
        return None
    matmul = rates.matmul(passage.computes_in_16_bits)
    matmul *= MATMUL_SHARE / (1 if hardware.has_gpu else ranks)
    forward = passage.forward_operations / matmul
    parts = {"compute": batches * (forward + passage.backward_operations / matmul)}

    gradients = sum(footprint.gradient_sizes)
    touched = sum(2 * state_bytes(weight, config) for weight in footprint.weights) + 3 * gradients
    parts["update"] = ranks * touched / workload.shards(config) / (_FLOAT32_UPDATE_BYTES * rates.update)
    if config.update == "gpu" and hardware.has_gpu and rates.upload:
        link_rate = rates.update_on_gpu * _FLOAT32_MAPPED_BYTES if rates.update_on_gpu else rates.upload
        parts["update"] = (tiers.host["state"] + gradients / workload.shards(config)) / link_rate
    beside_compute, after_compute = parts["compute"], parts["update"]
    if hardware.has_gpu:
        if rates.upload is None or rates.download is None:
            return None
        # Activations go down in forward and come up in backward, so the two do not hide each other.
        both = batches * tiers.sent_activations * (1 / rates.upload + 1 / rates.download)
        parts["copies"] = max(traffic.download / rates.download, traffic.upload / rates.upload, both)
        beside_compute = max(beside_compute, parts["copies"])
    if any(tiers.disk.values()):
        if rates.disk_read is None or rates.disk_write is None:
            return None
        round_trip = ranks * (1 / rates.disk_read + 1 / rates.disk_write)
        spilled = batches * (sum(tiers.disk.values()) - tiers.disk["state"]) * round_trip
        parts["disk"] = tiers.disk["state"] * round_trip + spilled
        beside_compute = max(beside_compute, spilled)
        after_compute = max(after_compute, tiers.disk["state"] * round_trip)
    overlaps = config.overlap and hardware.has_gpu and workload.shards(config) == 1
    hidden = min(forward, after_compute) if overlaps else 0.0
    return Estimate(beside_compute + after_compute - hidden, parts)
