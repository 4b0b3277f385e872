"""The benchmarks' GPU path, which would otherwise first run on somebody's card. No time is judged here."""

import types

import pytest

from benchmarks import bench, report, setups, soak, train


@pytest.mark.parametrize("name", sorted({*setups.FOR_SPEED, *setups.FOR_MEMORY} - {"FSDP2 CPU offload"}))
def test_each_set_up_trains(sim, name):
    if package := setups.missing_package(name):
        pytest.skip(f"{package} is not installed")
    arguments = types.SimpleNamespace(setup=name, model="tiny", shape=(2, 1, 16), dtype="bfloat16", steps=1)
    assert min(train.measure(arguments).values()) > 0
    if not name.startswith(setups.OURS):
        sim.reports()  # The peers' ordering is their own affair.


def test_a_child_process_gives_rows_and_they_become_a_table_and_a_chart(sim, tmp_path, monkeypatch):
    monkeypatch.setattr(setups, "missing_package", lambda name: "torchao" * ("torchao" in name))
    names = ["FSDP2 CPU offload", "torchao (cannot clip)", setups.OURS]
    rows = list(bench.gpu_rows(["tiny"], [32], names, "--simulate", batch_tokens=16))
    assert [isinstance(row.figure, float) for row in rows] == [True, False, True] * 2
    report.write(tmp_path, rows, "a machine", "versions")
    assert "| torchao (cannot clip) | torchao is not installed |" in (tmp_path / "results.md").read_text()
    assert "FSDP2 CPU offload" in (tmp_path / "results.svg").read_text()


def test_the_soak_runs_with_every_offloader_on(sim, tmp_path):
    windows = list(soak.run("tiny", 10, tmp_path))
    assert len(windows) == soak.WINDOWS
    assert min(map(min, windows)) > 0


@pytest.mark.parametrize(
    ("major", "gib", "expected"), [(9, 80, ("1B", "bfloat16")), (7, 16, ("0.2B", "float32"))]
)
def test_the_short_benchmark_is_sized_for_the_card(monkeypatch, major, gib, expected):
    card, asked = types.SimpleNamespace(major=major, total_memory=gib << 30), set()
    monkeypatch.setattr(bench.torch.cuda, "get_device_properties", lambda: card)
    monkeypatch.setattr(
        bench, "train", lambda _, model, shape, *flags: asked.add((model, flags[-1])) or "failed"
    )
    assert list(bench.short_gpu_rows())
    assert asked == {(expected[0], f"--dtype={expected[1]}")}
