"""Run by torchrun or alone: ``save FOLDER`` trains and saves, and ``resume FOLDER`` reads that back."""

import shutil
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict, set_optimizer_state_dict

from tests.distributed import ddp_ranks, fsdp_ranks, launching
from tests.distributed.ddp_ranks import train
from tests.distributed.launching import assert_sharded
from tests.harness.parity import assert_same_bits, snapshot, spilling

CPU = torch.device("cpu")


def build(**options):
    return ddp_ranks.build(True, CPU, options, dtype=torch.bfloat16)


def save_distributed(model, optimizer, path):
    dcp.save(get_optimizer_state_dict(model, optimizer), checkpoint_id=path)


def save_in_the_background(model, optimizer, path):
    dcp.async_save(get_optimizer_state_dict(model, optimizer), checkpoint_id=path).result()


def load_distributed(model, optimizer, path):
    state = get_optimizer_state_dict(model, optimizer)
    dcp.load(state, checkpoint_id=path)
    set_optimizer_state_dict(model, optimizer, state)


def outlive_the_spill_folder(folder):
    """The ranks share it, and it is deleted under them."""
    spill, file = folder / "spill", folder / "spilled.pt"
    unbroken = build()
    train(*unbroken)
    spill.mkdir(exist_ok=True)
    with spilling("state"):
        train(*(first := build(offload_dir=spill)))
    if dist.get_rank() == 0:
        torch.save([part.state_dict() for part in first], file)
        shutil.rmtree(spill)
        spill.mkdir()
    dist.barrier()
    resumed = build(offload_dir=spill)
    for part, state in zip(resumed, torch.load(file), strict=True):
        part.load_state_dict(state)
    for run in (unbroken, first, resumed):
        train(*run, (1,))
    assert_same_bits([first[0], resumed[0]], [unbroken[0]] * 2)


def save(folder):
    outlive_the_spill_folder(folder)
    sharded = fsdp_ranks.build(True, CPU)
    fsdp_ranks.train(*sharded, CPU)
    save_distributed(*sharded, folder / "fsdp")
    expected = {"fsdp": fsdp_ranks.outcome(*sharded)[1]}
    whole = build(shard=False)
    train(*whole)
    expected["ddp"] = snapshot(whole[1].state_dict()["state"])
    parallel, optimizer = build()
    train(parallel, optimizer)
    save_distributed(parallel, optimizer, folder / "ddp")
    save_in_the_background(parallel, optimizer, folder / "background")
    is_first = dist.get_rank() == 0
    dist.destroy_process_group()
    if is_first:
        time.sleep(1)  # The other rank has reached the end of the script.
        torch.save(optimizer.state_dict(), folder / "optimizer.pt")
        torch.save(expected, folder / "expected.pt")


def resume(folder):
    expected = torch.load(folder / "expected.pt")
    sharded = fsdp_ranks.build(True, CPU)
    load_distributed(*sharded, folder / "fsdp")
    assert_same_bits(fsdp_ranks.outcome(*sharded)[1], expected["fsdp"])

    parallel, optimizer = build(offload_dir=folder)
    load_distributed(parallel, optimizer, folder / "ddp")
    assert_same_bits(optimizer.state_dict()["state"], expected["ddp"])
    train(parallel, optimizer, (1,))

    parallel, optimizer = build()
    load_distributed(parallel, optimizer, folder / "background")
    assert_same_bits(optimizer.state_dict()["state"], expected["ddp"])

    parallel, optimizer = build()
    for turn in range(dist.get_world_size()):  # Loading starts no collective.
        if turn == dist.get_rank():
            optimizer.load_state_dict(torch.load(folder / "optimizer.pt", mmap=True))
        dist.barrier()
    assert_sharded(parallel, 12)
    time.sleep(dist.get_rank() / 2)  # The first may have left by the time that the last reads.
    assert_same_bits(optimizer.state_dict()["state"], expected["ddp"])


if __name__ == "__main__":
    launching.join()
    {"save": save, "resume": resume}[sys.argv[1]](Path(sys.argv[2]))
    launching.passed()
