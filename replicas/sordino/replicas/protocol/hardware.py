"""What this machine's processors are called. A stored pace is kept under their names."""

import platform
import subprocess
from pathlib import Path


def cpu_name() -> str:
    listing = Path("/proc/cpuinfo")
    for line in listing.read_text().splitlines() if listing.exists() else []:
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return platform.machine()


def gpu_name() -> str:
    """Return the name of the machine's first GPU, or an empty string.

    It asks nvidia-smi, because asking torch would take memory on the GPU.
    """
    try:
        query = ["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"]
        return subprocess.check_output(query, text=True).partition("\n")[0]
    except (OSError, subprocess.CalledProcessError):
        return ""
