"""Sends the tensors that forward saves to the host or to disk, and brings them back ahead of backward."""

from ts_integrations.offload.activations.depots import DiskDepot, HostDepot
from ts_integrations.offload.activations.offloader import ActivationOffloader
from ts_integrations.offload.activations.tape import Tape

__all__ = ["ActivationOffloader", "DiskDepot", "HostDepot", "Tape"]
