"""Compiles the simulator's C++ against the installed torch, once."""

import fcntl
import hashlib
import importlib.util
import os
import shlex
import shutil
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

SOURCES = Path(__file__).with_name("csrc")
# Without NDEBUG, torch's headers lay out some classes differently from its release libraries.
FLAGS = ["-std=c++20", "-O1", "-DNDEBUG", "-fPIC"]


class Unavailable(RuntimeError):
    """The simulator cannot run here; the message says why."""


def library() -> Path:
    """The compiled simulator, from the cache if these sources were built for this torch before."""
    torch_dir = _cpu_only_torch()
    compiler = shlex.split(os.environ.get("CXX") or "c++")
    key = hashlib.sha256(repr((compiler, FLAGS, str(torch_dir))).encode())
    for path in [torch_dir / "version.py", *sorted(SOURCES.iterdir())]:
        key.update(path.read_bytes())

    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "ts-integrations"
    target = cache / f"simulator-{key.hexdigest()[:16]}.so"
    if target.exists():
        return target
    if shutil.which(compiler[0]) is None:
        raise Unavailable(f"found no C++ compiler named {compiler[0]}; install g++ or set CXX")
    cache.mkdir(parents=True, exist_ok=True)
    with target.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # One pytest-xdist worker builds while the others wait.
        if not target.exists():
            _compile(compiler, torch_dir, target)
    return target


def _cpu_only_torch() -> Path:
    spec = importlib.util.find_spec("torch")
    if spec is None or spec.origin is None:
        raise Unavailable("torch is not installed")
    torch_dir = Path(spec.origin).parent
    if any((torch_dir / "lib").glob("libc10_*")):
        raise Unavailable("this torch is built for a GPU and owns the cuda device; install a CPU-only build")
    return torch_dir


def _compile(compiler: list[str], torch_dir: Path, target: Path) -> None:
    def run(*arguments: str | Path) -> None:
        result = subprocess.run([*compiler, *arguments], capture_output=True, text=True, check=False)
        if result.returncode != 0:
            raise Unavailable(f"it does not compile against this torch:\n{result.stderr[:4000]}")

    with tempfile.TemporaryDirectory(dir=target.parent) as scratch:

        def compile_unit(source: Path) -> Path:
            output = Path(scratch, source.stem + ".o")
            run(*FLAGS, "-isystem", torch_dir / "include", "-c", source, "-o", output)
            return output

        # A unit that includes the dispatcher takes about a gigabyte to compile.
        with ThreadPoolExecutor(min(4, os.cpu_count() or 1)) as pool:
            objects = list(pool.map(compile_unit, sorted(SOURCES.glob("*.cpp"))))
        linked, libraries = Path(scratch, target.name), torch_dir / "lib"
        run(
            "-shared",
            *objects,
            f"-L{libraries}",
            f"-Wl,-rpath,{libraries}",
            "-lc10",
            "-ltorch_cpu",
            "-o",
            linked,
        )
        linked.rename(target)  # Atomic, for readers that do not take the lock.
