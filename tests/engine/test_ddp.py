import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import ts_integrations as ts
from tests import simulator
from tests.harness import models


def test_two_ranks_match_stock_ddp_and_each_other(cuda):
    if not simulator.active() and torch.cuda.device_count() < 2:
        pytest.skip("This test needs two GPUs")
    launch = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    result = subprocess.run(
        [sys.executable, *launch, "-m", "tests.engine.ddp_ranks"],
        cwd=Path(__file__).parents[2],
        env={**os.environ, **simulator.environment()},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr[-6000:]
    assert result.stdout.count("the ranks agree") == 2


def test_data_parallel_is_refused_with_the_alternative():
    with pytest.raises(ts.UnsupportedError, match="torchrun"):
        ts.wrap(torch.nn.DataParallel(models.net()))
