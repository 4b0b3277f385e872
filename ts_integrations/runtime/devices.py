"""Turns the ``device`` option into a device that exists."""

import torch

from ts_integrations.errors import ConfigError


def choose_device(wanted: torch.device | None) -> torch.device:
    """With None, the current GPU if there is one. A GPU always comes with its index."""
    if not torch.cuda.is_available() if wanted is None else wanted.type == "cpu":
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise ConfigError(
            f"device={wanted} was asked for, and this torch sees no GPU. "
            "Leave device out to compute on the CPU, or install a CUDA build of torch."
        )
    if wanted is None or wanted.index is None:
        return torch.device("cuda", torch.cuda.current_device())
    if wanted.index >= torch.cuda.device_count():
        raise ConfigError(
            f"device={wanted} was asked for, and there are {torch.cuda.device_count()} GPUs. "
            "Choose a lower index."
        )
    return wanted
