"""No way of writing a flag that vLLM takes gets past the config's reading of it."""

import pytest

from sordino.app.config.engines import Engine


def engine(args):
    return Engine(backend="vllm", args=args)


@pytest.mark.parametrize(
    ("args", "reason"),
    [
        ("--hos 0.0.0.0", "private socket"),
        ("--por=80", "private socket"),
        ("--api_k secret", "private socket"),
        ("--data-p 2", "private socket"),
        ("-dpl 2", "private socket"),
        ("-n 2", "private socket"),
        ("-n2", "private socket"),
        ("--kv-t.kv_connector secret", "private socket"),
        ("--kv_events_config.endpoint=secret", "private socket"),
        ("--ec-transfer-config {}", "private socket"),
        ("--", "private socket"),
        ("--model.x secret", "names the model"),
        ("--served other", "names the model"),
        ("--tokens-only", "names the model"),
        ("--enable-log-req", "tenants' text"),
        ("--enable_log_o", "tenants' text"),
        ("--ot http://collector", "tenants' text"),
        ("--scheduler-cls a.B", "Sordino sets its own"),
        ("--scheduler_c=a.B", "Sordino sets its own"),
        ("--max-model 4096", "in full, as --max-model-len"),
        ("--max_num_seq=4", "in full, as --max-num-seqs"),
        ("--max-num-b 512", "in full, as --max-num-batched-tokens"),
        ("--pipe 2", "in full, as --pipeline-parallel-size"),
        ("--max-model-len.x 4096", "needs a plain number"),
    ],
)
def test_a_flag_is_refused_however_it_is_written(args, reason):
    with pytest.raises(ValueError, match=reason) as refusal:
        engine(args)
    assert "secret" not in refusal.value.errors()[0]["msg"]


@pytest.mark.parametrize(
    "args",
    [
        "--model-impl vllm --tokenizer-mode hf --config-format hf",
        "--scheduling-policy priority --scheduler-reserve-full-isl",
        "--max-num-scheduled-tokens 64 --max-logprobs -1",
        "--no-enable-log-requests --enable-lora",
        "--dty half --gpu-mem=0.5",
        "-tp 2 -pp 2 -dcp 2 -q fp8 -O3 -cc.mode=3",
        "--kv-cache-dtype fp8 --speculative-config.max_model_len 64",
    ],
)
def test_flags_that_only_resemble_those_are_passed_on(args):
    given = engine(args)
    assert (given.args, given.context_tokens, given.max_rows) == (args.split(), None, 64)
