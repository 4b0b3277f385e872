import logging
import warnings

import pytest

from tests.lightning.scripts import STREAMED


@pytest.fixture(autouse=True)
def _no_advice():
    """Lightning's tips about data loaders and logging say nothing about these tests."""
    for message in ("does not have many workers", "LeafSpec", "but have no", "GPU available but not used"):
        warnings.filterwarnings("ignore", f".*{message}")


@pytest.fixture(params=[None, STREAMED], ids=["auto", "streamed"])
def options(request):
    """A tiny model stays resident under auto, so scenarios also run with everything leaving."""
    return request.param


@pytest.fixture
def summaries():
    """The lines that trainstream has logged through Lightning's loggers."""
    lines = []

    class Collect(logging.Handler):
        def emit(self, record):
            if record.getMessage().startswith("trainstream"):
                lines.append(record.getMessage())

    handler = Collect()
    names = ("lightning.pytorch", "lightning.fabric", "pytorch_lightning", "lightning_fabric")
    for name in names:
        logging.getLogger(name).addHandler(handler)
    yield lines
    for name in names:
        logging.getLogger(name).removeHandler(handler)
