"""Fine-tune a language model in a plain Accelerate loop. Only the launcher's file mentions trainstream.

accelerate launch --config_file examples/accelerate_loop.yaml examples/accelerate_loop.py
"""

import argparse
from pydoc_data.topics import topics

import torch
from accelerate import Accelerator
from accelerate.utils import set_seed
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer, get_linear_schedule_with_warmup

ACCUMULATION = 2


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a causal LM: Hub name or folder")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--length", type=int, default=64, help="tokens in a sequence")
    return parser.parse_args()


def sequences(tokenizer, length):
    """Python's language reference, which comes with Python, in shuffled rows."""
    tokens = torch.tensor(tokenizer("\n".join(topics.values()), verbose=False).input_ids)
    rows = tokens.unfold(0, length, length)
    return rows[torch.randperm(len(rows))]


@torch.no_grad()
def evaluate(model, rows):
    model.eval()
    loss = model(input_ids=rows, labels=rows).loss.item()
    model.train()
    return loss


def main():
    arguments = parse_arguments()
    set_seed(0)
    accelerator = Accelerator(gradient_accumulation_steps=ACCUMULATION)
    model = AutoModelForCausalLM.from_pretrained(arguments.model)  # On the CPU: prepare() places it.
    rows = sequences(AutoTokenizer.from_pretrained(arguments.model), arguments.length)
    updates = arguments.steps * accelerator.num_processes
    held_out, batches = rows[:8].to(accelerator.device), DataLoader(rows[8:][: updates * ACCUMULATION])

    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    scheduler = get_linear_schedule_with_warmup(optimizer, 0, updates)
    model, optimizer, batches, scheduler = accelerator.prepare(model, optimizer, batches, scheduler)

    before = evaluate(model, held_out)
    for batch in batches:
        with accelerator.accumulate(model):
            loss = model(input_ids=batch, labels=batch).loss
            accelerator.backward(loss)
            if accelerator.sync_gradients:
                norm = accelerator.clip_grad_norm_(model.parameters(), 1.0)
                accelerator.print(f"loss {loss.item():.3f}, gradient norm {norm.item():.2f}")
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
    accelerator.print(f"held-out loss: {before:.3f} before, {evaluate(model, held_out):.3f} after")
    accelerator.end_training()


if __name__ == "__main__":
    main()
