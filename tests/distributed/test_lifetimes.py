"""Runs that outlive their processes, and processes that die."""

import signal

import psutil
import pytest
import torch

from tests.distributed.launching import TIMEOUT, start, torchrun
from tests.harness import models
from tests.harness.parity import assert_same_bits


def test_state_saved_on_two_ranks_is_the_same_on_three_on_one_and_in_stock(tmp_path):
    torchrun(2, "tests.distributed.saving_ranks", "save", tmp_path)
    for ranks in (3, 1):
        torchrun(ranks, "tests.distributed.saving_ranks", "resume", tmp_path)
    saved = torch.load(tmp_path / "optimizer.pt", weights_only=True)
    stock = torch.optim.AdamW(models.net().parameters())
    stock.load_state_dict(saved)
    assert_same_bits(stock.state_dict()["state"], torch.load(tmp_path / "expected.pt")["ddp"])


@pytest.mark.parametrize(
    ("how", "count", "status"),
    [("killed", 3, -signal.SIGKILL), ("raises", 2, 1), ("exits", 2, 3), ("exits unseen", 2, 1)],
)
def test_a_rank_that_dies_in_mid_step_ends_the_others_and_leaves_nothing(how, count, status, tmp_path):
    before = set(psutil.Process().children(recursive=True))
    ranks = start(count, "tests.distributed.dying_ranks", how, tmp_path)
    errors = finish(ranks)
    assert [rank.returncode for rank in ranks] == [1, status, 1][:count], errors
    assert ("Restart from the last checkpoint" if how == "killed" else "Rank 1 holds a shard") in errors[0]
    assert set(psutil.Process().children(recursive=True)) <= before
    assert not list(tmp_path.iterdir())


def test_the_first_rank_can_save_while_all_exit_with_a_failing_status(tmp_path):
    ranks = start(2, "tests.distributed.dying_ranks", "preempted", tmp_path)
    errors = finish(ranks)
    assert [rank.returncode for rank in ranks] == [3, 3], errors
    assert all(entry["exp_avg"].any() for entry in torch.load(tmp_path / "optimizer.pt")["state"].values())


def finish(ranks):
    try:
        return [rank.communicate(timeout=TIMEOUT / 2)[1] for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
