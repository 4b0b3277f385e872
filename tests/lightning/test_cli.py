"""LightningCLI, by name and by class path."""

import sys

import pytest
import yaml
from lightning.pytorch.cli import LightningCLI

import ts_integrations as ts
from tests.harness.parity import assert_parity
from tests.lightning.scripts import QUIET, Module, loader

CLASS_PATH = "ts_integrations.lightning.TrainStreamStrategy"


class Task(Module):
    def __init__(self):
        super().__init__()

    def train_dataloader(self):
        return loader(2)


@pytest.fixture
def cli(monkeypatch):
    def run(*arguments, **settings):
        monkeypatch.setattr(sys, "argv", ["train.py", "fit", *map(str, arguments)])
        defaults = {**QUIET, "devices": 1, "max_epochs": 1}
        return LightningCLI(Task, trainer_defaults=defaults, **{"save_config_callback": None, **settings})

    return run


def test_the_strategy_is_chosen_by_name(cuda, cli):
    assert_parity(lambda offload: cli(f"--trainer.strategy={'trainstream' if offload else 'auto'}").model)


def test_options_follow_a_class_path_on_the_command_line(cuda, cli):
    arguments = f"--trainer.strategy={CLASS_PATH}", "--trainer.strategy.activations=on"
    assert_parity(lambda offload: cli(*(arguments if offload else ())).model, moves=("activations",))


def test_options_from_yaml_survive_the_saved_config(cuda, cli, tmp_path):
    strategy = {"class_path": CLASS_PATH, "init_args": {"config": "overlap=off,threads=3", "threads": 1}}
    (tmp_path / "given.yaml").write_text(yaml.safe_dump({"trainer": {"strategy": strategy}}))
    first = cli("--config", tmp_path / "given.yaml")
    first.parser.save(first.config, tmp_path / "all.yaml", skip_none=False)
    saved = yaml.safe_load((tmp_path / "all.yaml").read_text())
    (tmp_path / "saved.yaml").write_text(yaml.safe_dump(saved.get("fit", saved)))
    for run in (first, cli("--config", tmp_path / "saved.yaml")):
        assert run.trainer.strategy.config == ts.OffloadConfig(overlap=False, threads=1)


def test_a_misspelt_option_is_refused(cuda, cli, capsys):
    with pytest.raises(SystemExit):
        cli(f"--trainer.strategy={CLASS_PATH}", "--trainer.strategy.wieghts=true")
    assert "wieghts" in capsys.readouterr().err
