"""Trains one small model twice on this machine's own device: with stock AdamW, and offloaded."""

import copy

import torch
from torch import nn

from ts_integrations.engine import memory_report, wrap
from ts_integrations.errors import TrainStreamError
from ts_integrations.runtime import traffic

_STEPS, _WIDTH, _RATE = 5, 64, 1e-3


def compare_with_stock() -> str:
    """Raises unless the two agree to rounding, and the offloaded one did offload."""
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    torch.manual_seed(0)
    blocks = (nn.Sequential(nn.Linear(_WIDTH, _WIDTH), nn.Tanh()) for _ in range(4))
    stock = nn.Sequential(*blocks).to(device)
    ours, batches = copy.deepcopy(stock), torch.randn(_STEPS, 2, 32, _WIDTH).to(device)
    _train(stock, _adamw(stock), batches)
    before = traffic.totals()["download_bytes"]
    ours, optimizer = wrap(ours, _adamw(ours), gradients=True, activations=True, weights=True)
    _train(ours, optimizer, batches)

    pairs = zip(stock.parameters(), ours.parameters(), strict=True)
    difference = torch.stack([(a - b).abs().max() for a, b in pairs]).max().item()
    if not difference <= _RATE / 100:  # A step that went wrong moves a weight by about the learning rate.
        raise TrainStreamError(
            f"weights differ from stock's by {difference:.1e}. Do not train with this install."
        )
    has_left = traffic.totals()["download_bytes"] > before or device.type == "cpu"
    if not (has_left and memory_report(ours)["host_bytes"]["state"]):
        raise TrainStreamError("nothing was offloaded.")
    return f"passed: after {_STEPS} steps on {device.type}, weights are within {difference:.1e} of stock's"


def _adamw(model: nn.Module) -> torch.optim.AdamW:
    return torch.optim.AdamW(model.parameters(), lr=_RATE, eps=1e-5)  # A smaller eps magnifies rounding.


def _train(model: nn.Module, optimizer: torch.optim.Optimizer, steps: torch.Tensor) -> None:
    for batches in steps:
        for batch in batches:
            (model(batch) - batch).square().mean().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        optimizer.zero_grad()
