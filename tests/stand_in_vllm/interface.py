"""The names that a scheduler class imports from `vllm`.

With the first model runner they have the shape of 0.32. With the second they have that of 0.36,
which has no other runner and has dropped what only the first needed.
"""

from dataclasses import dataclass, field
from types import ModuleType, SimpleNamespace
from typing import NamedTuple


@dataclass(kw_only=True)
class SamplingParams:
    max_tokens: int = 16
    min_tokens: int = 0
    stop_token_ids: list = field(default_factory=list)
    temperature: float = 1
    top_p: float = 1
    top_k: int = 0
    min_p: float = 0
    seed: int | None = None
    frequency_penalty: float = 0
    presence_penalty: float = 0
    repetition_penalty: float = 1
    logit_bias: dict | None = None
    logprobs: int | None = None

    def __post_init__(self):
        if not (self.temperature <= 2 and self.top_p > 0 and self.min_tokens <= self.max_tokens):
            raise ValueError("a sampling parameter is out of range")


class LoRARequest(NamedTuple):
    lora_name: str
    lora_int_id: int
    lora_path: str


@dataclass
class NewRequestData:
    req_id: str
    prompt_token_ids: list
    mm_features: list
    sampling_params: SamplingParams
    pooling_params: None
    block_ids: tuple
    num_computed_tokens: int
    lora_request: LoRARequest | None
    prefill_token_ids: list | None


class GrammarOutput(NamedTuple):
    structured_output_request_ids: list
    grammar_bitmask: object


class Logprobs(NamedTuple):
    logprob_token_ids: object
    logprobs: object

    def slice_request(self, index, positions):
        return Logprobs(*(rows[index : index + positions] for rows in self))


class AttentionSpec:
    pass


class Scheduler:
    """vLLM's own scheduler. The API answers its calls, so it only counts them."""

    def __init__(self, args, blocks):
        self._args, self.calls, self.block_size = args, 0, args.block_size
        if not args.is_v2:
            self.use_v2_model_runner = False
        self.vllm_config = SimpleNamespace(
            speculative_config=None,
            scheduler_config=SimpleNamespace(async_scheduling=not args.no_async_scheduling),
            parallel_config=SimpleNamespace(pipeline_parallel_size=args.pipeline_parallel_size),
        )
        self.kv_cache_config = SimpleNamespace(
            num_blocks=blocks,
            kv_cache_groups=[SimpleNamespace(kv_cache_spec=AttentionSpec())],
            needs_kv_cache_zeroing=False,
        )

    def has_requests(self):
        return self.calls > 0

    def schedule(self, throttles_prefills):
        return _empty_output(self._args)

    def update_from_output(self, output, result):
        self.calls -= 1
        return {}


def modules(args):
    """Return what to put in `sys.modules`."""
    output = SimpleNamespace(make_empty=lambda: _empty_output(args))
    contents = {
        "vllm": {},
        "vllm.lora.request": {"LoRARequest": LoRARequest},
        "vllm.sampling_params": {"SamplingParams": SamplingParams},
        "vllm.v1.core.sched.output": {
            "GrammarOutput": GrammarOutput,
            "NewRequestData": NewRequestData,
            "SchedulerOutput": output,
        },
        "vllm.v1.core.sched.scheduler": {"Scheduler": Scheduler},
        "vllm.v1.kv_cache_interface": {"AttentionSpec": AttentionSpec},
    }
    if args.flaw == "moved-a-module":
        del contents["vllm.lora.request"]
    made = {name: ModuleType(name) for name in contents}
    for name, module in made.items():
        vars(module).update(contents[name])
    return made


def _empty_output(args):
    cached = SimpleNamespace(
        req_ids=[], new_block_ids=[], num_computed_tokens=[], num_output_tokens=[]
    )
    if not args.is_v2:
        cached.resumed_req_ids = set()
    if args.flaw == "renamed-a-field":
        cached.block_ids = vars(cached).pop("new_block_ids")
    return SimpleNamespace(
        scheduled_new_reqs=[],
        scheduled_cached_reqs=cached,
        num_scheduled_tokens={},
        total_num_scheduled_tokens=0,
        finished_req_ids=set(),
    )
