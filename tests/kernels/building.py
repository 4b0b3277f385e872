"""Compiles csrc/cuda, unmodified, as C++ for the CPU."""

import os
import shlex
import subprocess
from pathlib import Path

ROOT = Path(__file__).parents[2]
EMULATION = Path(__file__).with_name("emulation")
COMPILER = shlex.split(os.environ.get("CXX") or "c++")
FLAGS = ["-std=c++20", "-O2", "-ffp-contract=off", "-fno-math-errno", "-pthread", f"-I{ROOT / 'csrc'}"]
KERNELS = [f"-I{EMULATION}", "-x", "c++", ROOT / "csrc/cuda/exports.cu"]


def compile_to(target, *arguments):
    result = subprocess.run([*COMPILER, *FLAGS, *arguments, "-o", target], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[:4000]
    return target
