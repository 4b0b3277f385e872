"""Ordinary PyTorch on the device."""

import copy
import io
import weakref

import pytest
import torch
from torch import nn


def train(device, dtype):
    torch.manual_seed(0)
    block = nn.TransformerEncoderLayer(16, 2, 32, dropout=0.0, batch_first=True)
    model = nn.Sequential(nn.Embedding(32, 16), block, nn.Conv1d(8, 8, 1), nn.Linear(16, 32)).to(
        device, dtype
    )
    optimizer = torch.optim.AdamW(model.parameters(), foreach=False)
    for tokens in torch.randint(32, (3, 4, 8)).to(device):
        nn.functional.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten()).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        optimizer.zero_grad()
    return model.cpu().state_dict()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_training_is_bit_equal_to_the_cpus(dtype, sim, cuda):
    torch.testing.assert_close(train(cuda, dtype), train("cpu", dtype), rtol=0, atol=0)


def test_grad_scaler_skips_an_overflowing_step_under_autocast(cuda):
    model = nn.Linear(4, 4, device=cuda)
    optimizer, scaler = (
        torch.optim.AdamW(model.parameters(), fused=True),
        torch.amp.GradScaler(init_scale=4.0),
    )
    for value, stepped in [(torch.inf, False), (1.0, True)]:
        before = model.weight.clone()
        with torch.autocast("cuda"):
            logits = model(torch.full((2, 4), value, device=cuda))
            loss = logits.log_softmax(-1)[:, 0].sum()
        assert (logits.dtype, loss.dtype) == (torch.float16, torch.float32)
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        assert torch.equal(model.weight, before) != stepped
    assert scaler.get_scale() == 2


def save_and_load(value):
    file = io.BytesIO()
    torch.save(value, file)
    return torch.load(io.BytesIO(file.getvalue()))


@pytest.mark.parametrize("duplicate", [save_and_load, copy.deepcopy])
def test_a_duplicate_keeps_its_device_and_its_views(duplicate, cuda):
    original = torch.arange(6.0, device=cuda)
    whole, part = duplicate([original, original[2:]])
    assert torch.equal(whole, original)
    assert part.data_ptr() == whole[2:].data_ptr() != original[2:].data_ptr()


def test_restoring_the_rng_state_repeats_the_draw(cuda):
    torch.cuda.manual_seed_all(1)
    states = torch.cuda.get_rng_state_all()
    first = torch.rand(4, device=cuda)
    torch.cuda.set_rng_state_all(states)
    assert torch.equal(torch.rand(4, device=cuda), first)


def test_mixing_devices_is_an_error(cuda):
    with pytest.raises(RuntimeError, match="Expected all tensors to be on the same device"):
        torch.ones(2, device=cuda) + torch.ones(2)


def test_streams_and_events_have_the_cuda_types(cuda):
    stream = torch.cuda.Stream(cuda, priority=-1)
    with stream:
        assert torch.cuda.current_stream() == stream != torch.cuda.default_stream()
        assert isinstance(torch.cuda.current_stream(), torch.cuda.Stream)
    assert isinstance(stream.record_event(), torch.cuda.Event)
    assert torch.cuda.get_device_name(cuda)


def test_a_parameter_moves_between_devices_through_data(cuda):
    parameter = nn.Parameter(torch.ones(4))
    for device in (cuda, torch.device("cpu")):
        parameter.data = parameter.data.to(device)
        assert (parameter * 2).device == device


def test_a_storage_can_be_shared_and_weakly_referenced(cuda):
    tensor = torch.arange(6.0, device=cuda)
    storage = weakref.ref(tensor.untyped_storage())
    view = torch.empty(0, device=cuda).set_(storage(), 1, (2,), (3,))
    del tensor
    assert view.tolist() == [1, 4]
    assert storage() is view.untyped_storage()
    del view
    assert storage() is None


def test_using_a_released_storage_is_an_error(sim, cuda):
    tensor = torch.ones(4, device=cuda)
    tensor.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="illegal memory access"):
        tensor.sum()
    tensor.untyped_storage().resize_(tensor.nbytes)
    assert tensor.isnan().all()


def test_a_wrapper_subclass_can_stand_in_for_a_gradient(cuda):
    class Twos(torch.Tensor):
        @classmethod
        def __torch_dispatch__(cls, op, types, args, kwargs=None):
            plain = [torch.full((4,), 2.0, device=cuda) if isinstance(each, cls) else each for each in args]
            return op(*plain, **kwargs or {})

    parameter = nn.Parameter(torch.ones(4, device=cuda))
    parameter.grad = torch.Tensor._make_wrapper_subclass(Twos, (4,), device=cuda)
    assert parameter.grad.norm() == 4
    assert torch.zeros(4, pin_memory=True).copy_(parameter.grad).sum() == 8


def test_histc_counts_integers(cuda):
    assert torch.histc(torch.tensor([0, 2, 2], device=cuda), bins=3, min=0, max=2).tolist() == [1, 0, 2]
