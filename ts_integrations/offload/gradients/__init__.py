"""Streams gradients to the host during backward, and leaves stand-ins in ``.grad``."""

from ts_integrations.offload.gradients.host import Delivery, HostGradient
from ts_integrations.offload.gradients.mapped import MappedGradient, Products
from ts_integrations.offload.gradients.offloader import GradientOffloader
from ts_integrations.offload.gradients.spilled import spilled_gradient
from ts_integrations.offload.gradients.standin import whole_gradient

__all__ = [
    "Delivery",
    "GradientOffloader",
    "HostGradient",
    "MappedGradient",
    "Products",
    "spilled_gradient",
    "whole_gradient",
]
