"""A user's script, for the launcher to start. It does not import the package, and records what happened."""

import sys
from pathlib import Path

import torch
from accelerate import Accelerator
from torch.utils.data import DataLoader

from tests.harness.models import net, tokens

BATCHES, ROWS = 3, 4


def rows():
    return tokens(0, (BATCHES * ROWS, 8))


def run(accelerator, save_to=None, load_from=None):
    """Two epochs, or the second alone after a resume. Each rank takes its share of every batch."""
    model = net(seed=accelerator.process_index)  # DDP has to replace the other ranks' weights.
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, eps=1e-6)
    batches = DataLoader(rows(), batch_size=ROWS // accelerator.num_processes)
    model, optimizer, batches = accelerator.prepare(model, optimizer, batches)
    if load_from:
        accelerator.load_state(load_from)
    for epoch in range(bool(load_from), 2):
        norms = []
        for batch in batches:
            with accelerator.accumulate(model):
                accelerator.backward(model(batch))
                if accelerator.sync_gradients:
                    norms.append(accelerator.clip_grad_norm_(model.parameters(), 0.1).item())
                optimizer.step()
                optimizer.zero_grad()
        if save_to and epoch == 0:
            accelerator.save_state(save_to)
            accelerator.wait_for_everyone()
    weights = {name: value.cpu() for name, value in accelerator.get_state_dict(model).items()}
    accelerator.free_memory()
    return {"weights": weights, "norms": norms}, type(optimizer.optimizer).__name__


def main(folder):
    accelerator = Accelerator(gradient_accumulation_steps=2)
    unbroken, optimizer = run(accelerator, save_to=folder / "state")
    resumed, _ = run(accelerator, load_from=folder / "state")
    uploaded = sys.modules["ts_integrations"].transfer_stats()["upload_bytes"]
    record = {"unbroken": unbroken, "resumed": resumed, "optimizer": optimizer, "uploaded": dict(uploaded)}
    torch.save(record, folder / f"rank{accelerator.process_index}.pt")
    accelerator.end_training()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
