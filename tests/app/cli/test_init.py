import re

import pytest

from sordino.app.cli.service.init import key_variable
from sordino.app.cli.service.serve import example_call
from sordino.app.config.loading import load_config
from sordino.app.launch.preflight import checked_tenancy
from sordino.metering.directory.keys import hash_key

ODD = 'a: "b" #{c}\\ 東🙂'
TARGETS = {
    "laptop": ([], "sordino serve"),
    "vllm": (
        ["--model", "o/m", "--url", "http://127.0.0.1:1", "--served-name", ODD],
        "sordino serve",
    ),
    "cluster": (["--model", ODD, "--redis", "redis://ledger/0?password_env=P"], "sordino deploy"),
}


@pytest.mark.parametrize("target", TARGETS)
def test_it_writes_a_paced_config_whose_keys_are_in_a_private_file(sordino, tmp_path, target):
    (options, next_command), folder = TARGETS[target], tmp_path / "new folder"
    said = sordino("init", target, *options, "--folder", folder, config=False)
    assert f"{next_command} '{folder}/sordino.yaml'" in said
    config, secret = load_config(folder / "sordino.yaml"), (folder / "keys.env").read_text()
    keys, holders = re.findall(r"_KEY=(\S+)", secret), checked_tenancy(config, {}).keys
    assert [holders[hash_key(key)].role for key in keys] == ["tenant", "service", "admin"]
    assert not any(key in said + (folder / "sordino.yaml").read_text() for key in keys)
    assert (folder / "keys.env").stat().st_mode & 0o077 == 0
    assert config.templates["customer"].max_tenants == 100
    is_reachable = config.listen.host != "127.0.0.1"
    has_token = f"export {config.listen.metrics_token_env}=" in secret
    assert is_reachable == config.listen.metrics_use_tls == has_token == (target == "cluster")
    pool = config.pools["shared"]
    assert (pool.is_gated, pool.is_exclusive) == (True, target != "vllm")
    assert (ODD in config.names_among(["shared"])) == (target != "laptop")

    assert "exists already" in sordino("init", "--folder", folder, config=False)
    assert (folder / "keys.env").read_text() == secret


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        (["vllm"], "needs --model and --url"),
        (["cluster", "--model", "m"], "needs --redis"),
        (["--url", "http://127.0.0.1:1"], "is for `sordino init vllm`"),
        (["vllm", "--model", "m", "--url", "localhost:8000"], "must look like http://HOST:PORT/v1"),
        (["cluster", "--model", "m", "--redis", "ledger"], "must be a redis://"),
    ],
)
def test_bad_options_are_named_and_nothing_is_written(sordino, tmp_path, args, cause):
    assert cause in sordino("init", *args, "--folder", tmp_path / "new", config=False)
    assert not (tmp_path / "new").exists()


@pytest.mark.parametrize(
    ("name", "variable"),
    [("acme", "ACME_KEY"), ("9-lives", "_9_LIVES_KEY"), ('é"$(id)', "____ID__KEY")],
)
def test_any_tenants_name_gives_a_variable_that_is_safe_to_paste(name, variable):
    assert key_variable(name) == variable


def test_the_example_tenant_can_be_deleted_as_its_comment_says(sordino, tmp_path):
    sordino("init", "--folder", tmp_path / "new", config=False)
    path = tmp_path / "new/sordino.yaml"
    assert "$ACME_KEY\" -H 'content-type" in example_call(load_config(path), "")
    path.write_text(re.sub(r"# An example.*?\n\n", "", path.read_text(), flags=re.S))
    holders = checked_tenancy(load_config(path), {}).keys.values()
    assert sorted(each.role for each in holders) == ["admin", "service"]
    assert "$BACKEND_KEY\" -H 'sordino-tenant: " in example_call(load_config(path), "")


def test_it_writes_an_embedding_pool_that_check_describes(sordino, tmp_path):
    folder = tmp_path / "new"
    sordino("init", "vllm", *TARGETS["vllm"][0], "--embed", "--folder", folder, config=False)
    pool = load_config(path := folder / "sordino.yaml").pools["shared"]
    assert (pool.task, pool.backend) == ("embed", "upstream")
    assert "off, if its check passes" in sordino("check", path, config=False)
