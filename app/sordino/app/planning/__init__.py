"""Predicts a pool's latency and bits, with the real scheduler, gate and controller."""
