"""The class that vLLM is given as `--scheduler-cls`. It runs the passes that its replica plans.

The replica keeps the requests, the blocks and the clock, with the built-in engine's code. So this
is the only module that knows vLLM's private interface, and it holds no policy.

vLLM's own scheduler serves the first call to its API, whose answer the replica's check compares
with the class's. From then on, vLLM waits here for passes.
"""

import os
from multiprocessing.connection import Client
from typing import Any

import numpy as np
from msgspec import msgpack
from vllm.lora.request import LoRARequest
from vllm.sampling_params import SamplingParams
from vllm.v1.core.sched.output import GrammarOutput, NewRequestData, SchedulerOutput
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.kv_cache_interface import AttentionSpec

from .messages import SOCKET_VARIABLE, Continued, Drawn, Hello, Pass, Started

_NULL_BLOCKS = 1  # vLLM pads its tables with its first block


class ReplicaScheduler(Scheduler):  # type: ignore[misc]
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._replica = Client(os.environ[SOCKET_VARIABLE], "AF_UNIX")
        self._decoder, self._is_awake = msgpack.Decoder(Pass), False
        self._pass: Pass | None = None  # that is under way
        self._refused: set[str] = set()
        self._listing: set[str] = set()  # the requests that want logprobs
        # A release that has only the second model runner does not say which it uses.
        self._takes_answers: bool = getattr(self, "use_v2_model_runner", True)
        hello = Hello(
            blocks=self.kv_cache_config.num_blocks - _NULL_BLOCKS,
            block_tokens=self.block_size,
            takes_answers=self._takes_answers,
            unsuited=self._unsuited(),
        )
        self._replica.send_bytes(msgpack.encode(hello))

    def has_requests(self) -> bool:
        has_own = super().has_requests()
        self._is_awake = self._is_awake or has_own
        return has_own or (self._is_awake and not self._replica.closed)

    def schedule(self, *args: Any, **kwargs: Any) -> SchedulerOutput:
        if super().has_requests():
            return super().schedule(*args, **kwargs)
        try:
            self._pass = self._decoder.decode(self._replica.recv_bytes())
        except (EOFError, ConnectionError):
            self._replica.close()
            self._pass = Pass()
        self._refused.clear()
        self._listing.difference_update(self._pass.dropped)
        output = SchedulerOutput.make_empty()
        output.finished_req_ids = set(self._pass.dropped)
        output.num_common_prefix_blocks = [0]
        output.has_structured_output_requests = bool(self._pass.masks)
        for started in self._pass.started:
            self._start(started, output)
        for continued in self._pass.continued:
            _continue(continued, output)
        output.total_num_scheduled_tokens = sum(output.num_scheduled_tokens.values())
        return output

    def get_grammar_bitmask(self, output: SchedulerOutput) -> GrammarOutput | None:
        if self._pass is None or not self._pass.masks:
            return None
        masks = self._pass.masks
        words = np.frombuffer(bytearray().join(masks.values()), np.int32)
        return GrammarOutput(list(masks), words.reshape(len(masks), -1))

    def update_from_output(self, output: SchedulerOutput, result: Any) -> Any:
        if self._pass is None:
            return super().update_from_output(output, result)
        self._pass, drawn = None, Drawn({}, {})
        for index, request in enumerate(result.req_ids):
            if request in self._refused:
                continue
            (drawn.tokens[request],) = result.sampled_token_ids[index]
            if request in self._listing:
                listed = result.logprobs.slice_request(index, 1)
                tokens, logprobs = listed.logprob_token_ids[0], listed.logprobs[0]
                drawn.logprobs[request] = list(zip(tokens.tolist(), logprobs.tolist(), strict=True))
        if not self._replica.closed:
            self._replica.send_bytes(msgpack.encode(drawn))
        return {}

    def _unsuited(self) -> str:
        config, groups = self.vllm_config, self.kv_cache_config.kv_cache_groups
        if config.speculative_config:
            return "it drafts tokens"
        if config.scheduler_config.async_scheduling:
            return "it schedules asynchronously"
        if config.parallel_config.pipeline_parallel_size > 1:
            return "it runs a pipeline"
        if len(groups) != 1 or not isinstance(groups[0].kv_cache_spec, AttentionSpec):
            return "its model keeps more than one kind of state for a request"
        if self.kv_cache_config.needs_kv_cache_zeroing:
            return "its blocks must be wiped before each use"
        return ""

    def _start(self, row: Started, output: SchedulerOutput) -> None:
        try:
            sampling = SamplingParams(**row.sampling)
        except Exception:  # the type differs between releases, and any would end vLLM
            sampling = SamplingParams()
            self._refused.add(row.id)
        if sampling.logprobs is not None:
            self._listing.add(row.id)
        adapter = None
        if row.adapter:
            number, folder = row.adapter
            adapter = LoRARequest(lora_name=str(number), lora_int_id=number, lora_path=folder)
        request = NewRequestData(
            req_id=row.id,
            prompt_token_ids=row.tokens[: row.prompt_tokens],
            prefill_token_ids=row.tokens if self._takes_answers else None,
            mm_features=[],
            sampling_params=sampling,
            pooling_params=None,
            block_ids=_block_ids(row.blocks),
            num_computed_tokens=row.computed,
            lora_request=adapter,
        )
        output.scheduled_new_reqs.append(request)
        output.num_scheduled_tokens[row.id] = len(row.tokens) - row.computed


def _continue(row: Continued, output: SchedulerOutput) -> None:
    cached = output.scheduled_cached_reqs
    cached.req_ids.append(row.id)
    cached.num_computed_tokens.append(row.computed)
    cached.num_output_tokens.append(row.answer_tokens)
    cached.new_block_ids.append(_block_ids(row.new_blocks) if row.new_blocks else None)
    if row.has_moved:
        cached.resumed_req_ids.add(row.id)
    output.num_scheduled_tokens[row.id] = row.tokens


def _block_ids(blocks: list[int]) -> tuple[list[int]]:
    return ([block + _NULL_BLOCKS for block in blocks],)
