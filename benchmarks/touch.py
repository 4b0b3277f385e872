"""Builds touch.cpp for this CPU and runs it over buffers laid out like the optimizer's."""

import ctypes
import functools
import mmap
import os
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch


@functools.cache
def _library():
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder) / "touch.so"
        flags = ["-O3", "-march=native", "-shared", "-fPIC"]
        source = Path(__file__).with_suffix(".cpp")
        subprocess.run([os.environ.get("CXX", "c++"), *flags, source, "-o", output], check=True)
        return ctypes.CDLL(str(output))


def _state_for(params):
    sizes = [param.numel() for param in params]
    # Buffers that lie exactly a large power of two apart compete for the same places in the cache.
    memory = mmap.mmap(-1, 4 * sum(sizes) + 2**21, flags=mmap.MAP_PRIVATE)
    if hasattr(mmap, "MADV_HUGEPAGE"):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(memory, dtype=torch.float32, count=sum(sizes)).split(sizes)


def touch_only(params, threads):
    """A step that moves the bytes of an update and leaves the weights meaningless."""
    grads = [param.grad for param in params]
    if params[0].dtype == torch.float32:
        touch, columns = _library().touch_fp32, [params, _state_for(params), _state_for(params), grads]
    else:
        touch, columns = _library().touch_16bit, [*(_state_for(params) for _ in range(3)), grads, params]
    # Each thread takes the same part of every tensor. ctypes releases the GIL.
    shares = [[] for _ in range(threads)]
    for tensors in zip(*columns, strict=True):
        parts = zip(*(tensor.detach().tensor_split(threads) for tensor in tensors), strict=True)
        for share, part in zip(shares, parts, strict=True):
            arguments = [*(ctypes.c_void_p(t.data_ptr()) for t in part), ctypes.c_int64(part[0].numel())]
            share.append((part, arguments))
    pool = ThreadPoolExecutor(threads)

    def run(share):
        for _tensors_kept_alive, arguments in share:
            touch(*arguments)

    return lambda: list(pool.map(run, shares))
