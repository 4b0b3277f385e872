"""A bare training loop, stock or offloaded."""

import torch

import ts_integrations as ts
from tests.harness import models
from tests.harness.parity import MasterAdamW

EVERYTHING = {"activations": True, "weights": True}
PLACEMENTS = {
    "default": {},
    "everything": EVERYTHING,
    "blocking": {"gradients": False, "overlap": False},
}


def build(offload, device, dtype=torch.float32, model=None, lr=1e-3, **options):
    """A model and its AdamW. The stock twin of a 16-bit model has master weights."""
    model = (models.net() if model is None else model).to(device, dtype)
    kind = torch.optim.AdamW if offload or dtype == torch.float32 else MasterAdamW
    optimizer = kind(model.parameters(), lr=lr)
    return ts.wrap(model, optimizer, **options) if offload else (model, optimizer)


def backward(model, seed, shape=(4, 8)):
    device = next(model.parameters()).device
    tokens = models.tokens(seed, shape, device=device)
    loss = model(tokens) if isinstance(model, models.Net) else model(input_ids=tokens, labels=tokens).loss
    loss.backward()
    return loss.detach()


def train(model, optimizer, steps=3, *, first=0, accumulate=1, clip=0.5, shape=(4, 8)):
    """Returns each step's gradient norm."""
    norms = []
    for step in range(first, first + steps):
        for micro_batch in range(accumulate):
            backward(model, 100 * step + micro_batch, shape)
        if clip is not None:
            norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), clip))
        optimizer.step()
        optimizer.zero_grad()
    return norms


def moments(optimizer):
    return [
        [optimizer.state[param][key] for key in ("step", "exp_avg", "exp_avg_sq")]
        for group in optimizer.param_groups
        for param in group["params"]
        if optimizer.state.get(param)
    ]


def gradients(model):
    return {name: param.grad.clone() for name, param in model.named_parameters() if param.grad is not None}
