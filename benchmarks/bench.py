"""`make bench`: measures what this machine can, and writes one table and one chart."""

import argparse
import importlib.metadata
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

from benchmarks import disk, report, setups, update
from benchmarks.report import Row
from ts_integrations.runtime import cuda_kernels
from ts_integrations.runtime.cpus import default_threads
from ts_integrations.runtime.native import choose_instruction_set

ROOT = Path(__file__).parents[1]
PACKAGES = ("ts-integrations", "torch", "transformers", "trl", "torchao", "deepspeed")
PARAMETERS = 64 << 20
BATCH_TOKENS = 2048


def update_rows(rounds):
    torch.set_num_threads(threads := default_threads())
    for dtype in ("float32", "bfloat16"):
        seconds = update.compare(PARAMETERS, 64, getattr(torch, dtype), threads, rounds)
        for name, times in seconds.items():
            ratio = None if name == update.OURS else update.ratio_to_ours(seconds, name)
            yield Row(f"Host update, {dtype}", "ms", name, 1000 * statistics.median(times), ratio)


def disk_rows(folder, rounds):
    result = disk.compare(folder, rounds=rounds)
    plain = result.read / result.read_rate + result.written / result.write_rate
    title = f"Update of state on disk, {'direct' if result.is_direct else 'buffered'} I/O"
    yield Row(title, "ms", update.OURS, 1000 * result.seconds)
    yield Row(
        title,
        "ms",
        "As many bytes in sequence",
        1000 * plain,
        "{1:.2f} ({0:.2f} to {2:.2f})".format(*result.shares),
    )


def train(setup, model, shape, *flags):
    """The figures, or a few words on why there are none."""
    if package := setups.missing_package(setup):
        return f"{package} is not installed"
    command = [sys.executable, "-m", "benchmarks.train", setup, model, *map(str, shape), *flags]
    child = subprocess.run(
        command, cwd=ROOT, capture_output=True, text=True, env=os.environ | {"USE_HUB_KERNELS": "0"}
    )
    if child.returncode == 0:
        return json.loads(next(line for line in reversed(child.stdout.splitlines()) if line.startswith("{")))
    if child.returncode == -9 or "OutOfMemoryError" in child.stderr or "BudgetError" in child.stderr:
        return "out of memory"
    print(child.stderr[-2000:], file=sys.stderr)
    return "failed"


def rows_of(title, unit, results, key, scale=1):
    """With each figure's ratio to the first of ours."""
    figures = {name: each if isinstance(each, str) else each[key] / scale for name, each in results.items()}
    ours = next(figure for name, figure in figures.items() if name.startswith(setups.OURS))
    for name, figure in figures.items():
        is_comparable = figure is not ours and not isinstance(figure, str) and not isinstance(ours, str)
        yield Row(title, unit, name, figure, f"{figure / ours:.2f}" if is_comparable else None)


def memory_rows():
    flags = ("--simulate", "--dtype=float32", "--steps=1")
    results = {name: train(name, "reference", (1, 8, 128), *flags) for name in setups.FOR_MEMORY}
    return rows_of("Peak device memory, simulated", "MiB", results, "peak_bytes", 2**20)


def gpu_rows(models, tokens, names, *flags, batch_tokens=BATCH_TOKENS):
    for model in models:
        for count in tokens:
            shape = (count // batch_tokens, 1, batch_tokens)
            results = {name: train(name, model, shape, *flags) for name in names}
            title = f"Llama {model}, {count:,} tokens a step"
            yield from rows_of(f"{title}: speed", "tokens/s", results, "tokens_per_second")
            yield from rows_of(f"{title}: peak GPU memory", "MiB", results, "peak_bytes", 2**20)


def short_gpu_rows():
    """Sized so that stock fits too. Cards before Ampere only emulate bfloat16."""
    card = torch.cuda.get_device_properties()
    is_large = card.major >= 8 and card.total_memory >= 30 << 30
    names = [setups.STOCK, setups.OURS, *[f"{setups.OURS}, update=gpu"] * cuda_kernels.LIBRARY.exists()]
    flags = "--steps=2", f"--dtype={'bfloat16' if card.major >= 8 else 'float32'}"
    if is_large:
        return gpu_rows(["1B"], [8192], names, *flags)
    return gpu_rows(["0.2B"], [2048], names, *flags, batch_tokens=512)


def describe_machine():
    gpu = torch.cuda.get_device_name() if torch.cuda.is_available() else "no GPU"
    installed = {
        each.name.lower().replace("_", "-"): each.version for each in importlib.metadata.distributions()
    }
    versions = ", ".join(f"{name} {installed[name]}" for name in PACKAGES if name in installed)
    return (
        f"{update.processor_name()} ({choose_instruction_set(None)}, {default_threads()} threads), {gpu}",
        versions,
    )


def measure(arguments):
    has_gpu = torch.cuda.is_available()
    if arguments.short:
        yield from short_gpu_rows() if has_gpu else update_rows(5)
        return
    yield from update_rows(arguments.rounds)
    with tempfile.TemporaryDirectory(dir=arguments.offload_dir) as folder:
        yield from disk_rows(folder, 10)
    if torch.version.cuda is None:
        yield from memory_rows()
    else:
        print("Simulated peak memory is left out, since the simulator needs a CPU build of torch.")
    if has_gpu:
        yield from gpu_rows(arguments.models, arguments.tokens, setups.FOR_SPEED)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=ROOT / "docs", help="gets results.md and results.svg")
    parser.add_argument("--offload-dir", type=Path, default=ROOT, help="a folder on the disk to measure")
    parser.add_argument("--models", nargs="+", choices=["1B", "3B", "8B"], default=["1B", "3B", "8B"])
    parser.add_argument("--tokens", nargs="+", type=int, default=[2048, 8192, 32768], help="in a step")
    parser.add_argument("--rounds", type=int, default=40)
    parser.add_argument("--short", action="store_true", help="measure one case, and write no files")
    arguments = parser.parse_args()
    if any(count < 1 or count % BATCH_TOKENS for count in arguments.tokens):
        parser.error(f"--tokens takes multiples of {BATCH_TOKENS}")
    print(*describe_machine(), sep="\n")
    rows = []
    for row in measure(arguments):
        print(row.markdown(), flush=True)
        rows.append(row)
    if not arguments.short:
        report.write(arguments.output, rows, *describe_machine())
    failures = ("failed", "out of memory") if arguments.short else ("failed",)
    return any(row.figure in failures and row.setup.startswith(setups.OURS) for row in rows)


if __name__ == "__main__":
    sys.exit(main())
