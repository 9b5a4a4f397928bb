"""vLLM's worker, over the built-in kernels. It fails on all that would break or mislead a real one.

The first model runner keeps any number of requests, and each has a random generator. The second has
`--max-num-seqs` slots, draws by seed and position, and counts the computed tokens itself.
"""

from collections import Counter
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np

from sordino.replicas.executor.batch import Chunk
from sordino.replicas.executor.runner import Runner
from sordino.replicas.executor.sampling import log_softmax, most_likely, sample
from sordino.replicas.model.adapter import read_adapter
from sordino.replicas.model.checkpoint import inspect_checkpoint
from sordino.replicas.protocol.request import BLOCK_TOKENS, blocks_for
from sordino.replicas.protocol.settings import EngineSettings
from tests.stand_in_vllm.interface import Logprobs

MOST_BIASES, MOST_STOP_TOKENS = 1024, 128  # for the second runner


@dataclass
class Request:
    tokens: list
    prompt_tokens: int
    computed: int
    blocks: list
    sampling: object
    adapter: object

    @property
    def answer(self):
        return self.tokens[self.prompt_tokens :]


class Worker:
    def __init__(self, args, blocks):
        settings = EngineSettings(str(args.model), "cpu", threads=1, adapters=args.limits)
        self.args, self.blocks, self.parts = args, blocks, args.block_size // BLOCK_TOKENS
        self.runner = Runner(inspect_checkpoint(str(args.model)), settings)
        self.cache = self.runner.new_cache(blocks * max(1, self.parts)).zero_()
        self.requests, self.loras = {}, {}

    def execute(self, output, masks):
        for name in output.finished_req_ids:
            del self.requests[name]
        for new in output.scheduled_new_reqs:
            self.add(new)
        if not (counts := output.num_scheduled_tokens):
            return SimpleNamespace(req_ids=[], sampled_token_ids=[], logprobs=None)
        self.update(output.scheduled_cached_reqs)
        self.check(output)
        names = sorted(counts, key=counts.get)  # it orders a batch as it likes
        rows = [self.requests[name] for name in names]
        chunks = [self.chunk(self.requests[name], counts[name]) for name in names]
        logits = self.runner.run(chunks, self.cache).numpy().copy()
        if not self.args.is_invariant:
            logits *= 1 + 1e-6 * len(rows)
        if self.args.flaw == "changes-above-64-rows" and len(rows) > 64:
            logits *= 1 + 1e-6
        if masks and self.args.flaw != "ignores-masks":
            for name, words in zip(*masks, strict=True):
                assert len(words) == blocks_for(logits.shape[1], 32), "a mask has the wrong width"
                allowed = np.unpackbits(words.view(np.uint8), bitorder="little")
                logits[names.index(name), allowed[: logits.shape[1]] == 0] = -np.inf
        drawn = [self.draw(*each) for each in zip(rows, chunks, logits.copy(), strict=True)]
        listed = self.logprobs(rows, drawn, logits)
        return SimpleNamespace(req_ids=names, sampled_token_ids=drawn, logprobs=listed)

    def add(self, new):
        assert new.req_id not in self.requests, "an id is used twice"
        tokens, sampling = new.prompt_token_ids, new.sampling_params
        if self.args.is_v2:
            assert len(self.requests) < self.args.max_num_seqs, "no slot is free"
            assert new.prefill_token_ids[: len(tokens)] == tokens
            assert len(sampling.logit_bias or ()) <= MOST_BIASES
            assert len(set(sampling.stop_token_ids)) <= MOST_STOP_TOKENS
            tokens = new.prefill_token_ids
        self.requests[new.req_id] = Request(
            tokens=list(tokens),
            prompt_tokens=len(new.prompt_token_ids),
            computed=new.num_computed_tokens,
            blocks=list(new.block_ids[0]),
            sampling=sampling,
            adapter=new.lora_request,
        )

    def update(self, cached):
        columns = cached.new_block_ids, cached.num_computed_tokens, cached.num_output_tokens
        for name, blocks, computed, answered in zip(cached.req_ids, *columns, strict=True):
            request = self.requests[name]
            assert answered == len(request.answer), "the answer's length is wrong"
            if not self.args.is_v2 and name in cached.resumed_req_ids:
                request.blocks, request.computed = list(blocks[0]), computed
                continue
            assert computed == request.computed, "the count of computed tokens is wrong"
            request.blocks += blocks[0] if blocks else []

    def check(self, output):
        counts, args = output.num_scheduled_tokens, self.args
        new = [each.req_id for each in output.scheduled_new_reqs]
        assert sorted(counts) == sorted(new + output.scheduled_cached_reqs.req_ids)
        assert len(counts) <= args.max_num_seqs and min(counts.values()) > 0
        assert sum(counts.values()) == output.total_num_scheduled_tokens
        assert output.total_num_scheduled_tokens <= args.max_num_batched_tokens
        adapters = {self.requests[name].adapter for name in counts} - {None}
        assert len(adapters) <= (args.max_loras or 0), "too many adapters share a pass"

    def chunk(self, request, count):
        start, end, blocks = request.computed, request.computed + count, request.blocks
        assert end <= len(request.tokens) and end < self.args.max_model_len
        assert end <= len(blocks) * self.args.block_size, "a row has too few blocks"
        assert len(blocks) <= blocks_for(self.args.max_model_len, self.args.block_size)
        assert all(0 < block < self.blocks for block in blocks), "a block is null or unknown"
        if self.args.flaw == "ignores-blocks":
            blocks = range(1, len(blocks) + 1)
        parts = [block * self.parts + part for block in blocks for part in range(self.parts)]
        return Chunk(request.tokens[start:end], start, parts, 1, self.lora(request.adapter))

    def lora(self, adapter):
        if self.args.flaw == "ignores-adapters":
            return None
        if adapter is None:  # as vLLM 0.32 does on a CPU
            return next(reversed(self.loras.values()), None)
        if adapter.lora_int_id not in self.loras:
            pairs, _ = read_adapter(adapter.lora_path, self.args.limits)
            self.loras[adapter.lora_int_id] = self.runner.load_lora(pairs)
        return self.loras[adapter.lora_int_id]

    def draw(self, request, chunk, logits):
        """Advance a request, and return the list of the tokens that it drew."""
        request.computed, sampling = chunk.end, request.sampling
        if chunk.end < len(request.tokens):
            is_seeded = sampling.temperature and sampling.seed is not None
            assert self.args.is_v2 or not is_seeded, "a row with a seed draws nothing"
            return []
        if self.args.flaw != "ignores-biases":
            for token, bias in (sampling.logit_bias or {}).items():
                logits[token] += bias
        if len(request.answer) < sampling.min_tokens:
            logits[sampling.stop_token_ids] = -np.inf
        seen, penalty = list(set(request.tokens)), sampling.repetition_penalty
        logits[seen] = np.where(logits[seen] > 0, logits[seen] / penalty, logits[seen] * penalty)
        for token, count in Counter(request.answer).items():
            logits[token] -= sampling.presence_penalty + sampling.frequency_penalty * count
        # A generator's state is the number of its draws.
        number = chunk.end if self.args.is_v2 else len(request.answer)
        seeded = SimpleNamespace(**vars(sampling) | {"seed": sampling.seed or 0})
        if self.args.flaw == "ignores-top-p":
            seeded.top_p = 1
        request.tokens.append(sample(logits, seeded, number))
        return request.tokens[-1:]

    def logprobs(self, rows, drawn, logits):
        """List as many for every row as any row asks for."""
        asked = [row.sampling.logprobs for row in rows if row.sampling.logprobs is not None]
        if not asked:
            return None
        tokens = np.array(
            [
                [*(own or [0]), *most_likely(row, max(asked))]
                for own, row in zip(drawn, logits, strict=True)
            ]
        )
        values = [log_softmax(row)[own] for own, row in zip(tokens, logits, strict=True)]
        return Logprobs(tokens, np.array(values))
