import pytest
import torch
from torch import nn

import ts_integrations as ts
from tests.harness import loops, models, ram
from tests.harness.parity import assert_same_bits, offloading, snapshot

COMPACT = ("bfloat16", "int8")


@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize(("state_dtype", "limit"), [("float32", 14), ("bfloat16", 10), ("int8", 8.2)])
def test_host_bytes_for_each_parameter_of_a_bfloat16_model(cuda, state_dtype, limit, streams):
    def host_bytes():
        return ram.offload_mappings() - ts.pinned_stats()["staging"]

    model = nn.Sequential(*(nn.Linear(512, 512, bias=False) for _ in range(4))).bfloat16()
    before, count = host_bytes(), sum(param.numel() for param in model.parameters())
    options = {"gradients": True, "activations": False, "weights": streams, "state_dtype": state_dtype}
    model, optimizer = ts.wrap(model, torch.optim.AdamW(model.parameters()), device=cuda, **options)
    for _ in range(2):
        for _ in range(2):
            model(torch.ones(1, 512, device=cuda, dtype=torch.bfloat16)).sum().backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    optimizer.synchronize()
    measured = (host_bytes() - before) / count
    assert limit - 0.1 < measured - 2 * streams <= limit
    assert sum(ts.memory_report(model)["host_bytes"].values()) / count == pytest.approx(measured, abs=0.01)


@pytest.mark.parametrize("state_dtype", COMPACT)
def test_threads_and_placement_change_no_bit(cuda, state_dtype):
    def run(**options):
        model = models.net(width=160, depth=2)
        model, optimizer = loops.build(True, cuda, model=model, state_dtype=state_dtype, **options)
        with offloading("gradients", "weights"):
            loops.train(model, optimizer)
        return snapshot([model, loops.moments(optimizer)])

    assert_same_bits(run(threads=3, **loops.EVERYTHING), run(threads=1, overlap=False))


@pytest.mark.parametrize(("state_dtype", "tolerance"), [("bfloat16", 0.01), ("int8", 0.1)])
def test_the_weights_move_nearly_as_they_do_with_float32_moments(state_dtype, tolerance):
    def movement(**options):
        model, optimizer = loops.build(True, "cpu", **options)
        start = nn.utils.parameters_to_vector(model.parameters())
        loops.train(model, optimizer, 20)
        return nn.utils.parameters_to_vector(model.parameters()) - start

    exact = movement()
    assert 0 < (movement(state_dtype=state_dtype) - exact).norm() < tolerance * exact.norm()


def test_an_optimizer_that_has_no_compact_form_is_refused():
    model = models.net()
    with pytest.raises(ts.ConfigError, match=r"state_dtype=int8 is for the moments of Adam.*SGD"):
        ts.wrap(model, torch.optim.SGD(model.parameters()), state_dtype="int8")
