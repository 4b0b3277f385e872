import os
from unittest import mock

import pytest

from tests.accelerate.loops import forget_state


@pytest.fixture(autouse=True)
def _fresh_accelerate():
    """Accelerate keeps its settings in singletons and in the environment."""
    forget_state()
    with mock.patch.dict(os.environ):
        yield
    forget_state()
