"""Adapters for tests, made and run by PEFT itself."""

from dataclasses import replace
from pathlib import Path

import peft
import torch

from sordino.replicas.model.adapter import inspect_adapter
from sordino.replicas.model.transformers_config import adaptable_layers
from sordino.replicas.protocol.adapters import AdapterLimits, AdapterRef
from tests.replicas.models import reference_model


def save_adapter(model, folder, seed=0, size=0.1, dtype=torch.float32, **settings):
    """`size` is that of its random weights. PEFT's own start with none of any effect."""
    settings = {"r": 8, "lora_alpha": 16, "target_modules": "all-linear"} | settings
    torch.manual_seed(seed)
    config = peft.LoraConfig(task_type="CAUSAL_LM", **settings)
    adapted = peft.get_peft_model(reference_model(model), config)
    with torch.no_grad():
        for name, parameter in adapted.named_parameters():
            if "lora_B" in name:
                parameter.normal_(std=size)
    adapted.to(dtype).save_pretrained(folder)
    return str(folder)


def reference_adapted(model, adapter):
    return peft.PeftModel.from_pretrained(reference_model(model), adapter).eval()


def limits_of(model, slots=4, max_rank=32):
    return AdapterLimits(slots, max_rank, adaptable_layers(Path(model)))


def with_adapter(request, folder, limits):
    digest = inspect_adapter(folder, limits).digest
    return replace(request, adapter=AdapterRef(f"{request.tenant}-{digest}", folder, digest))
