"""The start-up hook that makes the front doors' names exist."""

import importlib
import importlib.util
import itertools
import os
import subprocess
import sys
import types
import warnings
from pathlib import Path

import pytest

SOURCE = Path(__file__).parents[1] / "autoload" / "_trainstream_autoload.py"
FRAMEWORKS = ("fake_one", "fake_two", "fake_two.part")


@pytest.fixture
def hook(tmp_path, monkeypatch):
    """A new copy of the hook that watches made-up frameworks, and lists in `registered` those it has seen."""
    (tmp_path / "fake_one.py").write_text("import fake_two.part\nis_complete = True")
    (tmp_path / "fake_two").mkdir()
    (tmp_path / "fake_two" / "__init__.py").write_text("is_complete = True")
    (tmp_path / "fake_two" / "part.py").write_text("import fake_one\nis_complete = True")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    monkeypatch.delenv("TRAINSTREAM_AUTOLOAD", raising=False)

    spec = importlib.util.spec_from_file_location("hook", SOURCE)
    hook = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(hook)
    hook._FRONT_DOORS, hook.registered = dict.fromkeys(FRAMEWORKS, "fake"), []
    door = types.ModuleType("ts_integrations.fake.registration")
    door.on_import = lambda module: hook.registered.append(module.is_complete and module.__name__)
    monkeypatch.setitem(sys.modules, door.__name__, door)
    yield hook
    for name in FRAMEWORKS:
        sys.modules.pop(name, None)


def python(script, *flags, **variables):
    command = [sys.executable, *flags, "-c", script]
    environment = {**os.environ, "TRAINSTREAM_AUTOLOAD": "", **variables}
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "could not register" not in result.stderr
    return result.stdout.split()


@pytest.mark.parametrize("order", list(itertools.permutations(["start", *FRAMEWORKS])), ids=" ".join)
def test_each_module_is_registered_once_and_complete_in_every_order(order, hook):
    for name in order:
        hook.start() if name == "start" else importlib.import_module(name)
    hook.start()  # In a virtual environment, .pth files run twice.
    assert sorted(hook.registered) == sorted(FRAMEWORKS)


@pytest.mark.parametrize("value", ["0", "false", " Off ", "NO"])
def test_the_variable_turns_the_hook_off_until_it_is_installed_explicitly(value, hook, monkeypatch):
    monkeypatch.setenv("TRAINSTREAM_AUTOLOAD", value)
    finders = list(sys.meta_path)
    hook.start()
    importlib.import_module("fake_two")
    assert (hook.registered, sys.meta_path) == ([], finders)
    hook.install()
    assert hook.registered == ["fake_two"]


def test_looking_for_a_framework_registers_nothing(hook):
    hook.start()
    assert importlib.util.find_spec("fake_one").loader.get_source("fake_one").startswith("import")
    assert hook.registered == []


def test_an_imported_module_keeps_its_own_loader(hook):
    hook.start()
    module = importlib.import_module("fake_two")
    assert type(module.__loader__) is type(module.__spec__.loader) is importlib.machinery.SourceFileLoader


def test_a_missing_or_broken_framework_fails_as_it_would_anyway(hook, tmp_path):
    hook.start()
    hook.after_import("fake_absent", hook.registered.append)
    with pytest.raises(ModuleNotFoundError, match="fake_absent"):
        importlib.import_module("fake_absent")
    (tmp_path / "fake_one.py").write_text("1 / 0")
    with pytest.raises(ZeroDivisionError):
        importlib.import_module("fake_one")
    assert hook.registered == []


def test_another_packages_hook_that_asks_every_finder_works_beside_it(hook):
    class Other:
        is_searching = False

        def find_spec(self, name, path, target=None):
            if self.is_searching or name != "fake_two":
                return None
            self.is_searching = True
            return importlib.util.find_spec(name)

    sys.meta_path.insert(0, Other())
    hook.start()
    importlib.import_module("fake_two")
    assert hook.registered == ["fake_two"]


def test_a_failing_registration_warns_and_stops_neither_the_import_nor_the_next_callback(hook):
    hook.after_import("fake_two", lambda module: 1 / 0)
    hook.start()
    with pytest.warns(UserWarning, match="could not register with fake_two.*ZeroDivisionError"):
        assert importlib.import_module("fake_two").is_complete
    assert hook.registered == ["fake_two"]


def test_a_failing_registration_spares_the_import_when_warnings_are_errors(hook, capsys):
    hook.start()
    hook.after_import("fake_two", lambda module: 1 / 0)
    with warnings.catch_warnings(action="error"):
        assert importlib.import_module("fake_two").is_complete
    assert "could not register with fake_two" in capsys.readouterr().err


def test_start_up_imports_no_other_module():
    script = f"""
import site, sys
sys.path.insert(0, {str(SOURCE.parent)!r})
before = set(sys.modules)
exec(open({str(SOURCE.with_name("trainstream_autoload.pth"))!r}).read())
print(*set(sys.modules) - before)
"""
    assert python(script, "-S") == ["_trainstream_autoload"]


def test_an_unrelated_process_has_the_hook_and_not_the_package():
    loaded = python("import sys; print(*sys.modules)")
    assert "_trainstream_autoload" in loaded
    assert not {"ts_integrations", "torch"} & set(loaded)


KNOWN = """
import json, tempfile

def known():
    from accelerate import Accelerator
    from accelerate.commands.config import load_config_from_file
    from lightning.pytorch.strategies import StrategyRegistry
    from transformers.training_args import OptimizerNames

    def works(call):
        try:
            return bool(call())
        except (TypeError, ValueError):
            return False

    with tempfile.NamedTemporaryFile("w", suffix=".json") as file:
        print(json.dumps({"distributed_type": "NO", "trainstream_config": False}), file=file, flush=True)
        print(works(lambda: load_config_from_file(file.name)))
    print(works(lambda: Accelerator(cpu=True, trainstream_plugin=None)))
    print(works(lambda: OptimizerNames("trainstream_adamw")))
    print("trainstream" in StrategyRegistry)
"""


@pytest.mark.parametrize(
    "first",
    [
        "import lightning, transformers.training_args",
        "from ts_integrations.transformers import TrainStreamCallback",
    ],
)
def test_the_real_frameworks_know_the_names(first):
    assert python(f"{first}\n{KNOWN}\nknown()") == ["True"] * 4


def test_with_autoload_off_the_real_frameworks_learn_the_names_from_an_explicit_import():
    answers = python(f"{KNOWN}\nknown()\nimport ts_integrations\nknown()", TRAINSTREAM_AUTOLOAD="0")
    assert answers == ["False"] * 4 + ["True"] * 4
