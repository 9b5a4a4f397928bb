"""Times work on a device, and finds the device's own limits."""

import statistics
import time
from typing import NamedTuple

import torch

REPEATS = 5


def seconds_each(calls, device):
    """The median time of a call. On a GPU they replay from a graph, as the engine's kernels do."""

    def run():
        for call in calls:
            call()

    if device == "cpu":
        started_s = time.perf_counter()
        run()
        return (time.perf_counter() - started_s) / len(calls)
    calls[0]()  # compiles it
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        run()
    graph.replay()
    times_ms = []
    for _ in range(REPEATS):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        times_ms.append(start.elapsed_time(end))
    return statistics.median(times_ms) / 1000 / len(calls)


class Ceilings(NamedTuple):
    bytes_per_s: float  # of a large copy, counting those read and those written
    flops: float  # of cuBLAS on a large product


def ceilings(job):
    side = job.size(8192, 128)
    square = torch.randn(side, side, device=job.device).bfloat16()
    source = square.repeat(16, 1)
    target = torch.empty_like(source)
    copy_s = seconds_each([lambda: target.copy_(source)] * 4, job.device)
    product_s = seconds_each([lambda: square @ square.T] * 4, job.device)
    found = Ceilings(2 * source.nbytes / copy_s, 2 * side**3 / product_s)
    job.report("ceilings", tb_per_s=found.bytes_per_s / 1e12, tflops=found.flops / 1e12)
    return found
