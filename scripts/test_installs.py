"""`make test-installs`: installs the last commit in each way that a user might, and trains with it.

Each case gets a new environment outside the checkout, with whichever torch the installer picks. On Linux that
is a CUDA build, so this downloads several gigabytes.
"""

import argparse
import itertools
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
USERS_SCRIPT = ROOT / "tests/lightning/never_imports.py"
SOURCES = ("wheel", "sdist", "git")
INSTALLERS = ("pip", "uv")


def run(*command, cwd, **variables):
    result = subprocess.run(command, cwd=cwd, env=os.environ | variables, capture_output=True, text=True)
    if result.returncode:
        sys.exit(f"{' '.join(map(str, command))} failed:\n{result.stdout}{result.stderr}")
    return result.stdout


def build(python, folder):
    """The URL of each source. The wheel is built from the sdist."""
    run("git", "clone", ROOT, "clone", cwd=folder)
    run("uv", "build", "--python", python, "--out-dir", "dist", "clone", cwd=folder)
    wheel, sdist = (next(folder.glob(f"dist/*{suffix}")).as_uri() for suffix in (".whl", ".tar.gz"))
    git = f"git+file://localhost{folder / 'clone'}"  # pip 23 takes no URL without a host after a name.
    return {"wheel": wheel, "sdist": sdist, "git": git}


def install_and_train(python, installer, url, folder):
    """Returns the version of torch."""
    run(python, "-m", "venv", "venv", cwd=folder)
    own = folder / "venv/bin/python"
    install = [own, "-m", "pip", "install"] if installer == "pip" else ["uv", "pip", "install", "-p", own]
    run(*install, "--no-compile", f"ts-integrations[lightning] @ {url}", cwd=folder)
    trained = run(own, shutil.copy(USERS_SCRIPT, folder), "lightning.pytorch", cwd=folder, PATH="")
    if "OffloadAdamW" not in trained:
        sys.exit(f"The script trained without offloading: {trained}")
    return run(own, "-c", "import torch; print(torch.__version__)", cwd=folder).strip()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pythons", nargs="*", default=["python3"])
    for python in parser.parse_args().pythons:
        version = run(python, "--version", cwd=ROOT).strip()
        with tempfile.TemporaryDirectory() as built:
            urls = build(python, Path(built))
            for installer, source in itertools.product(INSTALLERS, SOURCES):
                with tempfile.TemporaryDirectory() as folder:
                    torch = install_and_train(python, installer, urls[source], Path(folder))
                print(f"{version}, {installer}, {source}: trained with torch {torch}", flush=True)


if __name__ == "__main__":
    main()
