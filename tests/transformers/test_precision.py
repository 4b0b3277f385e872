import pytest
import torch

from tests.harness.models import llama
from tests.harness.parity import MasterAdamW, assert_parity
from tests.transformers.scenarios import EVERYTHING, both_placements, build, fit

pytestmark = pytest.mark.usefixtures("cuda")

# A last-bit difference in a weight can change a 16-bit rounding in the next forward pass.
HALF = {"atol": 3e-4, "rtol": 1e-2}


@both_placements
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_autocast_matches_stock(options, precision):
    assert_parity(lambda offload: fit(build(offload, options, **{precision: True})), **HALF)


@both_placements
def test_bf16_weights_match_adamw_on_master_weights(options):
    def scenario(offload):
        masters = {"optimizer_cls_and_kwargs": (MasterAdamW, {"lr": 1e-3, "eps": 1e-6})}
        model = llama().to(torch.bfloat16)
        return fit(build(offload, options, model=model, trainer=None if offload else masters))

    model, _ = assert_parity(scenario, **HALF)
    assert model.dtype == torch.bfloat16


@both_placements
def test_an_fp16_overflow_skips_the_step_and_halves_the_scale(options):
    def scenario(offload):
        trainer = build(offload, options, fp16=True)
        factors = iter([1, 1, 1, torch.inf, 1])
        trainer.model.model.embed_tokens.weight.register_hook(lambda grad: grad * next(factors))
        model, history = fit(trainer)
        return model, [log["learning_rate"] for log in history], trainer.accelerator.scaler.get_scale()

    *_, scale = assert_parity(scenario, **HALF)
    assert scale == 2**15


def test_a_second_fp16_run_keeps_offloading():
    def scenario(offload):
        trainer = build(offload, fp16=True)
        trainer.train()
        return fit(trainer)

    assert_parity(scenario, **HALF)


def test_full_bf16_evaluation_after_training_matches_stock():
    def scenario(offload):
        trainer = build(offload, EVERYTHING, bf16_full_eval=True)
        trainer.train()
        return trainer.evaluate()["eval_loss"], trainer.model

    assert_parity(scenario, **HALF)
