"""An ordinary Accelerate loop, for the tests to vary."""

import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState, GradientState
from torch.utils.data import DataLoader

from tests.harness.models import tokens
from ts_integrations.accelerate import TrainStreamPlugin

EVERYTHING = {"weights": True, "activations": True}


def forget_state():
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()


def accelerator_for(offload, options=None, **settings):
    forget_state()
    plugin = TrainStreamPlugin(**options or {}) if offload else None
    return Accelerator(trainstream_plugin=plugin, **settings)


def loader(batches=5, shape=(4, 8), vocabulary=64):
    rows = torch.cat([tokens(seed, shape, vocabulary) for seed in range(batches)])
    return DataLoader(rows, batch_size=shape[0])


def adamw(model, kind=torch.optim.AdamW, **settings):
    return kind(model.parameters(), **{"lr": 1e-3, "eps": 1e-6, **settings})


def decay(optimizer):
    return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.8**step)


def causal_loss(model, batch):
    return model(input_ids=batch, labels=batch).loss


def train(accelerator, model, optimizer, batches, scheduler=None, *, loss_of=None, clip=0.1):
    """One epoch. Returns the gradient norm of each step."""
    norms = []
    for batch in batches:
        with accelerator.accumulate(model):
            accelerator.backward(model(batch) if loss_of is None else loss_of(model, batch))
            if accelerator.sync_gradients:
                norms.append(accelerator.clip_grad_norm_(model.parameters(), clip).item())
            optimizer.step()
            if scheduler is not None:
                scheduler.step()
            optimizer.zero_grad()
    return norms
