"""Checks a machine with a GPU, in steps of a few minutes, the most valuable first.

With no --model it needs no download: it makes one of Llama 3.1 8B's shape, with random weights.
It fails if a test or a check of bits does. A speed that misses its target is only reported.
"""

import argparse
import contextlib
import importlib
import math
import os
import shlex
import signal
import subprocess
import sys
import tempfile
import threading
import time
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

from tests.benchmarks.gpu.job import Job, reported

GRACE_S = 15  # for a step that is interrupted to stop what it has started
PATIENCE = 3  # times a step's estimate


class Step(NamedTuple):
    function: str  # as MODULE.NAME, in this package
    minutes: float  # a guess, for an H100 with 16 cores
    arguments: tuple[str, ...] = ()
    needs_model: bool = True
    is_interpreted: bool = False  # in a rehearsal


MAKE_MODEL = "model"
STEPS = {
    MAKE_MODEL: Step("model.make_model", 0.7, needs_model=False),
    "tests": Step("suites.run_tests", 2.5, needs_model=False),
    "speed": Step("speed.measure_speed", 2.5),
    "tiles": Step("kernels.sweep_products", 2.5, needs_model=False, is_interpreted=True),
    "attention": Step("kernels.sweep_attention", 1, needs_model=False, is_interpreted=True),
    "overlap": Step("speed.compare_overlap", 1),
    "bits": Step("bits.check_bits", 2.5),
    "costs": Step("service.measure_costs", 1),
    "serve": Step("service.check_serving", 2),
    "price-unpaced": Step("price.measure_price", 4.5, ("unpaced",)),
    "price-paced": Step("price.measure_price", 5, ("paced",)),
    "probe-paced": Step("service.run_probe", 4.5, ("paced",)),
    "probe-unpaced": Step("service.run_probe", 2.5, ("unpaced",)),
    "vllm": Step("speed.compare_with_vllm", 10),
}


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    listing = ", ".join(f"{name} ({step.minutes:g})" for name, step in STEPS.items())
    parser.add_argument("steps", nargs="*", help=f"all by default. With their minutes: {listing}")
    parser.add_argument("--minutes", type=float, default=math.inf, help="stop by then")
    parser.add_argument("--out", type=Path, default=Path("gpu-results"), help="for the results")
    parser.add_argument("--work", type=Path, default=Path(tempfile.gettempdir(), "sordino-gpu"))
    parser.add_argument("--traces", type=Path, help="the folder that holds them, for the price")
    parser.add_argument("--capacity", type=float, help="what price-unpaced found in another run")
    parser.add_argument("--model", help="a folder, or a name on the hub")
    parser.add_argument("--vllm", type=shlex.split, help="its command, such as vllm-env/bin/vllm")
    parser.add_argument("--rehearse", action="store_true", help="on the CPU, with a tiny model")
    parser.add_argument("--only-here", help=argparse.SUPPRESS)  # the step for this process
    args = parser.parse_intermixed_args()
    needs = {"price-unpaced": "traces", "price-paced": "traces", "vllm": "vllm"}
    lacking = {step: option for step, option in needs.items() if not getattr(args, option)}
    for name in args.steps:
        if name not in STEPS:
            parser.error(f"{name} is not one of {', '.join(STEPS)}")
        if name in lacking:
            parser.error(f"{name} needs --{lacking[name]}")
    args.steps = args.steps or [name for name in STEPS if name not in (*lacking, MAKE_MODEL)]
    args.out, args.work = args.out.resolve(), args.work.resolve()
    return args


def model_folder(args):
    if not args.model:
        return args.work / ("llama-tiny" if args.rehearse else "llama-8b")
    if Path(args.model).is_dir():
        return Path(args.model).resolve()
    from tests.replicas.models import download

    return Path(download(args.model))


def run_here(args):
    job = Job(
        step=args.only_here,
        is_rehearsal=args.rehearse,
        model=str(model_folder(args)),
        work=args.work,
        out=args.out,
        traces=args.traces,
        capacity=args.capacity,
        vllm=args.vllm,
    )
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job ignores it
    module, function = STEPS[job.step].function.split(".")
    importlib.import_module("sordino.replicas")  # before torch loads, or its threads spin
    run = getattr(importlib.import_module(f"tests.benchmarks.gpu.{module}"), function)
    run(job, *STEPS[job.step].arguments)
    if job.failures:
        raise SystemExit("These do not hold: " + "; ".join(job.failures))


def run_apart(name, args, limit_s, say):
    """Run a step in a process of its own, which frees the GPU as it ends. Return its outcome."""
    environment = os.environ | {"PYTHONUNBUFFERED": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    if args.rehearse and STEPS[name].is_interpreted:
        environment["TRITON_INTERPRET"] = "1"
    process = subprocess.Popen(
        [sys.executable, "-m", "tests.benchmarks.gpu", *sys.argv[1:], "--only-here", name],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        env=environment,
        text=True,
        errors="replace",
        start_new_session=True,
    )
    copier = threading.Thread(target=lambda: [say(line.rstrip()) for line in process.stdout])
    copier.daemon = True
    copier.start()
    try:
        return "FAILED" if process.wait(limit_s) else "passed"
    except subprocess.TimeoutExpired:
        return "RAN OUT OF TIME"
    finally:
        process.send_signal(signal.SIGINT)
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(GRACE_S)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # whatever it left in its own group
        copier.join(1)


def run_steps(args, say):
    """Run the steps in order while time is left. Return each one's outcome, and those not run."""
    stop_at_s = time.monotonic() + 60 * args.minutes - GRACE_S
    outcomes, left = {}, list(args.steps)
    while left:
        lacks_model = (
            STEPS[left[0]].needs_model and not (model_folder(args) / "config.json").exists()
        )
        name = MAKE_MODEL if lacks_model else left[0]
        started_s, expected_s = time.monotonic(), 60 * STEPS[name].minutes
        if (lacks_model and name in outcomes) or started_s + expected_s > stop_at_s:
            break
        say(f"\n== {name}")
        limit_s = min(stop_at_s - started_s, PATIENCE * expected_s * (4 if args.rehearse else 1))
        outcomes[name] = run_apart(name, args, limit_s, say), time.monotonic() - started_s
        if not lacks_model:
            left.pop(0)
    return outcomes, left


def main():
    if (args := parse_arguments()).only_here:
        return run_here(args)
    has_gpu = "import sys, torch; sys.exit(not torch.cuda.is_available())"
    if not args.rehearse and subprocess.call([sys.executable, "-c", has_gpu]):
        raise SystemExit("torch sees no GPU here. To try the steps on the CPU, add --rehearse.")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("Stopped."))  # so that the step stops too
    for folder in (args.out, args.work):
        folder.mkdir(parents=True, exist_ok=True)
    earlier = len(reported(args.out))
    with (args.out / "log.txt").open("a") as log:

        def say(line):
            for file in (sys.stdout, log):
                print(line, file=file, flush=True)

        versions = (f"{name} {version(name)}" for name in ("torch", "triton", "transformers"))
        say(f"Python {sys.version.split()[0]}, {', '.join(versions)}")
        outcomes, left = run_steps(args, say)

        say("\n== A rehearsal, whose figures mean nothing" if args.rehearse else "\n== In all")
        for each in reported(args.out)[earlier:]:
            if each.get("holds") is False or "met" in each:
                say(
                    ", ".join(f"{key} {value}" for key, value in each.items() if key != "rehearsal")
                )
        for name, (outcome, seconds) in outcomes.items():
            say(f"{name}: {outcome} in {seconds:.0f} s")
        if left:
            say(f"Not run: {' '.join(left)}")
    return int(any(outcome != "passed" for outcome, _ in outcomes.values()))


if __name__ == "__main__":
    sys.exit(main())
