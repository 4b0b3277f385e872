"""The cost of telemetry: steps with it and without, in turn, with the figures read after every step."""

import argparse
import random
import statistics
import time

import torch
from torch.utils.data import DataLoader
from transformers import LlamaConfig, LlamaForCausalLM

import ts_integrations as ts


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=80)
    args = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    sizes = {"hidden_size": 512, "intermediate_size": 2048, "num_attention_heads": 8, "vocab_size": 4096}
    model = LlamaForCausalLM(LlamaConfig(num_hidden_layers=8, use_cache=False, **sizes))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
    ts.wrap(model, optimizer, device=device)
    engine = ts.engine.find_engine(model)
    loader = iter(DataLoader(torch.randint(4096, (6 * args.rounds + 6, 64))))

    def step():
        tokens = next(loader).to(device)
        model(tokens, labels=tokens).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        ts.step_metrics(model)

    # One model serves both sides, since two would differ by more than this in where their memory lies.
    def timed(telemetry):
        if engine.monitor is not None:
            engine.monitor.close()
            engine.monitor = None
        if telemetry:
            engine.start_monitor()
        step()
        step()  # The monitor leaves out the first.
        start = time.perf_counter()
        step()
        return time.perf_counter() - start

    timed(True), timed(False)
    rounds = [{side: timed(side) for side in random.sample([True, False], 2)} for _ in range(args.rounds)]
    low, cost, high = statistics.quantiles([each[True] / each[False] - 1 for each in rounds], n=4)
    print(f"A step on {device} takes {1e3 * statistics.median(each[False] for each in rounds):.0f} ms.")
    print(f"Telemetry adds {cost:+.2%} (quartiles {low:+.1%} to {high:+.1%}).")


if __name__ == "__main__":
    main()
