import gc

import pytest
import torch

import ts_integrations as ts
from tests.harness import loops, models
from tests.harness.models import MiB
from tests.harness.parity import assert_same_bits, snapshot


def _usage(optimizer):
    optimizer.synchronize()
    while gc.collect():
        pass
    return torch.cuda.memory_allocated(), ts.pinned_stats()


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
@pytest.mark.parametrize("phase", ["forward", "backward"])
def test_an_exception_in_a_pass_leaves_the_engine_usable_and_leaks_nothing(cuda, phase, error):
    def fail(*args):
        raise error

    def fail_in_backward(module, args, output):
        output.register_hook(fail)

    def run(fails):
        model, optimizer = loops.build(True, cuda, **loops.EVERYTHING)
        loops.train(model, optimizer, accumulate=2)
        before = _usage(optimizer)
        if fails:
            hook = model.blocks[2].up.register_forward_hook(fail if phase == "forward" else fail_in_backward)
            with pytest.raises(error):
                loops.backward(model, 0)
            hook.remove()
            optimizer.zero_grad()
            assert all(param.is_leaf for param in model.parameters())
            assert torch._C._autograd._top_saved_tensors_default_hooks(True) is None
        loops.train(model, optimizer, accumulate=2)
        assert _usage(optimizer) == before
        return snapshot(model)

    assert_same_bits(run(fails=True), run(fails=False))


@pytest.mark.parametrize("length", [300, 450, 4000])
def test_running_out_of_memory_leaves_the_engine_usable_for_the_next_batch(cuda, sim, device_limit, length):
    def run(fails):
        model = models.net(width=128, depth=8)
        _, optimizer = ts.wrap(model, torch.optim.AdamW(model.parameters()), device=cuda)
        loops.train(model, optimizer)
        before = _usage(optimizer)[0]
        if fails:
            with pytest.raises(torch.OutOfMemoryError):
                loops.backward(model, 0, (4, length))
            optimizer.zero_grad()
        loops.train(model, optimizer)
        assert _usage(optimizer)[0] <= before
        return snapshot(model)

    expected = run(fails=False)
    device_limit(8 * MiB)
    assert_same_bits(run(fails=True), expected)
