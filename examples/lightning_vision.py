"""Fine-tune a pretrained ResNet-50 with Lightning. The one change from stock is strategy="trainstream".

    python examples/lightning_vision.py

It learns the direction of stripes in noisy synthetic images, so there is no data set to download.
"""

import argparse
import math

import lightning as L
import torch
from torch.utils.data import DataLoader, TensorDataset
from transformers import AutoModelForImageClassification

DIRECTIONS = 4


class Classifier(L.LightningModule):
    def __init__(self, name):
        super().__init__()
        self.model = AutoModelForImageClassification.from_pretrained(
            name, num_labels=DIRECTIONS, ignore_mismatched_sizes=True
        ).train()
        for module in self.model.modules():
            if isinstance(module, torch.nn.BatchNorm2d):
                module.eval()  # The pretrained statistics are better than those of a few small batches.

    def training_step(self, batch):
        images, labels = batch
        loss = self.model(images, labels=labels).loss
        self.log("loss", loss, prog_bar=True)
        return loss

    def test_step(self, batch):
        images, labels = batch
        self.log("accuracy", (self.model(images).logits.argmax(-1) == labels).float().mean())

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=2e-4)


def stripes(batches, batch_size, size):
    labels = torch.randint(DIRECTIONS, (batches * batch_size,))
    angle = (labels * math.pi / DIRECTIONS).view(-1, 1, 1, 1)
    x = torch.arange(size)
    waves = torch.sin(x * angle.cos() + x[:, None] * angle.sin() + 2 * math.pi * torch.rand_like(angle))
    images = waves + 0.5 * torch.randn(len(labels), 3, size, size)
    return DataLoader(TensorDataset(images, labels), batch_size=batch_size)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="microsoft/resnet-50")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--image-size", type=int, default=64)
    args = parser.parse_args()

    L.seed_everything(0)
    model = Classifier(args.model)
    trainer = L.Trainer(
        strategy="trainstream",
        devices=1,
        max_epochs=1,
        gradient_clip_val=1.0,
        logger=False,
        enable_checkpointing=False,
    )
    trainer.fit(model, stripes(args.steps, args.batch_size, args.image_size))
    (result,) = trainer.test(model, stripes(4, args.batch_size, args.image_size), verbose=False)
    print(f"Held-out accuracy: {result['accuracy']:.2f} (chance is {1 / DIRECTIONS:.2f})")


if __name__ == "__main__":
    main()
