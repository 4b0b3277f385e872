"""Ways in which a checkpoint's file goes bad, each with the error that it should get."""

import os

import pytest
import torch


def _from_a_newer_release(path):
    saved = torch.load(path, weights_only=False)
    saved.get("optimizer_states", [saved.get("optimizer", saved)])[0]["trainstream_format"] = 2
    torch.save(saved, path)


every_spoiled_file = pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda path: os.truncate(path, os.path.getsize(path) // 2), "is cut short.*earlier checkpoint"),
        (lambda path: os.truncate(path, 0), "is cut short, at 0 bytes"),
        (_from_a_newer_release, "format 2.*Upgrade"),
    ],
    ids=["truncated", "empty", "newer"],
)
