"""Makes a model of Llama 3.1 8B's shape, with random weights and a tokenizer of its full size."""

import itertools
import json
import random
import string

import torch
import transformers
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from sordino.app.probe.canaries import words
from tests.replicas.models import EOS

LLAMA_8B = {
    "hidden_size": 4096,
    "intermediate_size": 14_336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128_256,
}
TINY = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "vocab_size": 1024,
}
COMMON = {
    "architectures": ["LlamaForCausalLM"],
    "dtype": "bfloat16",
    "max_position_embeddings": 131_072,
    "rms_norm_eps": 1e-5,
    "rope_parameters": {
        "rope_type": "llama3",
        "rope_theta": 500_000.0,
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 8192,
    },
    "bos_token_id": EOS,
    "eos_token_id": EOS,
}
SPREAD = 0.02  # as transformers starts a model
SHARD_TENSORS = 36


def make_model(job):
    """Write it a shard at a time, with the config last: a folder that has one is whole."""
    folder = job.work / job.size("llama-8b", "llama-tiny")
    folder.mkdir(exist_ok=True)
    config = transformers.LlamaConfig(**COMMON, **job.size(LLAMA_8B, TINY))
    with torch.device("meta"):
        tensors = list(transformers.LlamaForCausalLM(config).state_dict().items())
    source, files = torch.Generator(job.device).manual_seed(0), {}
    for start in range(0, len(tensors), SHARD_TENSORS):
        shard = {}
        for name, like in tensors[start : start + SHARD_TENSORS]:
            noise = torch.randn(like.shape, generator=source, device=job.device) * SPREAD
            shard[name] = (noise + 1 if like.ndim == 1 else noise).bfloat16().cpu()
        file = f"model-{start // SHARD_TENSORS:02}.safetensors"
        save_file(shard, folder / file, metadata={"format": "pt"})
        files |= dict.fromkeys(shard, file)
    index = {"metadata": {}, "weight_map": files}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    tokenizer = word_tokenizer(config.vocab_size)
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    config.save_pretrained(folder)
    job.report("model", parameters=sum(like.numel() for _, like in tensors))


def word_tokenizer(size):
    """Every token has text, and each of the probe's words is one token, as in a real model's."""
    common = sorted(set(words(10_000, random.Random(0)).split()))
    made_up = (
        "".join(letters)
        for length in itertools.count(2)
        for letters in itertools.product(string.ascii_lowercase, repeat=length)
    )
    vocab = {piece: n for n, piece in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    vocab["</s>"] = EOS
    for word in itertools.chain(common, made_up):
        if len(vocab) == size:
            break
        vocab.setdefault(f"Ġ{word}", len(vocab))
    tokenizer = Tokenizer(models.BPE(vocab, [], ignore_merges=True))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["</s>"])
    return tokenizer
