"""Python runs this at start-up in every process under `simulator.environment()`."""

from tests.simulator import loader

loader.start_child()
