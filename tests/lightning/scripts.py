"""The scripts that the tests vary: modules, their data, a quiet Trainer and a Fabric loop."""

import lightning.pytorch as pl
import torch
from torch.utils.data import DataLoader

from tests.harness import models
from ts_integrations.lightning import TrainStreamStrategy

QUIET = {
    "logger": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
}
STREAMED = {"weights": True, "activations": True, "gradients": True}


class Steps:
    """A LightningModule's methods, apart from any namespace."""

    def __init__(self, net=None, optimizer=torch.optim.AdamW, lr=1e-2):
        super().__init__()
        self.net = models.net() if net is None else net
        self.make_optimizer, self.lr = optimizer, lr
        self.norms = []

    def forward(self, batch):
        return self.net(batch) if isinstance(self.net, models.Net) else self.net(batch, labels=batch).loss

    def training_step(self, batch):
        return self(batch)

    def validation_step(self, batch):
        self.log("loss", self(batch))

    test_step = validation_step

    def on_before_optimizer_step(self, optimizer):
        grads = [param.grad for param in self.parameters() if param.grad is not None]
        self.norms.append(float(torch.nn.utils.get_total_norm(grads)))

    def configure_optimizers(self):
        optimizer = self.make_optimizer(self.parameters(), lr=self.lr)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


class Module(Steps, pl.LightningModule):
    pass


class Adversarial(Module):
    """Two optimizers, toggled, stepped by hand, with accumulation in one of them."""

    def __init__(self):
        super().__init__()
        self.critic = models.net(seed=1)
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        first, second = self.optimizers()
        with self.toggled_optimizer(first):
            first.zero_grad()
            self.manual_backward(self.net(batch) * self.critic(batch))
            self.clip_gradients(first, 0.5, "norm")
            first.step()
        with self.toggled_optimizer(second):
            self.manual_backward(self.critic(batch) * self.net(batch))
            if batch_idx % 2:
                second.step()
                second.zero_grad()
        self.lr_schedulers().step()

    def configure_optimizers(self):
        first = torch.optim.AdamW(self.net.parameters(), lr=1e-2)
        second = torch.optim.Adam(self.critic.parameters(), lr=1e-3, weight_decay=0.1)
        return [first, second], [torch.optim.lr_scheduler.StepLR(first, 2)]


def loader(batches=5, shape=(4, 8), vocabulary=64):
    return DataLoader(models.tokens(1, (batches * shape[0], shape[1]), vocabulary), batch_size=shape[0])


def strategy(offload, options=None):
    if not offload:
        return "auto"
    return TrainStreamStrategy(**options) if options else "trainstream"


def trainer(offload, options=None, *, namespace=pl, **flags):
    defaults = {**QUIET, "accelerator": "cuda", "devices": 1, "max_epochs": 1, "num_sanity_val_steps": 0}
    return namespace.Trainer(strategy=strategy(offload, options), **{**defaults, **flags})


def moments(optimizer):
    state = optimizer.state_dict()["state"]
    return {index: [entry["exp_avg"], entry["exp_avg_sq"]] for index, entry in state.items()}


def fabric_loop(fabric, model, optimizer, batches=range(5), scheduler=None):
    """Windows of two batches. Returns the gradient norms."""
    norms = []
    for index in batches:
        is_last = index % 2 == 1 or index == batches[-1]
        with fabric.no_backward_sync(model, enabled=not is_last):
            fabric.backward(model(models.tokens(index, device=fabric.device)))
        if is_last:
            norms.append(fabric.clip_gradients(model, optimizer, max_norm=0.5))
            optimizer.step()
            optimizer.zero_grad()
            if scheduler is not None:
                scheduler.step()
    return norms


def adamw(*modules):
    return torch.optim.AdamW([param for module in modules for param in module.parameters()], lr=1e-2)
