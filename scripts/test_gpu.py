"""`make test-gpu`: the device tests on a real GPU, and then a short benchmark. It downloads nothing.

It uses .venv if that has a torch which sees a GPU, and otherwise the Python that runs it.
"""

import contextlib
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
SECONDS = 470
TEST_SECONDS = 360
# What says most about the hardware comes first, in case the time runs out.
TESTS = ("simulator/selftest", "kernels/test_cuda_kernels.py", "runtime", "offload", "engine")


def main(arguments):
    deadline = time.monotonic() + SECONDS
    os.chdir(ROOT)
    os.environ.update(HF_HUB_OFFLINE="1", OMP_NUM_THREADS="1")
    python = next(filter(sees_gpu, (ROOT / ".venv/bin/python", sys.executable)), None)
    if python is None:
        sys.exit("No torch here sees a GPU. Name a Python that has one with `make test-gpu PYTHON=...`.")
    if not succeeds(python, "import ts_integrations"):
        build = ["-m", "pip", "install", "--no-index", "--no-deps", "--no-build-isolation", "-e", "."]
        if subprocess.run([python, *build]).returncode:
            sys.exit(f"Could not build the package offline. Run `{python} -m pip install '.[test]'` first.")
    workers = ["-n", "auto", "--maxprocesses", "4"] if succeeds(python, "import xdist") else []
    # A few files import transformers or PEFT. If those are missing, the rest should still run.
    options = ["-q", "-m", "cuda", "--continue-on-collection-errors", *workers]
    paths = [f"tests/{path}" for path in TESTS]
    status = run([python, "-m", "pytest", *options, *paths, *arguments], TEST_SECONDS, deadline)
    del os.environ["OMP_NUM_THREADS"]
    return run([python, "-m", "benchmarks.bench", "--short"], SECONDS, deadline) or status


def run(command, seconds, deadline):
    """Returns the exit status. At its limit the command gets Ctrl-C, so that pytest still reports."""
    with subprocess.Popen(command) as process:
        try:
            return process.wait(min(seconds, deadline - time.monotonic()))
        except subprocess.TimeoutExpired:
            print("The time is up, so what follows is incomplete.", flush=True)
            process.send_signal(signal.SIGINT)
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(5)
            process.kill()
            return 1


def sees_gpu(python):
    return Path(python).exists() and succeeds(python, "import torch; assert torch.cuda.is_available()")


def succeeds(python, code):
    return subprocess.run([python, "-c", code], capture_output=True).returncode == 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
