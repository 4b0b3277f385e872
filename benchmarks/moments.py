"""Fine-tune a pretrained model with each state_dtype, on the same batches, and compare the losses."""

import argparse
import statistics
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import ts_integrations as ts

LENGTH = 64
HELD_OUT_ROWS = 64


@torch.no_grad()
def evaluate(model, rows):
    model.eval()
    return statistics.mean(model(batch, labels=batch).loss.item() for batch in rows.split(8))


def fine_tune(args, state_dtype, training, held_out):
    """Held-out loss before and after, and the mean training loss of the last 20 steps."""
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    optimizer = torch.optim.AdamW(model.parameters(), lr=args.lr)
    ts.wrap(model, optimizer, state_dtype=state_dtype, device=training.device)
    before, losses = evaluate(model, held_out), []
    model.train()
    torch.manual_seed(0)
    batches = training.split(args.batch_size)
    for step in range(args.steps):
        batch = batches[step % len(batches)]
        loss = model(batch, labels=batch).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return before, evaluate(model, held_out), statistics.mean(losses[-20:])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--batch-size", type=int, default=2)
    parser.add_argument("--lr", type=float, default=1e-4)
    args = parser.parse_args()
    tokens = AutoTokenizer.from_pretrained(args.model)("\n".join(topics.values()), verbose=False).input_ids
    rows = torch.tensor(tokens[: len(tokens) // LENGTH * LENGTH]).view(-1, LENGTH)
    rows = rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))]
    rows = rows.to("cuda" if torch.cuda.is_available() else "cpu")

    print(f"{args.model}, {args.steps} steps of {args.batch_size} x {LENGTH} tokens")
    print(f"{'state_dtype':12}{'before':>8}{'held out':>20}{'last 20 steps':>20}")
    exact = None
    for state_dtype in ("float32", "bfloat16", "int8"):
        before, *after = fine_tune(args, state_dtype, rows[HELD_OUT_ROWS:], rows[:HELD_OUT_ROWS])
        exact = exact or after
        cells = [f"{loss:.4f} ({loss / base - 1:+.3%})" for loss, base in zip(after, exact, strict=True)]
        print(f"{state_dtype:12}{before:8.4f}{cells[0]:>20}{cells[1]:>20}", flush=True)


if __name__ == "__main__":
    main()
