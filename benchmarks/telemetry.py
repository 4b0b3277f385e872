"""The cost of telemetry, with every wait timed and the figures read after every step.

A real step varies by far more than that cost. The cost depends on the number of tensors and not on their
size, so it is measured on a narrow model, and compared with the step of a wide one with the same layers.
"""

import argparse
import random
import statistics
import time

import torch
from torch.utils.data import DataLoader
from transformers import LlamaConfig, LlamaForCausalLM

import ts_integrations as ts

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def timer(width):
    """A function that gives the seconds of a step with or without telemetry."""
    sizes = {"hidden_size": width, "intermediate_size": 4 * width, "vocab_size": 8 * width}
    model = LlamaForCausalLM(
        LlamaConfig(num_hidden_layers=8, num_attention_heads=4, use_cache=False, **sizes)
    )
    model, optimizer = ts.wrap(model, torch.optim.AdamW(model.parameters(), lr=1e-5), device=DEVICE)
    engine, loader = ts.engine.find_engine(model), DataLoader(torch.randint(64, (3, width // 4)))

    def timed(telemetry):
        if engine.monitor is not None:
            engine.monitor.close()
            engine.monitor = None
        if telemetry:
            engine.start_monitor()  # A new one times the waits of its third step, however short that is.
        ends = []
        for tokens in loader:
            model(tokens.to(DEVICE), labels=tokens.to(DEVICE)).loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            ts.step_metrics(model)
            ends.append(time.perf_counter())
        return ends[-1] - ends[-2]

    return timed


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=300)
    args = parser.parse_args()
    narrow, wide = timer(16), timer(512)
    rounds = [{side: narrow(side) for side in random.sample([True, False], 2)} for _ in range(args.rounds)]
    low, cost, high = statistics.quantiles([1e3 * (each[True] - each[False]) for each in rounds], n=4)
    step = 1e3 * statistics.median(wide(False) for _ in range(7))
    print(f"Telemetry adds {cost:.2f} ms a step on {DEVICE} (quartiles {low:.2f} to {high:.2f}).")
    print(f"That is {cost / step:.2%} of a {step:.0f} ms step of 128 tokens through 38M parameters.")


if __name__ == "__main__":
    main()
