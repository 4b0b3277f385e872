"""`wrap` in several processes. The checks are the functions of `ddp_ranks` and `fsdp_ranks`."""

import pytest
import torch

import ts_integrations as ts
from tests.distributed.launching import on_gpus, torchrun
from tests.harness import models


@pytest.mark.parametrize("ranks", [2, 3])
@pytest.mark.parametrize("engine", ["ddp", "fsdp"])
def test_ranks_on_gloo_pass_their_checks(engine, ranks, tmp_path):
    torchrun(ranks, f"tests.distributed.{engine}_ranks", tmp_path)


@pytest.mark.parametrize(("engine", "ranks"), [("ddp", 3), ("fsdp", 2)])
def test_ranks_with_a_gpu_each_pass_their_checks(cuda, engine, ranks, tmp_path):
    torchrun(ranks, f"tests.distributed.{engine}_ranks", tmp_path, variables=on_gpus(ranks))


def test_data_parallel_is_refused_with_the_alternative():
    with pytest.raises(ts.UnsupportedError, match="torchrun"):
        ts.wrap(torch.nn.DataParallel(models.net()))


def test_a_deepspeed_engine_is_refused_with_the_alternative():
    engine = type("DeepSpeedEngine", (torch.nn.Sequential,), {})(models.net())
    with pytest.raises(ts.UnsupportedError, match=r"DeepSpeed.*with DDP"):
        ts.wrap(engine)
