"""One set-up on one random-weight Llama, in a process of its own. The last line printed is JSON."""

import argparse
import json
import time

# Hidden size, intermediate size, layers, heads, key-value heads and vocabulary.
LLAMAS = {
    "tiny": (64, 128, 2, 4, 4, 128),
    "reference": (256, 1024, 16, 4, 4, 1024),
    "0.2B": (1024, 4096, 8, 16, 4, 32000),
    "1B": (2048, 8192, 16, 32, 8, 32000),
    "3B": (3072, 8192, 28, 24, 8, 32000),
    "8B": (4096, 14336, 32, 32, 8, 128256),
}
WARM_UP_STEPS = 2


def llama(name, dtype):
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    keys = (
        "hidden_size",
        "intermediate_size",
        "num_hidden_layers",
        "num_attention_heads",
        "num_key_value_heads",
        "vocab_size",
    )
    with torch.device("meta"):
        model = LlamaForCausalLM(LlamaConfig(**dict(zip(keys, LLAMAS[name], strict=True)), use_cache=False))
    model.to(dtype).to_empty(device="cpu")
    model.model.rotary_emb = type(model.model.rotary_emb)(model.config)
    noise = (0.02 * torch.randn(1_000_003)).to(dtype)  # Drawing billions of numbers would take minutes.
    for param in model.parameters():
        for piece in param.data.view(-1).split(len(noise)):
            piece.copy_(noise[: len(piece)] if param.dim() > 1 else torch.ones(()))
    return model


def measure(arguments):
    import torch

    from benchmarks import setups

    model = llama(arguments.model, getattr(torch, arguments.dtype))
    vocabulary = model.config.vocab_size
    step = (setups.FOR_MEMORY | setups.FOR_SPEED)[arguments.setup](model)
    batches = torch.randint(vocabulary, arguments.shape).cuda()
    for index in range(WARM_UP_STEPS + arguments.steps):
        if index == WARM_UP_STEPS:
            start = settle(model)
        step(batches)
    rate = arguments.steps * batches.numel() / (settle(model) - start)
    return {"tokens_per_second": rate, "peak_bytes": torch.cuda.max_memory_reserved()}


def settle(model):
    """The time, once the last update has reached the weights."""
    import torch

    from ts_integrations.engine import find_engine

    for optimizer in engine.offloaders.optimizers if (engine := find_engine(model)) else ():
        optimizer.synchronize()
    torch.cuda.synchronize()
    return time.perf_counter()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("setup")
    parser.add_argument("model", choices=LLAMAS)
    parser.add_argument("shape", type=int, nargs=3, help="batches in a step, rows and tokens")
    parser.add_argument("--dtype", default="bfloat16")
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--simulate", action="store_true")
    arguments = parser.parse_args()
    if arguments.simulate:  # Before torch is imported.
        from tests import simulator

        simulator.install()
        from tests.harness import emulated_kernels

        emulated_kernels.install()
    print(json.dumps(measure(arguments)))


if __name__ == "__main__":
    main()
