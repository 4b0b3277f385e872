"""A user's script that names the strategy in every namespace, and never imports the package."""

import importlib
import sys

import torch


def fit(pl):
    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(4, 1)

        def training_step(self, batch):
            return self.layer(batch).square().mean()

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), lr=0.1)

    def weights(strategy):
        torch.manual_seed(0)
        module = Module()
        quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        trainer = pl.Trainer(strategy=strategy, max_epochs=1, gradient_clip_val=0.1, **quiet)
        trainer.fit(module, torch.utils.data.DataLoader(torch.randn(6, 4), batch_size=2))
        return module.layer.weight, trainer.optimizers[0]

    return weights


def loop(namespace):
    def weights(strategy):
        torch.manual_seed(0)
        fabric, layer = namespace.Fabric(strategy=strategy), torch.nn.Linear(4, 1)
        model, optimizer = fabric.setup(layer, torch.optim.AdamW(layer.parameters(), lr=0.1))
        fabric.backward(model(torch.randn(2, 4)).square().mean())
        optimizer.step()
        return layer.weight, optimizer.optimizer

    return weights


if __name__ == "__main__":
    for name in sys.argv[1:]:
        weights = (loop if "fabric" in name else fit)(importlib.import_module(name))
        (stock, _), (ours, optimizer) = weights("auto"), weights("trainstream")
        torch.testing.assert_close(ours, stock)
        print(name, type(optimizer).__name__)
