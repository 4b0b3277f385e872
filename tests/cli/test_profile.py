import json

import pytest
import torch

import ts_integrations as ts
from ts_integrations.planning import probes
from ts_integrations.planning.hardware import peak_flops


def test_the_link_and_the_device_are_measured_as_the_simulator_is_set(sim):
    sim.configure(capacity=1 << 30, link=10e9, flops=1e9)
    generator = torch.get_rng_state()
    hardware = ts.profile_hardware()
    assert hardware.device_memory == 1 << 30
    assert hardware.rates.upload == hardware.rates.download == pytest.approx(10e9, rel=0.01)
    assert hardware.rates.matmul_float32 == pytest.approx(1e9, rel=0.01)
    assert torch.equal(torch.get_rng_state(), generator)


@pytest.mark.parametrize(
    ("host_rate", "faster"), [(1e9, "update=gpu, 2.1 times"), (4e9, "update=cpu, 1.9 times")]
)
def test_both_updates_are_timed_and_the_faster_is_named(sim, run, monkeypatch, host_rate, faster):
    sim.configure(capacity=64 << 20, flops=1e9)
    monkeypatch.setattr(probes, "_update_rate", lambda: host_rate)
    out = run("profile")[1]
    assert "GPU update" in out
    assert faster in out


def test_rates_are_remembered_until_they_are_refreshed_or_damaged(tmp_path, monkeypatch):
    calls, measure = [], probes.compute_rates
    monkeypatch.setattr(probes, "compute_rates", lambda device: calls.append(device) or measure(device))
    first = ts.profile_hardware(device="cpu")
    assert (ts.profile_hardware(device="cpu").rates, len(calls)) == (first.rates, 1)
    assert ts.profile_hardware(device="cpu", refresh=True).rates != first.rates
    next(tmp_path.rglob("rates-*.json")).write_text('{"update": "fast"}')
    assert ts.profile_hardware(device="cpu").rates.update > 0
    assert len(calls) == 3


def test_the_command_measures_a_folder_and_leaves_nothing_in_it(run, tmp_path):
    (folder := tmp_path / "disk").mkdir()
    code, out, _ = run("profile", "--device", "cpu", "--offload-dir", folder, "--json")
    hardware = json.loads(out)
    assert code == 0
    assert min(hardware["rates"]["disk_read"], hardware["rates"]["disk_write"], hardware["host_memory"]) > 0
    assert not list(folder.iterdir())
    assert "Disk write" in run("profile", "--device", "cpu", "--offload-dir", folder)[1]


def test_a_missing_folder_or_device_gets_one_line(run, tmp_path):
    for arguments in (("--offload-dir", tmp_path / "missing"), ("--device", "cuda:63")):
        code, _, err = run("profile", *arguments)
        assert (code, err.count("\n")) == (2, 1)


@pytest.mark.parametrize(
    ("name", "teraflops"),
    [
        ("NVIDIA H100 80GB HBM3", 989),
        ("NVIDIA H100 PCIe", 756),
        ("NVIDIA A100-SXM4-40GB", 312),
        ("NVIDIA A10G", 70),
        ("NVIDIA L40", None),
        ("NVIDIA A100-SXM4-40GB MIG 1g.5gb", None),
        ("NVIDIA A10-4Q", None),
        ("NVIDIA GeForce RTX 4090 Laptop GPU", None),
    ],
)
def test_a_peak_is_known_only_for_the_card_itself(name, teraflops):
    assert peak_flops(name) == (teraflops and teraflops * 1e12)
