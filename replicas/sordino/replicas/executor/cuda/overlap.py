"""Lets a kernel be launched while the one before it still runs, on Hopper and later GPUs.

It may save part of the gap between two kernels, of which a step has hundreds. It may also cost
time, since the programs that wait take room. The GPU checks' `overlap` step measures both ways.
"""

import functools

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

IS_WANTED = False  # until it has been measured


def overlap_options(device: torch.device) -> dict[str, bool]:
    """Make the launch options of a kernel that starts with `take_turn(OVERLAPS)`."""
    overlaps = IS_WANTED and can_overlap(device)
    return {"OVERLAPS": overlaps, "launch_pdl": overlaps}


@functools.cache
def can_overlap(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (9, 0)


@triton.jit
def take_turn(OVERLAPS: tl.constexpr) -> None:
    """Wait until the kernel before has ended. No load or store may come before this."""
    if OVERLAPS:
        gdc_wait()
        gdc_launch_dependents()
