"""Chooses the device that a model runs on, from the `device` setting."""

import torch

from sordino.replicas.model.unsupported import UnsupportedModelError


def choose_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    present = ["cpu", "cuda", *gpus] if gpus else ["cpu"]
    if name not in present:
        raise UnsupportedModelError(f"device {name!r} is not among {', '.join(present)}")
    return torch.device(name)
