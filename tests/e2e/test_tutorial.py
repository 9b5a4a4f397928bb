"""docs/tutorial.md, as it is written, with the real model. It needs the machine to itself."""

import os
import re
import subprocess
from pathlib import Path
from unittest import mock

import pytest

from tests.server import PATIENCE_S, SORDINO, serving, titled

TUTORIAL = Path(__file__).parents[2] / "docs/tutorial.md"
LINES = "".join(re.findall(r"```sh\n(.*?)```", TUTORIAL.read_text(), re.S)).splitlines()
SERVE = LINES.index("sordino serve sordino.yaml")
SHOW = "sordino tenant show globex --config sordino.yaml"
PACED_PROBE = LINES.index("$PROBE --html after.html")


def run(folder, lines):
    """Run the lines, and return each one's output and exit code. Their variables are kept."""
    script = "".join(f'{line}\necho "@exit $?"\n' for line in lines)
    script = f"set -a; [[ ! -e variables ]] || source variables\n{script}export -p >variables\n"
    path = {"PATH": f"{Path(SORDINO).parent}:{os.environ['PATH']}"}
    ran = subprocess.run(
        ["bash", "-c", script],
        cwd=folder,
        env=os.environ | path,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=2 * PATIENCE_S,
    )
    return dict(zip(lines, re.findall(r"(.*?)@exit (\d+)\n", ran.stdout, re.S), strict=True))


@pytest.fixture(scope="module")
def folder(tmp_path_factory, usual_environment):
    with mock.patch.dict(os.environ, usual_environment, clear=True):
        yield tmp_path_factory.mktemp("tutorial")


@pytest.fixture(scope="module")
def before_serving(folder):
    return run(folder, LINES[:SERVE])


@pytest.fixture(scope="module")
def server(folder, before_serving):
    with serving(folder / "sordino.yaml") as server:
        yield server


def call_as_offered(server, folder):
    offered = re.search(r"^curl .*", server.output, re.M)[0]
    output, _ = run(folder, ["source keys.env", offered])[offered]
    assert '"choices"' in output


def probe_at_a_pace_that_is_kept(folder):
    """Follow the tutorial's advice for a slow machine: if tokens came late, double the pace.

    The probe raises one false alarm in a thousand runs, so an alarm counts if it is raised again.
    """
    probe, config = LINES[PACED_PROBE], folder / "sordino.yaml"
    for _ in range(3):
        ran = run(folder, [probe])
        if ran[probe][1] == "0":
            break
        if "overload" not in run(folder, [SHOW])[SHOW][0]:
            return run(folder, [probe])
        doubled = re.sub(r"(?<=_ms: )\d+", lambda ms: str(2 * int(ms[0])), config.read_text())
        config.write_text(doubled)
        run(folder, ["sordino reload sordino.yaml"])
    return ran


@pytest.mark.skipif(not hasattr(os, "SCHED_IDLE"), reason="Linux only")
def test_the_engine_runs_below_the_fronts_priority(server, folder):
    (process,) = titled(":pool-", server.descendants())
    before = {thread.id: thread.user_time for thread in process.threads()}
    for _ in range(3):
        call_as_offered(server, folder)
    busiest = max(process.threads(), key=lambda thread: thread.user_time - before.get(thread.id, 0))
    assert os.sched_getscheduler(busiest.id) == os.SCHED_IDLE
    assert os.sched_getscheduler(process.pid) == os.SCHED_OTHER


def test_the_tutorials_commands_do_what_it_says(server, folder, before_serving):
    def said(start):
        return next(output for line, (output, _) in ran.items() if line.startswith(start))

    call_as_offered(server, folder)
    ran = before_serving | run(folder, LINES[SERVE + 1 : PACED_PROBE])
    ran |= probe_at_a_pace_that_is_kept(folder)
    ran |= run(folder, LINES[PACED_PROBE + 1 :])

    failed = {line: output for line, (output, code) in ran.items() if code != "0"}
    assert list(failed) == ["$PROBE --html before.html"], failed
    assert f"Next: {LINES[SERVE]}" in said("sordino init")
    assert "Paris" in said("curl")
    assert '"bounded":false' in said("curl")
    assert "A leak was found in: load" in said("$PROBE --html before")
    assert "None was found in: load" in said("$PROBE --html after")
    assert "Medians of time to first token" in said("$PROBE --html after")
    assert "flat charge" in said("sordino tenant show")
    assert "punctual" in said("sordino tenant show")
