"""Codex CLI and Vercel's AI SDK, unchanged but for the address and key, on a scripted model.

To run these, install node/package.json somewhere, and set TEST_NODE_MODULES to its node_modules.
"""

import asyncio
import json
import os
import shutil
from pathlib import Path

import pytest

from tests.app.api.scripted import answering, call, thought
from tests.app.inputs.templates import Model, real_template

MODULES = Path(os.environ.get("TEST_NODE_MODULES", "/nonexistent"))

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        not (shutil.which("node") and MODULES.is_dir()),
        reason="needs node, and TEST_NODE_MODULES with the packages of node/package.json",
    ),
]

# Codex's first prompt has some 50,000 characters, and this model has a token for each.
# It asks in other ways for the models that it knows, so the pool answers to two of their names.
FOR_CODEX = {
    "context_tokens": 100_000,
    "pool": {"aliases": ["gpt-6.3-astra", "gpt-5.5"], "engine": {"kv_cache_tokens": 2**17}},
}
# Nothing here changes what Codex asks of a model. It only stops its calls to other hosts.
CODEX_OFFLINE = """
check_for_update_on_startup = false
analytics.enabled = false
feedback.enabled = false
otel = { exporter = "none", metrics_exporter = "none", trace_exporter = "none" }
features = { plugins = false, remote_plugin = false, apps = false, daemon_updates = false }
"""


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return Model(tmp_path_factory.mktemp("model"), real_template("qwen3"))


async def run(*command, folder, **variables):
    """Return a program's status and output. It gets no variable that could send it elsewhere."""
    process = await asyncio.create_subprocess_exec(
        *command,
        cwd=folder,
        env={"PATH": os.environ["PATH"], "HOME": str(folder), "DO_NOT_TRACK": "1"} | variables,
        stdin=asyncio.subprocess.DEVNULL,
        stdout=asyncio.subprocess.PIPE,
    )
    try:
        output, _ = await asyncio.wait_for(process.communicate(), 180)
    finally:
        if process.returncode is None:
            process.terminate()
    return process.returncode, output.decode()


async def codex(front, folder, *options, is_provider=True):
    """Return the status of one `codex exec`, and the events that it printed."""
    home, work = folder / "home", folder / "work"
    home.mkdir(parents=True), work.mkdir()
    address = f'openai_base_url = "{front.url}"'
    if is_provider:
        provider = f'{{ name = "Sordino", base_url = "{front.url}", env_key = "CODEX_API_KEY" }}'
        address = f'model_provider = "sordino"\nmodel_providers.sordino = {provider}'
    (home / "config.toml").write_text(f"{CODEX_OFFLINE}{address}\n")
    command = MODULES / ".bin/codex", "exec", "--json", "--skip-git-repo-check", *options, "Go."
    status, output = await run(*command, folder=work, CODEX_HOME=str(home), CODEX_API_KEY="a")
    print(output)  # for a failure to show
    return status, [json.loads(line) for line in output.splitlines()]


def shown(events, kind):
    items = (each["item"] for each in events if each["type"] == "item.completed")
    return [each["text"] for each in items if each["type"] == kind]


@pytest.mark.parametrize(
    ("options", "calling", "result"),
    [
        # With its own default model, its tools come in `input`, and the main one takes free text.
        ((), call("exec", input="text(6 * 7007)"), "42042"),
        (("--model", "m"), call("goals__get_goal"), '"goal":null'),
        (("--model", "gpt-5.5"), call("tool_search", query="spawn agent"), "__spawn_agent"),
    ],
    ids=["custom tool", "namespace", "tool search"],
)
async def test_codex_finishes_a_tool_loop_with_reasoning(model, tmp_path, options, calling, result):
    answers = f"{thought('I need a tool.')}Wait.\n{calling}", f"{thought('That is it.')}Done."
    async with answering(model, *answers, **FOR_CODEX) as front:
        status, events = await codex(front, tmp_path, *options)
    assert (status, shown(events, "agent_message")) == (0, ["Wait.", "Done."])
    first, second = front.prompts
    before, _, after = second.partition(answers[0])
    assert "Go." in before
    assert result in after
    assert result not in first
    assert events[-1]["usage"]["reasoning_output_tokens"] > 0


@pytest.mark.parametrize("is_sensitive", [False, True])
async def test_codex_shows_the_reasoning_and_runs_a_command(model, tmp_path, is_sensitive):
    answers = thought("Count.") + call("exec_command", cmd="echo $((6 * 7007))"), "Done."
    async with answering(model, *answers, tenant={"sensitive": is_sensitive}, **FOR_CODEX) as front:
        status, events = await codex(front, tmp_path, "--model", "m")
    assert (status, shown(events, "reasoning")) == (0, ["Count."])
    assert "42042" in front.prompts[1]


async def test_codex_with_the_manuals_settings_applies_a_patch_but_not_half_of_one(model, tmp_path):
    def adding(name):
        return call(
            "apply_patch", input=f"*** Begin Patch\n*** Add File: {name}\n+a\n*** End Patch"
        )

    options = "--model", "gpt-5.5", "--sandbox", "workspace-write", "--disable", "view_image"
    answers = adding("half").partition("+a")[0], adding("whole"), "Done."
    async with answering(model, *answers, **FOR_CODEX) as front:
        await codex(front, tmp_path / "1", *options)
        front.answers = list(answers[1:])
        status, _ = await codex(front, tmp_path / "2", *options, "-c", 'web_search="disabled"')
    assert status == 0
    assert [each.name for each in tmp_path.glob("2/work/*")] == ["whole"]
    assert not list(tmp_path.glob("1/work/half"))
    assert '"view_image"' not in front.prompts[-1]


async def test_codex_at_openais_own_provider_gives_up_websockets_at_once(model, tmp_path):
    async with answering(model, "Done.", **FOR_CODEX) as front:
        status, events = await codex(front, tmp_path, is_provider=False)
    assert (status, shown(events, "agent_message")) == (0, ["Done."])
    assert "Reconnecting" not in json.dumps(events)


async def test_codex_knows_a_context_error(model, tmp_path):
    async with answering(model, "Done.") as front:
        _, events = await codex(front, tmp_path, "--model", "m")
    assert "ran out of room in the model's context window" in events[-1]["error"]["message"]


@pytest.mark.parametrize("how", ["generateText", "streamText"])
@pytest.mark.parametrize(
    ("api", "tenant"),
    [
        ("responses", {}),
        ("responses", {"sensitive": True}),
        ("unstored", {}),
        ("chat", {}),
        ("compatible", {}),
    ],
)
async def test_the_ai_sdk_finishes_a_tool_loop_and_another_turn(model, tmp_path, api, tenant, how):
    calling = f"Wait.\n{call('weather', city='Oslo')}"
    answers = thought("I need a tool.") + calling, thought("That is it.") + "Sleet.", "Welcome."
    shutil.copy(Path(__file__).parent / "node/tool_loop.mjs", tmp_path)
    (tmp_path / "node_modules").symlink_to(MODULES)
    async with answering(model, *answers, tenant=tenant) as front:
        status, output = await run("node", "tool_loop.mjs", front.url, api, how, folder=tmp_path)
    assert status == 0
    steps, (_, second, third) = json.loads(output), front.prompts
    assert [(each["text"], each["warnings"]) for each in steps] == [
        (text, []) for text in ("Wait.", "Sleet.", "Welcome.")
    ]
    assert f"{calling}<|im_end|>\n<|im_start|>user\n<tool_response>\nSleet in Oslo" in second
    assert "assistant\nSleet.<|im_end|>\n<|im_start|>user\nThanks." in third
    if api != "chat":  # which reads no reasoning from any server
        assert [each["reasoning"] for each in steps] == ["I need a tool.", "That is it.", ""]
        assert answers[0] in second
