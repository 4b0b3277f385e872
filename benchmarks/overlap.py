"""Shows that the update runs beside the next forward pass: one compute thread, one update thread, no GPU.

The batch is sized so that forward and the update take similar times. With overlap, a step should cost
backward + max(forward, update), where without it costs their sum.
"""

import argparse
import statistics
import time

import torch
from torch import nn

import ts_integrations as ts


def build(width, layers, overlap):
    torch.manual_seed(0)
    model = nn.Sequential(*(part for _ in range(layers) for part in (nn.Linear(width, width), nn.Tanh())))
    return model, ts.OffloadAdamW(model.parameters(), lr=1e-5, threads=1, overlap=overlap)


def step(model, optimizer, batch):
    """Seconds in forward, backward and the update, which includes freeing the gradients."""
    start = time.perf_counter()
    loss = model(batch).square().mean()
    forward = time.perf_counter()
    loss.backward()
    backward = time.perf_counter()
    optimizer.step()
    optimizer.zero_grad()
    update = time.perf_counter()
    return forward - start, backward - forward, update - backward


def medians(rows):
    return [statistics.median(column) for column in zip(*rows, strict=True)]


def balanced_batch(model, optimizer, width):
    rows = 64
    for _ in range(8):
        forward, _, update = medians([step(model, optimizer, torch.randn(rows, width)) for _ in range(3)])
        rows = max(8, round(rows * update / forward / 4) * 4)
    return torch.randn(rows, width)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--width", type=int, default=1024)
    parser.add_argument("--layers", type=int, default=48)
    parser.add_argument("--rounds", type=int, default=20)
    args = parser.parse_args()
    torch.set_num_threads(1)
    blocking, overlapped = (build(args.width, args.layers, overlap) for overlap in (False, True))
    batch = balanced_batch(*blocking, args.width)

    rounds = []
    for _ in range(args.rounds):
        phases = medians([step(*blocking, batch) for _ in range(3)])
        # The first step of a round finds no update under way, so it does not count.
        steps = [sum(step(*overlapped, batch)) for _ in range(4)][1:]
        overlapped[1].synchronize()
        rounds.append((*phases, statistics.median(steps)))

    # A shared machine's speed drifts, so each round is compared with itself.
    ratios = [whole / (backward + max(forward, update)) for forward, backward, update, whole in rounds]
    low, ratio, high = statistics.quantiles(ratios, n=4)
    forward, backward, update, whole = (1e3 * seconds for seconds in medians(rounds))
    count = sum(param.numel() for param in blocking[0].parameters())
    print(f"{count / 1e6:.0f}M parameters, {len(batch)} rows a batch, medians of {args.rounds} rounds")
    print(f"overlap=False: forward {forward:.0f} ms, backward {backward:.0f} ms, update {update:.0f} ms")
    print(f"overlap=True:  {whole:.0f} ms in all")
    print(f"That is {ratio:.2f} ({low:.2f} to {high:.2f}) times backward + max(forward, update).")


if __name__ == "__main__":
    main()
