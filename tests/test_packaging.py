import importlib.metadata
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[1]
FRAMEWORKS = {"accelerate", "lightning", "lightning_fabric", "pytorch_lightning", "transformers"}
TYPING_FILES = {"ts_integrations/py.typed", "ts_integrations/_native.pyi"}
AUTOLOAD_FILES = {"_trainstream_autoload.py", "trainstream_autoload.pth"}


def python(code, *arguments):
    result = subprocess.run(
        [sys.executable, "-c", code, *arguments], cwd=ROOT, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_importing_the_package_loads_no_framework():
    modules = python("import sys; from ts_integrations import *; print(*sys.modules)")
    assert not FRAMEWORKS & set(modules.split())


def test_the_sdist_holds_all_that_a_build_needs(tmp_path):
    python("import sys, scikit_build_core.build as b; b.build_sdist(sys.argv[1])", tmp_path)
    with tarfile.open(next(tmp_path.glob("*.tar.gz"))) as archive:
        names = {name.partition("/")[2] for name in archive.getnames()}
    sources = {path.relative_to(ROOT).as_posix() for path in ROOT.glob("csrc/**/*.*")}
    assert {"CMakeLists.txt", *sources, *TYPING_FILES, *(f"autoload/{n}" for n in AUTOLOAD_FILES)} <= names


def test_the_wheel_holds_the_typing_files(tmp_path):
    without_compiling = "{'wheel.cmake': 'false'}"
    python(
        f"import sys, scikit_build_core.build as b; b.build_wheel(sys.argv[1], {without_compiling})", tmp_path
    )
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        assert set(wheel.namelist()) >= TYPING_FILES


def test_the_build_installs_the_autoload_files_at_the_top_of_site_packages():
    assert {str(path) for path in importlib.metadata.files("ts-integrations")} >= AUTOLOAD_FILES
