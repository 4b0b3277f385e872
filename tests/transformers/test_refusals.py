"""What cannot work is refused when the Trainer is built, with the alternative."""

import pytest
import torch
from accelerate import Accelerator, DistributedType, ParallelismConfig
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, Trainer

import ts_integrations as ts
from tests.harness.models import llama
from tests.harness.parity import assert_same_bits
from tests.transformers.scenarios import IS_VERSION_4, arguments, build
from ts_integrations.transformers import TrainStreamCallback

pytestmark = pytest.mark.usefixtures("cuda")


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("deepspeed", "zero3.json", "DeepSpeed.*Remove --deepspeed"),
        ("_n_gpu", 2, "DataParallel.*torchrun --nproc-per-node 2 "),
    ],
)
def test_another_way_of_spreading_the_model_is_refused(name, value, message):
    args, model = arguments(True), llama()
    setattr(args, name, value)  # The constructor would want DeepSpeed, or several GPUs.
    with pytest.raises(ts.UnsupportedError, match=message):
        Trainer(model, args)
    assert model.device.type == "cpu"


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("distributed_type", DistributedType.FSDP, "FSDP.*MULTI_GPU"),
        ("fp8_enabled", True, "Use bf16"),
        ("device", torch.device("mps"), "mps.*CUDA or the CPU.*--use_cpu"),
        ("parallelism_config", ParallelismConfig(tp_size=2), "parallelism_config that splits"),
        ("parallelism_config", ParallelismConfig(dp_shard_size=2, cp_size=2), "parallelism_config"),
    ],
)
def test_what_the_launcher_has_chosen_is_checked_too(monkeypatch, name, value, message):
    create = Trainer.create_accelerator_and_postprocess

    def create_and_claim(trainer):  # These set-ups need other packages, or several GPUs.
        create(trainer)
        monkeypatch.setattr(Accelerator, name, property(lambda self: value), raising=False)

    monkeypatch.setattr(Trainer, "create_accelerator_and_postprocess", create_and_claim)
    model = llama()
    with pytest.raises(ts.UnsupportedError, match=message):
        build(True, model=model)
    assert model.device.type == "cpu"


@pytest.mark.skipif(IS_VERSION_4, reason="Models say that they were sharded since transformers 5")
@pytest.mark.parametrize("has_adapters", [False, True])
def test_a_model_that_was_sharded_as_it_was_loaded_is_refused(has_adapters):
    model = llama()
    model._is_distributed_loading_by_transformers = True  # What from_pretrained sets, given several GPUs.
    if has_adapters:
        model = get_peft_model(model, LoraConfig())
    with pytest.raises(ts.UnsupportedError, match=r"sharded.*without distributed_config"):
        build(True, model=model)


def test_a_model_that_device_map_has_split_is_refused():
    llama().save_pretrained("model")
    model = AutoModelForCausalLM.from_pretrained("model", device_map={"model": 0, "lm_head": "cpu"})
    with pytest.raises(ts.UnsupportedError, match=r"placed this model on 0, cpu.*without device_map"):
        build(True, model=model)


def test_an_unsupported_optimizer_is_refused_before_any_weight_changes():
    model = llama()
    trainer = build(True, model=model, trainer={"optimizers": (torch.optim.LBFGS(model.parameters()), None)})
    with pytest.raises(ts.UnsupportedError, match="LBFGS"):
        trainer.train()
    assert_same_bits(model, llama())


def test_an_optimizer_of_another_model_is_refused():
    trainer = build(True, trainer={"optimizers": (torch.optim.AdamW(llama().parameters()), None)})
    with pytest.raises(ts.UnsupportedError, match="none of the model's parameters"):
        trainer.train()


def test_the_callback_does_not_let_a_trainer_that_bypasses_it_train_unoffloaded():
    trainer = build(False)
    trainer.add_callback(TrainStreamCallback())
    with pytest.raises(ts.UnsupportedError, match="nothing is offloaded"):
        Trainer.train.__wrapped__(trainer)
