"""Time how much later an unrelated Python process starts because this package is installed.

Two new virtual environments differ only in the files that a wheel puts beside the package. Their
interpreters take turns at running an empty program.
"""

import argparse
import compileall
import os
import shutil
import statistics
import subprocess
import sys
import sysconfig
import tempfile
import time
import venv
from pathlib import Path

AUTOLOAD = Path(__file__).resolve().parents[1] / "autoload"
LIMIT_MS = 5


def make_python(folder, files):
    venv.create(folder, symlinks=True)
    packages = sysconfig.get_path("purelib", "venv", {"base": str(folder)})
    for file in files:
        shutil.copy(file, packages)
    compileall.compile_dir(packages, quiet=1)  # As pip does.
    return folder / "bin" / "python"


def milliseconds(python):
    environment = {**os.environ, "TRAINSTREAM_AUTOLOAD": "1"}
    start = time.perf_counter()
    subprocess.run([python, "-I", "-c", "pass"], env=environment, check=True)
    return 1000 * (time.perf_counter() - start)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=300)
    runs = parser.parse_args().runs
    with tempfile.TemporaryDirectory() as folder:
        bare = make_python(Path(folder, "bare"), [])
        hooked = make_python(Path(folder, "hooked"), filter(Path.is_file, AUTOLOAD.iterdir()))
        pairs = [(milliseconds(bare), milliseconds(hooked)) for _ in range(runs)]
    for name, times in zip(("without the package", "with it"), zip(*pairs, strict=True), strict=True):
        print(f"{name:<20} median {statistics.median(times):6.2f} ms, best {min(times):6.2f} ms")
    added = statistics.median(second - first for first, second in pairs)
    print(f"{'added':<20} median {added:6.2f} ms over {runs} pairs (limit: {LIMIT_MS} ms)")
    sys.exit(added >= LIMIT_MS)


if __name__ == "__main__":
    main()
