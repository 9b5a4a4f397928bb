"""Runs the tests of the GPU's code."""

import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[3]


def run_tests(job):
    """Without a GPU its tests skip, so a rehearsal adds those that interpret and compile."""
    files = job.size(["test_cuda.py"], ["test_cuda.py", "test_cuda_logic.py"])
    # They need no Redis, which the folders above theirs would start.
    options = ["-q", "--tb=short", "--confcutdir=tests/replicas", "-p", "no:cacheprovider"]
    options += [f"--numprocesses={job.size(8, 0)}", f"--basetemp={job.work / 'tests'}"]
    paths = [f"tests/replicas/executor/{name}" for name in files]
    status = subprocess.call([sys.executable, "-m", "pytest", *options, *paths], cwd=ROOT)
    job.check("the tests pass", status == 0)
