"""A rehearsal has no GPU's kernels to profile, so this gives the arithmetic some."""

from tests.benchmarks.gpu.speed import step_profile


def test_a_steps_time_is_told_by_kernel_with_the_products_apart():
    layer = [("_multiply", 3), ("_attend", 4), ("_multiply", 5), ("_multiply", 6), ("_multiply", 7)]
    step = [("Memcpy HtoD", 2), *layer, *layer, ("_multiply", 20), ("_choose", 9)]
    kernels, now_us = [], 0
    for _ in range(8):
        now_us += 99
        for name, lasts_us in step:
            kernels.append((now_us + 1, now_us := now_us + 1 + lasts_us, name))
    products = {"qkv": 6, "output": 10, "gate_up": 12, "down": 14, "head": 20}
    rest = {"_attend": 8, "_choose": 9, "others": 2, "gaps": 12, "waiting_for_python": 100}
    assert step_profile(kernels) == {"step": 193} | products | rest
