"""A Ray that does not start. No real one is started here."""

import subprocess
import sys

import pytest

from tests.server import PATIENCE_S

# In a process of its own, since Ray must be configured before it is imported.
TIMING_OUT = """
import subprocess, sys
from pathlib import Path
from sordino.app.launch import local_ray
from sordino.app.protocol.errors import SetupError

local_ray.configure_ray()
local_ray._GRACE_S = 0.1
import ray

def init(**_):
    started.append(subprocess.Popen(["sleep", "600"]))
    raise Exception("The current node timed out during startup.\\nA trace of its C++ stack")

ray.init, started = init, []
try:
    with local_ray.local_ray(Path(sys.argv[1])):
        print("It started.")
except SetupError as error:
    print(error)
started[0].wait(300)
"""


@pytest.mark.slow
def test_a_start_that_times_out_says_so_and_leaves_no_process(tmp_path):
    command = [sys.executable, "-c", TIMING_OUT, tmp_path]
    ran = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE_S)
    assert ran.returncode == 0, ran.stderr
    assert ran.stdout == (
        "Ray did not start: The current node timed out during startup. If the machine was busy, "
        f"try again. Ray's logs are in {tmp_path / 'ray'}.\n"
    )
