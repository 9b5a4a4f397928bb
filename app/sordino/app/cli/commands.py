"""The `sordino` command. Slow imports wait until their subcommand runs."""

import signal
import sys
import traceback
from pathlib import Path
from typing import Annotated

import typer

from sordino.app.cli.evidence import log
from sordino.app.cli.service import init, migrate, reload, repair
from sordino.app.cli.session import ConfigOption, JsonOption
from sordino.app.cli.tenancy import adapter, key, tenant, usage
from sordino.app.launch.console import err, out
from sordino.app.planning.calibration import Target
from sordino.app.probe.trials import Settings
from sordino.app.protocol.errors import SetupError
from sordino.evidence.cli import verify_file
from sordino.evidence.files import EvidenceError
from sordino.metering.log.keyring import KeyringError

cli = typer.Typer(
    help="A multi-tenant LLM server that bounds what tenants learn about each other from timing.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)

for name, group in {"tenant": tenant, "key": key, "adapter": adapter, "log": log}.items():
    cli.add_typer(group.cli, name=name)

ConfigPath = Annotated[Path, typer.Argument(metavar="CONFIG", help="The YAML config file.")]


cli.command()(init.init)


@cli.command()
def demo(
    model: Annotated[
        str, typer.Option(help="A chat model's hub name or folder.")
    ] = "HuggingFaceTB/SmolLM2-135M-Instruct",
) -> None:
    """Show two tenants sharing one engine, unpaced and then paced. Needs no config."""
    from sordino.app.cli.service import demo

    demo.demo(model)


@cli.command()
def serve(config: ConfigPath) -> None:
    """Run the service on this machine. Ctrl-C or SIGTERM drains it, and SIGHUP reloads it."""
    from sordino.app.cli.service import serve

    serve.serve(config)


@cli.command()
def deploy(
    config: ConfigPath,
    address: Annotated[
        str,
        typer.Option(help="The Ray cluster's head, as HOST:PORT. Run this on one of its nodes."),
    ] = "auto",
) -> None:
    """Put the service on a running Ray cluster, or update it. Needs an external Redis."""
    from sordino.app.cli.service import deploy

    deploy.deploy(config, address)


@cli.command()
def status(
    path: Annotated[Path | None, typer.Argument(metavar="CONFIG", show_default=False)] = None,
    config: Annotated[Path | None, typer.Option(help="The same as CONFIG.")] = None,
    tenant: Annotated[list[str] | None, typer.Option(help="Show only these tenants.")] = None,
    json: JsonOption = False,
) -> None:
    """Show the pools and replicas, and each tenant's placement, load and budget."""
    from sordino.app.cli.service import status

    if not (path := path or config):
        raise SetupError("Name the config: sordino status CONFIG.")
    status.status(path, json, tenant or [])


for command in (reload.reload, usage.usage, repair.repair, migrate.migrate):
    cli.command()(command)


@cli.command()
def check(config: ConfigPath) -> None:
    """Validate a config offline, and print each tenant's effective policy."""
    from sordino.app.cli.service import check

    check.check(config)


@cli.command()
def calibrate(
    config: ConfigPath,
    pool: Annotated[str | None, typer.Option(help="Needed if there are several.")] = None,
    concurrency: Annotated[
        int | None,
        typer.Option(min=1, help="Streams that a replica must keep punctual: 8, or 32 on a GPU."),
    ] = None,
    context: Annotated[
        int | None, typer.Option(min=16, help="Tokens in each of them: 256, or 1,024 on a GPU.")
    ] = None,
    headroom: Annotated[
        float, typer.Option(min=0.1, max=100, help="The token gap, in measured steps.")
    ] = Target.headroom,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Store nothing.")] = False,
    costs: Annotated[
        Path | None, typer.Option(help="Write the measured costs here, for `sordino plan`.")
    ] = None,
) -> None:
    """Measure a pool's idle engine or upstream, and store a pace for `pace: auto`."""
    from sordino.app.cli.planning import calibrate

    asked = {"concurrency": concurrency, "context_tokens": context, "headroom": headroom}
    calibrate.calibrate(config, pool, {n: v for n, v in asked.items() if v}, dry_run, costs)


@cli.command()
def plan(
    trace: Annotated[
        Path,
        typer.Argument(
            help="CSV: arrival_s, prompt_tokens, output_tokens, and perhaps tenant, service_tier, "
            "cached_tokens and session."
        ),
    ],
    config: Annotated[
        Path | None, typer.Option(help="Take a pool's settings from it, and measure its engine.")
    ] = None,
    pool: Annotated[str | None, typer.Option(help="Needed if there are several.")] = None,
    costs: Annotated[
        Path | None, typer.Option(help="From `sordino calibrate --costs`, in place of measuring.")
    ] = None,
    replicas: Annotated[
        list[int] | None, typer.Option(min=1, help="Try this many. Repeat it for more.")
    ] = None,
    load: Annotated[
        float | None,
        typer.Option(min=0.01, max=10, help="Play the trace at this mean load, such as 0.5."),
    ] = None,
    adapt_bits: Annotated[
        float | None,
        typer.Option(min=0, max=1e9, help="0 is a fixed pace. Default: the pool's, or 2048."),
    ] = None,
    requests: Annotated[
        int, typer.Option(min=0, help="Play the busiest run of this many. 0 plays all.")
    ] = 5000,
    tenants: Annotated[
        int, typer.Option(min=1, help="Rows that name no tenant are dealt among this many.")
    ] = 8,
    keep_times: Annotated[
        bool, typer.Option("--keep-times", help="Do not spread times that fall on coarse ticks.")
    ] = False,
    reserve: Annotated[
        list[str] | None,
        typer.Option(help="Find the reserved_share that this tenant needs. Repeat it for more."),
    ] = None,
    max_slowdown: Annotated[
        float | None,
        typer.Option(min=1, help="Of its median request, against a plain engine. Default: 1.8."),
    ] = None,
    max_first_token_s: Annotated[
        float | None,
        typer.Option(
            min=0.001, help="A target for 99% of requests. plan finds the replicas, or the share."
        ),
    ] = None,
    max_token_ms: Annotated[
        float | None,
        typer.Option(min=0.001, help="The same, for a request's mean gap after its first token."),
    ] = None,
    plot: Annotated[Path, typer.Option(help="Where to draw the suggested pool.")] = Path(
        "plan.png"
    ),
    json: JsonOption = False,
) -> None:
    """Predict replicas, latency and bits for a trace of your own traffic, and suggest settings."""
    from sordino.app.cli.planning import plan

    question = plan.Question(
        trace=trace,
        config=config,
        pool=pool,
        costs=costs,
        replicas=replicas or [],
        load=load,
        adapt_bits=adapt_bits,
        requests=requests,
        tenants=tenants,
        keep_times=keep_times,
        reserve=reserve or [],
        max_slowdown=max_slowdown,
        max_first_token_s=max_first_token_s,
        max_token_ms=max_token_ms,
    )
    plan.plan(question, plot, json)


@cli.command()
def report(
    config: ConfigOption,
    tenant: Annotated[str, typer.Option(help="Whom it is for.")],
    since: log.Since = None,
    until: log.Until = None,
    output: Annotated[Path | None, typer.Option(help="A file, in place of stdout.")] = None,
    beyond_share: log.BeyondShare = False,
) -> None:
    """Write one signed HTML page for a tenant: its isolation, its bits and its records."""
    from sordino.app.cli.evidence import report

    report.report(config, tenant, since=since, until=until, out=output, beyond_share=beyond_share)


@cli.command()
def verify(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="A report, or an export.")],
    public_key: Annotated[Path, typer.Option(help="From `sordino log key`.")],
) -> None:
    """Check a report or an export, offline. Exits 1 if it is not as it was signed."""
    out.print(verify_file(file, public_key))


@cli.command()
def probe(
    url: Annotated[
        str | None, typer.Option(help="Your own server: http(s)://HOST/v1 or grpc(s)://HOST:PORT.")
    ] = None,
    model: Annotated[str | None, typer.Option(help="The model's name on that server.")] = None,
    victim_key_env: Annotated[
        str | None, typer.Option(help="The variable that holds one tenant's key.")
    ] = None,
    observer_key_env: Annotated[
        str | None, typer.Option(help="The variable that holds another tenant's key.")
    ] = None,
    victim_tenant: Annotated[str | None, typer.Option(help="If its key is a service key.")] = None,
    observer_tenant: Annotated[str | None, typer.Option(help="The same, for the observer.")] = None,
    observer_model: Annotated[
        str | None,
        typer.Option(help="If it is not --model. Then activity, load and front are the default."),
    ] = None,
    observer_adapter: Annotated[str | None, typer.Option(help="One of its LoRA adapters.")] = None,
    victim_adapter: Annotated[
        list[str] | None, typer.Option(help="Repeat it for as many as a replica holds.")
    ] = None,
    channel: Annotated[
        list[str] | None,
        typer.Option(
            help="May be repeated. By default: activity, cache, eviction, load, order, "
            "speculation, values, size and front, and adapter if adapters are named. There is "
            "also transport."
        ),
    ] = None,
    samples: Annotated[int, typer.Option(min=2, max=10**6, help="In each arm.")] = Settings.samples,
    prompt_words: Annotated[
        int, typer.Option(min=8, max=10**6, help="In a long prompt. A fast server needs more.")
    ] = Settings.prompt_words,
    flood_prompts: Annotated[
        int, typer.Option(min=2, help="Long prompts with which the victim fills the cache.")
    ] = Settings.flood_prompts,
    burst: Annotated[
        int, typer.Option(min=1, max=100, help="Requests that the victim sends at once.")
    ] = Settings.burst_requests,
    recover: Annotated[
        int | None,
        typer.Option(
            min=24,
            max=1000,
            help="Have the victim send this many requests at random times, and see how many the "
            "observer recovers.",
        ),
    ] = None,
    max_wait: Annotated[
        float, typer.Option(min=0, help="The longest retry-after to wait for, in seconds.")
    ] = Settings.max_wait_s,
    quota: Annotated[
        float | None, typer.Option(min=1e-6, help="A tenant's queries an hour. Sordino tells it.")
    ] = None,
    ca_file: Annotated[Path | None, typer.Option(help="Certificates to trust, as PEM.")] = None,
    timings: Annotated[
        Path | None, typer.Option(help="Analyse a CSV file of arm,seconds rows instead.")
    ] = None,
    json: Annotated[Path | None, typer.Option(help="Write the figures and raw samples.")] = None,
    html: Annotated[Path | None, typer.Option(help="Write a self-contained report.")] = None,
) -> None:
    """Measure what one of your tenants can tell about another.

    Exits 0 if no leak was found, 1 for a leak, and 2 for an error or no conclusion.
    """
    from sordino.app.cli import probe

    outputs = probe.Outputs(json, html)
    try:
        if timings and not (url or channel or recover):
            code = probe.probe_timings(timings, quota, outputs)
        elif url and model and victim_key_env and observer_key_env and not timings:
            server = probe.Server(
                url=url,
                model=model,
                victim_key_env=victim_key_env,
                observer_key_env=observer_key_env,
                ca_file=ca_file,
                tenants=(victim_tenant, observer_tenant),
                observer_model=observer_model,
            )
            settings = Settings(
                samples=samples,
                prompt_words=prompt_words,
                flood_prompts=flood_prompts,
                burst_requests=burst,
                recover_requests=recover or 0,
                max_wait_s=max_wait,
                observer_adapter=observer_adapter,
                victim_adapters=tuple(victim_adapter or ()),
            )
            code = probe.probe_server(server, channel or (), settings, quota, outputs)
        else:
            raise SetupError(
                "Give either --url, --model, --victim-key-env and --observer-key-env, or --timings."
            )
    except (SetupError, OSError, KeyboardInterrupt) as error:
        err.print(f"Error: {str(error) or 'interrupted'}", style="red")
        code = 2
    except Exception:  # Python's own exit code for this would read as a leak
        traceback.print_exc()
        code = 2
    raise typer.Exit(code)


def main() -> None:
    # Also SIGINT, which a shell's background jobs start out ignoring.
    for stop in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop, signal.default_int_handler)
    # A name or an answer that the terminal cannot show must not end the command.
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        cli()
    except (SetupError, KeyringError, EvidenceError) as error:
        err.print(f"Error: {error}", style="red")
        sys.exit(1)
