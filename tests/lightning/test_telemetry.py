import csv
from pathlib import Path

import pytest
from lightning.pytorch.loggers import CSVLogger

from tests.lightning import scripts


class Logging(scripts.Module):
    def training_step(self, batch):
        self.log("loss", loss := self(batch))
        return loss


def test_figures_reach_the_logger_at_the_steps_that_it_logs(cuda, tmp_path, summaries):
    logger = CSVLogger(tmp_path)
    flags = {"logger": logger, "log_every_n_steps": 2, "accumulate_grad_batches": 2}
    scripts.trainer(True, **flags).fit(Logging(), scripts.loader(12))
    rows = list(csv.DictReader(Path(logger.log_dir, "metrics.csv").read_text().splitlines()))
    ours = [row for row in rows if row["trainstream/host_bytes"]]
    assert [row["step"] for row in ours] == [row["step"] for row in rows if row["loss"]] == ["1", "3", "5"]
    tokens = float(ours[-1]["trainstream/tokens_per_second"]) * float(ours[-1]["trainstream/step_seconds"])
    assert tokens == pytest.approx(2 * 4 * 8)
    assert "The bottleneck is" in summaries[-1]


def test_a_logger_that_refuses_the_figures_does_not_end_training(cuda, tmp_path, caplog):
    class Picky(CSVLogger):
        def log_metrics(self, metrics, step=None):
            assert not any("/" in name for name in metrics)

    trainer = scripts.trainer(True, logger=Picky(tmp_path), log_every_n_steps=1)
    trainer.fit(Logging(), scripts.loader())
    assert trainer.global_step == 5
    assert caplog.text.count("telemetry failed") == 1
