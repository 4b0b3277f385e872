import gzip
import json

import pytest
import torch

import ts_integrations as ts
from tests.harness import loops


def tracks(path):
    """The names of the events on each named track."""
    events = json.loads(gzip.decompress(path.read_bytes()))["traceEvents"]
    names = {event["tid"]: event["args"]["name"] for event in events if event["name"] == "thread_name"}
    found = {}
    for event in events:
        if event["ph"] == "X" and event["tid"] in names:
            found.setdefault(names[event["tid"]].rpartition("_")[0] or "training", []).append(event["name"])
    return found


def test_chosen_steps_are_written_with_the_workers_on_their_own_tracks(tmp_path):
    model, optimizer = loops.build(True, "cpu", offload_dir=tmp_path)
    with ts.trace(tmp_path / "traces", steps=[2, 3, 5]) as files:
        loops.train(model, optimizer, 6)
    assert [file.name for file in files] == ["rank0-steps2-3.json.gz", "rank0-steps5-5.json.gz"]
    found = tracks(files[0])
    assert found["training"].count("aten::embedding") == 2
    assert "trainstream::update" in found["trainstream-update"]
    assert "trainstream::disk write state" in found["trainstream-disk"]
    assert "trainstream::update" not in found["training"]


def test_transfers_carry_labels_in_any_profile(cuda):
    model, optimizer = loops.build(True, cuda, **loops.EVERYTHING)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        loops.train(model, optimizer, 2)
    labels = {event.name.removeprefix("trainstream::") for event in profile.events()}
    assert {"download activations", "download gradients", "upload weights", "wait for update"} <= labels


def test_steps_that_never_come_get_a_warning_and_bad_ones_an_error(tmp_path):
    with pytest.warns(ts.TrainStreamWarning, match="took 1 offloaded steps"), ts.trace(tmp_path, 5):
        loops.train(*loops.build(True, "cpu"), steps=1)
    for steps in (0, [], "3", 2.5):
        with pytest.raises(ts.ConfigError, match="step numbers"), ts.trace(tmp_path, steps):
            pass
