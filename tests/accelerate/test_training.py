"""An Accelerate loop gives stock's result, on a device that stock does not fit."""

import pytest
import torch

from tests.accelerate.loops import EVERYTHING, accelerator_for, adamw, causal_loss, decay, loader, train
from tests.harness.models import MiB, llama, reference_llama
from tests.harness.parity import assert_parity


@pytest.mark.parametrize("options", [{}, EVERYTHING, {"gradients": True, "overlap": False}], ids=str)
def test_clipping_a_scheduler_and_a_short_last_window_match_stock(options, cuda):
    def scenario(offload):
        accelerator = accelerator_for(offload, options, gradient_accumulation_steps=4)
        model = llama()
        optimizer = adamw(model)
        prepared = accelerator.prepare(model, optimizer, loader(6), decay(optimizer))
        norms = [train(accelerator, *prepared, loss_of=causal_loss) for _ in range(2)]
        return model, norms, optimizer.param_groups[0]["lr"]

    _, norms, rate = assert_parity(scenario)
    assert [len(epoch) for epoch in norms] == [2, 2]
    assert rate == pytest.approx(1e-3 * 0.8**4)


def test_eight_layers_train_in_64_mib_where_stock_runs_out(device_limit):
    def scenario(offload):
        accelerator = accelerator_for(offload, gradient_accumulation_steps=2)
        model = reference_llama(8)
        prepared = accelerator.prepare(model, adamw(model), loader(3, (1, 16), 1024))
        return train(accelerator, *prepared, loss_of=causal_loss), model

    def limited(offload):
        if offload:
            device_limit(64 * MiB)
        return scenario(offload)

    assert_parity(limited)
    device_limit(64 * MiB)
    with pytest.raises(torch.OutOfMemoryError):
        scenario(offload=False)
