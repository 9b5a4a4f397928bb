"""Kernels for NVIDIA GPUs, compiled by Triton. None of this has run on a GPU.

Tiles have fixed sizes and no sum is split between programs, so that a row's result should not
depend on the other rows or on the chunking. The check at start-up decides.
"""
