"""Peak RAM of training a 150M-parameter Llama on the CPU: stock, and with state and gradients on disk."""

import argparse
import multiprocessing
import resource
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch

import ts_integrations as ts

VOCABULARY = 8192


def train(layers, options):
    """Parameters, peak resident bytes, seconds a step, and the last loss."""
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"hidden_size": 1024, "intermediate_size": 4096, "num_attention_heads": 16}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=VOCABULARY, num_hidden_layers=layers, **sizes))
    # torch's other implementations of AdamW take more memory.
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
    if options is not None:
        ts.wrap(model, optimizer, **options)
    seconds = []
    for _ in range(8):
        tokens, start = torch.randint(VOCABULARY, (1, 16)), time.perf_counter()
        loss = model(tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        seconds.append(time.perf_counter() - start)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10
    return model.num_parameters(), peak, statistics.median(seconds), loss.item()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--layers", type=int, default=8)
    args = parser.parse_args()
    setups = {
        "Stock fused AdamW": None,
        "offload_dir": {"offload_dir": args.folder},
        "offload_dir, gradients=True": {"offload_dir": args.folder, "gradients": True},
    }
    runs = {}
    for name, options in setups.items():
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            runs[name] = process.submit(train, args.layers, options).result()

    count, stock_peak, stock_seconds, _ = runs["Stock fused AdamW"]
    print(f"{count / 1e6:.0f}M float32 parameters, 16 tokens a batch")
    print(f"{'':30}{'peak MiB':>10}{'of stock':>10}{'step time':>11}{'last loss':>11}")
    for name, (_, peak, seconds, loss) in runs.items():
        print(
            f"{name:30}{peak >> 20:10}{peak / stock_peak:10.0%}{seconds / stock_seconds:10.1f}x{loss:11.5f}"
        )


if __name__ == "__main__":
    main()
