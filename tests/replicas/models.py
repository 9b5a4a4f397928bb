"""Checkpoints for tests, and ways to run them in the engine and in transformers."""

import asyncio
import contextlib
import json
import random
from dataclasses import replace
from functools import cache

import torch
import transformers
from huggingface_hub import snapshot_download
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers

from sordino.replicas.engine.worker import EngineWorker
from sordino.replicas.executor.batch import Chunk
from sordino.replicas.executor.runner import Runner
from sordino.replicas.model.checkpoint import inspect_checkpoint
from sordino.replicas.protocol.request import EngineRequest, blocks_for
from sordino.replicas.protocol.sampling_params import SamplingParams
from sordino.replicas.protocol.settings import EngineSettings

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
DISTILGPT2 = "distilbert/distilgpt2"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
VOCAB_SIZE = 300
EOS = 256


@cache
def download(name):
    return snapshot_download(name, allow_patterns=["*.json", "*.safetensors", "*.txt", "*.jinja"])


def byte_level_tokenizer():
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({piece: n for n, piece in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["</s>"])
    return tokenizer


def sentencepiece_tokenizer():
    """Built like Llama 2's: a marker for spaces, and bytes for unknown characters."""
    letters = "▁abcdefghijklmnopqrstuvwxyz"
    pieces = [*(f"<0x{byte:02X}>" for byte in range(256)), "</s>", *letters, "▁w", "▁a"]
    merges = [("▁", "w"), ("▁", "a")]
    vocab = {piece: n for n, piece in enumerate(pieces)}
    tokenizer = Tokenizer(models.BPE(vocab, merges, byte_fallback=True))
    spaces = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    tokenizer.normalizer = normalizers.Sequence(spaces)
    tokenizer.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1),
        ]
    )
    tokenizer.add_special_tokens(["</s>"])
    return tokenizer


def save_tiny(
    folder, family="llama", shard_size="1GB", dtype=torch.float32, spread=0.15, **overrides
):
    """A random two-layer model. Its odd widths leave tails in vectorised loops."""
    if family == "gpt2":
        shape = {"n_embd": 72, "n_head": 3, "n_layer": 2, "n_inner": 100, "n_positions": 1024}
    else:
        shape = {
            "hidden_size": 72,
            "intermediate_size": 100,
            "num_hidden_layers": 2,
            "num_attention_heads": 6,
            "num_key_value_heads": 2,
            "max_position_embeddings": 1024,
        }
    ids = {"vocab_size": VOCAB_SIZE, "bos_token_id": EOS, "eos_token_id": EOS, "pad_token_id": None}
    config = transformers.AutoConfig.for_model(family, **(shape | ids | overrides))
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config)
    with torch.no_grad():  # or biases would be 0 and norms 1, and forgetting them would pass
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter), alpha=spread)
    model.to(dtype).save_pretrained(folder, max_shard_size=shard_size)
    byte_level_tokenizer().save(str(folder / "tokenizer.json"))
    return str(folder)


def save_tiny_embedder(folder, family="bert", pooling="mean", dense=False):
    """As sentence-transformers saves one, with MiniLM's tokenizer."""
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    tokenizer = transformers.AutoTokenizer.from_pretrained(download(MINILM))
    shape = {"hidden_size": 72, "intermediate_size": 100, "hidden_dim": 100}
    heads = {"num_hidden_layers": 2, "num_attention_heads": 6, "num_key_value_heads": 6}
    ids = {"vocab_size": len(tokenizer), "pad_token_id": 0, "max_position_embeddings": 512}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **shape, **heads, **ids)
    model = transformers.AutoModel.from_config(config)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter), alpha=0.15)
    for each in (model, tokenizer):
        each.save_pretrained(folder)
    parts = [modules.Transformer(str(folder), max_seq_length=400), modules.Pooling(72, pooling)]
    if dense:
        parts += [modules.Dense(parts[1].get_embedding_dimension(), 10), modules.Normalize()]
    SentenceTransformer(modules=parts).save(str(folder), create_model_card=False)
    return str(folder)


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def reference_model(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()


def reference_greedy(model, prompt, max_tokens):
    ids = torch.tensor([prompt])
    output = model.generate(
        input_ids=ids,
        attention_mask=torch.ones_like(ids),
        do_sample=False,
        max_new_tokens=max_tokens,
    )
    return output[0, len(prompt) :].tolist()


def reference_greedy_together(model, prompts, max_tokens):
    """Answer the prompts in one batch, which reads the weights once for all of them."""
    eos, width = model.config.eos_token_id, max(map(len, prompts))
    masks = [[0] * (width - len(each)) + [1] * len(each) for each in prompts]
    output = model.generate(
        input_ids=torch.tensor([[eos] * (width - len(each)) + each for each in prompts]),
        attention_mask=torch.tensor(masks),
        do_sample=False,
        max_new_tokens=max_tokens,
    )
    answers = output[:, width:].tolist()
    return [each[: each.index(eos) + 1] if eos in each else each for each in answers]


def random_prompt(length, seed=0):
    return tuple(random.Random(seed).choices(range(EOS), k=length))


def make_request(prompt, max_tokens=8, scope="a", **sampling):
    sampling = {"temperature": 0, "ignore_eos": True} | sampling
    return EngineRequest(
        "job", tuple(prompt), SamplingParams(max_tokens, **sampling), scope, scope.encode(), scope
    )


def start(folder, **settings):
    return contextlib.closing(EngineWorker(EngineSettings(folder, **{"device": "cpu"} | settings)))


class Replaying:
    """Gives a real engine's answer, and gives it at once when it is asked the same again."""

    def __init__(self, worker):
        self._worker, self._made = worker, {}

    async def generate(self, request):
        sampling = request.sampling
        if sampling.temperature == 0:
            sampling = replace(sampling, seed=0)
        if (key := (request.prompt, sampling)) not in self._made:
            self._made[key] = [each async for each in self._worker.generate(request)]
        for output in self._made[key]:
            yield output


def load_runner(folder, **settings):
    settings = EngineSettings(str(folder), **{"device": "cpu"} | settings)
    return Runner(inspect_checkpoint(str(folder)), settings)


def logits_in_chunks(runner, tokens, step, stale=0.0, stranger=0, loras=(None, None)):
    """Every token's logits, from scattered blocks that held `stale`, behind a stranger's tokens.

    `loras` are its own and the stranger's.
    """
    count = blocks_for(len(tokens)) + blocks_for(stranger)
    cache = runner.new_cache(count).fill_(stale)
    blocks = random.Random(0).sample(range(count), count)
    own, others = blocks[: blocks_for(len(tokens))], blocks[blocks_for(len(tokens)) :]
    parts = []
    for at in range(0, len(tokens), step):
        mates = [Chunk(random_prompt(stranger, at), 0, others, 0, loras[1])] if stranger else []
        part = tokens[at : at + step]
        parts.append(runner.run([*mates, Chunk(part, at, own, len(part), loras[0])], cache))
    return torch.cat(parts).cpu()


def reference_logits(folder, tokens):
    with torch.no_grad():
        return reference_model(folder)(torch.tensor([tokens])).logits[0]


class Answer(list):
    """A request's tokens, and beside them the hits that the operator is told of."""

    def __init__(self, outputs):
        super().__init__(output.token for output in outputs)
        self.cached_tokens = outputs[-1].cached_tokens


async def collect(worker, request):
    return Answer([output async for output in worker.generate(request)])


async def together(worker, requests):
    return await asyncio.gather(*(collect(worker, request) for request in requests))


def ids(tokens):
    return [token.id for token in tokens]
