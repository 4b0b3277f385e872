"""Streams gradients to the host during backward, and leaves stand-ins in ``.grad``."""

from ts_integrations.offload.gradients.host import Delivery
from ts_integrations.offload.gradients.offloader import GradientOffloader
from ts_integrations.offload.gradients.spilled import spilled_gradient

__all__ = ["Delivery", "GradientOffloader", "spilled_gradient"]
