import pytest

from tests.accelerate.loops import accelerator_for, adamw, loader, train
from tests.harness import ram
from tests.harness.models import net
from tests.harness.parity import assert_same_bits, snapshot, spilling


def prepared(model, options, batches=3, **settings):
    accelerator = accelerator_for(True, options, **settings)
    return accelerator, *accelerator.prepare(model, adamw(model), loader(batches))


@pytest.mark.parametrize("state_dtype", ["float32", "bfloat16", "int8"])
def test_a_run_in_ram_resumes_on_disk_with_the_same_bits(cuda, tmp_path, state_dtype):
    unbroken = prepared(net(), {"state_dtype": state_dtype})
    train(*unbroken)
    unbroken[0].save_state(tmp_path / "saved")
    expected = train(*unbroken), snapshot(unbroken[1])

    resumed = prepared(net(seed=1), {"state_dtype": state_dtype, "offload_dir": tmp_path})
    resumed[0].load_state(tmp_path / "saved")
    with spilling("state"):
        assert_same_bits((train(*resumed), resumed[1]), expected)


def test_saving_and_resuming_take_no_copy_of_spilled_state(tmp_path):
    model = net(width=512, depth=8)
    accelerator, *run = prepared(model, {"offload_dir": tmp_path, "gradients": True}, 1, cpu=True)
    with spilling("state", "gradients"):
        train(accelerator, *run)
    with ram.peak_growth() as saving:
        accelerator.save_state(tmp_path / "saved")
    with ram.peak_growth() as loading:
        accelerator.load_state(tmp_path / "saved")
    ram.assert_state_is_not_copied(saving, model)
    ram.assert_state_is_not_copied(loading, model)
